"""Any table a user has, as a ``Table``."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bbvi.data.table import Table
from bbvi.errors import InputError


def read_table(source: Any, *, encoding: str | None = None, rows_of: str | None = None, **options: Any) -> Table:
    import pandas as pd

    if isinstance(source, Table):
        return source
    if isinstance(source, str | Path):
        if not Path(source).exists():
            raise InputError(f"There is no file {str(source)!r}.")
        if str(source).endswith(".npy"):
            return Table({"x": np.load(source, mmap_mode="r")})
        source = (
            pd.read_parquet(source) if str(source).endswith(".parquet") else pd.read_csv(source, encoding=encoding)
        )
    if hasattr(source, "tocsr"):
        return Table({"x": source.tocsr()})
    if hasattr(source, "columns"):
        source = {str(name): source[name].to_numpy() for name in source.columns}
    if not isinstance(source, Mapping):
        source = {"x": source}
    arrays = {name: np.asarray(v.detach().numpy() if hasattr(v, "detach") else v) for name, v in source.items()}
    lengths = Counter(len(array) for array in arrays.values() if array.ndim)
    rows = len(arrays[rows_of]) if rows_of in arrays else lengths.most_common(1)[0][0]
    table = Table({})
    for name, array in arrays.items():
        if array.shape[:1] != (rows,):
            table.constants[name] = array if array.ndim else array.item()
        elif array.dtype.kind in "biuf":
            table.columns[name] = array.astype(np.uint8) if array.dtype == bool else array
        else:
            table.columns[name], levels = pd.factorize(array, sort=True)
            table.levels[name] = [str(level) for level in levels]
    return table
