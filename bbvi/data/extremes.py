"""Cells that lie far beyond all the rest of their column, as a typing slip or a code of 99999 does."""

from __future__ import annotations

from torch import Tensor

MOST_EXTREME, FEWEST_CELLS = 0.02, 20  # share of a column's cells at each end; in a column that is judged
FLOAT32_DIGITS = 1e4  # the largest count, or offset in sds, at which float32 serves
VOID = 2.0  # between an extreme cell and the rest, in units of the rest's range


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


def with_medians(cells: Tensor) -> Tensor:
    """With each gap filled by its column's median."""
    gaps = cells.isnan()
    return cells.where(~gaps, cells.nanmedian(0).values.nan_to_num()) if gaps.any() else cells
