"""The scales of a mixture's columns: how coarsely they are recorded, and how tight their clusters are.

A cluster of n rows gets the variance (prior's scatter + its own) / n. In a direction where its own is the
smaller part, that falls as n grows, which rewards merging; where its own is nil, it rewards a spike. So the
prior must be no wider than the tightest clusters in any direction, and a tied value must have a width.
Nothing here depends on the number of components, so that their ELBOs compare.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import gammaincinv
from torch import Tensor

from bbvi.conjugate.features import ROUNDOFF

WIDEST = 0.25  # of a cluster's prior variances, as a share of the column's
OFF_GRID, GRID_ERROR = 0.25, 0.02  # the share of a rounded column's gaps that may be so many steps from whole
FEW_LEVELS = 6  # more tied values than this are rounded, even if unevenly, as the logs of counts are
STRAY_VALUES, FENCE = 3, 3.0  # all but so many values at each end span a range; far is so many ranges beyond
ROWS, ANCHORS = 512, 128  # among which neighbours are sought, and for which; more with many columns
NEAREST, WIDER = 4, 8  # neighbours: the nearest, and so many from all over the nearest twelfth of the rows
TIGHTEST = 0.05  # the share of the rows whose clusters the prior must not widen
ATOM_VARIANCE = 0.02  # of a value that a whole neighbourhood shares, as a share of the prior's elsewhere
FLAT_VARIANCE = 1e-6  # likewise, across a direction in which the rows do not vary at all
THIN = 0.1  # a direction with under this share of the prior's variance is worth a change of axes
TRIMS, KEPT = 3, 0.75  # rounds of finding those directions, and the share of neighbours that each trusts


def steps_and_fences(x: Tensor) -> tuple[Tensor, Tensor]:
    """The step to which each column is rounded, or 0; and the bounds, (2, columns), of all but far values."""
    found = torch.from_numpy(np.array([_step_and_fence(column) for column in np.sort(x.numpy().T)])).T
    return found[0], found[1:]


def _step_and_fence(ordered: np.ndarray) -> tuple[float, float, float]:
    """A sentinel is one value, however frequent, and a real cluster is many."""
    rises = np.diff(ordered, prepend=-np.inf)
    firsts = np.flatnonzero(rises > ROUNDOFF * np.ptp(_inner_ends(ordered[rises > 0])))  # 0.1 + 0.2 is 0.3
    values = ordered[firsts]
    if len(values) == 1:
        return 0.0, -np.inf, np.inf
    gaps = np.diff(values)
    step = _step(gaps, np.diff(firsts, append=len(ordered))) if len(values) < len(ordered) else 0.0
    usual = [*_inner_ends(values), ordered[len(ordered) // 4], ordered[-1 - len(ordered) // 4]]
    margin = FENCE * max(np.ptp(usual), step or gaps.min())
    return step, min(usual) - margin, max(usual) + margin


def _inner_ends(values: np.ndarray) -> np.ndarray:
    strays = min(STRAY_VALUES, len(values) // 3)
    return values[[strays, -1 - strays]]


def _step(gaps: np.ndarray, counts: np.ndarray) -> float:
    """A small gap between neighbouring values that are both frequent. A few uneven levels are exact."""
    weights = np.minimum(counts[1:], counts[:-1])
    step = np.quantile(gaps, OFF_GRID, weights=weights, method="inverted_cdf")
    uneven = np.abs(gaps / step - np.rint(gaps / step)) > GRID_ERROR
    return (
        0.0 if len(counts) <= FEW_LEVELS and np.average(uneven, weights=weights) > OFF_GRID else float(step)
    )


@dataclass(frozen=True)
class Neighbours:
    """Differences between some rows and their neighbours, (rows, neighbours, columns), the nearest first."""

    differences: Tensor
    nearest: int
    growth: float  # the most that their mean square grows from the nearest to the rest, in a smooth density
    rows: int

    @classmethod
    def of(cls, x: Tensor, oblique: bool) -> Neighbours:
        """``oblique`` asks for enough of them to span every direction."""
        dim = x.shape[1]
        anchors = max(ANCHORS, 2 * dim) if oblique else ANCHORS
        x = x[np.random.default_rng(0).permutation(len(x))[: anchors * ROWS // ANCHORS]]
        distances = torch.addmm(x.square().sum(1), x[:anchors], x.T, alpha=-2).fill_diagonal_(torch.inf)
        nearest = min(NEAREST, max(2, len(x) // 12), len(x) - 1)
        widest = max(nearest, len(x) // 12)
        ranks = np.r_[:nearest, np.unique(np.linspace(0, widest - 1, WIDER).round().astype(int))]
        differences = x[distances.numpy().argsort()[:, ranks]].sub_(x[:anchors, None])
        return cls(differences, nearest, (2 * widest / nearest) ** (2 / dim), len(x))

    def column_variances(self, rounding: Tensor) -> tuple[Tensor, Tensor]:
        """Each column's prior variance, and the noise in its values: ``rounding``'s, or an atom's if more."""
        squares = self._mean_squares(self.differences)
        untied = [part.masked_fill(part == 0, torch.nan) for part in squares]
        atoms = self._tightest(untied, rounding).nan_to_num(0).clamp(max=WIDEST)
        noise = rounding.maximum(ATOM_VARIANCE * atoms * (squares[0] == 0).any(0))
        return self._tightest(squares, noise).clamp(ROUNDOFF, WIDEST), noise

    def stretch(self, variances: Tensor, noise: Tensor) -> Tensor | None:
        """A matrix that widens the oblique directions in which clusters are far thinner than ``variances``.

        A redundant column makes such a direction. None if there is none, or too few rows to tell.
        """
        if not 1 < len(variances) <= self.rows / 3:
            return None
        sds, floor = variances.sqrt(), noise / variances + FLAT_VARIANCE
        differences = self.differences / sds
        pairs = differences[:, : self.nearest].flatten(0, 1)
        lengths = pairs.square().sum(1)
        for _ in range(TRIMS):
            kept = pairs[lengths <= lengths.quantile(KEPT)]
            spreads, axes = torch.linalg.eigh(kept.T @ kept / len(kept) + floor.diag())
            lengths = (pairs @ axes).square() @ (1 / spreads.clamp(min=FLAT_VARIANCE))
        shares = self._tightest(self._mean_squares(differences @ axes), floor @ axes.square())
        if not (thin := shares < THIN).any():
            return None
        return (axes * shares.where(thin, 1).rsqrt()) @ axes.T * sds / sds[:, None]

    def _mean_squares(self, differences: Tensor) -> list[Tensor]:
        """Of the nearest and of the rest, scaled so that their low quantile is half a cluster's variance."""
        parts = differences.square().tensor_split([self.nearest], 1)
        return [part.sum(1) / (4 * gammaincinv(part.shape[1] / 2, TIGHTEST)) for part in parts]

    def _tightest(self, squares: list[Tensor], noise: Tensor) -> Tensor:
        """The wider neighbourhoods' scale, unless the nearest show that they reach into other clusters."""
        near, wide = (part.nanquantile(TIGHTEST, 0, interpolation="lower") + noise for part in squares)
        return wide.minimum(self.growth * near)
