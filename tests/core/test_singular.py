"""A finite density has a finite and right gradient, whatever singular values it passes through."""

import numpy as np
import pytest
import torch
from torch import distributions as dist
from torch.distributions import LogNormal, Normal

import bbvi
from bbvi.core.singular import detour
from bbvi.core.sites import trace
from bbvi.core.watch import Watch
from bbvi.data.dataset import Batch

pytestmark = pytest.mark.usefixtures("in_float64")

DOSES = [0.0, 0.5, 2.0]
# Each takes a dose and two positive numbers, and does not depend on them where the dose is zero.
CURVES = {
    "power": lambda x, a, b: 1 / (1 + (x / a) ** b),
    "power of infinity": lambda x, a, b: 1 / (1 + (a / x) ** b),
    "through a logarithm": lambda x, a, b: torch.sigmoid(b * (x.log() - a.log())),
    "root": lambda x, a, b: b * (-(x / a).sqrt()).exp() - b,
    "distance": lambda x, a, b: ((x * a) ** 2 + (x * b).square()) ** 0.5,
    "hypot": lambda x, a, b: torch.hypot(x * a, x * b),
    "arccos": lambda x, a, b: torch.arccos(1 - x * a * b),
    "unused logarithm": lambda x, a, b: torch.where(x > 0, b * (a * x).log(), 0.0),
    "unused quotient": lambda x, a, b: (a * b / x).masked_fill(x == 0, 1.0),
    "unused product": lambda x, a, b: (torch.stack([x / x, x], -1) @ torch.stack([a, b * a])).nan_to_num(),
    "xlogy": lambda x, a, b: torch.special.xlogy(b * x, a * x),
}


@pytest.mark.parametrize("name", CURVES)
def test_a_singular_row_adds_nothing_to_the_gradient_or_the_hessian(name):
    doses, point = torch.tensor(DOSES), torch.tensor([0.9, 0.7], requires_grad=True)

    def derivatives(x, needed):
        with detour(needed):
            total = torch.func.vmap(lambda p: (CURVES[name](x, *p) - 0.3).square().sum())(point[None]).sum()
        (gradient,) = torch.autograd.grad(total, point, create_graph=True)
        return gradient, *(torch.autograd.grad(part, point, retain_graph=True)[0] for part in gradient)

    with Watch() as watch:
        CURVES[name](doses, *point)
    assert watch.singular
    assert not derivatives(doses, False)[0].isfinite().all()
    torch.testing.assert_close(derivatives(doses, True), derivatives(doses[1:], False))


@pytest.mark.parametrize(
    ("curve", "singular"),
    [
        (lambda x, a: torch.where(x > a, (x - a).sqrt(), 0.0), True),
        (lambda x, a: ((x - a).relu() / a) ** a, True),
        (lambda x, a: torch.where(x > a, (x - a) ** 2, a.exp()), False),
        (lambda x, a: (x * a).clamp(min=1e-9).log() + (x / a) ** a, False),
    ],
)
def test_a_singularity_away_from_the_start_is_foreseen_and_other_models_pay_nothing(curve, singular):
    with Watch() as watch:
        curve(torch.tensor([1.0, 2.0]), torch.tensor(0.5, requires_grad=True))
    assert watch.singular == singular


@pytest.mark.parametrize("prior", [dist.Beta(2.0, 2.0), dist.Uniform(0.0, 1.0), dist.LKJCholesky(2)])
def test_the_root_of_a_bounded_latent_costs_nothing(prior):
    def model(latent, batch):
        share = latent("share", prior).mean()
        return Normal(torch.where(batch["y"] > 0, share, 0.0), (1 - share**2).sqrt())

    batch = Batch({"y": torch.ones(2)}, {}, slice(0, 2))
    assert not trace(model, "y", batch, {}, recentre=True).watch.singular


def hill(power):
    def model(latent, batch):
        half, slope = latent("half", LogNormal(0.0, 2.0)), latent("slope", LogNormal(-0.5, 0.5))
        return Normal(10 / (1 + power(batch["x"] / half, slope)), 0.4)

    return model


X = np.repeat([0.3, 1, 3, 10, 0, 30], 4)
DATA = {"x": X, "y": 10 / (1 + (X / 3) ** 0.8) + np.random.default_rng(0).normal(0, 0.4, 24)}


def test_a_zero_dose_gives_the_posterior_that_quadrature_gives():
    half, slope = torch.meshgrid(torch.linspace(0, 2, 200), torch.linspace(-1, 0.6, 200), indexing="ij")
    mean = 10 / (1 + (torch.tensor(X) / half.exp()[..., None]) ** slope.exp()[..., None])
    density = Normal(mean, 0.4).log_prob(torch.tensor(DATA["y"])).sum(-1)
    density += Normal(0.0, 2.0).log_prob(half) + Normal(-0.5, 0.5).log_prob(slope)
    posterior = bbvi.fit(hill(torch.pow), DATA, observed="y")
    assert posterior.reliable
    expected = density.flatten().softmax(0) @ half.exp().flatten()
    assert posterior.mean["half"].item() == pytest.approx(expected.item(), abs=0.02)


def test_a_gradient_that_stays_nan_has_its_operation_and_row_named():
    with pytest.raises(bbvi.InputError, match=r"gradient of sqrt is not in row 17\."):
        bbvi.fit(hill(lambda base, slope: slope * base.sqrt_()), DATA, observed="y")


def test_a_state_that_cannot_be_reached_leaves_the_gradient_finite():
    def model(latent, batch):
        weights = torch.stack([torch.ones(()), torch.zeros(())]) * latent("unused", dist.HalfNormal(1.0))
        terms = Normal(latent("z", Normal(0.0, 1.0)), 1.0).log_prob(batch["y"])[:, None]
        latent.local_factor("y", (terms + (weights / weights.sum()).log()).logsumexp(1))

    assert bbvi.fit(model, {"y": [1.0, 2.0, 3.0]}).mean["z"].item() == pytest.approx(1.5, abs=0.03)
