"""Predictive intervals against exact ones."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch.distributions import Bernoulli, Cauchy, Normal, Poisson

from bbvi.data.dataset import Batch
from bbvi.models.predictive import intervals, simulate
from bbvi.torch_state import generator, scope

BATCH = Batch({"x": torch.tensor([1.0, 2.0, 30.0], dtype=torch.float64)}, {}, slice(0, 3))
PRIOR = Normal(0.0, 1.0)


@pytest.fixture
def draws():
    with scope(torch.float64):
        yield {"b": torch.randn(8000, generator=generator(0))}


def branching(latent, batch):  # cannot be vmapped
    return Normal(float(latent("b", PRIOR)) * batch["x"], 1.0)


def with_local(latent, batch):
    return Normal(latent.local("z", Normal(latent("b", PRIOR) * batch["x"], 0.6)), 0.8)


@pytest.mark.parametrize(
    "model", [lambda latent, batch: Normal(latent("b", PRIOR) * batch["x"], 1.0), branching, with_local]
)
def test_the_interval_holds_both_noise_and_uncertainty(model, draws):
    found, sd = intervals(model, draws, BATCH), np.hypot(BATCH["x"].numpy(), 1)
    for name, share in {"q05": 0.05, "prediction": 0.5, "q95": 0.95}.items():
        np.testing.assert_allclose(found[name] / sd, stats.norm.ppf(share), atol=0.08)


def test_counts_get_whole_ends_and_flags_the_interval_of_their_probability(draws):
    counts = intervals(lambda latent, batch: Poisson(batch["x"]), draws, BATCH)
    np.testing.assert_allclose(counts["q95"], stats.poisson.ppf(0.95, BATCH["x"].numpy()), atol=1)
    assert (counts["q95"] % 1 == 0).all()
    flags = intervals(lambda latent, batch: Bernoulli(logits=latent("b", PRIOR)), draws, BATCH)
    np.testing.assert_allclose(flags["q95"], [stats.logistic.cdf(stats.norm.ppf(0.95))] * 3, atol=0.01)


def test_the_median_stands_in_for_a_mean_that_does_not_exist(draws):
    found = intervals(lambda latent, batch: Cauchy(batch["x"], 1.0), draws, BATCH)
    np.testing.assert_allclose(found["prediction"], BATCH["x"])


def test_replicates_have_independent_noise_in_each_row(draws):
    copies = simulate(lambda latent, batch: Normal(0.0, 1.0), draws, BATCH)["sample"]
    np.testing.assert_allclose(np.cov(copies.T), np.eye(3), atol=0.06)
