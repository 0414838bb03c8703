"""Tables that are already Python objects: frames, dicts, arrays, tensors and sparse matrices."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from bbvi.data.readers.cells import Conventions
from bbvi.data.readers.columns import ArrowColumn, Column, assemble, checked, convert
from bbvi.data.readers.grid import is_row_labels
from bbvi.data.table import Table, fold
from bbvi.errors import InputError


def read_object(source: Any, conventions: Conventions, rows_of: str | None = None) -> Table:
    library = type(source).__module__.partition(".")[0]
    if library == "polars" and hasattr(source, "collect"):
        source = source.collect()
    if isinstance(source, list) and source and all(isinstance(row, Mapping) for row in source):
        names = dict.fromkeys(name for row in source for name in row)
        source = {name: np.fromiter((row.get(name) for row in source), object) for name in names}
    if hasattr(source, "to_frame"):  # a series
        source = source.to_frame("x" if source.name in (None, "") else source.name)
    if hasattr(source, "iloc"):
        table = _from_frame([(name, _to_arrow(series)) for name, series in source.items()], conventions)
        return replace(table, index=source.index)
    if hasattr(source, "__arrow_c_stream__"):
        frame = pa.table(source)
        return _from_frame(list(zip(frame.column_names, frame.columns, strict=True)), conventions)
    if isinstance(source, np.ndarray) and source.dtype.names:
        source = {name: source[name] for name in source.dtype.names}
    if isinstance(source, Mapping):
        return _from_mapping(source, conventions, rows_of)
    if not (hasattr(source, "shape") or isinstance(source, list | tuple | range)):
        raise InputError(f"Data must be a path, a frame, a dict or an array, not {type(source).__name__}.")
    return _from_mapping({"x": source}, conventions, None)


def _from_frame(arrays: list[tuple[Any, pa.Array]], conventions: Conventions) -> Table:
    notes = []
    if len(arrays) > 1 and is_row_labels(str(arrays[0][0]), arrays[0][1]):
        arrays, notes = arrays[1:], ["Left out the unnamed first column, which labels the rows."]
    return assemble([convert(ArrowColumn.of(str(name), array), conventions) for name, array in arrays], notes)


def _from_mapping(source: Mapping, conventions: Conventions, rows_of: str | None) -> Table:
    entries = {str(name): _to_array(str(name), value) for name, value in source.items()}
    lengths = {name: entry.shape[0] for name, entry in entries.items() if entry.ndim}
    if not lengths:
        raise InputError("The data has no rows: it needs at least one array or list.")
    defining = [name for name in lengths if fold(name) == fold(str(rows_of))]
    if rows_of is not None and defining:
        rows = lengths[rows_of if rows_of in lengths else defining[0]]
    else:  # the commonest length, and of equally common ones the greatest
        rows = max((count, length) for length, count in Counter(lengths.values()).items())[1]
    columns = [_column(name, entries[name], conventions) for name in lengths if lengths[name] == rows]
    constants = {name: _constant(entry) for name, entry in entries.items() if lengths.get(name) != rows}
    return replace(assemble(columns), constants=constants)


def _to_array(name: str, value: Any) -> Any:
    """A NumPy array, a CSR matrix or a series, without a copy where that is possible."""
    if hasattr(value, "tocsr"):
        return value.tocsr()
    if hasattr(value, "iloc") and value.ndim == 1:
        return value  # keeps a categorical's type
    if hasattr(value, "detach"):
        tensor = value.detach().cpu().to_dense()
        return (tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor).numpy()
    if isinstance(value, np.ma.MaskedArray):
        return np.ma.filled(value.astype(float if value.dtype.kind in "biuf" else object), np.nan)
    if isinstance(value, list | tuple) and any(isinstance(cell, str) for cell in value):
        return np.fromiter(value, dtype=object)  # NumPy would pad every string to the longest
    try:
        return value if isinstance(value, np.memmap) else np.asarray(value)
    except (ValueError, RuntimeError) as error:
        raise InputError(f"{name!r} is not a rectangular array: {str(error).splitlines()[0]}") from None


def _constant(entry: Any) -> Any:
    """Numeric arrays stay arrays; scalars and text become plain Python values."""
    if hasattr(entry, "tocsr"):
        return entry
    array = np.asarray(entry)
    return array if array.ndim and array.dtype.kind in "biuf" else array.tolist()


def _column(name: str, entry: Any, conventions: Conventions) -> Column:
    if hasattr(entry, "tocsr"):
        finite = np.isfinite(entry.data).all()
        return Column(name, entry, fault="" if finite else f"The sparse matrix {name!r} holds NaN or inf.")
    if isinstance(entry, np.ndarray):
        if entry.dtype.kind == "c":
            raise InputError(f"{name!r} holds complex numbers; give the real and imaginary parts apart.")
        if entry.ndim > 1 and entry.dtype.kind not in "biuf":
            try:
                entry = entry.astype(np.float64)
            except (ValueError, TypeError):
                raise InputError(
                    f"{name!r} is a matrix with text in it; give a frame or a dict of columns."
                ) from None
        if not entry.dtype.isnative:  # torch and Arrow refuse the other byte order
            entry = entry.astype(entry.dtype.newbyteorder())
        if entry.dtype.kind in "biuf" and not (entry.ndim == 1 and conventions.keeps_text(name)):
            return checked(name, entry.view(np.uint8) if entry.dtype == bool else entry, conventions)
    return convert(ArrowColumn.of(name, _to_arrow(entry)), conventions)


def _to_arrow(values: Any) -> pa.Array:
    if getattr(values.dtype, "kind", "") == "S":
        values = np.char.decode(values, "utf-8", "backslashreplace")
    try:
        array = pa.array(values, from_pandas=True)
        if not isinstance(getattr(array.type, "value_type", array.type), pa.BaseExtensionType):
            return array
    except (pa.ArrowException, OverflowError, TypeError):
        pass
    import pandas as pd  # mixed or exotic cells, such as periods and intervals, go by their text

    return pa.array([None if pd.isna(cell) is True else str(cell) for cell in values], pa.string())
