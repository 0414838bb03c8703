"""A mixture's Normal components, stated twice: for one draw, and in expectation."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor, distributions

from bbvi.conjugate.factors import LOG_2PI
from bbvi.conjugate.features import DenseFeatures, Features, Products
from bbvi.conjugate.joint_factors import NormalGamma, NormalWishart, cholesky
from bbvi.core.latent import Latent, Values
from bbvi.data.dataset import Batch
from bbvi.models.gmm.distributions import DiagonalNormal, PrecisionNormal, WishartFactor, pack_diagonal


class FullComponents:
    """Precisions Λ = LLᵀ ~ Wishart with mean diag(1 / variances), and means ~ N(0, (count Λ)⁻¹).

    ``noise`` is the covariance of the values that a recorded row stands for. Their mean log density, which
    is the row's less tr(Λ noise) / 2, bounds the log probability of the row's interval per unit of volume.
    """

    names = ("means", "precision_factors")

    def __init__(
        self, components: int, shared: bool, variances: Tensor, count: float, noise: Tensor | None
    ) -> None:
        dim, matrices = len(variances), 1 if shared else components
        self.count, self.df, self.scatter = count, dim + 2.0, (dim + 2) * variances
        self.shape, self.matrices = (components, dim), matrices
        self.noise = noise

    def __call__(self, latent: Latent, batch: Batch) -> PrecisionNormal:
        root = latent("precision_factors", WishartFactor(self.df, self.scatter, (self.matrices,)))
        means = latent("means", PrecisionNormal(torch.zeros(self.shape), math.sqrt(self.count) * root))
        return PrecisionNormal(means, root, self.noise)

    def prior(self) -> NormalWishart:
        scatter = self.scatter.diag().expand(self.matrices, -1, -1)
        count, df = torch.full(self.shape[:1], self.count), torch.full((self.matrices,), self.df)
        self.products = Products(self.shape[1])
        self.width = self.products.cells
        return NormalWishart(torch.zeros(self.shape), count, df, scatter)

    def coefficients(self, log_weights: Tensor, normal: NormalWishart.Statistics) -> Tensor:
        constant = log_weights + (normal.log_det - normal.quadratic - self.shape[1] * LOG_2PI) / 2
        if self.noise is not None:
            constant = constant - normal.precision.flatten(1) @ self.noise.flatten() / 2
        return self.products.pack(constant, normal.linear, -normal.precision / 2)

    def features(self, x: Tensor) -> Features:
        return self.products.features(x)

    def central(self, q: NormalWishart) -> tuple[Tensor, Tensor]:
        return q.loc, cholesky((q.df - q.dim - 1)[:, None, None] * q.scale)

    def report(self, draws: Values, centre: Tensor, in_data_units: Callable[[Tensor], Tensor]) -> Values:
        root = draws["precision_factors"]
        inverse = torch.linalg.solve_triangular(
            root, in_data_units(torch.eye(self.shape[1]).to(root)), upper=False
        )
        covariances = (inverse.mT @ inverse).expand(-1, self.shape[0], -1, -1)
        return {"means": centre + in_data_units(draws["means"]), "covariances": covariances}


class DiagonalComponents:
    """The same prior for each column by itself, or with one precision for all of a component's columns."""

    names = ("means", "precisions")

    def __init__(
        self, components: int, shared: bool, variances: Tensor, count: float, noise: Tensor | None
    ) -> None:
        self.count, self.shape, self.width = count, (components, len(variances)), 2 * len(variances) + 1
        self.concentration, self.noise = 1.5, noise
        self.rate = self.concentration * (variances.mean(0, True) if shared else variances)

    def __call__(self, latent: Latent, batch: Batch) -> PrecisionNormal:
        prior = distributions.Gamma(self.concentration, self.rate.expand(self.shape[0], -1))
        root = latent("precisions", prior).sqrt().expand(self.shape)
        means = latent("means", DiagonalNormal(torch.zeros(self.shape), math.sqrt(self.count) * root))
        return DiagonalNormal(means, root, self.noise)

    def prior(self) -> NormalGamma:
        rate = self.rate.expand(self.shape[0], -1)
        return NormalGamma(torch.zeros(self.shape), self.count, self.concentration, rate)

    def coefficients(self, log_weights: Tensor, normal: NormalGamma.Statistics) -> Tensor:
        constant = log_weights + (normal.log_precision - normal.quadratic - LOG_2PI).sum(1) / 2
        return pack_diagonal(constant, normal.linear, normal.precision.expand(self.shape), self.noise)

    def features(self, x: Tensor) -> Features:
        return DenseFeatures(torch.cat([x.new_ones(1, len(x)), x.T, x.T**2]), x)

    def central(self, q: NormalGamma) -> tuple[Tensor, Tensor]:
        return q.loc, (q.precision.concentration - 1) / q.precision.rate

    def report(self, draws: Values, centre: Tensor, in_data_units: Callable[[Tensor], Tensor]) -> Values:
        variances = in_data_units(draws["precisions"].rsqrt()).square()
        return {"means": centre + in_data_units(draws["means"]), "variances": variances}
