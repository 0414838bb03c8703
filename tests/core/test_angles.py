"""Mass on both sides of an angle's seam is found."""

import math

import numpy as np
import pytest
import torch
from torch.distributions import HalfNormal, Normal, Uniform, VonMises

import bbvi

pytestmark = pytest.mark.usefixtures("in_float64")

ANGLES = np.random.default_rng(0).vonmises(math.pi, 4, 30)
HOURS = np.arange(48.0)
CASES = {
    "uniform": (lambda: Uniform(-math.pi, math.pi), lambda z, x: VonMises(z, 4.0), ANGLES, -math.pi, math.pi),
    "von Mises": (lambda: VonMises(0.0, 0.5), lambda z, x: VonMises(z, 4.0), ANGLES, -math.pi, math.pi),
    "hour of a peak": (
        lambda: Uniform(0.0, 24.0),
        lambda z, x: Normal(((x - z) * math.pi / 12).cos(), 0.5),
        np.cos((HOURS - 0.1) * math.pi / 12),
        0,
        24,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_both_sides_of_the_seam_have_the_mass_that_quadrature_gives(name):
    prior, likelihood, y, low, high = CASES[name]
    x, grid = HOURS[: len(y)], torch.linspace(low, high, 4001)[:-1] + (high - low) / 8000
    density = prior().log_prob(grid) + likelihood(grid[:, None], torch.tensor(x)).log_prob(
        torch.tensor(y)
    ).sum(1)
    posterior = bbvi.fit(
        lambda latent, batch: likelihood(latent("z", prior()), batch["x"]), {"x": x, "y": y}, observed="y"
    )
    draws = posterior.sample(4000, seed=0)["z"]
    assert low <= draws.min() < draws.max() <= high
    assert (draws < (low + high) / 2).double().mean().item() == pytest.approx(
        density.softmax(0)[:2000].sum().item(), abs=0.04
    )
    assert posterior.log_evidence == pytest.approx(
        density.logsumexp(0).item() + math.log((high - low) / 4000), abs=0.03
    )
    assert posterior.reliable


def test_each_element_of_a_vector_gets_its_own_seam():
    def model(latent, batch):
        z = latent("z", Uniform(torch.zeros(2), 2 * math.pi))
        return Normal(latent("size", HalfNormal(2.0)) * (batch["x"][:, None] - z).cos(), 0.5)

    y = np.cos(HOURS[:, None] - [0.0, math.pi])
    draws = bbvi.fit(model, {"x": HOURS, "y": y}, observed="y").sample(4000, seed=0)["z"]
    assert (draws < math.pi).double().mean(0).tolist() == pytest.approx([0.5, 0.5], abs=0.05)
