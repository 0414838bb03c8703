"""Posteriors with several modes, against weights known exactly or by quadrature."""

import math

import numpy as np
import pytest
import torch
from torch.distributions import (
    Bernoulli,
    Categorical,
    Cauchy,
    Dirichlet,
    HalfNormal,
    Independent,
    LogNormal,
    MixtureSameFamily,
    Normal,
    Poisson,
    Uniform,
)

import bbvi
from bbvi.auto import modes
from bbvi.auto.shares import Shares
from bbvi.families.gaussian import Gaussian, Structure
from bbvi.models import GLM
from bbvi.torch_state import generator

X = np.random.default_rng(0).normal(size=(60, 3))


def blobs(centres, sds, weights):
    """A normalised mixture of spherical normals, as a bare density."""
    centres, sds, weights = (torch.tensor(x, dtype=torch.float64) for x in (centres, sds, weights))
    return lambda z: (Normal(centres, sds[:, None]).log_prob(z).sum(1) + weights.log()).logsumexp(0)


@pytest.fixture
def climbs(monkeypatch):
    """The points from which each wave of scouts set out."""
    waves, climb = [], modes.climb
    monkeypatch.setattr(modes, "climb", lambda *args, **named: waves.append(args[2]) or climb(*args, **named))
    return waves


@pytest.mark.parametrize(
    ("centres", "sds", "weights"),
    [
        ([[0, 0, 0], [8, -6, 2], [-7, 3, 9]], [1.0, 0.4, 2.0], [0.2, 0.5, 0.3]),
        ([[-4, -4, 1], [4, 4, -1]], [1.0, 1.0], [0.5, 0.5]),  # a density's mirror image is no copy
        ([[0, 0, 0], [40, 0, 0]], [1.0, 1.0], [0.1, 0.9]),
    ],
)
def test_every_mode_gets_its_weight(centres, sds, weights):
    posterior = bbvi.fit_density(blobs(centres, sds, weights), 3)
    nearest = torch.cdist(posterior.sample(20_000)["z"], torch.tensor(centres).double()).argmin(1)
    assert posterior.reliable
    assert posterior.log_evidence == pytest.approx(0.0, abs=0.02)
    assert (nearest.bincount() / 20_000).tolist() == pytest.approx(weights, abs=0.02)
    assert posterior.metrics["modes"] == pytest.approx(sorted(weights, reverse=True), abs=0.02)
    assert f"{len(weights)} modes" in posterior.advice[0]


def test_modes_that_overlap_are_not_counted_twice():
    posterior = bbvi.fit_density(blobs([[-2.0], [2.0]], [0.6, 1.0], [0.3, 0.7]), 1)
    assert posterior.log_evidence == pytest.approx(0.0, abs=0.04)
    assert posterior.mean["z"].item() == pytest.approx(0.8, abs=0.1)


@pytest.mark.parametrize(
    ("prior", "likelihood", "y"),
    [
        (Normal(0.3, 1.0), lambda x: Normal(x**2, 0.5), [4.1, 3.8, 4.2]),
        (Normal(0.0, 1.0), lambda x: Normal(x**2, 0.5), [4.1, 3.8, 4.2]),
        (Normal(0.3, 2.0), lambda x: Normal(x.abs(), 0.1), [4.1, 3.8, 4.2]),
        (Normal(2.0, 5.0), lambda x: Cauchy(x, 0.3), [-5.0, -5.1, -4.9, 5.0, 5.2, 4.9]),
    ],
)
def test_a_number_with_two_values_has_the_odds_that_quadrature_gives(prior, likelihood, y):
    grid = torch.linspace(-10, 10, 20_000)
    mass = (prior.log_prob(grid) + likelihood(grid).log_prob(torch.tensor(y)[:, None]).sum(0)).softmax(0)
    posterior = bbvi.fit(lambda latent, batch: likelihood(latent("x", prior)), {"y": y}, observed="y")
    above = (posterior.sample(4000)["x"] > 0).double().mean().item()
    assert above == pytest.approx(mass[grid > 0].sum().item(), abs=0.03)


@pytest.mark.parametrize("seed", range(3))
def test_the_strong_line_of_a_spectrum_is_found(seed):
    x = np.linspace(0, 100, 100)
    y = 6 * np.exp(-(((x - 15) / 3) ** 2)) + 2 * np.exp(-(((x - 52) / 3) ** 2)) + 0.3 * np.sin(7 * x**2)

    def line(latent, batch):
        z = (batch["x"] - latent("centre", Uniform(0.0, 100.0))) / latent("width", LogNormal(1.0, 0.5))
        return Normal(latent("height", HalfNormal(10.0)) * (-(z**2)).exp(), latent("s", HalfNormal(2.0)))

    posterior = bbvi.fit(line, {"x": x, "y": y}, observed="y", seed=seed)
    assert posterior.mean["centre"].item() == pytest.approx(15, abs=0.5)
    assert posterior.metrics["modes"] == [1.0]


def test_a_hierarchy_is_recentred_again_at_a_better_mode():
    random = np.random.default_rng(0)
    t, group = random.uniform(0, 20, 96), np.arange(96) % 6
    y = 2 * np.sin(3.1 * t) + np.linspace(-1, 1, 6)[group] + 0.3 * random.normal(size=96)

    def waves(latent, batch):
        levels = latent("a", Normal(0.0, latent("t", HalfNormal(2.0))).expand([6]))[batch["g"].long()]
        wave = latent("h", HalfNormal(3.0)) * (latent("w", Uniform(0.0, 4.0)) * batch["t"]).sin()
        return Normal(levels + wave, latent("s", HalfNormal(2.0)))

    posterior = bbvi.fit(waves, {"t": t, "g": group, "y": y}, observed="y", family="full_rank")
    assert posterior.reliable
    assert posterior.mean["w"].item() == pytest.approx(3.1, abs=0.02)


def test_a_slope_with_two_signs_keeps_both_among_group_effects():
    random, group = np.random.default_rng(0), np.arange(120) % 20
    x = random.normal(size=120)
    y = random.normal(size=20)[group] + 4 * x + random.normal(0, 0.3, 120)

    def model(latent, batch):
        levels = latent("a", Normal(0.0, latent("t", HalfNormal(5.0))).expand([20]))[batch["g"].long()]
        return Normal(levels + latent("root", Normal(0.3, 1.0)) ** 2 * batch["x"], 0.3)

    above = (bbvi.fit(model, {"g": group, "x": x, "y": y}, observed="y").sample(4000)["root"] > 0).double()
    assert above.mean().item() == pytest.approx(
        1 / (1 + math.exp(-2 * 0.3 * 2)), abs=0.05
    )  # the prior's odds


@pytest.mark.parametrize("offset", [0.0, 0.5])
def test_a_mixtures_labellings_are_not_averaged(offset):
    random = np.random.default_rng(0)
    y = np.concatenate([random.normal(mean, 1, count) for mean, count in ((-6, 30), (0, 60), (7, 45))])

    def mixture(latent, batch):
        weights = Categorical(latent("w", Dirichlet(torch.ones(3))))
        return MixtureSameFamily(weights, Normal(latent("m", Normal(offset * torch.arange(3.0), 10.0)), 1.0))

    posterior = bbvi.fit(mixture, {"y": y}, observed="y")
    assert posterior.mean["m"].sort().values.tolist() == pytest.approx([-6, 0, 7], abs=0.6)
    assert posterior.reliable
    assert "The draws keep to one" in posterior.advice[0]


@pytest.mark.parametrize("seed", range(2))
def test_a_factors_sign_is_not_averaged(seed):
    random = np.random.default_rng(seed)
    y = random.normal(size=(25, 1)) * [2.0, -2.0, 1.5] + 0.3 * random.normal(size=(25, 3))

    def factor(latent, batch):
        score = latent.local("z", Independent(Normal(torch.zeros(1), 1.0), 1))
        return Normal(score * latent("w", Normal(torch.zeros(3), 3.0)), 0.3)

    loadings = bbvi.fit(factor, {"y": y}, observed="y").sample(500)["w"]
    assert loadings[:, 0].sign().mean().abs() == 1
    assert loadings.abs().min() > 0.5


@pytest.mark.parametrize(
    ("likelihood", "y"),
    [
        (lambda latent, eta: Normal(eta, latent("s", HalfNormal(2.0))), X[:, 0] + X[:, 2]),
        (lambda latent, eta: Bernoulli(eta.sigmoid()), 1 * (X[:, 2] > 0)),
        (lambda latent, eta: Poisson(3 * eta.exp()), (3 + X[:, 2]).round().clip(0)),
    ],
)
def test_only_a_plain_regression_is_spared_the_search(likelihood, y, climbs):
    def regression(link):
        return lambda latent, batch: likelihood(
            latent, link(batch["x"] @ latent("b", Normal(torch.zeros(2), 2.0)))
        )

    bbvi.fit(regression(lambda eta: eta), {"x": X[:, :2], "y": y}, observed="y")
    bbvi.fit(GLM("y", likelihood="normal"), {"x": X[:, 0], "y": y})
    assert not climbs
    bbvi.fit(regression(torch.tanh), {"x": X[:, :2], "y": y}, observed="y")
    assert climbs


@pytest.mark.parametrize("level", [20.0, 30.0])
def test_a_prior_that_conflicts_with_the_data_gives_the_mode_that_quadrature_does(level):
    y = level + 0.1 * np.cos(np.arange(50))
    grid = np.linspace(-5, 35, 40_000)
    log_mass = -(grid**2) / 2 - 49 / 2 * np.log(y.var() + (grid - y.mean()) ** 2)  # the scale integrated out
    exact = np.average(grid, weights=np.exp(log_mass - log_mass.max()))

    def model(latent, batch):
        scale = latent("s", bbvi.Flat(torch.distributions.constraints.positive))
        return Normal(latent("m", Normal(0.0, 1.0)), scale)

    assert bbvi.fit(model, {"y": y}, observed="y").mean["m"].item() == pytest.approx(exact, abs=0.15)


def test_scouts_differ_by_seed_and_multiply_with_effort(climbs):
    for settings in ({"seed": 0}, {"seed": 1}, {"seed": 0, "effort": 3}):
        bbvi.fit_density(lambda z: -z.square().sum(), 2, **settings)
    first, second, third = climbs
    assert not torch.equal(first[1:], second[1:])
    assert len(third) - 1 == 3 * (len(first) - 1)


def test_a_posterior_with_more_modes_than_were_fitted_is_not_reliable(monkeypatch):
    monkeypatch.setattr(modes, "MOST_FITS", 3)
    posterior = bbvi.fit_density(lambda z: (8 * (3 * z).cos() - z.square() / 200).sum(), 2)
    assert not posterior.reliable
    assert any("more modes" in sentence for sentence in posterior.advice)


def test_a_run_resumed_after_the_search_repeats_itself(tmp_path):
    def model(latent, batch):
        return Normal(latent("x", Normal(0.3, 1.0)) ** 2, latent("s", HalfNormal(1.0)))

    data = {"y": [4.1, 3.8, 4.2, 3.5, 4.4]}
    whole = bbvi.fit(model, data, observed="y")
    assert len(whole.metrics["modes"]) == 2
    bbvi.fit(
        model, data, observed="y", max_steps=whole.metrics["steps"] - 1, output_dir=tmp_path, report=False
    )
    resumed = bbvi.fit(model, data, observed="y", resume=tmp_path, max_steps=1000, report=False)
    torch.testing.assert_close(resumed.sample(100), whole.sample(100), rtol=0, atol=0)


@pytest.mark.usefixtures("in_float64")
def test_shares_add_up_to_one_and_have_autograds_gradient():
    random, shape = generator(0), Structure(2, [(2, 2), (1, 1)])

    def gaussian():
        parts = Gaussian.diagonal(torch.zeros(7), torch.ones(7), shape).tensors()
        return Gaussian.from_tensors(
            {k: v + 0.2 * torch.randn(v.shape, generator=random) for k, v in parts.items()}
        )

    shares = Shares.from_tensors(Shares([gaussian(), gaussian()], [0.0, math.log(2)]).tensors())
    points = torch.randn(5, 7, generator=random).requires_grad_()
    dense = [frame.widened(Structure(7, [])) for frame in shares.frames]
    normals = [torch.distributions.MultivariateNormal(q.loc, q.scale @ q.scale.T) for q in dense]
    exact = torch.stack([normals[0].log_prob(points), math.log(2) + normals[1].log_prob(points)]).log_softmax(
        0
    )
    for mode in (0, 1):
        expected = exact[mode], torch.autograd.grad(exact[mode].sum(), points, retain_graph=True)[0]
        torch.testing.assert_close(shares._log_share(mode, points.detach()), expected)
        torch.testing.assert_close(shares.frames[mode].sd(), normals[mode].stddev)
