"""The rows' sufficient statistics t(x), as a features × rows matrix that need not be written out."""

from __future__ import annotations

from typing import Protocol

import torch
from torch import Tensor

WRITTEN_OUT_COLUMNS = 20
BLOCK_CELLS = 2**20
ROUNDOFF = 1e-12  # the share of x² that is added to it, so that float64 resolves a far row's variance
NEGLIGIBLE = 1e-11  # a row's share in a component; leaving it out moves the bound by about its square


class Features(Protocol):
    @property
    def points(self) -> Tensor:
        """The rows as standardised points, (rows, columns), for k-means and for splitting a component."""

    def scores(self, coefficients: Tensor) -> Tensor:
        """coefficients @ t(x), from (K, features) to (K, rows)."""

    def totals(self, weights: Tensor) -> Tensor:
        """weights @ t(x)ᵀ, from (K, rows) to (K, features)."""


class DenseFeatures:
    def __init__(self, matrix: Tensor, points: Tensor | None = None) -> None:
        self.matrix, self._points = matrix, points

    @property
    def points(self) -> Tensor:
        if self._points is None:
            shifted = self.matrix - self.matrix[:, :1]
            self._points = (shifted / shifted.std(1, correction=0, keepdim=True).clamp(min=1e-300)).T
        return self._points

    def scores(self, coefficients: Tensor) -> Tensor:
        return coefficients @ self.matrix

    def totals(self, weights: Tensor) -> Tensor:
        return weights @ self.matrix.T


class Products:
    """The features (1, x, upper triangle of xxᵀ) of a Normal with full covariance."""

    def __init__(self, dim: int, roundoff: float = ROUNDOFF) -> None:
        self.dim, self.width = dim, (dim + 1) * (dim + 2) // 2
        self.first, self.second = torch.triu_indices(dim + 1, dim + 1)
        self.upper = ((self.first - 1) * dim + self.second - 1)[dim + 1 :]
        self._repeats = torch.where((self.first == self.second)[dim + 1 :], 1 + roundoff, 2.0)

    def pack(self, constant: Tensor, linear: Tensor, quadratic: Tensor) -> Tensor:
        """The coefficients of constant + linearᵀx + xᵀ quadratic x, for each of K symmetric forms."""
        upper = quadratic.flatten(1).index_select(1, self.upper) * self._repeats
        return torch.cat([constant[:, None], linear, upper.expand(len(linear), -1)], 1)

    @property
    def cells(self) -> int:
        """The numbers that `features` holds for each row."""
        return self.width if self.dim <= WRITTEN_OUT_COLUMNS else self.dim + 1

    def features(self, x: Tensor) -> Features:
        return (
            DenseFeatures(self.written_out(x), x) if self.dim <= WRITTEN_OUT_COLUMNS else _Implicit(self, x)
        )

    def written_out(self, x: Tensor, room: Tensor | None = None) -> Tensor:
        size = self.width * len(x)
        matrix = (x.new_empty(size) if room is None else room[:size]).view(self.width, len(x))
        one, columns, *blocks = matrix.split_with_sizes([1, self.dim, *range(self.dim, 0, -1)])
        one.fill_(1)
        columns.copy_(x.T)
        for j, (column, block) in enumerate(zip(columns, blocks, strict=True)):
            torch.mul(columns[j:], column, out=block)
        return matrix


class _Implicit:
    """With many columns the features are too wide to keep, and most rows belong to just one component."""

    def __init__(self, products: Products, x: Tensor) -> None:
        self.products, self.points = products, x

    def scores(self, coefficients: Tensor) -> Tensor:
        products, x = self.products, self.points
        rows = BLOCK_CELLS // products.width
        if x.is_cpu and rows >= 100 and len(coefficients) >= 8:  # half the arithmetic of the general way
            room = x.new_empty(products.width * min(rows, len(x)))
            return torch.cat([coefficients @ products.written_out(p, room) for p in x.split(rows)], 1)
        x = torch.cat([x.new_ones(len(x), 1), x], 1)
        form, scores = x.new_zeros(x.shape[1], x.shape[1]), []
        for packed in coefficients:
            form[products.first, products.second] = packed
            scores.append(torch.linalg.vecdot(x @ form, x))
        return torch.stack(scores)

    def totals(self, weights: Tensor) -> Tensor:
        sums = []
        for weight in weights:
            members = (weight > NEGLIGIBLE).nonzero()[:, 0] if weight.is_cpu else torch.arange(len(weight))
            x, shares = self.points.index_select(0, members), weight.index_select(0, members)
            squares = (x.T @ (x * shares[:, None])).take(self.products.upper)
            sums.append(torch.cat([shares.sum(0, True), shares @ x, squares]))
        return torch.stack(sums)
