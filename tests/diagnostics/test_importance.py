"""The weights, and what is worked out from them."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from bbvi.core.approximation import Pool
from bbvi.core.joint import Joint
from bbvi.core.target import Target
from bbvi.data.dataset import Dataset
from bbvi.data.table import Table
from bbvi.diagnostics.importance import bridge, unseen_variance, weigh
from bbvi.diagnostics.psis import khat_limit, smoothed_weights
from bbvi.families.family import Family
from bbvi.families.gaussian import Gaussian, Structure
from bbvi.models.custom.density import Density
from bbvi.torch_state import generator, scope

RANDOM = np.random.default_rng


@pytest.mark.parametrize("shape", [0.2, 0.5, 0.9])
def test_khat_recovers_a_pareto_tail(shape):
    levels = (torch.arange(20_000, dtype=torch.float64) + 0.5) / 20_000
    assert smoothed_weights(-shape * levels.log())[1] == pytest.approx(shape, abs=0.03)


@pytest.mark.parametrize("spread", [300.0, 1e4, 1e8])
def test_weights_that_underflow_have_a_high_khat(spread):
    weights, khat = smoothed_weights(torch.tensor(spread * RANDOM(0).normal(size=1024)))
    assert khat > 1
    assert weights.max() > 0.9


def test_fewer_draws_need_a_lower_khat():
    assert [khat_limit(draws) for draws in (100, 1000, 10_000)] == pytest.approx([0.5, 2 / 3, 0.7])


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
