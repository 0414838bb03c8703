"""Names and labels that a netCDF file can hold."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

LONGEST = 60  # characters; netCDF allows 256 bytes


class Names:
    """Variables and dimensions share one namespace, so whichever comes second gets an underscore."""

    def __init__(self, *reserved: str) -> None:
        self.given = {("dimension", name): name for name in reserved}
        self.taken = set(reserved)

    def __call__(self, kind: str, wanted: str) -> str:
        if (kind, wanted) not in self.given:
            name = re.sub(r"[/\x00-\x1f\x7f\ud800-\udfff]|^\.+$", "_", wanted)[:LONGEST].strip() or "_"
            while name in self.taken:
                name += "_"
            self.taken.add(name)
            self.given[kind, wanted] = name
        return self.given[kind, wanted]


def text(value: Any) -> str:
    """HDF5's strings hold neither NUL nor half a surrogate pair."""
    return re.sub(r"[\x00\ud800-\udfff]", "\ufffd", str(value))


def labels(values: Sequence[Any]) -> np.ndarray:
    if all(isinstance(value, int | np.integer) for value in values):
        return np.array(values, np.int64)
    if all(isinstance(value, float | np.floating) for value in values):
        return np.array(values, np.float64)
    return np.array([text(value) for value in values], object)


def index_columns(index: pd.Index | None) -> dict[str, Any]:
    """The levels of a frame's index, by name. One that only counts the rows has none."""
    if index is None or (index.name is None and index.equals(pd.RangeIndex(len(index)))):
        return {}
    unnamed = ["index"] if index.nlevels == 1 else [f"index_{k + 1}" for k in range(index.nlevels)]
    names = [
        default if name is None else str(name) for name, default in zip(index.names, unnamed, strict=True)
    ]
    levels = (index.get_level_values(k) for k in range(index.nlevels))
    arrays = ((level if level.dtype.kind in "iuf" else level.astype(str)).array for level in levels)
    return dict(zip(names, arrays, strict=True))
