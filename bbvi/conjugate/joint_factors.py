"""Factors over a Normal's mean and its precision together."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from bbvi.conjugate.factors import LOG_2PI, Factor, Gamma, Tensors, as_floats, log_gamma
from bbvi.core.densities import log_diagonal


def cholesky(matrix: Tensor) -> Tensor:
    """The lower factor, or NaN for a matrix that has none; it neither raises nor waits for a GPU."""
    root, failed = torch.linalg.cholesky_ex(matrix)
    return root.masked_fill(failed.bool()[..., None, None], math.nan)


class NormalGamma(Factor):
    """τ ~ Gamma(concentration, rate) and μ ~ N(loc, 1 / (count τ)); its values are (μ, τ).

    Along an axis where τ has length one, the means share it.
    """

    class Statistics(NamedTuple):
        log_precision: Tensor
        precision: Tensor
        linear: Tensor  # τμ
        quadratic: Tensor  # τμ²

    def __init__(self, loc: Any, count: Any, concentration: Any, rate: Any) -> None:
        self.loc, self.count = torch.broadcast_tensors(*as_floats(loc, count))
        self.precision = Gamma(concentration, rate)
        self.sharing = self.loc.numel() // self.precision.rate.numel()

    @property
    def natural(self) -> Tensors:
        shape, rate, linear = self.precision.concentration, self.precision.rate, self.count * self.loc
        squares = (linear * self.loc).sum_to_size(rate.shape)
        return shape + self.sharing / 2, -rate - squares / 2, linear, -self.count / 2

    @classmethod
    def from_natural(cls, *natural: Tensor) -> Self:
        shape, rate, linear, quadratic = natural
        loc = linear / (-2 * quadratic)
        squares = (linear * loc).sum_to_size(rate.shape)
        return cls(loc, -2 * quadratic, shape - loc.numel() / rate.numel() / 2, -rate - squares / 2)

    def expected(self) -> Statistics:
        log, value = self.precision.expected()
        return self.Statistics(log, value, value * self.loc, value * self.loc**2 + 1 / self.count)

    def log_normalizer(self) -> Tensor:
        return self.precision.log_normalizer() + (LOG_2PI - self.count.log()).sum() / 2

    def statistics(self, *values: Tensor) -> Statistics:
        mean, precision = values
        return self.Statistics(precision.log(), precision, precision * mean, precision * mean**2)

    def mode(self) -> Tensors:
        return self.loc, (self.precision.concentration + self.sharing / 2) / self.precision.rate

    def sample(self, count: int) -> Tensors:
        (precision,) = self.precision.sample(count)
        return self.loc + torch.randn(count, *self.loc.shape) * (self.count * precision).rsqrt(), precision


class MultivariateNormalGamma(Factor):
    """A scalar τ ~ Gamma(concentration, rate) and β ~ N(loc, (τ counts)⁻¹); its values are (β, τ)."""

    class Statistics(NamedTuple):
        log_precision: Tensor
        precision: Tensor
        linear: Tensor  # τβ
        quadratic: Tensor  # τββᵀ

    def __init__(self, loc: Any, counts: Any, concentration: Any, rate: Any) -> None:
        self.loc, self.counts = as_floats(loc, counts)
        self.precision, self.root = Gamma(concentration, rate), cholesky(self.counts)

    @property
    def natural(self) -> Tensors:
        shape, rate, linear = self.precision.concentration, self.precision.rate, self.counts @ self.loc
        return shape + len(self.loc) / 2, -rate - linear @ self.loc / 2, linear, -self.counts / 2

    @classmethod
    def from_natural(cls, *natural: Tensor) -> Self:
        shape, rate, linear, quadratic = natural
        counts = -quadratic - quadratic.mT
        loc = torch.cholesky_solve(linear[:, None], cholesky(counts))[:, 0]
        return cls(loc, counts, shape - len(loc) / 2, -rate - linear @ loc / 2)

    def expected(self) -> Statistics:
        log, value = self.precision.expected()
        spread = torch.cholesky_solve(torch.eye(len(self.loc)), self.root)
        return self.Statistics(log, value, value * self.loc, value * self.loc.outer(self.loc) + spread)

    def log_normalizer(self) -> Tensor:
        return self.precision.log_normalizer() + len(self.loc) * LOG_2PI / 2 - log_diagonal(self.root)

    def statistics(self, *values: Tensor) -> Statistics:
        mean, precision = values
        linear = precision[..., None] * mean
        return self.Statistics(precision.log(), precision, linear, linear[..., None] * mean[..., None, :])

    def mode(self) -> Tensors:
        return self.loc, (self.precision.concentration + len(self.loc) / 2) / self.precision.rate

    def sample(self, count: int) -> Tensors:
        (precision,) = self.precision.sample(count)
        noise = torch.randn(count, len(self.loc))
        noise = torch.linalg.solve_triangular(self.root, noise, upper=False, left=False)
        return self.loc + noise * precision.rsqrt()[:, None], precision


class NormalWishart(Factor):
    """Λ ~ Wishart(df, scatter⁻¹) and μ ~ N(loc, (count Λ)⁻¹); its values are μ and Λ's Cholesky factor.

    ``loc`` is (K, d) and ``count`` (K,). ``df`` is (K,) and ``scatter`` (K, d, d), or their first axis has
    length one and the K means share one precision.
    """

    class Statistics(NamedTuple):
        log_det: Tensor
        precision: Tensor
        linear: Tensor  # Λμ
        quadratic: Tensor  # μᵀΛμ

    def __init__(self, loc: Any, count: Any, df: Any, scatter: Any) -> None:
        self.loc, self.count, self.df, self.scatter = as_floats(loc, count, df, scatter)
        self.dim, self.sharing = self.loc.shape[-1], len(self.loc) // len(self.df)
        self._root = cholesky(self.scatter)
        self._log_det = log_diagonal(self._root).mul(-2).add(self.dim * math.log(2))  # of 2 × scale
        self._halves = (self.df[:, None] - torch.arange(self.dim)) / 2

    @cached_property
    def scale(self) -> Tensor:
        inverse = torch.linalg.solve_triangular(self._root, torch.eye(self.dim).to(self._root), upper=False)
        return inverse.mT @ inverse

    @property
    def natural(self) -> Tensors:
        linear = self.count[:, None] * self.loc
        squares = (linear[:, :, None] * self.loc[:, None]).sum_to_size(self.scatter.shape)
        return (self.df + self.sharing) / 2, -(self.scatter + squares) / 2, linear, -self.count / 2

    @classmethod
    def from_natural(cls, *natural: Tensor) -> Self:
        half_df, matrix, linear, quadratic = natural
        count = -2 * quadratic
        loc = linear / count[:, None]
        squares = (linear[:, :, None] * loc[:, None]).sum_to_size(matrix.shape)
        return cls(loc, count, 2 * half_df - len(loc) // len(matrix), -(matrix + matrix.mT + squares))

    def expected(self) -> Statistics:
        precision = self.df[:, None, None] * self.scale
        linear = (precision * self.loc[:, None]).sum(-1)
        quadratic = (linear * self.loc).sum(-1) + self.dim / self.count
        return self.Statistics(self._halves.digamma().sum(-1) + self._log_det, precision, linear, quadratic)

    def log_normalizer(self) -> Tensor:
        d = self.dim
        constant = len(self.df) * d * (d - 1) / 4 * math.log(math.pi) + self.loc.numel() * LOG_2PI / 2
        wishart = log_gamma(self._halves).sum() + self.df @ self._log_det / 2
        return wishart - d / 2 * self.count.log().sum() + constant

    def statistics(self, *values: Tensor) -> Statistics:
        mean, root = values
        precision = root @ root.mT
        linear = (precision @ mean[..., None])[..., 0]
        return self.Statistics(2 * log_diagonal(root), precision, linear, (linear * mean).sum(-1))

    def mode(self) -> Tensors:
        return self.loc, cholesky((self.df + self.sharing)[:, None, None] * self.scale)

    def sample(self, count: int) -> Tensors:
        # Bartlett's decomposition gives the Cholesky factor itself, which torch's Wishart would square.
        # torch draws float32 noise several times as fast as float64.
        (squares,) = Gamma(self._halves, 0.5).sample(count)
        bartlett = torch.randn(count, *self.scale.shape, dtype=torch.float32).to(squares).tril_()
        bartlett.diagonal(0, -2, -1).copy_(squares.sqrt())
        root = cholesky(self.scale) @ bartlett
        noise = torch.randn(count, *self.loc.shape, 1) * self.count.rsqrt()[:, None, None]
        return self.loc + torch.linalg.solve_triangular(root.mT, noise, upper=True)[..., 0], root
