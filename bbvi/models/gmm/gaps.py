"""Closes the empty stretches before far values, whose squares float64 could not take from a tied scatter.

A cluster that moves as a whole keeps its rows, its weight and its scatter, and its mean is moved back.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

Places = dict[int, Tensor]  # by column: some ascending values, and where the fit has them; (2, values)


def far_cells(chunks: Iterable[Tensor], fence: Tensor) -> list[Tensor]:
    """Each column's cells beyond the fence."""
    rows = torch.cat([x[((x < fence[0]) | (x > fence[1])).any(1)] for x in chunks])
    return [cells[(cells < low) | (cells > high)] for cells, (low, high) in zip(rows.T, fence.T, strict=True)]


def closer(cells: Tensor, fence: Tensor) -> Tensor:
    """One column's places, with no gap wider than its fence, which stays where it is."""
    values = torch.cat([cells, fence]).unique()
    places = torch.cat([values.new_zeros(1), values.diff().clamp(max=fence[1] - fence[0]).cumsum(0)])
    return torch.stack([values, places - places[values == fence[0]] + fence[0]])


def moved(cells: Tensor, places: Places, *, back: bool = False) -> Tensor:
    """Each cell, along the last axis, goes with the nearest of its column's values."""
    cells = cells.clone() if places else cells
    for column, pairs in places.items():
        source, target = (pairs.flip(0) if back else pairs).to(cells)
        nearest = torch.bucketize(cells[..., column].contiguous(), (source[1:] + source[:-1]) / 2)
        cells[..., column] = cells[..., column] - source[nearest] + target[nearest]
    return cells
