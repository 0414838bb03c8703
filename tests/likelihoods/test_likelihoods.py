"""Log densities against SciPy's, the shapes that models rely on, and calibration."""

import io
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats
from torch.distributions import (
    Bernoulli,
    Exponential,
    Gamma,
    Independent,
    LogNormal,
    Normal,
    Poisson,
    Uniform,
)

from bbvi.core.latent import Given
from bbvi.errors import InputError
from bbvi.likelihoods import names, resolve
from bbvi.likelihoods.adapters import Typical
from bbvi.likelihoods.support import impossible
from bbvi.torch_state import scope, seeded
from examples.likelihoods import censored, laplace, zero_inflated

TRIALS, DF, LIMIT = 12.0, 3.5, 9.0
SCIPY = {  # from the predictor and the one positive latent
    "normal": lambda eta, s: stats.norm(eta, s),
    "student_t": lambda eta, s: stats.t(DF, eta, s),
    "bernoulli": lambda eta, s: stats.bernoulli(special.expit(eta)),
    "binomial": lambda eta, s: stats.binom(TRIALS, special.expit(eta)),
    "poisson": lambda eta, s: stats.poisson(np.exp(eta)),
    "negative_binomial": lambda eta, s: stats.nbinom(s, s / (s + np.exp(eta))),
    "gamma": lambda eta, s: stats.gamma(s, scale=np.exp(eta) / s),
    "lognormal": lambda eta, s: stats.lognorm(s, scale=np.exp(eta)),
    "weibull": lambda eta, s: stats.weibull_min(s, scale=np.exp(eta)),
    "beta": lambda eta, s: stats.beta(s * special.expit(eta), s * special.expit(-eta)),
}
INFLATED = {f"zero_inflated_{name}": name for name in ("poisson", "negative_binomial")}


@pytest.fixture(autouse=True)
def _double_precision():
    with scope(torch.float64), seeded(0):
        yield


def at(likelihood, predictor, positive, **others):
    values = dict.fromkeys(["sigma", "concentration", "scale", "shape"], positive) | {"df": DF} | others
    batch = {"trials": torch.full_like(predictor, TRIALS), "limit": torch.full_like(predictor, LIMIT)}
    return likelihood(Given({name: torch.tensor(value) for name, value in values.items()}), predictor, batch)


def calibrated(function, y, batch=None):
    likelihood = resolve(function, list(batch or ()))
    likelihood.adopt(likelihood.calibrate(y, batch))
    return likelihood


def test_every_built_in_is_checked_against_scipy():
    assert set(names()) == {*SCIPY, "categorical", "ordinal", *INFLATED}


@pytest.mark.parametrize("name", SCIPY)
@settings(max_examples=15, deadline=None, derandomize=True)
@given(eta=st.floats(-6, 6), positive=st.floats(0.2, 200))
def test_log_density_and_moments_match_scipy(name, eta, positive):
    positive = positive / 50 if name == "lognormal" else positive  # its variance would overflow
    exact = SCIPY[name](eta, positive)
    y = np.array([1e-9, 0.3, 0.5, 0.99]) if name == "beta" else exact.ppf([0.01, 0.3, 0.5, 0.99])
    ours = at(resolve(name), torch.full((4,), eta), positive)
    expected = exact.logpmf(y) if hasattr(exact, "pmf") else exact.logpdf(y)
    np.testing.assert_allclose(ours.log_prob(torch.tensor(y)), expected, rtol=1e-8, atol=1e-9)
    np.testing.assert_allclose(ours.mean, exact.mean(), rtol=1e-9, atol=1e-12)
    np.testing.assert_allclose(ours.variance, exact.var(), rtol=1e-9)


@pytest.mark.parametrize("name", ["bernoulli", "binomial", "negative_binomial"])
def test_extreme_predictors_keep_finite_values_and_gradients(name):
    predictor = torch.tensor([-900.0, -900.0, 900.0, 900.0], requires_grad=True)
    log_prob = at(resolve(name), predictor, 2.0).log_prob(torch.tensor([0.0, 1.0, 0.0, 1.0]))
    assert log_prob.isfinite().all()
    assert torch.autograd.grad(log_prob.sum(), predictor)[0].isfinite().all()


@pytest.mark.parametrize("name", INFLATED)
def test_zero_inflation_mixes_in_a_point_at_zero(name):
    counts, exact = np.arange(6.0), SCIPY[INFLATED[name]](1.0, 2.0)
    ours = at(resolve(name), torch.ones(6), 2.0, zero_share=0.3)
    np.testing.assert_allclose(
        ours.log_prob(torch.tensor(counts)).exp(), 0.7 * exact.pmf(counts) + 0.3 * (counts == 0)
    )
    np.testing.assert_allclose(ours.mean, 0.7 * exact.mean())


def test_ordered_classes_have_the_differences_of_cumulative_logits():
    cutpoints, predictor = [-1.0, 0.5, 2.0], torch.tensor([0.3, -1.0, 2.0, 0.0, 900.0], requires_grad=True)
    y = torch.tensor([0.0, 1.0, 2.0, 3.0, 1.0])
    ours = at(calibrated("ordinal", y), predictor, 1.0, cutpoints=cutpoints)
    below = special.expit(np.r_[-np.inf, cutpoints, np.inf] - predictor.detach().numpy()[:, None])
    np.testing.assert_allclose(ours.probs.detach(), np.diff(below), atol=1e-15)
    np.testing.assert_allclose(ours.log_prob(y).detach()[:4].exp(), np.diff(below).diagonal())
    np.testing.assert_allclose(ours.log_survival(y - 1).detach()[:4].exp(), 1 - below.diagonal()[:4])
    assert torch.autograd.grad(ours.log_prob(y).sum(), predictor)[0][-1] == -1


def test_the_censored_example_has_the_normal_tail():
    ours = at(resolve(censored, ["limit"]), torch.tensor([8.0, 8.0, -90.0]), 2.0)
    expected = [stats.norm.logpdf(5, 8, 2), *stats.norm.logsf(LIMIT, [8, -90], 2)]
    np.testing.assert_allclose(ours.log_prob(torch.tensor([5.0, LIMIT, LIMIT])), expected)


def test_the_zero_inflated_example_is_a_distribution_with_its_stated_mean():
    counts = torch.arange(60.0)
    ours = at(resolve(zero_inflated), torch.ones(60), 1.0, zero_share=0.3)
    mass = ours.log_prob(counts).exp()
    assert mass.sum() == pytest.approx(1)
    assert mass @ counts == pytest.approx(0.7 * math.e) == ours.mean[0]


@pytest.mark.parametrize("function", [*SCIPY, *INFLATED, laplace, zero_inflated, censored])
def test_a_mixture_component_equals_the_regression_likelihood_cell_by_cell(function):
    rows, components, columns = 5, 3, 2
    y = (
        torch.ones(rows, columns)
        if function == "bernoulli"
        else torch.randint(1, 10, (rows, columns)).double()
    )
    y = y / 10 if function == "beta" else y
    batch = {"binomial": {"trials": 10 + torch.arange(5.0)}, censored: {"limit": 9 + torch.arange(5.0)}}
    likelihood, batch = calibrated(function, y, batch.get(function)), batch.get(function, {})
    predictor, declared = torch.randn(components, columns), Typical()
    likelihood(declared, predictor, batch, (components, columns))
    assert all(value.shape == (components, columns) for value in declared.values.values())

    values = {name: 0.1 + 0.8 * torch.rand(components, columns) for name in declared.values}
    cells = likelihood(Given(values), predictor, batch, (components, columns)).log_prob(y[:, None])
    for k, j in np.ndindex(components, columns):
        one = Given({name: value[k, j] for name, value in values.items()})
        alone = resolve(function, list(batch))(one, predictor[k, j].expand(rows), batch)
        torch.testing.assert_close(cells[:, k, j], alone.log_prob(y[:, j]))


def test_a_vector_latent_is_repeated_even_if_its_length_is_the_number_of_columns():
    def spread(latent, predictor):
        ends = latent("ends", LogNormal(torch.zeros(2), 1.0))
        return Normal(predictor, ends[..., 0] + ends[..., 1])

    declared = Typical()
    calibrated(spread, torch.randn(20, 2))(declared, torch.zeros(20, 2), None, (2,))
    assert declared.values["ends"].shape == (2, 2)


@pytest.mark.parametrize(("unit", "offset"), [(1, 0), (1e4, 0), (1e-4, 0), (1e-2, 1e6), (1e-8, 0), (1e9, 0)])
@pytest.mark.parametrize("function", ["normal", laplace, censored])
def test_a_location_family_is_calibrated_to_the_mean_and_sd(function, unit, offset):
    y = torch.randn(300).clamp(max=-0.5) * unit + offset  # seven in ten are at the limit
    likelihood = calibrated(function, y, {"limit": y.max().expand(300)} if function is censored else None)
    assert likelihood.link == "identity"
    np.testing.assert_allclose([likelihood.centre, likelihood.unit], [y.mean(), y.std(correction=0)])
    if function is laplace:
        assert likelihood.starts["scale"] == likelihood.unit


@pytest.mark.parametrize("unit", [1e-4, 1.0, 1e4])
@pytest.mark.parametrize(
    ("function", "sign"),
    [
        ("gamma", 1),
        (lambda latent, eta: LogNormal(eta, latent("s", LogNormal(0.0, 1.0))), 1),
        (lambda latent, eta: Exponential(eta.exp()), -1),
    ],
)
def test_a_scale_family_is_centred_on_the_log_of_the_mean(function, sign, unit):
    y = 50 * unit * Gamma(3.0, 3.0).sample((300,))
    likelihood = calibrated(function, y)
    assert likelihood.link == "log_scale"
    assert likelihood.unit == 1
    assert float(likelihood.centre) == pytest.approx(sign * math.log(y.mean()), abs=0.25)


def test_custom_counts_and_flags_keep_the_plain_priors_and_start_at_the_data():
    counts, flags = torch.poisson(torch.full((300,), 3000.0)), (torch.rand(300) < 0.1).double()
    for function, y, start in [
        (lambda latent, eta: Poisson(eta.exp()), counts, math.log(3000)),
        (lambda latent, eta: Bernoulli(logits=eta), flags, float(flags.mean().logit())),
    ]:
        likelihood = calibrated(function, y)
        assert (likelihood.centre, likelihood.unit) == (0, 1)
        assert float(likelihood.start) == pytest.approx(start, abs=0.05)
    linear = calibrated(lambda latent, eta: Poisson(torch.nn.functional.softplus(eta)), counts)
    assert float(linear.centre) == pytest.approx(float(counts.mean()))


def test_calibration_skips_missing_cells_and_loads_as_weights_only():
    y = torch.tensor([[1.0, 1000.0], [3.0, math.nan], [math.nan, 5000.0]])
    torch.save(resolve(laplace).calibrate(y), file := io.BytesIO())
    found = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert (found["centre"].tolist(), found["unit"].tolist()) == ([2, 3000], [1, 2000])


@pytest.mark.parametrize(
    ("function", "outside"),
    [
        ("normal", []),
        ("bernoulli", [-1, 0.5, 20]),
        ("binomial", [-1, 0.5, 20]),
        ("poisson", [-1, 0.5]),
        ("gamma", [-1, 0]),
        (zero_inflated, [-1, 0.5]),
        (lambda latent, eta: Uniform(eta - 1, eta + 1), []),  # its bounds move with the predictor
    ],
)
def test_impossible_values_are_found(function, outside):
    y = torch.tensor([-1, 0, 0.5, 1, 20, math.nan])
    assert y[impossible(at(resolve(function), torch.zeros(6), 1.0, zero_share=0.5), y)[0]].tolist() == outside


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("poison", "one of bernoulli, beta"),
        (lambda predictor: None, r"must take \(latent, predictor\)"),
        (lambda latent, predictor: predictor, "returned Tensor"),
        (lambda latent, predictor: Independent(Normal(predictor, 1.0), 1), "for each cell"),
        (censored, "'limit'; name it in likelihood.columns"),
    ],
)
def test_mistakes_are_named(function, message):
    with pytest.raises(InputError, match=message):
        calibrated(function, torch.randn(5))
