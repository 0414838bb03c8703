"""Telling a symmetric copy of a mode, such as a mixture's other labelling, from another solution."""

from __future__ import annotations

import torch
from torch import Tensor

from bbvi.core.bijections import elementary
from bbvi.core.target import Request, Target
from bbvi.distributions import Flat
from bbvi.families.gaussian import Gaussian

DRAWS = 32
MOVED = 2.0  # sds
MOST_AMBIGUOUS = 3  # numbers; two positions in space that explain the data equally are both worth knowing
SAME_TOTAL = 0.05  # nats


class Symmetry:
    """A copy fits each row as the mode does, and either swaps or negates some numbers, or changes many.

    A lone number with two values is no copy, and a bare density has no data for copies to agree on.
    """

    def __init__(self, target: Target, frame: Gaussian, peak: Tensor, random: torch.Generator) -> None:
        self.target, self.random = target, random
        draws = frame.loc + frame.times(torch.randn(DRAWS, len(frame.loc), generator=random))
        numbers, rows, totals = self._describe(torch.cat([peak, draws]))
        self.numbers, self.rows, self.total = numbers[0], rows[0], totals[0]
        usable = totals[1:].isfinite()
        self.sd, self.row_variance = numbers[1:][usable].std(0), rows[1:][usable].var(0).sum()

    def copies(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Which points are copies, and for each, which numbers it swaps or negates."""
        numbers, rows, totals = self._describe(points)
        moved = (numbers - self.numbers).abs() > MOVED * self.sd
        sizes, order = self.numbers.abs().sort()
        rearranged = ((numbers.abs().sort(1).values - sizes).abs() <= MOVED * self.sd[order]).all(1)
        if self.row_variance > 0:
            same_fit = (rows - self.rows).square().sum(1) < self.row_variance
        else:
            priors = self.target.joint.trace.priors.values()
            bare = all(isinstance(elementary(prior), Flat) for prior in priors)
            same_fit = ((totals - self.total).abs() < SAME_TOTAL) & (not bare)
        count = moved.sum(1)
        return same_fit & ((count > MOST_AMBIGUOUS) | (rearranged & (count > 1))), moved & rearranged[:, None]

    def _describe(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The unconstrained latents as the model wrote them, each row's term, and the whole likelihood."""
        layout, numbers = self.target.layout, points.clone()
        found = self.target(points, {}, Request(rows=True, record=self.random, isolate=True))
        for name, view in layout.unpack(*layout.split(numbers)).items():
            if name in found.placed:
                view.copy_(found.placed[name][..., 0])
        assert found.rows is not None
        return numbers, found.rows, found.likelihood
