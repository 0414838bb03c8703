"""The ELBO, its gradients and the families, against exact answers."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributions import Bernoulli, MultivariateNormal, Normal, kl_divergence

from bbvi.core.joint import Joint
from bbvi.core.target import Request
from bbvi.data.dataset import Dataset
from bbvi.families.family import Family, Noise
from bbvi.families.gaussian import Gaussian, Structure
from bbvi.families.guide import REFINEMENTS
from bbvi.models.custom.model import Custom
from bbvi.objectives.estimator import estimator_for, log_ratios
from bbvi.settings import Settings
from bbvi.torch_state import generator
from bbvi.updates.natural import Natural
from bbvi.updates.stopping import stalled

X = np.random.default_rng(0).normal(size=(12, 3))
Y = X @ [1.0, -1.0, 0.5] + np.random.default_rng(1).normal(size=12)


pytestmark = pytest.mark.usefixtures("in_float64")


def estimator_of(function, data, **keywords):
    model = Custom(function, "y")
    table = model.read(data)
    model.adopt(model.learn(table))
    return estimator_for(
        Joint(model, Dataset(model.select(table, training=True), model)), Settings(**keywords)
    )


def regression(latent, batch):
    return Normal(batch["x"] @ latent("beta", Normal(torch.zeros(3), 1.0)), 1.0)


def exact_regression():
    x, y = torch.tensor(X), torch.tensor(Y)
    precision = torch.eye(3) + x.T @ x
    posterior = MultivariateNormal(torch.linalg.solve(precision, x.T @ y), precision_matrix=precision)
    return posterior, MultivariateNormal(torch.zeros(12), torch.eye(12) + x @ x.T).log_prob(y).item()


def random_gaussian(structure, seed):
    random = np.random.default_rng(seed)

    def near_identity(*shape):
        return torch.tensor(np.eye(shape[-1]) + 0.15 * random.normal(size=shape))

    tail = sum(count * width for count, width in structure.blocks)
    return Gaussian(
        torch.tensor(random.normal(size=structure.dense + tail)),
        near_identity(structure.dense, structure.dense),
        torch.tensor(random.normal(size=(tail, structure.dense))),
        [near_identity(count, width, width) for count, width in structure.blocks],
    )


def as_torch(gaussian):
    matrix = gaussian.widened(Structure(len(gaussian.loc), [])).scale
    return MultivariateNormal(gaussian.loc, (matrix @ matrix.T + (matrix @ matrix.T).T) / 2)


structures = st.builds(
    Structure,
    st.integers(0, 3),
    st.lists(st.tuples(st.integers(1, 3), st.integers(1, 3)), min_size=1, max_size=2),
)


@settings(max_examples=25)
@given(seed=st.integers(0, 1000), batch_size=st.sampled_from([None, 1, 5]))
def test_evidence_is_the_elbo_plus_the_kl_for_any_q(seed, batch_size):
    posterior, evidence = exact_regression()
    family = Family(random_gaussian(Structure(3, []), seed), {})
    estimator = estimator_of(regression, {"x": X, "y": Y}, batch_size=batch_size)
    elbo = estimator(family, family.fixed_noise(16, generator(seed))).elbo
    assert elbo + kl_divergence(as_torch(family.frame), posterior).item() == pytest.approx(evidence, abs=1e-9)


@pytest.mark.parametrize(("name", "tolerance"), [("reparam", 1e-9), ("score", 0.3)])
def test_the_gradient_matches_the_one_derived_by_hand(name, tolerance):
    """For a posterior N(μ, Λ⁻¹), ∂ELBO/∂m = Λ(μ − m) and ∂ELBO/∂L = L⁻ᵀ − ΛL."""
    posterior, _ = exact_regression()
    loc, scale = (posterior.mean + 0.3).requires_grad_(), (0.4 * torch.eye(3)).requires_grad_()
    family = Family(Gaussian(loc, scale, torch.zeros(0, 3), []), {})
    estimator = estimator_of(regression, {"x": X, "y": Y}, estimator=name)
    estimator(family, family.fixed_noise(40_000, generator(0))).surrogate(family).backward()
    precision = posterior.precision_matrix
    torch.testing.assert_close(loc.grad, precision @ (posterior.mean - loc), atol=tolerance, rtol=0)
    torch.testing.assert_close(scale.grad, scale.inverse().T - precision @ scale, atol=tolerance, rtol=0)


def switches(latent, batch):
    shift = latent("shift", Bernoulli(0.3))
    return Normal(2 * latent.local("on", Bernoulli(0.4)) + shift, 1.0)


def enumerated_elbo(logits, y):
    total = 0.0
    for shift, *on in itertools.product([0, 1], repeat=1 + len(y)):
        log_q = logits["shift"].log_softmax(-1)[shift] + logits["on"].log_softmax(-1)[range(len(y)), on].sum()
        on = torch.tensor(on).double()
        log_p = (
            math.log([0.7, 0.3][shift])
            + (Bernoulli(0.4).log_prob(on) + Normal(2 * on + shift, 1.0).log_prob(y)).sum()
        )
        total = total + log_q.exp() * (log_p - log_q)
    return total


def discrete_family(logits):
    return Family(Gaussian.diagonal(torch.zeros(0), torch.zeros(0), Structure(0, [])), logits)


def test_the_score_gradient_of_discrete_factors_matches_enumeration():
    y, random = torch.tensor([0.1, 2.5, 1.0]), generator(0)
    logits = {"shift": torch.randn(2, generator=random), "on": torch.randn(3, 2, generator=random)}
    exact = torch.func.grad(enumerated_elbo)(logits, y)
    family = discrete_family(logits)
    estimate = estimator_of(switches, {"y": y}, estimator="score")(family, family.noise(200_000, random))
    assert estimate.elbo == pytest.approx(enumerated_elbo(logits, y).item(), abs=0.03)
    torch.testing.assert_close(estimate.logit_gradients, exact, atol=0.015, rtol=0)


def test_a_locals_gradient_is_no_noisier_among_many_rows():
    def variance(rows):
        family = discrete_family({"shift": torch.tensor([9.0, -9.0]), "on": torch.zeros(rows, 2)})
        estimator = estimator_of(switches, {"y": np.full(rows, 2.0)}, estimator="score")
        estimates = [estimator(family, family.noise(16, generator(seed))) for seed in range(40)]
        return torch.stack([estimate.logit_gradients["on"] for estimate in estimates]).var(0).mean()

    assert variance(400) < 2 * variance(4)


def test_small_discrete_locals_are_summed_exactly():
    y, family = torch.tensor([0.1, 2.5, 1.0]), discrete_family({"shift": torch.tensor([-50.0, 50.0])})
    target = estimator_of(switches, {"y": y}).target
    found = log_ratios(target, family, family.noise(2, generator(0)), Request()).elbo
    rows = 0.6 * Normal(1.0, 1.0).log_prob(y).exp() + 0.4 * Normal(3.0, 1.0).log_prob(y).exp()
    assert found == pytest.approx(math.log(0.3) + rows.log().sum().item(), abs=1e-12)


@given(structure=structures, seed=st.integers(0, 1000))
def test_a_structured_gaussian_equals_its_dense_matrix(structure, seed):
    outer, inner = random_gaussian(structure, seed), random_gaussian(structure, seed + 1)
    matrix, vectors = (
        outer.widened(Structure(len(outer.loc), [])).scale,
        torch.randn(4, len(outer.loc), generator=generator(seed)),
    )
    torch.testing.assert_close(outer.whiten(vectors), vectors @ matrix)
    torch.testing.assert_close(
        outer.after(inner).transport(vectors)[0], outer.transport(inner.transport(vectors)[0])[0]
    )
    chosen = torch.arange(len(outer.loc)) % 2 == 1
    covariance, reset = as_torch(outer).covariance_matrix, as_torch(outer.reset(chosen)).covariance_matrix
    head = (~chosen).nonzero()[:, 0][: (structure.dense + 1) // 2]
    torch.testing.assert_close(reset[chosen], torch.eye(len(chosen))[chosen])
    torch.testing.assert_close(reset[head][:, head], covariance[head][:, head])


@pytest.mark.parametrize("name", [None, *REFINEMENTS])
def test_each_family_knows_the_density_of_its_draws(name):
    family = Family(random_gaussian(Structure(2, [(2, 1), (1, 2)]), 0), {})
    if name:
        family = Family(
            REFINEMENTS[name](
                family.frame, Settings(family="low_rank", rank=2) if name == "low_rank" else Settings()
            ),
            {},
        )
        for parameter in family.continuous.parameters():
            parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator(1))
    noise = torch.randn(6, generator=generator(2))
    jacobian = torch.autograd.functional.jacobian(lambda x: family.continuous.transport(x[None])[0][0], noise)
    log_q = family.draw(Noise(noise[None], {})).log_q[0]
    torch.testing.assert_close(log_q, Normal(0.0, 1.0).log_prob(noise).sum() - jacobian.slogdet()[1])
    if name != "flow":
        torch.testing.assert_close(
            family.continuous.score(noise[None])[0], -torch.linalg.solve(jacobian.T, noise)
        )


def test_one_natural_step_is_exact_for_a_gaussian_posterior():
    posterior, evidence = exact_regression()
    family = Family(random_gaussian(Structure(3, []), 5), {})
    update = Natural(
        estimator_of(regression, {"x": X, "y": Y}), family, family.fixed_noise(12, generator(0)), 1e-9
    )
    assert update.step().elbo == pytest.approx(evidence, abs=1e-9)
    assert update.converged
    torch.testing.assert_close(as_torch(update.family.frame).covariance_matrix, posterior.covariance_matrix)


@given(offset=st.floats(-1e6, 1e6))
def test_stopping_rules_ignore_an_added_constant(offset):
    assert stalled([offset + 1e-3 * step for step in range(9)], 0.01)
    assert not stalled([offset + 0.1 * step for step in range(9)], 0.01)


@pytest.mark.parametrize("name", REFINEMENTS)
def test_anchoring_leaves_q_as_it_is(name):
    refinement = REFINEMENTS[name](random_gaussian(Structure(2, [(2, 1), (1, 2)]), 0), Settings())
    for parameter in refinement.parameters():
        parameter.data += 0.3 * torch.randn(parameter.shape, generator=generator(1))
    noise = torch.randn(4, 6, generator=generator(2))
    before = refinement.transport(noise)
    refinement.anchor(travelling=True)
    torch.testing.assert_close(refinement.transport(noise), before)
    assert not refinement.frame.loc.equal(random_gaussian(Structure(2, [(2, 1), (1, 2)]), 0).loc)
