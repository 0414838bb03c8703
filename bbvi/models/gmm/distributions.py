"""The distributions of a mixture, written to be cheap for hundreds of draws at once."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution, constraints

from bbvi.conjugate.factors import LOG_2PI
from bbvi.conjugate.features import ROUNDOFF, Products
from bbvi.conjugate.statement import LOG_2
from bbvi.core.densities import log_diagonal


class Mixture(Distribution):
    """Rows from K ``components``: with their labels summed out, or else given ``labels``."""

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    support = constraints.real_vector

    def __init__(
        self, log_weights: Tensor, components: Any, shape: torch.Size, shift: float, labels: Tensor | None
    ) -> None:
        self.shift = shift  # the log Jacobian of standardising, which puts the density in the data's units
        self.log_weights, self.components, self.labels = log_weights, components, labels
        super().__init__(shape[:1], shape[1:], validate_args=False)

    @property
    def mean(self) -> Tensor:
        means = self.components.expand((*self.batch_shape, len(self.log_weights))).mean
        if self.labels is None:
            return self.log_weights.softmax(-1) @ means
        return means.take_along_dim(self.labels.long()[..., None, None], -2)[..., 0, :]

    def log_prob(self, value: Tensor) -> Tensor:
        if self.labels is None:
            return _log_sum_exp(self.components.table(value, self.log_weights + self.shift))
        table = self.components.table(value, torch.full_like(self.log_weights, self.shift))
        return table.gather(0, self.labels.long()[None])[0]

    def sample(self, sample_shape: Any = ()) -> Tensor:
        rows = torch.Size((*sample_shape, *self.batch_shape))
        drawn = distributions.Categorical(logits=self.log_weights).sample(rows)
        labels = drawn if self.labels is None else self.labels.long().expand(rows)
        if isinstance(normal := self.components, DiagonalNormal):  # of thousands of columns, perhaps
            return DiagonalNormal(normal.loc[labels], normal.root[labels]).sample()
        from_each = self.components.expand((*rows, len(self.log_weights))).sample()
        return from_each.take_along_dim(labels[..., None, None], -2)[..., 0, :]


def _log_sum_exp(table: Tensor) -> Tensor:
    """Over the components, in place: torch's own exponentiates twice, and slowly for distant components."""
    with torch.no_grad():
        top = table.amax(0).nan_to_num(neginf=0.0)
    return table.sub_(top).mul_(1 / LOG_2).exp2_().sum(0).log() + top


class WishartFactor(Distribution):
    """The Cholesky factor of a Wishart(df, diag(1 / scatter)) matrix; its entries are independent."""

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    support = constraints.lower_cholesky

    def __init__(self, df: float, scatter: Tensor, batch_shape: Any = ()) -> None:
        self.df, self.scatter = df, scatter
        self.degrees = df - torch.arange(len(scatter)).to(scatter)
        super().__init__(torch.Size(batch_shape), torch.Size([len(scatter)] * 2), validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> WishartFactor:
        return WishartFactor(self.df, self.scatter, batch_shape)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        squares = distributions.Chi2(self.degrees).sample(shape[:-2])
        return (torch.randn(shape).tril(-1) + squares.sqrt().diag_embed()) * self.scatter.rsqrt()[:, None]

    def log_prob(self, value: Tensor) -> Tensor:
        dim = len(self.scatter)
        constant = self.df / 2 * (self.scatter / 2).log().sum() - (self.degrees / 2).lgamma().sum()
        constant = constant + dim * math.log(2) - dim * (dim - 1) / 4 * math.log(math.pi)
        powers = (value.diagonal(0, -2, -1).log() * (self.degrees - 1)).sum(-1)
        return constant + powers - (value.square().sum(-1) * self.scatter).sum(-1) / 2


class PrecisionNormal(Distribution):
    """K × N(loc, (root rootᵀ)⁻¹), without the factorisation and broadcasting of torch's MultivariateNormal.

    `table` averages the log density over values with the covariance ``noise`` about each row.
    """

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    support = constraints.real_vector

    def __init__(self, loc: Tensor, root: Tensor, noise: Tensor | None = None) -> None:
        self.loc, self.root, self.noise = loc, root, noise
        super().__init__(loc.shape[:-1], loc.shape[-1:], validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self.loc

    def expand(self, batch_shape: Any, _instance: Any = None) -> Distribution:
        return type(self)(self.loc.expand(*batch_shape, -1), self.root)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        noise = torch.randn(shape[-2], shape[:-2].numel(), shape[-1])  # one solve for each component
        offsets = torch.linalg.solve_triangular(self.root, noise, upper=False, left=False)
        return self.loc + offsets.transpose(0, 1).reshape(shape)

    def log_prob(self, value: Tensor) -> Tensor:
        whitened = ((value - self.loc)[..., None] * self.root).sum(-2)
        return log_diagonal(self.root) - (whitened.square() + LOG_2PI).sum(-1) / 2

    def table(self, x: Tensor, log_weights: Tensor) -> Tensor:
        """log weight + log density, (K, rows), as one product with (1, x, xxᵀ) while that is narrow."""
        dim = self.loc.shape[1]
        shift = (self.loc[..., None] * self.root).sum(-2)
        constant = log_weights + log_diagonal(self.root) - dim * LOG_2PI / 2
        if self.noise is not None:
            constant = constant - (self.noise @ self.root * self.root).sum((-2, -1)) / 2
        if dim > 12:
            return constant[:, None] - (self.root.mT @ x.T - shift[..., None]).square().sum(1) / 2
        products = Products(dim)
        linear, quadratic = (self.root * shift[:, None]).sum(-1), self.root @ self.root.mT / -2
        coefficients = products.pack(constant - shift.square().sum(-1) / 2, linear, quadratic)
        lifted = torch.cat([x.new_ones(1, len(x)), x.T])
        return coefficients @ (lifted[products.first] * lifted[products.second])


class DiagonalNormal(PrecisionNormal):
    """Here ``root`` is the vector 1 / sd."""

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.loc + torch.randn(self._extended_shape(sample_shape)) / self.root

    def log_prob(self, value: Tensor) -> Tensor:
        return (self.root.log() - (((value - self.loc) * self.root).square() + LOG_2PI) / 2).sum(-1)

    def table(self, x: Tensor, log_weights: Tensor) -> Tensor:
        precision, constant = self.root.square(), log_weights + self.log_prob(x.new_zeros(()))
        coefficients = pack_diagonal(constant, precision * self.loc, precision, self.noise)
        return coefficients @ torch.cat([x.new_ones(1, len(x)), x.T, x.T**2])


def pack_diagonal(constant: Tensor, linear: Tensor, precision: Tensor, noise: Tensor | None) -> Tensor:
    """The coefficients of (1, x, x²) in K diagonal Normals' log densities, averaged over the ``noise``."""
    constant = constant if noise is None else constant - precision @ noise / 2
    return torch.cat([constant[:, None], linear, precision * (-(1 + ROUNDOFF) / 2)], 1)
