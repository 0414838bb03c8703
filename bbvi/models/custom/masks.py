"""The observed columns of a user's model as rows of cells, of which the missing ones do not count."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch.distributions import Distribution

from bbvi.core.cells import SideBySide
from bbvi.core.supports import elementary
from bbvi.data import extremes
from bbvi.data.dataset import EXTREME, FILLED, SEEN
from bbvi.data.extremes import with_medians
from bbvi.data.table import Table

SAMPLE_CELLS, FEWEST_SAMPLED = 2**19, 200


def column(table: Table, name: str, dtype: Any = np.float64) -> np.ndarray:
    """Dense; text as its codes."""
    cells = table.columns[found := table.find(name)]
    dense = cells.toarray() if hasattr(cells, "toarray") else cells
    return np.asarray(dense, np.int64 if found in table.levels else dtype)


def joined(table: Table, names: list[str], dtype: Any = np.float64) -> np.ndarray:
    """(rows, cells), NaN where one is missing."""
    parts = [column(table, name, dtype).reshape(len(table), -1) for name in names]
    return np.hstack([np.where(p < 0, np.nan, p) if p.dtype.kind == "i" else p for p in parts], dtype=dtype)


def sample(table: Table) -> Table:
    """Rows from all over it."""
    width = sum(math.prod(cells.shape[1:]) for cells in table.columns.values())
    count = min(len(table), max(FEWEST_SAMPLED, SAMPLE_CELLS // width))
    return table.take(np.linspace(0, len(table) - 1, count).astype(np.int64))


def survey(table: Table, names: list[str]) -> dict[str, Any]:
    """Each cell's share of gaps, and a stand-in for them."""
    table = table.select(names)
    gaps = sum(
        np.isnan(joined(chunk, names, np.float32)).sum(0)
        for chunk in table.chunks()
        if any(chunk.missing(n).any() for n in names)
    )
    fill = torch.tensor(joined(sample(table), names))
    fill = with_medians(fill).median(0).values
    return {"shares": torch.zeros_like(fill) + torch.as_tensor(gaps) / len(table), "fill": fill}


def fences(table: Table, names: list[str]) -> dict[str, Any]:
    """The limits of ordinary cells, if any cell is beyond them. The likelihood may be one for a long tail."""
    table = table.select(names)
    pooled = len(names) == 1 and table.columns[names[0]].ndim > 2
    limits = extremes.fences(
        torch.tensor(joined(sample(table), names)), len(table), extremes.SKEWED_VOID, pooled=pooled
    )[1]
    found = any(
        extremes.beyond(joined(chunk, names, np.float32), limits.float()).any() for chunk in table.chunks()
    )
    return {"fences": limits} if found else {}


def events(output: Any, names: list[str]) -> list[str]:
    """The columns whose distribution is over whole rows, or may be, so that no one cell can be left out."""
    parts = output.parts if isinstance(output, SideBySide) else dict.fromkeys(names, elementary(output))
    return [name for name in names if not isinstance(parts[name], Distribution) or parts[name].event_shape]


def entries(cells: np.ndarray, shapes: dict[str, list[int]], masks: dict[str, Any]) -> dict[str, np.ndarray]:
    """What a batch needs beside these observations, if they have gaps or extreme cells."""
    extreme = extremes.beyond(cells.reshape(len(cells), -1), masks.get("fences"))
    if not (extreme.any() or np.isnan(cells.min(initial=0))):
        return {}
    seen, start = ~np.isnan(cells).reshape(len(cells), -1) & ~extreme, 0
    for name, shape in shapes.items():
        own = seen[:, start : (start := start + math.prod(shape))]
        if name in masks["events"]:
            own &= own.all(1, keepdims=True)
    fill = np.where(seen, cells.reshape(seen.shape), masks["fill"].numpy().astype(cells.dtype))
    found = {SEEN: seen, FILLED: fill} | ({EXTREME: extreme} if extreme.any() else {})
    return {name: value.reshape(cells.shape) for name, value in found.items()}
