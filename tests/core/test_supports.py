"""Bijections, priors and re-centring leave every density normalised."""

import math

import numpy as np
import pytest
import torch
import zuko
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import distributions as dist
from torch.distributions import constraints

import bbvi
from bbvi.core.bijections import bijection
from bbvi.core.centring import placement
from bbvi.core.densities import log_prob, sample
from bbvi.core.supports import support_at
from bbvi.distributions import Truncated
from bbvi.torch_state import seeded

PRIORS = {
    "positive": lambda: dist.Gamma(3.0, 2.0),
    "interval": lambda: dist.Uniform(-1.0, 4.0),
    "above": lambda: dist.Pareto(2.0, 6.0),
    "simplex": lambda: dist.Dirichlet(torch.tensor([2.0, 3.0, 4.0])),
    "correlation": lambda: dist.LKJCholesky(3, 3.0),
    "covariance": lambda: dist.Wishart(torch.tensor(7.0), torch.tensor([[1.0, 0.3], [0.3, 2.0]])),
    "circle": lambda: dist.VonMises(3.0, 2.0),
    "shifted": lambda: dist.TransformedDistribution(dist.HalfNormal(1.0), dist.AffineTransform(5.0, -2.0)),
    "ordered": lambda: bbvi.Ordered(dist.Normal(torch.zeros(3), 2.0)),
    "ordered unlike": lambda: bbvi.Ordered(dist.Normal(torch.tensor([1.0, 0.0, 2.0]), 1.0)),
    "ordered positive": lambda: bbvi.Ordered(dist.LogNormal(torch.zeros(2), 1.0)),
    "ordered truncated": lambda: bbvi.Ordered(Truncated(dist.Normal(torch.tensor([0.0, 2.0]), 1.0), low=0.0)),
    "ordered shares": lambda: bbvi.Ordered(dist.Beta(torch.full((2,), 2.0), 2.0)),
    "mixture": lambda: dist.MixtureSameFamily(
        dist.Categorical(torch.ones(2)), dist.Gamma(torch.tensor([3.0, 4.0]), 1.0)
    ),
    "mixture of bounded": lambda: mixture(dist.Uniform(torch.tensor([0.0, 1.0]), torch.tensor([2.0, 4.0]))),
    "mixture of vectors": lambda: mixture(dist.Dirichlet(torch.tensor([[2.0, 3.0, 4.0], [4.0, 3.0, 2.0]]))),
    "heavy excess": lambda: dist.GeneralizedPareto(1.0, 2.0, 0.2),
    "bounded excess": lambda: dist.GeneralizedPareto(1.0, 2.0, -0.3),
    "flow": lambda: zuko.distributions.NormalizingFlow(dist.AffineTransform(1.0, 2.0), dist.Normal(0.0, 1.0)),
    "bounded flow": lambda: zuko.distributions.TransformedUniform(
        dist.ExpTransform(), torch.tensor(-1.0), torch.tensor(1.0)
    ),
}


pytestmark = pytest.mark.usefixtures("in_float64")


@pytest.mark.parametrize("name", PRIORS)
def test_a_prior_alone_has_evidence_one_and_draws_in_its_support(name):
    def model(latent, batch):
        latent("z", PRIORS[name]())

    posterior = bbvi.fit(model, {"row": [0.0]})
    assert posterior.log_evidence == pytest.approx(0, abs=0.05)
    assert posterior.elbo < 3 * posterior.elbo_se
    assert log_prob(PRIORS[name](), posterior.sample(100)["z"]).isfinite().all()
    assert support_at(PRIORS[name](), posterior.sample(100)["z"]).possible.all()
    assert not any("conflicts" in line for line in posterior.advice)


@pytest.mark.parametrize(
    "support", [constraints.lower_cholesky, constraints.positive_definite, constraints.lower_triangular]
)
@given(side=st.integers(1, 4), seed=st.integers(0, 1000))
def test_matrix_bijections_invert_and_have_autograds_jacobian(support, side, seed):
    transform = bijection(bbvi.Flat(support, (side, side)))
    free = torch.tensor(np.random.default_rng(seed).normal(0, 0.5, side * (side + 1) // 2))
    rows, columns = torch.tril_indices(side, side)
    jacobian = torch.autograd.functional.jacobian(lambda x: transform(x)[rows, columns], free)
    torch.testing.assert_close(transform.log_abs_det_jacobian(free, transform(free)), jacobian.slogdet()[1])
    torch.testing.assert_close(transform.inv(transform(free)), free)


def test_an_ordered_pair_of_normals_has_the_known_means():
    def model(latent, batch):
        latent("z", bbvi.Ordered(dist.Normal(torch.zeros(2), 1.0)))

    larger = 1 / math.sqrt(math.pi)
    assert bbvi.fit(model, {"row": [0.0]}).mean["z"].tolist() == pytest.approx([-larger, larger], abs=0.06)


def test_unlike_elements_are_drawn_given_their_order_and_not_sorted():
    with seeded(0):
        gaps = bbvi.Ordered(dist.Normal(torch.tensor([1.0, 0.0]), 1.0)).sample((4000,)).diff()
    expected = stats.truncnorm(0.5**0.5, np.inf, -1, 2**0.5).mean()
    assert gaps.mean().item() == pytest.approx(expected, abs=0.04)


def test_ordered_refuses_a_scalar_prior():
    with pytest.raises(ValueError, match="vector"):
        bbvi.Ordered(dist.Normal(0.0, 1.0))


@pytest.mark.parametrize(
    "make",
    [
        PRIORS["covariance"],
        lambda: dist.Normal(torch.tensor([[0.5], [1.0], [2.0]]), torch.tensor([0.2, 3.0])),
        lambda: dist.Bernoulli(logits=torch.tensor([-30.0, 0.0, 2.0])),
        lambda: dist.Binomial(torch.tensor([3.0, 9.0]), torch.tensor([0.5, 0.9])),
        lambda: dist.Categorical(torch.tensor([0.2, 0.1, 0.7])),
        lambda: dist.Independent(mixture(dist.Normal(torch.arange(6.0).view(3, 2), 1.0)).expand([3]), 1),
        lambda: dist.Geometric(torch.tensor([0.2, 0.7])),
        lambda: dist.Multinomial(6, torch.tensor([0.2, 0.8, 0.0])),
    ],
)
def test_restated_densities_equal_torchs_and_run_under_vmap(make):
    distribution = make()
    values = (
        torch.eye(2) * torch.rand(5, 1, 1) + 0.1
        if distribution.event_shape == (2, 2)
        else distribution.sample((5,))
    )
    found = torch.func.vmap(lambda value: log_prob(distribution, value))(values)
    torch.testing.assert_close(found, distribution.log_prob(values))


@given(seed=st.integers(0, 1000), joint=st.booleans())
def test_recentring_gives_the_exact_conditional_under_a_gaussian_pull(seed, joint):
    random = np.random.default_rng(seed)
    loc, shift, e = torch.tensor(random.normal(size=(3, 3)))
    precision = torch.tensor(random.exponential(size=3))
    factor = torch.tensor(
        np.tril(random.normal(size=(3, 3)), -1) * joint + np.diag(random.uniform(0.5, 2, 3))
    )
    place = placement(
        dist.MultivariateNormal(loc, scale_tril=factor) if joint else dist.Normal(loc, factor.diag())
    )
    prior_precision = torch.cholesky_inverse(factor)
    covariance = (prior_precision + precision.diag()).inverse()
    exact = dist.MultivariateNormal(
        covariance @ (prior_precision @ loc + shift), (covariance + covariance.T) / 2
    )
    u, log_jacobian = place.apply(e, (precision, shift))
    torch.testing.assert_close(
        exact.log_prob(u) + log_jacobian.sum(), dist.Normal(0.0, 1.0).log_prob(e).sum()
    )
    torch.testing.assert_close(place.invert(place.apply(e, None)[0]), e)


def mixture(components, weights=(0.3, 0.7)):
    return dist.MixtureSameFamily(dist.Categorical(torch.tensor(weights)), components)


def test_a_component_counts_only_inside_its_own_support():
    scale, shape = torch.tensor([1.0, 3.0]), torch.tensor(2.0, requires_grad=True)
    found = log_prob(mixture(dist.Pareto(scale, shape)), torch.tensor([2.0, 4.0]))
    assert found.exp().tolist() == pytest.approx([0.3 * 2 / 8, (0.3 * 2 + 0.7 * 18) / 64])
    assert torch.autograd.grad(found[0], shape)[0].item() == pytest.approx(0.5 - math.log(2))


@given(shape=st.sampled_from([-0.7, -1e-5, 0.0, 1e-9, 0.4]), value=st.floats(-1, 9))
def test_the_generalized_pareto_equals_scipys_and_has_a_gradient_at_zero(shape, value):
    concentration = torch.tensor(shape, requires_grad=True)
    found = log_prob(dist.GeneralizedPareto(0.5, 2.0, concentration), torch.tensor(value))
    assert found.item() == pytest.approx(stats.genpareto.logpdf(value, shape, 0.5, 2), abs=1e-9)
    if shape == 0 and value > 0.5:
        z = (value - 0.5) / 2
        assert torch.autograd.grad(found, concentration)[0].item() == pytest.approx(z * z / 2 - z)


LIKELIHOODS = {
    "uniforms": (lambda z: mixture(dist.Uniform(0.0, torch.stack([z.exp(), z * 0 + 9]))), [0.1, 0.4, 7.0]),
    "paretos": (lambda z: mixture(dist.Pareto(torch.tensor([1.0, 3.0]), z.exp() + 2)), [1.5, 2.0, 7.0]),
    "counts": (lambda z: mixture(dist.Binomial(torch.tensor([3.0, 9.0]), logits=z)), [0.0, 2.0, 7.0]),
    "by row": (lambda z: mixture(dist.Normal(z * torch.arange(6.0).view(3, 2), 1.0)), [0.0, 2.0, 3.0]),
    "vectors": (
        lambda z: mixture(
            dist.Independent(dist.Gamma(torch.tensor([[1.0], [4.0]]), z.exp().expand(2, 2)), 1)
        ),
        [[0.5, 1.0], [4.0, 3.0], [2.0, 2.0]],
    ),
    "excesses": (lambda z: dist.GeneralizedPareto(0.0, 1.0, 0.3 * z), [0.1, 0.5, 0.7, 1.0, 2.5]),
}


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_a_likelihood_with_an_awkward_support_gives_what_quadrature_gives(name):
    likelihood, y = LIKELIHOODS[name]
    grid = torch.linspace(-5, 5, 1001)
    density = torch.func.vmap(lambda z: log_prob(likelihood(z), torch.tensor(y)).sum())(grid) - grid**2 / 2
    posterior = bbvi.fit(
        lambda latent, batch: likelihood(latent("z", dist.Normal(0.0, 1.0))), {"y": np.array(y)}, observed="y"
    )
    assert posterior.mean["z"].item() == pytest.approx((density.softmax(0) @ grid).item(), abs=0.08)
    assert np.isfinite(posterior.predict({"y": np.array(y)}).to_numpy()).all()


def test_wishart_draws_have_the_known_moments():
    prior = PRIORS["covariance"]()
    with seeded(0):
        draws = sample(prior, (20_000,))
    torch.testing.assert_close((draws.mean(0), draws.var(0)), (prior.mean, prior.variance), rtol=0.05, atol=0)


def test_a_mixture_of_counts_is_a_discrete_prior():
    def model(latent, batch):
        latent("other", dist.Normal(0.0, 1.0))
        return dist.Normal(latent.local("k", mixture(dist.Binomial(2, torch.tensor([0.1, 0.5])))), 1.0)

    chances = np.array([0.3, 0.7]) @ stats.binom.pmf([0, 1, 2], 2, [[0.1], [0.5]])
    expected = 2 * np.log(chances @ stats.norm.pdf(1.5, [0, 1, 2]))
    assert bbvi.fit(model, {"y": [1.5, 1.5]}, observed="y").elbo == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("side", [2, 3, 5])
def test_every_correlation_drawn_from_lkj_has_its_known_variance(side):
    with seeded(0):
        roots = sample(dist.LKJCholesky(side, torch.tensor([1.0, 3.0])), (20_000,))
    rows, columns = torch.tril_indices(side, side, -1)
    variances = (roots @ roots.mT)[..., rows, columns].var(0)
    expected = 1 / (torch.tensor([[2.0], [6.0]]) + side - 1)
    torch.testing.assert_close(variances, expected.expand_as(variances), rtol=0.04, atol=0)
    assert constraints.corr_cholesky.check(roots).all()


@pytest.mark.parametrize(
    ("prior", "to_sd"),
    [(dist.Gamma, torch.rsqrt), (dist.InverseGamma, torch.sqrt)],
)
def test_vague_textbook_priors_start(prior, to_sd):
    def model(latent, batch):
        return dist.Normal(latent("mean", dist.Normal(0.0, 1e6)), to_sd(latent("v", prior(1e-3, 1e-3))))

    y = 500 + 20 * np.random.default_rng(0).normal(size=30)
    posterior = bbvi.fit(model, {"y": y}, observed="y")
    variance = stats.invgamma(1e-3 + 29 / 2, scale=1e-3 + 15 * y.var())
    assert to_sd(posterior.sample(4000, seed=0)["v"].median()).item() == pytest.approx(
        variance.median() ** 0.5, rel=0.02
    )
    assert posterior.reliable
    assert not posterior.advice
