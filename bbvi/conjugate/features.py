"""The rows' sufficient statistics t(x), as a features × rows matrix that need not be written out."""

from __future__ import annotations

from typing import Protocol

import torch
from torch import Tensor


class Features(Protocol):
    def scores(self, coefficients: Tensor) -> Tensor:
        """coefficients @ t(x), from (K, features) to (K, rows)."""

    def totals(self, weights: Tensor) -> Tensor:
        """weights @ t(x)ᵀ, from (K, rows) to (K, features)."""


class Dense:
    def __init__(self, matrix: Tensor) -> None:
        self.matrix = matrix

    def scores(self, coefficients: Tensor) -> Tensor:
        return coefficients @ self.matrix

    def totals(self, weights: Tensor) -> Tensor:
        return weights @ self.matrix.T


class Products:
    """The features (1, x, upper triangle of xxᵀ) of a Normal with full covariance."""

    def __init__(self, dim: int) -> None:
        self.dim, self.width = dim, (dim + 1) * (dim + 2) // 2
        self.first, self.second = torch.triu_indices(dim + 1, dim + 1)
        self._upper = ((self.first - 1) * dim + self.second - 1)[dim + 1 :]
        self._repeats = 2.0 - (self.first == self.second)[dim + 1 :].to(torch.get_default_dtype())

    def pack(self, constant: Tensor, linear: Tensor, quadratic: Tensor) -> Tensor:
        """The coefficients of constant + linearᵀx + xᵀ quadratic x, for each of K symmetric forms."""
        upper = quadratic.flatten(1).index_select(1, self._upper) * self._repeats
        return torch.cat([constant[:, None], linear, upper.expand(len(linear), -1)], 1)

    def written_out(self, x: Tensor) -> Dense:
        """Halves the arithmetic of `implicit`, which pays when many components share the features."""
        matrix = x.new_empty(self.width, len(x))
        one, columns, *blocks = matrix.split([1, self.dim, *range(self.dim, 0, -1)])
        one.fill_(1)
        columns.copy_(x.T)
        for j, block in enumerate(blocks):
            torch.mul(columns[j:], columns[j], out=block)
        return Dense(matrix)

    def implicit(self, x: Tensor) -> Features:
        return _Implicit(torch.cat([x.new_ones(1, len(x)), x.T]), self.first, self.second)


class _Implicit:
    def __init__(self, columns: Tensor, first: Tensor, second: Tensor) -> None:
        self.columns, self.first, self.second = columns, first, second

    def scores(self, coefficients: Tensor) -> Tensor:
        forms = coefficients.new_zeros(len(coefficients), len(self.columns), len(self.columns))
        forms[:, self.first, self.second] = coefficients
        return torch.stack([(form @ self.columns).mul_(self.columns).sum(0) for form in forms])

    def totals(self, weights: Tensor) -> Tensor:
        sums = torch.stack([(self.columns * weight) @ self.columns.T for weight in weights])
        return sums[:, self.first, self.second]
