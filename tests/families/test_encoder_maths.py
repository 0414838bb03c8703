"""An encoder's bounds and gradients, against exact answers."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Bernoulli, Categorical, Independent, LogNormal, Normal, kl_divergence

from bbvi import objectives
from bbvi.amortized import gradients
from bbvi.amortized.ascent import Ascent
from bbvi.amortized.ratios import RowTerms
from bbvi.amortized.schedule import Schedule
from bbvi.core.joint import Joint
from bbvi.data.dataset import Dataset
from bbvi.families.encoder_globals import Globals
from bbvi.networks.layers import downward, upward
from bbvi.networks.products import Dense, quick_products
from bbvi.torch_state import generator
from bbvi.training.own_copy import own_copy

COPIES = 40_000


pytestmark = pytest.mark.usefixtures("in_float64")


def terms_of(function, y, **kinds):
    model = own_copy(function, "y")
    model.adopt(model.learn(table := model.read({"y": y})))
    data = Dataset(table, model)
    sites = Joint(model, data.subset(data.random_rows(5, 0)), recentre=False).sites
    return RowTerms(model, sites, **kinds), data.whole()


def estimates(function, start, draws, surrogate, **kinds):
    """Independent gradients in q's parameters, one for each copy of a row with y = 1.5."""
    analytic = kinds.pop("analytic", False)
    terms, batch = terms_of(function, torch.full((COPIES,), 1.5), **kinds)
    factors = start.expand(COPIES, *start.shape).clone().requires_grad_()
    ratios = terms(batch, {"z": factors}, draws, generator(0), analytic=analytic)
    return torch.autograd.grad(surrogate(ratios)[1].sum(), factors)[0]


def assert_mean(found, exact):
    error = found.std(0) / math.sqrt(len(found))
    assert ((found.mean(0) - exact).abs() < 4 * error).all()
    assert exact.abs().max() > 12 * error.max()  # so that a wrong estimator would show


def elbo(ratios):
    return gradients.weighted_elbo(ratios, {})


def gaussian(latent, batch):
    return Normal(latent.local("z", Normal(0.0, 1.0)), 0.7)


def bits(latent, batch):
    z = latent.local("z", Independent(Bernoulli(torch.tensor([0.3, 0.6])), 1))
    return Normal(z[:, 0] + 2 * z[:, 1], 0.7)


def exact_gaussian_gradient(start, draws, reduce):
    """By Gauss-Hermite quadrature over all the draws."""
    from numpy.polynomial.hermite_e import hermegauss

    nodes, weights = map(torch.tensor, hermegauss(60))
    grid = torch.cartesian_prod(*[torch.arange(60)] * draws).T
    free = start.clone().requires_grad_()
    q = Normal(free[0], free[1].exp())
    z = q.loc + q.scale * nodes[grid]
    log_ratios = Normal(0.0, 1.0).log_prob(z) + Normal(z, 0.7).log_prob(torch.tensor(1.5)) - q.log_prob(z)
    return torch.autograd.grad(reduce(log_ratios) @ (weights / weights.sum())[grid].prod(0), free)[0]


def exact_bits_gradient(start, draws, reduce):
    free = start.clone().requires_grad_()
    z = torch.tensor(list(itertools.product([0, 1], repeat=2)))
    log_q = Categorical(logits=free).log_prob(z).sum(1)
    log_p = Bernoulli(torch.tensor([0.3, 0.6])).log_prob(z.double()).sum(1)
    log_p = log_p + Normal((z[:, 0] + 2 * z[:, 1]).double(), 0.7).log_prob(torch.tensor(1.5))
    grid = torch.cartesian_prod(*[torch.arange(4)] * draws).T
    return torch.autograd.grad(reduce((log_p - log_q)[grid]) @ log_q[grid].sum(0).exp(), free)[0]


@pytest.mark.parametrize("scored", [[], ["z"]])
@pytest.mark.parametrize("kind", ["sampled", "analytic", "iwae"])
def test_gradients_of_a_continuous_local_are_unbiased(kind, scored):
    start = torch.tensor([0.1, -0.4])
    surrogate, reduce = (
        (gradients.importance_weighted, objectives.iwae) if kind == "iwae" else (elbo, objectives.elbo)
    )
    found = estimates(gaussian, start, 3, surrogate, scored=scored, analytic=kind == "analytic")
    assert_mean(found, exact_gaussian_gradient(start, 3, reduce))


@pytest.mark.parametrize("kind", ["sampled", "analytic", "iwae"])
def test_gradients_of_discrete_locals_are_unbiased(kind):
    start = torch.tensor([[0.0, 0.8], [0.9, -0.9]])
    surrogate, reduce = (
        (gradients.importance_weighted, objectives.iwae) if kind == "iwae" else (elbo, objectives.elbo)
    )
    found = estimates(bits, start, 3, surrogate, scored=["z"], analytic=kind == "analytic")
    assert_mean(found, exact_bits_gradient(start, 3, reduce))


@pytest.mark.parametrize("surrogate", [elbo, gradients.importance_weighted])
def test_path_derivatives_vanish_at_the_posterior(surrogate):
    variance = 1 / (1 + 1 / 0.49)
    start = torch.tensor([variance * 1.5 / 0.49, math.log(variance) / 2])
    assert estimates(gaussian, start, 2, surrogate).abs().max() < 1e-12


def test_dreg_leaves_the_models_gradient_that_of_the_bound():
    shift = torch.zeros((), requires_grad=True)
    terms, batch = terms_of(
        lambda latent, _: Normal(latent.local("z", Normal(shift, 1.0)) + shift, 0.7), torch.ones(9)
    )
    found = []
    for reduce in (lambda r: gradients.importance_weighted(r)[1], lambda r: objectives.iwae(r.log_ratios)):
        ratios = terms(batch, {"z": torch.zeros(9, 2, requires_grad=True)}, 4, generator(0))
        found.append(torch.autograd.grad(reduce(ratios).sum(), shift)[0])
    torch.testing.assert_close(*found)


def test_the_iwae_bound_rises_to_the_evidence():
    terms, batch = terms_of(gaussian, torch.full((4000,), 1.5))
    factors = {"z": torch.zeros(4000, 2)}
    bounds = [
        objectives.iwae(terms(batch, factors, k, generator(k)).log_ratios).mean() for k in (1, 3, 10, 200)
    ]
    exact = Normal(0.0, math.sqrt(1.49)).log_prob(torch.tensor(1.5))
    assert bounds == sorted(bounds)
    assert bounds[0] < exact - 1
    assert bounds[-1].item() == pytest.approx(exact.item(), abs=0.015)


@given(st.integers(1, 4), st.integers(1, 3), st.integers(0, 99))
def test_the_exact_kl_follows_a_prior_that_depends_on_another_local(rows, draws, seed):
    def chained(latent, batch):
        scale = latent.local("scale", LogNormal(0.0, 1.0))
        z = latent.local("z", Independent(Normal(torch.zeros(3), scale[:, None]), 1))
        return Normal(
            z.sum(1) + latent.local("k", Categorical(logits=torch.outer(scale.log(), torch.arange(3.0)))), 1.0
        )

    random = generator(seed)
    terms, batch = terms_of(chained, torch.zeros(rows))
    factors = {
        k: torch.randn(rows, *shape, generator=random)
        for k, shape in (("scale", [2]), ("z", [3, 2]), ("k", [3]))
    }
    ratios = terms(batch, factors, draws, random, analytic=True)
    scale = ratios.values["scale"].view(draws, rows, 1)
    q = Normal(factors["z"][..., 0], factors["z"][..., 1].exp())
    torch.testing.assert_close(ratios.divergences["z"], kl_divergence(q, Normal(0.0, scale)))
    labels = (
        Categorical(logits=factors["k"].expand(draws, -1, -1)),
        Categorical(logits=scale.log() * torch.arange(3.0)),
    )
    torch.testing.assert_close(ratios.divergences["k"][..., 0], kl_divergence(*labels))


def test_summed_locals_give_the_marginal_likelihood():
    terms, batch = terms_of(bits, y := torch.tensor([0.2, 1.5, 3.0]), summed=["z"])
    log_ratios = terms(batch, {"z": torch.zeros(3, 2, 2)}, 1, generator(0)).log_ratios
    densities = Normal(torch.arange(4.0), 0.7).log_prob(y[:, None]).exp()
    torch.testing.assert_close(log_ratios[0], (densities @ torch.tensor([0.28, 0.12, 0.42, 0.18])).log())


def test_the_globals_density_is_that_of_their_draws():
    random, q = generator(0), Globals(3, dense=True)
    q.calibrate(torch.ones(3), torch.rand(3, 3, generator=random).tril() + torch.eye(3), 0.5)
    q.lower.data.normal_(generator=random)
    points, log_q = q(5, random)
    factor = q.frame @ (0.5 * (torch.eye(3) + q.lower.tril(-1) / 3))
    torch.testing.assert_close(
        log_q, torch.distributions.MultivariateNormal(q.origin, scale_tril=factor).log_prob(points)
    )


@pytest.mark.parametrize(("reduced", "tolerance"), [(False, 1e-4), (True, 0.05)])
def test_quick_products_match_torchs(reduced, tolerance):
    random, layer = generator(0), Dense(200, 170).float()
    x, upstream = (torch.randn(33, n, generator=random).float() for n in (200, 170))
    wanted = [x.requires_grad_(), *layer.parameters()]
    with quick_products(reduced=reduced):
        quick = layer(x)
    for found, plain in zip(
        *([y, *torch.autograd.grad(y, wanted, upstream)] for y in (quick, layer(x))), strict=True
    ):
        assert (found - plain).abs().max() < tolerance * plain.std()


@given(st.integers(1, 3), st.integers(1, 40), st.integers(1, 40))
def test_convolutions_take_and_give_any_size_of_image(channels, height, width):
    image = [channels, height, width]
    pixels = upward([2], image, channels_last=False)(torch.zeros(1, 2))
    assert pixels.shape == (1, math.prod(image))
    assert downward(image, [5])(pixels).shape == (1, 5)


@given(st.integers(1, 3000))
def test_the_schedule_fits_any_horizon(horizon):
    rates = [Schedule(horizon).rate(step) for step in range(horizon)]
    assert 0 < min(rates) <= max(rates) <= 1
    assert rates[-1] <= 1.25 / horizon


def test_a_step_skips_nan_and_cuts_a_wild_gradient():
    weight = torch.zeros(2, requires_grad=True)
    ascent = Ascent({weight: 0.1}, None)
    for slope in (1.0, math.nan, -1e9):
        ascent.step(slope * weight.sum(), 1.0, [])
    assert ascent.skipped == 1
    torch.testing.assert_close(ascent.optimizer.state[weight]["exp_avg"], torch.full((2,), 0.09 - 0.2))
