"""Whole fits against exact posteriors: the draws, the verdict on them, and what the user is told."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from torch.distributions import Binomial, Categorical, HalfCauchy, HalfNormal, Normal, Poisson

import bbvi
from bbvi.core.joint import Joint
from bbvi.core.target import Target
from bbvi.data.dataset import Dataset
from bbvi.data.table import Table
from bbvi.diagnostics import limits
from bbvi.diagnostics.verdict import Examiner
from bbvi.families.family import Family
from bbvi.families.gaussian import Gaussian, Structure
from bbvi.torch_state import scope
from benchmarks.verdicts import densities, models
from benchmarks.verdicts.targets import errors

CHECKS = ["ess", "r_hat", "reliable", "heavy_tail"]


def fitted(target, **settings):
    posterior = target.fit(**settings)
    return posterior, errors(posterior, target.sample(np.random.default_rng(0))).max()


def test_chains_correct_a_banana_and_find_its_evidence():
    posterior, error = fitted(densities.banana(0.7, 2))
    assert error < 0.1
    assert posterior.log_evidence == pytest.approx(math.log(2 * math.pi), abs=0.05)
    assert (posterior.reliable, posterior.metrics["correction"]) == (True, "chains")


def test_an_explicit_family_is_judged_by_its_quantiles_and_its_fault_is_named():
    close, error = fitted(densities.gaussian(0.2, 30), family="mean_field")
    assert close.reliable
    assert error < 0.2
    bent, error = fitted(densities.banana(2.0, 2), family="full_rank")
    assert error > 0.3
    assert not bent.reliable
    assert not bent.summary()["reliable"].any()
    assert "z[2]" in bent.advice[0]
    assert "family=auto" in bent.advice[0]


def test_a_flow_gets_closer_to_a_banana_than_a_gaussian_can():
    gaussian, flow = (
        densities.banana(0.7, 2).fit(family=name, draws=64).elbo for name in ("full_rank", "flow")
    )
    assert gaussian + 0.1 < math.log(2 * math.pi) - 0.05 < flow


def test_effort_is_the_way_forward_after_a_no():
    hurried, error = fitted(densities.banana(6.0, 2), effort=0.02)
    assert error > 0.3
    assert not hurried.reliable
    assert "effort=0.08" in hurried.advice[0]
    assert "z[" in hurried.advice[0]
    patient, error = fitted(densities.banana(6.0, 2), effort=2)
    assert error < 0.2
    assert patient.reliable


def test_effort_multiplies_the_effective_draws():
    one, four = (densities.banana(0.7, 2).fit(effort=effort).metrics["effective_draws"] for effort in (1, 4))
    assert four > 2 * one


@pytest.mark.parametrize(
    "target",
    [models.unknown_count(0.4, 12), models.spike_and_slab(0.3, 5), models.hidden_states(0.6, 10)],
    ids=["unknown count", "spike and slab", "hidden states"],
)
def test_chains_mix_over_discrete_latents(target):
    posterior, error = fitted(target)
    assert posterior.reliable
    assert error < 0.15


def test_counts_too_wide_to_sum_out_move_in_all_rows_at_once():
    y, sizes = np.random.default_rng(0).poisson(8, 300), np.arange(100)

    def model(latent, batch):
        return Poisson((1.0 + latent.local("n", Categorical(torch.ones(100)))) / 2)

    with scope(torch.float64):
        wrapped = bbvi.fit(model, {"y": y[:2]}, observed="y", max_steps=1).model
        data = Dataset(Table({"y": y.astype(float)}), wrapped)
        nothing = Gaussian.diagonal(torch.zeros(0), torch.ones(0), Structure(0, []))
        uniform = Family(nothing, {"n": torch.zeros(300, 100)})
        found = Examiner(Target(Joint(wrapped, data), data, []), uniform, 0, smooth=True).diagnose(
            correct=True
        )
    table = stats.poisson.pmf(y[:, None], (1 + sizes) / 2)
    assert found.reliable
    means = found.pool.draws["n"].double().mean(0)
    np.testing.assert_allclose(means, table @ sizes / table.sum(1), atol=1.0)  # the sds are about 6


def test_a_discrete_latent_that_q_fits_exactly():
    def model(latent, batch):
        latent("z", Binomial(8, 0.4))

    posterior = bbvi.fit(model, {"y": [1.0]})
    assert posterior.reliable
    assert posterior.mean["z"].item() == pytest.approx(3.2, abs=0.12)


def test_a_heavy_tail_marks_only_its_own_mean_and_sd(tmp_path):
    def model(latent, batch):
        latent("scale", HalfCauchy(1.0))
        return Normal(latent("mu", Normal(0.0, 1.0)), 1.0)

    posterior = bbvi.fit(model, {"y": [0.5]}, observed="y", output_dir=tmp_path / "run")
    table = posterior.summary().set_index("parameter")
    assert posterior.reliable
    assert list(table.columns[5:]) == CHECKS
    assert table.loc["scale", "q50"] == pytest.approx(1, abs=0.15)
    assert table["reliable"].all()
    assert table["heavy_tail"].to_dict() == {"scale": 1, "mu": 0}
    assert table.loc["mu"].dtype == float
    pd.testing.assert_frame_equal(bbvi.load(tmp_path / "run", model=model).summary(), posterior.summary())


def test_each_parameter_has_the_chains_figures_after_loading(tmp_path):
    target = densities.banana(0.7, 2)
    posterior = target.fit(output_dir=tmp_path / "run")
    table = bbvi.load(tmp_path / "run", model=target.fit.args[0]).summary()
    assert table["ess"].min() == round(posterior.metrics["effective_draws"])
    assert table["r_hat"].between(1, 1.03).all()


def test_closed_forms_give_their_verdict_to_every_parameter():
    x = np.random.default_rng(0).normal(size=(200, 2)) + 10 * (np.arange(200) % 2)[:, None]
    judged, unjudged = (
        bbvi.fit(bbvi.models.GaussianMixture(2), x, inference=name).summary() for name in ("cavi", "em")
    )
    assert judged["reliable"].all()
    assert (judged["ess"] == 2000).all()
    assert unjudged[["ess", "r_hat", "reliable"]].isna().all(axis=None)


def test_an_exact_fit_has_no_noise_and_is_reliable():
    posterior = bbvi.fit_density(lambda z: -0.5 * z.square().sum(), 3)
    assert posterior.elbo == pytest.approx(1.5 * math.log(2 * math.pi), abs=1e-9)
    assert (posterior.khat, posterior.reliable, posterior.advice) == (0, True, [])
    assert len(posterior.sample(20_000)["z"].unique(dim=0)) > 19_990


def test_a_capped_run_is_not_converged():
    posterior = bbvi.fit_density(lambda z: (5 * z - z.exp()).sum(), 2, max_steps=1)
    assert not posterior.converged
    assert "max_steps" in posterior.advice[0]


@pytest.mark.parametrize("unit", [30.0, 1e6])
def test_a_start_at_or_near_overflow_still_gives_the_exact_posterior(unit):
    x = np.linspace(-3, 3, 100)
    y = np.random.default_rng(0).poisson(np.exp(x))

    def model(latent, batch):
        return Poisson((latent("slope", HalfNormal(1.0)) * batch["x"]).exp())

    posterior = bbvi.fit(model, {"x": unit * x, "y": y}, observed="y")
    grid = np.linspace(0.5, 1.5, 2001)
    log_density = stats.poisson.logpmf(y, np.exp(grid[:, None] * x)).sum(1) - (grid / unit) ** 2 / 2
    weights = np.exp(log_density - log_density.max())
    mean = np.average(grid, weights=weights)
    sd = np.average((grid - mean) ** 2, weights=weights) ** 0.5
    draws = unit * posterior.sample(4000, seed=0)["slope"]
    assert posterior.reliable
    assert draws.mean() == pytest.approx(mean, abs=0.1 * sd)
    assert draws.std() == pytest.approx(sd, rel=0.1)


def test_weights_that_are_even_by_rounding_are_not_trusted():
    posterior = bbvi.fit_density(lambda z: -(z - 5).square().sum() - 1e30, 1)
    assert not posterior.reliable
    assert "rounding hides" in " ".join(posterior.advice)


def test_chains_that_are_on_course_finish_past_their_budget(monkeypatch):
    def reliable_fits():
        fits = (
            bbvi.fit_density(lambda z: -(z[0] ** 2 + (z[1] - z[0] ** 2) ** 2) / 2, 2, seed=k)
            for k in range(3)
        )
        return sum(fit.reliable for fit in fits)

    monkeypatch.setattr(limits, "LEAST_ESS", 2000)
    monkeypatch.setattr(limits, "BUDGET", 0.3)
    with_overtime = reliable_fits()
    monkeypatch.setattr(limits, "OVERTIME", 1.0)
    assert with_overtime > reliable_fits()
