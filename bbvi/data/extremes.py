"""Cells that lie far beyond all the rest of their column, as a typing slip or a code of 99999 does."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

MOST_EXTREME, FEWEST_CELLS = 0.02, 20  # share of a column's cells at each end; in a column that is judged
FLOAT32_DIGITS = 1e4  # the largest count, or offset in sds, at which float32 serves
VOID = 2.0  # between an extreme cell and the rest, in units of the rest's range
SKEWED_VOID = 100.0  # the same under a likelihood that may expect a long tail
SAMPLED_PIXELS = 2**17


def bulk(cells: Tensor, void: float = VOID) -> tuple[Tensor, Tensor]:
    """The least and the greatest of each column of (rows, columns), but for extreme cells and NaNs.

    A long tail has no void in it, so it is part of the bulk. So is all of a column that hardly varies.
    """
    if len(cells) < FEWEST_CELLS:
        return with_medians(cells).aminmax(dim=0)
    ordered, tail = with_medians(cells).sort(0).values, max(1, int(MOST_EXTREME * len(cells)))

    def last(rising: Tensor) -> Tensor:
        end = rising[-tail - 1 :]
        reach = end[:-1] - rising[tail]
        beyond = ((end.diff(dim=0) > void * reach) & (reach > 0)).cumsum(0) > 0
        return end.gather(0, (~beyond).sum(0)[None])[0]

    return -last(-ordered.flip(0)), last(ordered)


def fences(sample: Tensor, rows: int, void: float, *, pooled: bool) -> tuple[Tensor, Tensor]:
    """(2, columns) each: the `bulk` of a sample of so many rows, and the limits of ordinary cells.

    The rows outside the sample reach further. ``pooled`` columns, such as pixels, are judged together.
    """
    low, high = bulk(sample.reshape(-1, 1)[:SAMPLED_PIXELS] if pooled else sample, void)
    judged = (high > low) & (len(sample) >= FEWEST_CELLS)
    reach = void * math.sqrt(rows / len(sample)) * (high - low).where(judged, torch.inf)
    return torch.stack([low, high]), torch.stack([low - reach, high + reach])


def beyond(cells: np.ndarray, limits: Tensor | None) -> np.ndarray:
    """Which of (rows, columns) lie beyond these `fences`; one False if there are none."""
    if limits is None:
        return np.zeros((), bool)
    return (cells < limits[0].numpy()) | (cells > limits[1].numpy())


def notes(chunks: Iterable[np.ndarray], limits: Tensor | None, names: list[str]) -> list[str]:
    """A line on the extreme cells, if there are any."""
    found, start = [], 0
    for x in () if limits is None else chunks:
        found += [(start + row, cell, x[row, cell]) for row, cell in np.argwhere(beyond(x, limits))]
        start += len(x)
    if not found:
        return []
    row, cell, value = found[0]
    return [
        f"Extreme cells left out of the fit: {len(found):,}. The first is {value:g}, in row {row + 1} of "
        f"column {names[cell]!r}."
    ]


def with_medians(cells: Tensor) -> Tensor:
    """With each gap filled by its column's median."""
    gaps = cells.isnan()
    return cells.where(~gaps, cells.nanmedian(0).values.nan_to_num()) if gaps.any() else cells
