"""The weights, the chains and the verdicts."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import bbvi
from bbvi.core.approximation import Pool
from bbvi.core.joint import Joint
from bbvi.core.target import Target
from bbvi.data.dataset import Dataset
from bbvi.data.table import Table
from bbvi.diagnostics.importance import bridge, unseen_variance, weigh
from bbvi.diagnostics.psis import smoothed_weights
from bbvi.families.family import Family
from bbvi.families.gaussian import Gaussian, Structure
from bbvi.models.custom.density import Density
from bbvi.torch_state import generator, scope

RANDOM = np.random.default_rng


@pytest.mark.parametrize("shape", [0.2, 0.5, 0.9])
def test_khat_recovers_a_pareto_tail(shape):
    levels = (torch.arange(20_000, dtype=torch.float64) + 0.5) / 20_000
    assert smoothed_weights(-shape * levels.log())[1] == pytest.approx(shape, abs=0.03)


@given(
    spread=st.sampled_from([0.0, 1e-12, 1.0, 1e4]), offset=st.floats(-1e6, 1e6), count=st.integers(16, 300)
)
def test_weights_are_always_a_distribution(spread, offset, count):
    weights, khat = smoothed_weights(torch.tensor(offset + spread * RANDOM(count).normal(size=count)))
    assert weights.sum().item() == pytest.approx(1)
    assert weights.min() >= 0
    assert math.isfinite(khat)


@given(weights=st.lists(st.floats(0.01, 1), min_size=1, max_size=20), count=st.integers(1, 200))
def test_a_pool_repeats_each_draw_as_often_as_its_weight_demands(weights, count):
    shares = torch.tensor(weights, dtype=torch.float64) / sum(weights)
    picks = Pool({"z": torch.arange(len(weights))}, shares).sample(count, 0)["z"]
    assert (picks.bincount(minlength=len(weights)) - count * shares).abs().max() < 1 + 1e-6


def test_bridge_sampling_finds_a_known_normaliser():
    def log_ratio(z):  # e⁵ N(3, 1) against q = N(0, 1)
        return torch.tensor(5 + 3 * z - 4.5)

    assert bridge(
        log_ratio(RANDOM(0).normal(size=8000)), log_ratio(RANDOM(1).normal(3, size=4000))
    ) == pytest.approx(5, abs=0.1)


def banana(z, bend=0.7):
    return -0.5 * (z[0] ** 2 + (z[1] - bend * (z[0] ** 2 - 1)) ** 2)


def test_chains_correct_a_banana_that_an_explicit_gaussian_admits_to_missing():
    corrected = bbvi.fit_density(banana, 2)
    plain = bbvi.fit_density(lambda z: banana(z, 2.0), 2, family="full_rank")
    assert corrected.sample(4000)["z"].std(0).tolist() == pytest.approx([1, math.sqrt(1.98)], rel=0.1)
    assert corrected.log_evidence == pytest.approx(math.log(2 * math.pi), abs=0.05)
    assert (corrected.reliable, corrected.metrics["correction"]) == (True, "chains")
    assert not plain.reliable
    assert "family=auto" in plain.advice[0]


def test_a_flow_gets_closer_to_a_banana_than_a_gaussian_can():
    gaussian, flow = (
        bbvi.fit_density(banana, 2, family=name, draws=64).elbo for name in ("full_rank", "flow")
    )
    assert gaussian + 0.1 < math.log(2 * math.pi) - 0.05 < flow


def test_variance_beyond_qs_reach_is_measured():
    """For a posterior N(0, 4I) and q = N(0, I), that share has a closed form."""
    with scope(torch.float64):
        model = Density(lambda z: -z.square().sum() / 8 - 1.5 * math.log(8 * math.pi), 3)
        data = Dataset(Table({"row": np.zeros(1)}), model)
        target = Target(Joint(model, data), data, [])
        family = Family(Gaussian.diagonal(torch.zeros(3), torch.ones(3), Structure(3, [])), {})
        seen = replace(weigh(target, family, 1024, generator(0)), log_evidence=0.0)
        found = unseen_variance(target, family, seen, generator(1))
    assert found == pytest.approx(4 * stats.chi2(5).sf(seen.noise.square().sum(1).max() / 4), rel=0.02)


def test_an_exact_fit_has_no_noise_and_is_reliable():
    posterior = bbvi.fit_density(lambda z: -0.5 * z.square().sum(), 3)
    assert posterior.elbo == pytest.approx(1.5 * math.log(2 * math.pi), abs=1e-9)
    assert (posterior.khat, posterior.reliable, posterior.advice) == (0, True, [])
    assert len(posterior.sample(20_000)["z"].unique(dim=0)) > 19_990


def test_a_capped_run_is_not_converged():
    posterior = bbvi.fit_density(lambda z: (5 * z - z.exp()).sum(), 2, max_steps=1)
    assert not posterior.converged
    assert "max_steps" in posterior.advice[0]
