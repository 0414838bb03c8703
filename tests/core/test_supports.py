"""Bijections, priors and re-centring leave every density normalised."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions as dist
from torch.distributions import constraints

import bbvi
from bbvi.core.bijections import bijection
from bbvi.core.centring import placement
from bbvi.core.densities import log_prob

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
    "ordered shares": lambda: bbvi.Ordered(dist.Beta(torch.full((2,), 2.0), 2.0)),
    "mixture": lambda: dist.MixtureSameFamily(
        dist.Categorical(torch.ones(2)), dist.Gamma(torch.tensor([3.0, 4.0]), 1.0)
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
    assert PRIORS[name]().support.check(posterior.sample(100)["z"]).all()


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


def test_ordered_refuses_a_scalar_prior():
    with pytest.raises(ValueError, match="vector"):
        bbvi.Ordered(dist.Normal(0.0, 1.0))


@pytest.mark.parametrize(
    "make",
    [
        PRIORS["covariance"],
        lambda: dist.Normal(torch.tensor([[0.5], [1.0], [2.0]]), torch.tensor([0.2, 3.0])),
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
