"""Tables that are already Python objects: frames, dicts, arrays, tensors, sparse matrices and AnnData."""

import zlib
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from bbvi.data.readers.cells import Column, Conventions
from bbvi.data.readers.columns import UNNAMED, ArrowColumn, assemble, checked, convert, labels_rows
from bbvi.data.table import VOCABULARY, Table, fold, some
from bbvi.errors import InputError


def read_object(source: Any, conventions: Conventions) -> Table:
    if type(source).__module__.startswith("polars") and hasattr(source, "collect"):
        source = source.collect()
    if hasattr(source, "obs_names"):
        return _from_anndata(source.to_memory() if source.isbacked else source, conventions)
    if isinstance(source, list) and source and all(isinstance(row, Mapping) for row in source):
        names = dict.fromkeys(name for row in source for name in row)
        source = {name: np.fromiter((row.get(name) for row in source), object) for name in names}
    if hasattr(source, "to_frame"):  # a series
        source = source.to_frame("x" if source.name in (None, "") else source.name)
    if isinstance(source, pd.DataFrame):
        return replace(_from_frame(list(source.items()), conventions), index=source.index)
    if hasattr(source, "__arrow_c_stream__"):
        frame = pa.table(source)
        return _from_frame(list(zip(frame.column_names, frame.columns, strict=True)), conventions)
    if isinstance(source, np.ndarray) and source.dtype.names:
        source = {name: source[name] for name in source.dtype.names}
    if not (hasattr(source, "shape") or isinstance(source, Mapping | list | tuple | range)):
        raise InputError(f"Data must be a path, a frame, a dict or an array, not {type(source).__name__}.")
    return _from_mapping(source if isinstance(source, Mapping) else {"x": source}, conventions)


def _from_anndata(data: Any, conventions: Conventions) -> Table:
    """``X`` is the matrix ``x``. A digest of its variables is its unit, so that new rows have the same."""
    matrices = {n: _to_array(n, x) for n, x in [("x", data.X), *data.layers.items()] if n and x is not None}
    table = _from_frame([*matrices.items(), *data.obs.items()], conventions)
    names = data.var_names.tolist()
    unit = f"[{len(names):,} variables, with names and order of digest {zlib.crc32(repr(names).encode()):x}]"
    units = table.units | dict.fromkeys(matrices, unit)
    return replace(table, constants={VOCABULARY: names}, units=units, index=data.obs.index)


def _from_frame(items: list[tuple[Any, Any]], conventions: Conventions) -> Table:
    notes: list[str] = []
    if len(items) > 1 and UNNAMED.fullmatch(name := str(items[0][0])):
        items = items[labels_rows(name, _to_arrow(items[0][1])[0], notes) :]
    return assemble([(str(name), _column(str(name), cells, conventions)) for name, cells in items], notes)


def _from_mapping(source: Mapping, conventions: Conventions) -> Table:
    labelled, index = _aligned({k: v for k, v in source.items() if isinstance(v, pd.Series | pd.DataFrame)})
    entries = {str(name): _to_array(str(name), value) for name, value in {**source, **labelled}.items()}
    lengths = {name: entry.shape[0] for name, entry in entries.items() if entry.ndim}
    if not lengths:
        raise InputError("The data has no rows: it needs at least one array or list.")
    defining = [lengths[name] for name in lengths if fold(name) == fold(conventions.rows_of or "")]
    commonest = max((count, length) for length, count in Counter(lengths.values()).items())[1]
    rows = lengths.get(conventions.rows_of or "", defining[0] if defining else commonest)
    columns = [(name, _column(name, entries[name], conventions)) for name in lengths if lengths[name] == rows]
    constants = {name: _constant(entry) for name, entry in entries.items() if lengths.get(name) != rows}
    return replace(assemble(columns), constants=constants, index=index if len(index) == rows else None)


def _aligned(entries: dict[Any, Any]) -> tuple[dict[Any, Any], pd.Index]:
    """Series and frames on the index that pandas gives them together. Far shorter ones are not about rows."""
    longest = max(map(len, entries.values()), default=0)
    entries = {name: entry for name, entry in entries.items() if 2 * len(entry) >= longest}
    try:
        index = pd.DataFrame({name: pd.Series(False, entry.index) for name, entry in entries.items()}).index
    except (ValueError, TypeError) as error:
        raise InputError(f"The series {some(list(entries))} cannot be aligned by index: {error}.") from None
    return {name: e if e.index.equals(index) else e.reindex(index) for name, e in entries.items()}, index


def _to_array(name: str, value: Any) -> Any:
    """A NumPy array, a CSR matrix or a series, without a copy where that is possible."""
    if hasattr(value, "tocsr"):
        return value.tocsr()
    if isinstance(value, pd.Series | pd.Categorical | pd.Index):
        return pd.Series(value)  # keeps categories and time zones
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
    array = entry if hasattr(entry, "tocsr") else np.asarray(entry)
    return array if array.ndim and array.dtype.kind in "biuf" else array.tolist()


def _column(name: str, entry: Any, conventions: Conventions) -> Column:
    if hasattr(type(entry), "tocsr"):
        return Column(entry, fault="" if np.isfinite(entry.data).all() else "NaN or inf in a sparse matrix.")
    if isinstance(entry, np.ndarray):
        if entry.dtype.kind == "c":
            raise InputError(f"{name!r} holds complex numbers; give the real and imaginary parts apart.")
        if entry.ndim > 1 and entry.dtype.kind not in "biuf":
            try:
                entry = entry.astype(np.float64)
            except (ValueError, TypeError):
                raise InputError(f"{name!r} is a matrix with text in it; give a frame or a dict.") from None
        if entry.dtype.kind in "mM":  # Arrow lacks hours, weeks and months
            entry = entry.astype(f"{entry.dtype.kind}8[us]")
        if not entry.dtype.isnative:  # torch and Arrow refuse the other byte order
            entry = entry.astype(entry.dtype.newbyteorder())
        if entry.dtype.kind in "biuf" and not (entry.ndim == 1 and conventions.keeps_text(name)):
            return checked(Column(entry.view(np.uint8) if entry.dtype == bool else entry), conventions)
    array, typed = _to_arrow(entry)
    conventions = replace(conventions, typed=typed, ordered=isinstance(entry, pd.Series))
    return convert(name, ArrowColumn.of(array), conventions, np.empty)


def _to_arrow(values: Any) -> tuple[pa.Array, bool]:
    """The values, and whether they have one type. Mixed or exotic cells go by their text."""
    if isinstance(values, pa.ChunkedArray):
        return values, True
    if isinstance(values.dtype, pd.CategoricalDtype):
        codes, categories = values.cat.codes.to_numpy(), _to_arrow(values.cat.categories.to_series())[0]
        categories = pa.chunked_array([categories]).combine_chunks()
        return pa.DictionaryArray.from_arrays(codes, categories, mask=codes < 0), True
    if values.dtype.kind == "S":
        values = np.char.decode(values, "utf-8", "backslashreplace")
    with suppress(pa.ArrowException, OverflowError, TypeError):
        if not isinstance((array := pa.array(values, from_pandas=True)).type, pa.BaseExtensionType):
            return array, True
    return pa.array([None if pd.isna(cell) is True else str(cell) for cell in values], pa.string()), False
