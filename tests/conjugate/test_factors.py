"""One contract for every exponential-family factor, and their densities against torch's."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import distributions as td
from torch.testing import assert_close

from bbvi import conjugate as cj
from bbvi.conjugate.engine import flat
from bbvi.conjugate.features import DenseFeatures, Products
from bbvi.models.gmm.distributions import WishartFactor
from bbvi.torch_state import scope, seeded


def positive(*shape):
    return 0.5 + 3 * torch.rand(shape)


def definite(*shape):
    root = torch.randn(*shape, shape[-1])
    return root @ root.mT + torch.eye(shape[-1])


FACTORS = {
    "normal": lambda: cj.Normal(torch.randn(3), positive(3)),
    "gamma": lambda: cj.Gamma(positive(3), positive(3)),
    "beta": lambda: cj.Beta(positive(3), positive(3)),
    "dirichlet": lambda: cj.Dirichlet(positive(2, 3)),
    "categorical": lambda: cj.Categorical(torch.randn(2, 3)),
    "normal-gamma": lambda: cj.NormalGamma(torch.randn(2, 3), positive(2, 3), positive(2, 3), positive(2, 3)),
    "spherical": lambda: cj.NormalGamma(torch.randn(2, 3), positive(2, 3), positive(2, 1), positive(2, 1)),
    "regression": lambda: cj.MultivariateNormalGamma(torch.randn(3), definite(3), positive(), positive()),
    "wishart": lambda: cj.NormalWishart(torch.randn(2, 3), positive(2), 3 + positive(2), definite(2, 3)),
    "tied": lambda: cj.NormalWishart(torch.randn(2, 3), positive(2), 3 + positive(1), definite(1, 3)),
}
SEEDS = st.integers(0, 10**6)


@pytest.mark.parametrize("name", FACTORS)
@given(SEEDS)
@settings(max_examples=10)
def test_mean_parameters_are_the_gradient_of_the_log_normalizer(name, seed):
    with scope(torch.float64), seeded(seed):
        factor = FACTORS[name]()
        natural = [part.clone().requires_grad_() for part in factor.natural]
        rebuilt = factor.from_natural(*natural)
        assert_close(flat([rebuilt.natural]), flat([factor.natural]))
        assert_close(
            flat([torch.autograd.grad(rebuilt.log_normalizer(), natural)]), flat([factor.expected()])
        )


@pytest.mark.parametrize("name", FACTORS)
def test_draws_average_to_the_mean_parameters_and_none_beats_the_mode(name):
    with scope(torch.float64), seeded(0):
        factor, count = FACTORS[name](), 20_000
        drawn = torch.cat([part.reshape(count, -1) for part in factor.statistics(*factor.sample(count))], 1)
        assert ((drawn.mean(0) - flat([factor.expected()])).abs() < 4.5 * drawn.std(0) / count**0.5).all()
        natural = flat([factor.natural])
        assert (drawn @ natural).max() <= flat([factor.statistics(*factor.mode())]) @ natural + 1e-12


def test_the_normal_wishart_density_is_torchs():
    with scope(torch.float64), seeded(0):
        factor = FACTORS["wishart"]()
        mean, root = (value[0] for value in factor.sample(1))
        precision = root @ root.mT
        ours = flat([factor.natural]) @ flat([factor.statistics(mean, root)]) - factor.log_normalizer()
        theirs = td.Wishart(factor.df + 1e-14, precision_matrix=factor.scatter).log_prob(precision)
        theirs += td.MultivariateNormal(factor.loc, None, factor.count[:, None, None] * precision).log_prob(
            mean
        )
        assert_close(ours - 2 * precision.logdet().sum(), theirs.sum())  # the base measure |Λ|^(−(d + 1) / 2)


def test_the_density_of_a_wishart_factor_has_its_jacobian():
    with scope(torch.float64), seeded(0):
        prior, lower = WishartFactor(5.0, positive(3)), tuple(torch.tril_indices(3, 3))
        root = prior.sample()

        def squared(entries):
            matrix = torch.zeros(3, 3).index_put(lower, entries)
            return (matrix @ matrix.T)[lower]

        jacobian = torch.autograd.functional.jacobian(squared, root[lower]).slogdet()[1]
        wishart = td.Wishart(torch.tensor(5.0), precision_matrix=prior.scatter.diag())
        assert_close(prior.log_prob(root), wishart.log_prob(root @ root.T) + jacobian)


@pytest.mark.parametrize(("dim", "components"), [(1, 2), (5, 3), (30, 2), (30, 9)])
def test_every_form_of_the_quadratic_features_gives_the_same_sums(dim, components):
    with scope(torch.float64), seeded(0):
        products, x = Products(dim), torch.randn(50, dim)
        constant, linear, form = (
            torch.randn(components),
            torch.randn(components, dim),
            definite(components, dim),
        )
        direct = constant[:, None] + linear @ x.T + torch.einsum("ni,kij,nj->kn", x, form, x)
        features, weights = products.features(x), (30 * torch.randn(components, 50)).softmax(0)
        assert_close(features.scores(products.pack(constant, linear, form)), direct)
        assert_close(features.totals(weights), DenseFeatures(products.written_out(x)).totals(weights))
