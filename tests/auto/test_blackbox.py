"""Whole black-box fits against exact posteriors."""

import itertools
import math
from functools import partial

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.distributions import (
    Bernoulli,
    Categorical,
    Dirichlet,
    HalfCauchy,
    HalfNormal,
    Independent,
    MultivariateNormal,
    Normal,
    StudentT,
    Uniform,
    constraints,
)

import bbvi

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(60, 3)) + 1
Y = X @ [1.0, -2.0, 0.5] + RANDOM.normal(size=60)
PRECISION = np.eye(3) + X.T @ X
MEAN, SD = np.linalg.solve(PRECISION, X.T @ Y), np.sqrt(np.diag(np.linalg.inv(PRECISION)))
EVIDENCE = stats.multivariate_normal(np.zeros(60), np.eye(60) + X @ X.T).logpdf(Y)
SCHOOLS = {
    "y": np.array([28.0, 8, -3, 7, -1, 1, 18, 12]),
    "sigma": np.array([15.0, 10, 16, 11, 9, 11, 10, 18]),
}


def regression(latent, batch):
    return Normal(batch["x"] @ latent("beta", Normal(torch.zeros(3), 1.0)), 1.0)


def fit_regression(**settings):
    return bbvi.fit(regression, {"x": X, "y": Y}, observed="y", **settings)


def error(draws, mean, sd):
    draws = draws.double().numpy()
    return max(np.max(np.abs(draws.mean(0) - mean) / sd), np.max(np.abs(np.log(draws.std(0) / sd))))


def grid_moments(log_density, values):
    weights = np.exp(log_density - log_density.max())
    mean = np.average(values, weights=weights)
    return mean, np.sqrt(np.average((values - mean) ** 2, weights=weights))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"estimator": "score"},
        {"family": "full_rank", "batch_size": 7},
        {"family": "low_rank", "rank": 3},
        {"family": "low_rank", "estimator": "score"},
        {"family": "flow", "draws": 16},
        {"optimizer": partial(torch.optim.Adam, lr=0.05), "batch_size": 30},
    ],
    ids=str,
)
def test_a_gaussian_posterior_is_found(settings):
    posterior = fit_regression(**settings)
    assert posterior.elbo == pytest.approx(EVIDENCE, abs=0.05)
    assert posterior.log_evidence == pytest.approx(EVIDENCE, abs=0.02)
    assert error(posterior.sample(4000)["beta"], MEAN, SD) < 0.05
    assert posterior.converged
    assert posterior.reliable


def test_mean_field_reaches_its_known_optimum_and_says_it_is_too_narrow():
    precision = torch.tensor([[1.0, 0.95], [0.95, 1.0]], dtype=torch.float64)
    posterior = bbvi.fit_density(lambda z: -0.5 * z @ precision @ z, 2, family="mean_field")
    assert posterior.elbo == pytest.approx(math.log(2 * math.pi), abs=4 * posterior.elbo_se)
    assert error(posterior.sample(4000)["z"], 0, 1) < 0.05
    assert not posterior.reliable
    assert "too narrow" in posterior.advice[0]


@pytest.mark.parametrize("estimator", ["auto", "score"])
def test_a_jump_is_noticed(estimator):
    def model(latent, batch):
        return Bernoulli(torch.where(latent("z", Normal(0.0, 1.0)) > 0, 0.8, 0.2))

    posterior = bbvi.fit(model, {"y": [1.0]}, observed="y", estimator=estimator)
    assert posterior.elbo == pytest.approx(-0.757, abs=0.005)
    assert posterior.mean["z"].item() == pytest.approx(0.6 * math.sqrt(2 / math.pi), abs=0.06)
    assert posterior.metrics["estimators"] == {"z": "score"}


def test_a_kink_or_a_smooth_latent_beside_a_jump_keeps_reparameterization():
    def model(latent, batch):
        jump, kink = latent("jump", Normal(0.0, 1.0)), latent("kink", Normal(0.0, 1.0))
        latent.factor("both", 2.0 * (jump > 0) - torch.where(kink > 0, kink, -kink))

    assert bbvi.fit(model, {"row": [0.0]}).metrics["estimators"] == {"jump": "score", "kink": "reparam"}


def centred(latent, batch):
    mu, tau = latent("mu", Normal(0.0, 5.0)), latent("tau", HalfCauchy(5.0))
    return Normal(latent.local("effect", Normal(mu, tau)), batch["sigma"])


def non_centred(latent, batch):
    mu, tau = latent("mu", Normal(0.0, 5.0)), latent("tau", HalfCauchy(5.0))
    return Normal(mu + tau * latent.local("effect", Normal(0.0, 1.0)), batch["sigma"])


@pytest.mark.parametrize("model", [centred, non_centred])
def test_eight_schools_matches_quadrature_however_it_is_written(model):
    mu, tau = np.meshgrid(np.linspace(-20, 25, 300), np.linspace(0.05, 80, 800))
    log_density = stats.norm.logpdf(mu, 0, 5) + stats.halfcauchy.logpdf(tau, 0, 5)
    for y, sigma in zip(*SCHOOLS.values(), strict=True):
        log_density += stats.norm.logpdf(y, mu, np.hypot(tau, sigma))
    posterior = bbvi.fit(model, SCHOOLS, observed="y")
    draws = posterior.sample(4000)
    assert error(draws["mu"], *grid_moments(log_density, mu)) < 0.1
    assert error(draws["tau"], *grid_moments(log_density, tau)) < 0.15
    evidence = np.log(np.exp(log_density).sum() * (45 / 299) * (79.95 / 799))
    assert posterior.log_evidence == pytest.approx(evidence, abs=0.1)
    assert posterior.reliable


def test_nested_effects_written_side_by_side_match_quadrature():
    random = np.random.default_rng(0)
    parent, child = np.repeat(np.arange(20), 6), np.repeat(np.arange(60), 2)
    y = random.normal(0, 0.8, 20)[parent] + random.normal(0, 1, 60)[child] + random.normal(0, 0.3, 120)

    def model(latent, batch):
        upper = latent("upper", Normal(torch.zeros(20), latent("upper_sd", HalfNormal(1.0))))
        lower = latent("lower", Normal(torch.zeros(60), 1.0 + 0 * latent("unused", Normal(0.0, 1.0))))
        return Normal(upper[batch["parent"].long()] + lower[batch["child"].long()], 0.3)

    sds, rest = np.linspace(0.005, 2.5, 250), (child[:, None] == child) + 0.09 * np.eye(120)
    log_density = [
        stats.multivariate_normal(cov=sd**2 * (parent[:, None] == parent) + rest).logpdf(y) - sd**2 / 2
        for sd in sds
    ]
    posterior = bbvi.fit(model, {"y": y, "parent": parent, "child": child}, observed="y")
    assert posterior.metrics["family"] == "conditional"
    assert error(posterior.sample(4000)["upper_sd"], *grid_moments(np.array(log_density), sds)) < 0.15


def test_many_vector_locals_are_exact_in_the_structured_family():
    weights = torch.tensor([[1.0, 0.5, 0.0], [0.8, 1.0, -1.0]], dtype=torch.float64)
    y = np.random.default_rng(0).normal(1, 1.5, size=(2000, 3))

    def model(latent, batch):
        code = latent.local("code", Independent(Normal(torch.zeros(2), 1.0), 1))
        return Normal(latent("mean", bbvi.Flat()) + code @ weights, 0.5)

    posterior = bbvi.fit(model, {"y": y}, observed="y")
    precision = np.linalg.inv((weights.T @ weights).numpy() + 0.25 * np.eye(3))
    mean, sd = precision.sum(0) @ y.mean(0) / precision.sum(), (2000 * precision.sum()) ** -0.5
    evidence = stats.multivariate_normal(np.full(3, mean), np.linalg.inv(precision)).logpdf(y).sum()
    assert posterior.elbo == pytest.approx(evidence + math.log(sd * math.sqrt(2 * math.pi)), abs=0.05)
    assert error(posterior.sample(1000)["mean"], mean, sd) < 0.05


@pytest.mark.parametrize("estimator", ["auto", "score"])
def test_a_mixture_with_explicit_labels_finds_its_means(estimator):
    def model(latent, batch):
        label = latent.local("label", Categorical(latent("weights", Dirichlet(torch.ones(2)))))
        return Normal(latent("means", Normal(torch.zeros(2), 10.0))[label], 1.0)

    y = np.random.default_rng(0).normal(np.repeat([-2.0, 4.0], [120, 80]))
    posterior = bbvi.fit(model, {"y": y}, observed="y", estimator=estimator)
    assert sorted(posterior.mean["means"].tolist()) == pytest.approx(
        [y[:120].mean(), y[120:].mean()], abs=0.05
    )
    labels = posterior.predict({"y": [-2.0, 4.0]})["label"]
    assert posterior.mean["means"][labels.tolist()].tolist() == pytest.approx([-2, 4], abs=0.3)


@pytest.mark.parametrize("seed", range(3))
def test_an_ordered_mixture_starts_on_its_data(seed):
    def model(latent, batch):
        weights = Categorical(latent("weights", Dirichlet(torch.ones(3))))
        means = latent("means", bbvi.Ordered(Normal(torch.zeros(3), 50.0)))
        return torch.distributions.MixtureSameFamily(weights, Normal(means, 1.0))

    y = np.random.default_rng(seed).normal(np.repeat([10.0, 20.0, 26.0], [100, 60, 40]))
    means = bbvi.fit(model, {"y": y}, observed="y", seed=seed).mean["means"]
    assert means.tolist() == pytest.approx([10, 20, 26], abs=0.5)


@pytest.mark.parametrize("seed", range(3))
def test_a_modules_parameters_reach_a_target_in_the_thousands(seed):
    class Line(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = nn.Parameter(torch.randn(3, generator=torch.Generator().manual_seed(seed)))
            self.log_sd = nn.Parameter(torch.zeros(()))

        def forward(self, latent, batch):
            return Normal(batch["x"] @ self.weights + latent("z", Normal(0.0, 1.0)), self.log_sd.exp())

    bbvi.fit(model := Line(), {"x": X, "y": 3000 * Y}, observed="y")
    assert (model.weights / 3000).tolist() == pytest.approx(np.linalg.lstsq(X, Y)[0], abs=0.02)


def test_global_switches_match_enumeration():
    x, y = X[:12] * 0.4, Y[:12] * 0.4

    def model(latent, batch):
        return Normal(batch["x"] @ latent("on", Bernoulli(torch.full((3,), 0.5))), 1.0)

    settings = np.array(list(itertools.product([0, 1], repeat=3)))
    weights = np.exp(-0.5 * ((y - settings @ x.T) ** 2).sum(1))
    posterior = bbvi.fit(model, {"x": x, "y": y}, observed="y")
    assert posterior.mean["on"].tolist() == pytest.approx(weights @ settings / weights.sum(), abs=0.03)


@pytest.mark.parametrize("unit", [1e-4, 1e4])
def test_units_do_not_matter(unit):
    def model(latent, batch):
        return Normal(
            batch["x"] @ latent("beta", bbvi.Flat(shape=3)), latent("sd", bbvi.Flat(constraints.positive))
        )

    plain, scaled = (bbvi.fit(model, {"x": X, "y": Y * k}, observed="y").summary() for k in (1, unit))
    assert ((scaled["mean"] / unit - plain["mean"]) / plain["sd"]).abs().max() < 0.05
    assert np.log(scaled["sd"] / unit / plain["sd"]).abs().max() < 0.05


@pytest.mark.parametrize("target", [partial(Normal, 1e4, 0.01), partial(StudentT, 12.0, 1e4, 0.01)])
def test_a_distant_narrow_mode_under_a_large_constant_is_found(target):
    posterior = bbvi.fit_density(lambda z: target().log_prob(z).sum() + 1e6, 2)
    assert error(posterior.sample(4000)["z"], 1e4, target().stddev.item()) < 0.1
    assert posterior.log_evidence == pytest.approx(1e6, abs=0.05)


def test_a_density_outside_torch_takes_the_score_function():
    def log_density(z):
        return -0.5 * np.sum((np.asarray(z) - 3) ** 2)

    assert error(bbvi.fit_density(log_density, 2).sample(1000)["z"], 3, 1) < 0.05
    with pytest.raises(ValueError, match="needs gradients"):
        bbvi.fit_density(log_density, 2, estimator="reparam")


def test_a_recursion_may_fill_a_tensor_in_place():
    def model(latent, batch):
        shocks, state = latent("shocks", Normal(torch.zeros(5), 1.0)), torch.zeros(5)
        for t in range(5):
            state[t] = 0.8 * state[t - 1] + shocks[t]
        return Normal(state, 1.0)

    reach = np.tril(0.8 ** (np.arange(5)[:, None] - np.arange(5.0)))
    evidence = stats.multivariate_normal(cov=reach @ reach.T + np.eye(5)).logpdf(Y[:5])
    assert bbvi.fit(model, {"y": Y[:5]}, observed="y").elbo == pytest.approx(evidence, abs=1e-6)


def test_a_latent_gaussian_process_is_recentred_jointly():
    x = np.linspace(0, 6, 25)
    kernel = np.exp(-0.5 * (x[:, None] - x) ** 2) + 1e-6 * np.eye(25)
    y = 2 * np.sin(x) + np.random.default_rng(0).normal(0, 0.2, 25)

    def model(latent, batch):
        covariance = latent("height", HalfNormal(2.0)) ** 2 * batch["kernel"]
        return Normal(latent("f", MultivariateNormal(torch.zeros(25), covariance)), 0.2)

    heights = np.linspace(0.2, 8, 300)
    log_density = [
        stats.multivariate_normal(cov=h**2 * kernel + 0.04 * np.eye(25)).logpdf(y) - h**2 / 8 for h in heights
    ]
    posterior = bbvi.fit(model, {"y": y, "kernel": kernel}, observed="y")
    assert error(posterior.sample(4000)["height"], *grid_moments(np.array(log_density), heights)) < 0.1


def test_a_wall_in_the_likelihood_is_respected():
    y = np.random.default_rng(0).uniform(0, 7, 20)
    posterior = bbvi.fit(
        lambda latent, batch: Uniform(0.0, latent("top", bbvi.Flat(constraints.positive))),
        {"y": y},
        observed="y",
    )
    exact, draws = stats.pareto(19, scale=y.max()), posterior.sample(4000)["top"]
    assert draws.min() >= y.max()
    assert error(draws, exact.mean(), exact.std()) < 0.2


def test_a_modules_parameters_maximise_the_evidence():
    class Noisy(nn.Module):
        def __init__(self):
            super().__init__()
            self.mean, self.log_sd = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))

        def forward(self, latent, batch):
            return Normal(latent.local("truth", Normal(self.mean, self.log_sd.exp())), 1.0)

    posterior = bbvi.fit(model := Noisy(), {"y": Y}, observed="y")
    assert model.mean.item() == pytest.approx(Y.mean(), abs=0.02)
    assert model.log_sd.exp().item() == pytest.approx(math.sqrt(Y.var() - 1), abs=0.02)
    assert posterior.elbo == pytest.approx(stats.norm(Y.mean(), Y.std()).logpdf(Y).sum(), abs=0.02)


def test_sorted_rows_fitted_in_growing_subsets_give_the_whole_posterior():
    y = np.sort(np.random.default_rng(0).normal(3, 1, 40_000))
    posterior = bbvi.fit(
        lambda latent, batch: Normal(latent("mean", bbvi.Flat()), 1.0), {"y": y}, observed="y"
    )
    assert error(posterior.sample(2000)["mean"], y.mean(), 1 / 200) < 0.02


def test_held_out_rows_are_scored_and_not_fitted():
    posterior = fit_regression(validation=0.25)
    assert -2.2 < posterior.metrics["held_out_log_likelihood"] < -1
    assert posterior.elbo > EVIDENCE + 10


@pytest.mark.parametrize("cap", [{"max_steps": 30}, {"max_epochs": 30}])
def test_without_early_stopping_it_runs_to_the_cap(cap):
    posterior = fit_regression(early_stopping=False, **cap)
    assert (posterior.metrics["steps"], posterior.converged) == (30, False)


def test_new_rows_get_their_locals_from_their_own_observations():
    def model(latent, batch):
        return Normal(latent.local("truth", Normal(latent("mean", Normal(0.0, 0.001)), 1.0)), 0.1)

    rows = bbvi.fit(model, {"y": Y[:10]}, observed="y").predict({"y": [3.0, np.nan, -1.0]})
    assert rows["truth"][[0, 2]].tolist() == pytest.approx([3 / 1.01, -1 / 1.01], abs=0.02)
    assert rows["truth_sd"][[0, 2]].tolist() == pytest.approx([101**-0.5] * 2, rel=0.15)
    assert rows.drop(columns="row").iloc[1].isna().all()
