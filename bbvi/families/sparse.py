"""Batches of Gaussians whose precisions share one sparse pattern, held as triangular factors.

Each coordinate is drawn given those before it, xᵢ = Σⱼ Aᵢⱼxⱼ + sᵢεᵢ. A dense core comes first. The rest come
in levels whose members do not depend on each other, so a level is a few tensor operations: independent
groups take one level, and a chain of n takes about log n.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Levels(NamedTuple):
    """Where A has entries outside the core, row by row."""

    rows: Tensor
    columns: Tensor
    counts: Tensor  # of the entries in each level

    def solve(self, entries: Tensor, weights: Tensor | None, vectors: Tensor, transposed: bool) -> Tensor:
        """(I − A)⁻¹ or its transpose, with the arguments of `Root`. ``entries`` get no gradient."""
        if not len(self.rows):
            return vectors
        ends = (self.columns, self.rows) if transposed else (self.rows, self.columns)
        steps = list(zip(*(part.split(self.counts.tolist()) for part in (*ends, entries.T)), strict=True))
        steps = steps[::-1] if transposed else steps
        return _Substitution.apply(vectors.permute(2, 0, 1), weights, steps).permute(1, 2, 0)


class Factors(NamedTuple):
    """Gaussians with the precision (I − A)ᵀ diag(s)⁻² (I − A) + Σ wwᵀ, one for each row of every tensor."""

    mean: Tensor
    log_sd: Tensor  # log s
    entries: Tensor  # of A
    ties: Tensor  # each w: a dense term of rank one, such as a soft sum-to-zero constraint
    core: Tensor  # (I − A)⁻¹ in the core's columns, down to the last row of any level that has most of them


class Root:
    """The map T from standard normal noise to offsets from the mean, for vectors (batch, draws, n).

    With ``weights`` (batch, basis) there is one draw, and the entries and the core are a basis for them to
    mix. No matrix is then formed for each draw.
    """

    def __init__(self, levels: Levels, factors: Factors, weights: Tensor | None = None) -> None:
        self.levels, self.factors, self.weights = levels, factors, weights
        self.sd, self.log_det = factors.log_sd.exp()[:, None], factors.log_sd.sum(1)
        self.squeezes: list[Tensor] = []  # each v gives the factor I − vvᵀ
        for tie in factors.ties.unbind(1):
            direction = self.whiten(tie[:, None])
            stretch = (1 + direction.square().sum(2, keepdim=True)).sqrt()
            self.squeezes.append(direction / (stretch * (1 + stretch)).sqrt())
            self.log_det = self.log_det - stretch.log().flatten()

    def times(self, noise: Tensor) -> Tensor:
        for squeeze in reversed(self.squeezes):
            noise = noise - (noise * squeeze).sum(2, keepdim=True) * squeeze
        height, width = self.factors.core.shape[1:]
        scaled = self.sd * noise
        through = self._product(scaled[..., :width], self.factors.core.mT)
        parts = through[..., :width], through[..., width:] + scaled[..., width:height], scaled[..., height:]
        return self.levels.solve(self.factors.entries, self.weights, torch.cat(parts, 2), transposed=False)

    def whiten(self, gradients: Tensor) -> Tensor:
        """Tᵀ: gradients with respect to the noise."""
        height, width = self.factors.core.shape[1:]
        solved = self.levels.solve(self.factors.entries, self.weights, gradients, transposed=True)
        gradients = self.sd * torch.cat(
            [self._product(solved[..., :height], self.factors.core), solved[..., width:]], 2
        )
        for squeeze in self.squeezes:
            gradients = gradients - (gradients * squeeze).sum(2, keepdim=True) * squeeze
        return gradients

    def _product(self, vectors: Tensor, matrices: Tensor) -> Tensor:
        if self.weights is None:
            return vectors @ matrices
        return (self.weights[..., None] * vectors).flatten(1)[:, None] @ matrices.flatten(0, 1)


class _Substitution(torch.autograd.Function):
    """Level by level and in place, with the coordinates on the first axis so that gathers read whole rows."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor, weights: Tensor | None, steps: list[tuple[Tensor, ...]]) -> Tensor:
        solved = vectors.clone(memory_format=torch.contiguous_format)
        flat = solved.flatten(1)
        for into, source, entries in steps:
            values = entries if weights is None else entries @ weights.T
            flat.index_add_(0, into, solved.index_select(0, source).mul_(values[..., None]).flatten(1))
        ctx.save_for_backward(solved, weights)
        ctx.steps = steps
        return solved

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        solved, weights = ctx.saved_tensors
        adjoint, slopes = (
            gradient[..., 0].clone(memory_format=torch.contiguous_format),
            torch.zeros_like(weights),
        )
        for into, source, entries in reversed(ctx.steps):
            arriving = adjoint.index_select(0, into)
            slopes.addmm_(solved[..., 0].index_select(0, source).mul_(arriving).T, entries)
            adjoint.index_add_(0, source, arriving.mul_(entries @ weights.T))
        return adjoint[..., None], slopes, None
