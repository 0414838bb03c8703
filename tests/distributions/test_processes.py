"""Walks, autoregressions, fields and Gaussian processes, against the dense normals that they are."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, stats
from torch.distributions import HalfNormal, Normal

import bbvi
from bbvi.distributions import (
    ICAR,
    AutoRegressive,
    GaussianProcess,
    Graph,
    RandomWalk,
    SineBasis,
    SmoothWalk,
    icar,
)
from bbvi.torch_state import seeded

pytestmark = pytest.mark.usefixtures("in_float64")


def walk_moments(t):
    t = t - t.min()
    return 1 + 0.3 * t, 1e4 + 0.25 * np.minimum.outer(t, t)


def smooth_moments(t):
    knots = np.unique(t)
    bends = np.maximum(t[:, None] - knots[1:-1], 0) * 0.5 * np.sqrt((knots[2:] - knots[:-2]) / 2)
    since = t - t.min()
    return 1 + 0.3 * since, 1e4 * (1 + np.outer(since, since)) + bends @ bends.T


def ar_moments(t):
    companion = np.array([[0.5, 0.3, -0.2], [1, 0, 0], [0, 1, 0]])
    stationary = linalg.solve_discrete_lyapunov(companion, np.diag([0.25, 0, 0]))
    lags = np.array([(np.linalg.matrix_power(companion, k) @ stationary)[0, 0] for k in range(30)])
    return np.ones(len(t)), lags[np.abs(np.subtract.outer(t, t)).astype(int)]


def gp_moments(t):
    r = np.sqrt(3) * np.abs(np.subtract.outer(t, t)) / 2
    return np.ones(len(t)), 0.25 * ((1 + r) * np.exp(-r) + 1e-6 * np.eye(len(t)))


# The process at some times, its moments there, times to fit it at, and new ones.
PROCESSES = {
    "walk": (
        lambda t, s=0.5: RandomWalk(t, s, Normal(1.0, 100.0), drift=0.3),
        walk_moments,
        [3, 1, 4.5, 6, 2],
        [9, 3.5, 0, 7, 3.7, 6],
    ),
    "smooth": (
        lambda t, s=0.5: SmoothWalk(t, s, Normal(1.0, 100.0), Normal(0.3, 100.0)),
        smooth_moments,
        [3, 1, 4.5, 6, 2],
        [9, 0, 7, 3],
    ),
    "autoregressive": (
        lambda t, s=0.5: AutoRegressive(t, [0.5, 0.3, -0.2], s, mean=1.0),
        ar_moments,
        [3, 1, 4, 5, 2],
        [9, -1, 6, 3, 6],
    ),
    "gaussian": (
        lambda t, s=0.5: GaussianProcess(t, s, 2.0, "matern32", mean=1.0),
        gp_moments,
        [3, 1, 4.5, 6, 2],
        [9, 3.5, 0, 7, 3.7],
    ),
}
VALUE = np.array([1.2, 0.4, 2.0, 1.1, 0.9])


def assert_moments(draws, mean, covariance):
    sd = np.sqrt(np.diag(covariance).clip(1e-6))
    assert np.abs((draws.mean(0).numpy() - mean) / sd).max() < 0.06
    assert np.abs((np.cov(draws.numpy().T) - covariance) / np.outer(sd, sd)).max() < 0.08


@pytest.mark.parametrize("name", PROCESSES)
def test_its_density_and_draws_are_those_of_the_dense_normal(name):
    make, moments, times, _ = PROCESSES[name]
    mean, covariance = moments(np.array(times, float))
    process = make(times)
    assert process.log_prob(torch.tensor(VALUE)).item() == pytest.approx(
        stats.multivariate_normal(mean, covariance).logpdf(VALUE)
    )
    assert process.mean.tolist() == pytest.approx(mean)
    with seeded(0):
        white = np.linalg.solve(np.linalg.cholesky(covariance), (process.sample((5000,)).numpy() - mean).T)
    assert_moments(torch.tensor(white.T), np.zeros(5), np.eye(5))


@pytest.mark.parametrize("name", PROCESSES)
def test_several_scales_give_several_processes(name):
    make, _, times, _ = PROCESSES[name]
    several = make(times, torch.tensor([0.5, 2.0])).expand((3, 2))
    values = several.sample((4,))
    assert values.shape == (4, 3, 2, 5)
    torch.testing.assert_close(several.log_prob(values)[..., 1], make(times, 2.0).log_prob(values[:, :, 1]))


def conditional(name, noise=0.0):
    """At the new times, given VALUE at the fitted ones with this noise."""
    _, moments, times, new = PROCESSES[name]
    mean, covariance = moments(np.array(times + new, float))
    gain = np.linalg.solve(covariance[:5, :5] + noise**2 * np.eye(5), covariance[:5, 5:]).T
    return mean[5:] + gain @ (VALUE - mean[:5]), covariance[5:, 5:] - gain @ covariance[:5, 5:]


@pytest.mark.parametrize("name", PROCESSES)
def test_it_continues_as_the_dense_normal_does(name):
    make, _, times, new = PROCESSES[name]
    with seeded(0):
        draws = torch.func.vmap(
            lambda value: make(new).given(torch.tensor(times).double(), value).sample(),
            randomness="different",
        )(torch.tensor(VALUE).expand(5000, 5))
    assert_moments(draws, *conditional(name))


@pytest.mark.parametrize("name", PROCESSES)
def test_a_fit_has_the_exact_evidence_and_forecasts(name):
    make, moments, times, new = PROCESSES[name]
    posterior = bbvi.fit(
        lambda latent, batch: Normal(latent("f", make(batch["t"])), 0.4),
        {"t": times, "y": VALUE},
        observed="y",
    )
    mean, covariance = moments(np.array(times, float))
    evidence = stats.multivariate_normal(mean, covariance + 0.16 * np.eye(5)).logpdf(VALUE)
    assert posterior.log_evidence == pytest.approx(evidence, abs=0.01)
    mean, covariance = conditional(name, 0.4)
    predicted, sd = posterior.predict({"t": new}), np.sqrt(np.diag(covariance) + 0.16)
    assert np.abs((predicted["prediction"] - mean) / sd).max() < 0.1
    assert ((predicted["q95"] - predicted["q05"]) / (3.29 * sd)).tolist() == pytest.approx(
        [1] * len(new), abs=0.1
    )


def test_an_autoregressions_element_given_the_others_is_the_dense_normals():
    make, moments, times, _ = PROCESSES["autoregressive"]
    mean, covariance = moments(np.array(times, float))
    precision, found = np.linalg.inv(covariance), make(times).each_given_others(torch.tensor(VALUE))
    assert found.variance.tolist() == pytest.approx(1 / np.diag(precision))
    assert found.mean.tolist() == pytest.approx(VALUE - precision @ (VALUE - mean) / np.diag(precision))


@pytest.mark.parametrize("coefficients", [1.0, -1.2, [0.7, 0.5], [3.0, -1.5]])
def test_an_autoregression_that_is_not_stationary_is_impossible(coefficients):
    assert not AutoRegressive(5, coefficients, 1.0).log_prob(torch.tensor(VALUE)).isfinite()


def test_each_axis_of_a_gaussian_process_can_have_its_own_length():
    length = torch.tensor([1.0, 4.0], requires_grad=True)
    covariance = GaussianProcess([[0.0, 0.0], [3.0, 16.0]], 1.0, length, "exponential").covariance_matrix
    assert covariance[0, 1].item() == pytest.approx(np.exp(-5))
    slopes = torch.autograd.grad(covariance.sum(), length)[0]
    assert slopes.tolist() == pytest.approx(2 * np.exp(-5) * np.array([9 / 5, 4 / 5]))


@pytest.mark.parametrize(
    ("kernel", "size"), [("squared_exponential", 7), ("matern52", 25), ("matern32", 60), ("exponential", 900)]
)
@pytest.mark.parametrize("axes", [1, 2])
def test_a_sine_basis_has_the_gaussian_processs_covariance(kernel, size, axes):
    inputs, length = (
        torch.tensor([[0.0, 1.0], [0.7, 0.0], [2.0, 3.0]])[:, :axes],
        torch.tensor([1.0, 2.0])[:axes],
    )
    basis = SineBasis(-2 * length, inputs.amax(0) + 2 * length, size)
    root = basis(inputs) * basis.prior(3.0, length, kernel).scale
    exact = GaussianProcess(inputs, 3.0, length, kernel).covariance_matrix
    torch.testing.assert_close(root @ root.T / 9, exact / 9, atol=0.04, rtol=0)
    with pytest.raises(bbvi.InputError, match="inside"):
        basis(inputs + 9)


@given(pairs=st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6)), max_size=9))
def test_a_field_on_any_graph_is_the_dense_normal_with_typical_variance_one(pairs):
    graph, adjacency = Graph([a for a, _ in pairs], [b for _, b in pairs], size=7), np.zeros((7, 7))
    for a, b in pairs:
        adjacency[a, b] = adjacency[b, a] = a != b
    covariance = np.eye(7)
    for part in graph.parts.unique():
        if len(areas := np.flatnonzero(graph.parts == part)) > 1:
            block = adjacency[np.ix_(areas, areas)]
            inverse = np.linalg.pinv(np.diag(block.sum(1)) - block, rtol=1e-9)
            covariance[np.ix_(areas, areas)] = inverse / stats.gmean(np.diag(inverse)) + 1e-6
    with seeded(0):
        draws = ICAR(graph, 2.0).sample((8000,))
    assert_moments(draws, np.zeros(7), 4 * covariance)
    expected = stats.multivariate_normal(np.zeros(7), 4 * covariance).logpdf(draws[:3])
    assert ICAR(graph, 2.0).log_prob(draws[:3]).tolist() == pytest.approx(expected, abs=1e-6)


def test_a_large_parts_scaling_is_close_to_the_exact_one(monkeypatch):
    cells = np.arange(900).reshape(30, 30)
    pairs = np.r_[cells[1:].ravel(), cells[:, 1:].ravel()], np.r_[cells[:-1].ravel(), cells[:, :-1].ravel()]
    exact = Graph(*pairs, 900).scaling.item()
    monkeypatch.setattr(icar, "MOST_VARIANCES", 300)
    assert Graph(*pairs, 900).scaling.item() == pytest.approx(exact, rel=0.05)


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        (lambda s: RandomWalk([1, 2, 2, 3, 4], s, bbvi.Flat()), "distinct"),
        (lambda s: RandomWalk(5, s, 0.0), "initial value needs a distribution"),
        (lambda s: RandomWalk(5, -1.0, bbvi.Flat()), "'scale'"),
        (lambda s: AutoRegressive([1, 2, 4, 5, 6], 0.5, s), "consecutive"),
        (lambda s: GaussianProcess(5, s, 1.0, "rbf"), "squared_exponential"),
        (lambda s: GaussianProcess(5, s, [1.0, 2.0]), "lengths"),
        (lambda s: GaussianProcess(2_000_000, s, 1.0), "2,000,000 inputs"),
        (lambda s: ICAR(Graph([1, 2], [2, 5], 5), s), "from 0 to 4"),
    ],
)
def test_a_mistake_is_named(prior, message):
    def model(latent, batch):
        return Normal(latent("f", prior(latent("s", HalfNormal(1.0)))), 1.0)

    with pytest.raises(bbvi.InputError, match=message):
        bbvi.fit(model, {"y": VALUE}, observed="y")


def test_a_smooth_walk_refuses_to_interpolate():
    with pytest.raises(bbvi.InputError, match="between the times"):
        PROCESSES["smooth"][0]([1.5]).given(torch.arange(5.0), torch.tensor(VALUE)).sample()
