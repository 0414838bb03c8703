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

    def solve(self, entries: Tensor, vectors: Tensor, transposed: bool) -> Tensor:
        """(I − A)⁻¹ or its transpose, for ``entries`` (batch, entries) and ``vectors`` (batch, draws, n)."""
        if not len(self.rows):
            return vectors
        return _Substitution.apply(entries.T, vectors.permute(2, 0, 1), self, transposed).permute(1, 2, 0)


class Factors(NamedTuple):
    """Gaussians with the precision (I − A)ᵀ diag(s)⁻² (I − A) + Σ wwᵀ, one for each row of every tensor."""

    mean: Tensor
    log_sd: Tensor  # log s
    entries: Tensor  # of A
    ties: Tensor  # each w: a dense term of rank one, such as a soft sum-to-zero constraint
    core: Tensor  # (I − A)⁻¹ among the first coordinates


class Root:
    """The map T from standard normal noise to offsets from the mean, for vectors (batch, draws, n).

    With ``weights`` (batch, basis) the core is a basis, which they mix without forming each matrix.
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
        mixed = self._through_core(self.sd * noise, self.factors.core.mT)
        return self.levels.solve(self.factors.entries, mixed, transposed=False)

    def whiten(self, gradients: Tensor) -> Tensor:
        """Tᵀ: gradients with respect to the noise."""
        gradients = self.levels.solve(self.factors.entries, gradients, transposed=True)
        gradients = self.sd * self._through_core(gradients, self.factors.core)
        for squeeze in self.squeezes:
            gradients = gradients - (gradients * squeeze).sum(2, keepdim=True) * squeeze
        return gradients

    def _through_core(self, vectors: Tensor, matrices: Tensor) -> Tensor:
        head, rest = vectors.tensor_split([matrices.shape[-1]], 2)
        if self.weights is None:
            return torch.cat([head @ matrices, rest], 2)
        each = torch.bmm(head[:, 0].expand(len(matrices), -1, -1), matrices)
        return torch.cat([(each * self.weights.T[..., None]).sum(0)[:, None], rest], 2)


class _Substitution(torch.autograd.Function):
    """Level by level and in place, with the coordinates on the first axis so that gathers read whole rows."""

    @staticmethod
    def forward(ctx: Any, entries: Tensor, vectors: Tensor, levels: Levels, transposed: bool) -> Tensor:
        entries, solved = entries.contiguous(), vectors.clone(memory_format=torch.contiguous_format)
        ends = (levels.columns, levels.rows) if transposed else (levels.rows, levels.columns)
        steps = list(zip(*(part.split(levels.counts.tolist()) for part in (*ends, entries)), strict=True))
        flat = solved.flatten(1)
        for into, source, values in reversed(steps) if transposed else steps:
            flat.index_add_(0, into, solved.index_select(0, source).mul_(values[..., None]).flatten(1))
        ctx.save_for_backward(entries, solved)
        ctx.levels, ctx.transposed, ctx.steps = levels, transposed, steps
        return solved

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        entries, solved = ctx.saved_tensors
        adjoint = _Substitution.apply(entries, gradient, ctx.levels, not ctx.transposed)
        slopes = [
            adjoint.index_select(0, into).mul_(solved.index_select(0, source))
            for into, source, _ in ctx.steps
        ]
        products = torch.cat(slopes)
        return products.sum(2) if products.shape[2] > 1 else products[..., 0], adjoint, None, None
