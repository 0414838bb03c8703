"""An encoder's bounds and gradients, against exact answers."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import (
    Bernoulli,
    Categorical,
    Independent,
    LogNormal,
    Normal,
    TransformedDistribution,
    kl_divergence,
)

from bbvi import objectives
from bbvi.core.joint import Joint
from bbvi.core.sites import Site
from bbvi.data.dataset import Dataset
from bbvi.families.encoder import Encoder, Inputs
from bbvi.families.guide import Guide
from bbvi.families.heads import HEADS
from bbvi.networks.layers import downward, upward
from bbvi.networks.products import Dense, quick_products
from bbvi.objectives import ELBO, Renyi
from bbvi.objectives.evaluator import Evaluator
from bbvi.objectives.gradients import surrogate
from bbvi.settings import Settings
from bbvi.torch_state import generator
from bbvi.training.own_copy import own_copy
from bbvi.updates.guard import Guard, adam
from bbvi.updates.schedule import Schedule

COPIES = 40_000


pytestmark = pytest.mark.usefixtures("in_float64")


def terms_of(function, y, summed=(), scored=()):
    """A function from each row's factors, and a number of draws, to the terms."""
    model, guide = own_copy(function, "y"), Guide(Settings())
    data = Dataset(model.prepare(model.read({"y": y})), model)
    joint = Joint(model, data.subset(data.random_rows(5, 0)), recentre=False)
    guide.encoder = Encoder(list(joint.sites.values()), Inputs(model, {"y": 0}, True), 1, "diagonal", None)
    evaluator = Evaluator(joint, guide, frozenset(summed), frozenset(scored), nested=True)
    return lambda factors, draws, seed=0: next(
        evaluator.given_globals(data.whole(), draws, generator(seed), factors=factors)
    )


def estimates(function, start, draws, objective, copies=COPIES, **kinds):
    """Independent gradients in q's parameters, one for each copy of a row with y = 1.5."""
    factors = start.expand(copies, *start.shape).clone().requires_grad_()
    terms = terms_of(function, torch.full((copies,), 1.5), **kinds)({"z": factors}, draws)
    return torch.autograd.grad(copies * surrogate(objective, terms), factors)[0]


def assert_mean(found, exact):
    error = found.std(0) / math.sqrt(len(found))
    assert ((found.mean(0) - exact).abs() < 4 * error).all()
    assert exact.abs().max() > 12 * error.max()  # so that a wrong estimator would show


def own_elbo(terms):
    return terms.log_ratios.mean()


def own_kl_elbo(terms):
    return (terms.log_likelihood - terms.kl["z"].sum(2)).mean()


OBJECTIVES = {  # and what each is of a row's log ratios
    "elbo": (ELBO(), objectives.elbo),
    "iwae": (Renyi(0.0), objectives.iwae),
    "renyi": (Renyi(0.5), lambda ratios: 2 * (ratios / 2).exp().mean(0).log()),
    "own": (own_elbo, objectives.elbo),
    "own, from the KL": (own_kl_elbo, objectives.elbo),
}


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
@pytest.mark.parametrize("kind", OBJECTIVES)
def test_gradients_of_a_continuous_local_are_unbiased(kind, scored):
    start, (objective, reduce) = torch.tensor([0.1, -0.4]), OBJECTIVES[kind]
    assert_mean(
        estimates(gaussian, start, 3, objective, scored=scored), exact_gaussian_gradient(start, 3, reduce)
    )


@pytest.mark.parametrize("kind", OBJECTIVES)
def test_gradients_of_discrete_locals_are_unbiased(kind):
    start, (objective, reduce) = torch.tensor([[0.0, 0.8], [0.9, -0.9]]), OBJECTIVES[kind]
    assert_mean(estimates(bits, start, 3, objective, scored=["z"]), exact_bits_gradient(start, 3, reduce))


def test_a_nonlinear_objective_of_ones_own_has_an_unbiased_score_gradient():
    def own_iwae(terms):
        return objectives.iwae(terms.log_ratios).mean()

    start, terms = (
        torch.tensor([[0.0, 0.8], [0.9, -0.9]]),
        terms_of(bits, torch.full((4,), 1.5), scored=["z"]),
    )
    factors = start.expand(4, -1, -1).clone().requires_grad_()
    slopes = [
        torch.autograd.grad(surrogate(own_iwae, terms({"z": factors}, 3, k)), factors)[0] for k in range(600)
    ]
    assert_mean(torch.stack(slopes).sum(1), exact_bits_gradient(start, 3, objectives.iwae))


@pytest.mark.parametrize("objective", [ELBO(), Renyi(0.0), Renyi(0.5)])
def test_path_derivatives_vanish_at_the_posterior(objective):
    def no_exact_kl(latent, batch):
        return Normal(latent.local("z", TransformedDistribution(Normal(0.0, 1.0), [])), 0.7)

    variance = 1 / (1 + 1 / 0.49)
    start = torch.tensor([variance * 1.5 / 0.49, math.log(variance) / 2])
    assert estimates(no_exact_kl, start, 2, objective).abs().max() < 1e-12


def test_dreg_leaves_the_models_gradient_that_of_the_bound():
    shift = torch.zeros((), requires_grad=True)
    terms = terms_of(
        lambda latent, _: Normal(latent.local("z", Normal(shift, 1.0)) + shift, 0.7), torch.ones(9)
    )
    found = [
        torch.autograd.grad(objective(terms({"z": torch.zeros(9, 2, requires_grad=True)}, 4)), shift)[0]
        for objective in (Renyi(0.0), lambda terms: objectives.iwae(terms.log_ratios).mean())
    ]
    torch.testing.assert_close(*found)


def test_the_bounds_rise_to_the_evidence_with_more_draws_and_a_lower_alpha():
    terms, factors = terms_of(gaussian, torch.full((4000,), 1.5)), {"z": torch.zeros(4000, 2)}
    bounds = [Renyi(0.0)(terms(factors, k, k)) for k in (1, 3, 10, 200)]
    exact = Normal(0.0, math.sqrt(1.49)).log_prob(torch.tensor(1.5))
    assert bounds == sorted(bounds)
    assert bounds[0] < exact - 1
    assert bounds[-1].item() == pytest.approx(exact.item(), abs=0.015)
    by_alpha = [Renyi(alpha)(terms(factors, 10)) for alpha in (2, 1, 0.5, 0)]
    assert by_alpha == sorted(by_alpha)


@given(st.integers(1, 4), st.integers(1, 3), st.integers(0, 99))
def test_the_exact_kl_follows_a_prior_that_depends_on_another_local(rows, draws, seed):
    def chained(latent, batch):
        scale = latent.local("scale", LogNormal(0.0, 1.0))
        z = latent.local("z", Independent(Normal(torch.zeros(3), scale[:, None]), 1))
        return Normal(
            z.sum(1) + latent.local("k", Categorical(logits=torch.outer(scale.log(), torch.arange(3.0)))), 1.0
        )

    random = generator(seed)
    terms = terms_of(chained, torch.zeros(rows))
    factors = {
        k: torch.randn(rows, *shape, generator=random)
        for k, shape in (("scale", [2]), ("z", [3, 2]), ("k", [3]))
    }
    ratios = terms(factors, draws, seed)
    scale = ratios.values["scale"].view(draws, rows, 1)
    q = Normal(factors["z"][..., 0], factors["z"][..., 1].exp())
    torch.testing.assert_close(ratios.kl["z"], kl_divergence(q, Normal(0.0, scale)))
    labels = (
        Categorical(logits=factors["k"].expand(draws, -1, -1)),
        Categorical(logits=scale.log() * torch.arange(3.0)),
    )
    torch.testing.assert_close(ratios.kl["k"][..., 0], kl_divergence(*labels))


def test_summed_locals_give_the_marginal_likelihood():
    terms = terms_of(bits, y := torch.tensor([0.2, 1.5, 3.0]), summed=["z"])
    log_ratios = terms({"z": torch.zeros(3, 2, 2)}, 1).log_ratios
    densities = Normal(torch.arange(4.0), 0.7).log_prob(y[:, None]).exp()
    torch.testing.assert_close(log_ratios[0], (densities @ torch.tensor([0.28, 0.12, 0.42, 0.18])).log())


@pytest.mark.parametrize("name", HEADS)
def test_each_head_knows_the_density_of_its_draws(name):
    head, random = HEADS[name](Site("z", True, torch.Size([3]))), generator(0)
    for parameter in head.parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=random)
    factors, noise = (
        0.5 * torch.randn(1, 3, head.width, generator=random),
        torch.randn(1, 1, 3, generator=random),
    )
    jacobian = torch.autograd.functional.jacobian(lambda e: head.draw(factors, e).inputs["z"], noise).view(
        3, 3
    )
    draw = head.draw(factors, noise)
    torch.testing.assert_close(
        draw.log_q[0, 0], Normal(0.0, 1.0).log_prob(noise).sum() - jacobian.slogdet()[1]
    )
    if name != "flow":
        torch.testing.assert_close(head.log_prob(factors, draw.inputs["z"]), draw.log_q)
        torch.testing.assert_close(draw.q.log_prob(draw.inputs["z"]).sum(), draw.log_q.sum())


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
    pixels = upward([2], image, interleaved=False)(torch.zeros(1, 2))
    assert pixels.shape == (1, math.prod(image))
    assert downward(image, [5])(pixels).shape == (1, 5)


@given(st.integers(1, 3000))
def test_the_schedule_fits_any_horizon(horizon):
    rates = [Schedule(horizon).rate(step) for step in range(horizon)]
    assert 0 < min(rates) <= max(rates) <= 1
    assert rates[-1] <= 1.25 / horizon


def test_a_step_skips_nan_and_cuts_a_wild_gradient():
    weight = torch.zeros(2, requires_grad=True)
    guard, optimizer = Guard(), adam({weight: 0.1}, fused=True)
    for slope in (1.0, math.nan, -1e9):
        weight.grad = torch.full((2,), slope)
        guard([weight.grad], optimizer)
        optimizer.step()
    assert guard.skipped == 1
    torch.testing.assert_close(optimizer.state[weight]["exp_avg"], torch.full((2,), 0.09 - 0.2))
