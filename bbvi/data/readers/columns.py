"""Arrow columns, chunk by chunk, into the NumPy columns of a ``Table``."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bbvi.data.readers.cells import NOT_A_NUMBER, Conventions, interpret, tidy
from bbvi.data.table import CHUNK_CELLS, Table
from bbvi.errors import InputError

Allocate = Callable[[tuple[int, ...], Any], np.ndarray]
LEFT_OUT = "Left out {}: neither numbers nor text."


@dataclass(frozen=True)
class Column:
    name: str
    values: Any  # None if the column cannot be represented at all
    levels: list[str] | None = None
    fault: str = ""
    note: str = ""  # with {} for the names of all the columns that share it


@dataclass(frozen=True)
class ArrowColumn:
    """A column that can be walked more than once without being held in memory."""

    name: str
    type: pa.DataType
    rows: int
    chunks: Callable[[], Iterable[pa.Array]]

    @classmethod
    def of(cls, name: str, array: pa.Array | pa.ChunkedArray) -> ArrowColumn:
        return cls(name, array.type, len(array), lambda: getattr(array, "chunks", [array]))

    def placed_chunks(self) -> Iterator[tuple[slice, pa.Array]]:
        start = 0
        for chunk in self.chunks():
            if len(chunk):
                yield slice(start, start + len(chunk)), chunk
                start += len(chunk)


def assemble(columns: Sequence[Column], notes: Iterable[str] = ()) -> Table:
    """One table from its columns, with each shared note given once."""
    for name, count in Counter(column.name for column in columns).items():
        if count > 1:
            raise InputError(
                f"The column name {name!r} appears {count} times; give each column its own name."
            )
    sharing = defaultdict(list)
    for column in columns:
        if column.note:
            sharing[column.note].append(column.name)
    return Table(
        columns={column.name: column.values for column in columns if column.values is not None},
        levels={column.name: column.levels for column in columns if column.levels is not None},
        faults={column.name: column.fault for column in columns if column.fault},
        notes=(*notes, *(note.format(_list_some(names)) for note, names in sharing.items())),
    )


def convert(column: ArrowColumn, conventions: Conventions, allocate: Allocate = np.empty) -> Column:
    kind, types = column.type, pa.types
    if types.is_dictionary(kind) and not types.is_nested(kind.value_type):
        return _from_text(column, conventions.with_text(column.name), allocate)
    if types.is_temporal(kind):
        return _from_text(column, conventions.with_text(column.name), allocate)
    if types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind):
        return _from_text(column, conventions, allocate)
    if _is_numeric(kind) and conventions.keeps_text(column.name):
        return _from_text(column, conventions, allocate)
    if _is_numeric(kind):
        return checked(column.name, _numbers(column, allocate), conventions, allocate)
    if _is_list(kind) and _is_numeric(kind.value_type):
        return _from_lists(column, conventions, allocate)
    return Column(
        column.name, None, fault=f"Column {column.name!r} holds {kind}, not numbers or text.", note=LEFT_OUT
    )


def checked(name: str, values: np.ndarray, conventions: Conventions, allocate: Allocate = np.empty) -> Column:
    """A numeric column, with the user's markers made missing and with a fault if it holds an infinity."""
    markers = conventions.missing_numbers if conventions.missing else ()
    if len(markers) and any(np.isin(values[rows], markers).any() for rows in _runs(values)):
        source, values = values, allocate(values.shape, np.float64)
        for rows in _runs(values):
            values[rows] = np.where(np.isin(source[rows], markers), np.nan, source[rows])
    for rows in _runs(values) if values.dtype.kind == "f" else ():
        if (infinite := np.isinf(values[rows])).any():
            place = np.argwhere(infinite)[0]
            fault = _fault(name, rows.start + place[0], str(values[rows][tuple(place)]), NOT_A_NUMBER)
            return Column(name, values, fault=fault)
    return Column(name, values)


def _numbers(column: ArrowColumn, allocate: Allocate) -> np.ndarray:
    kind = column.type
    exact = pa.types.is_integer(kind) or pa.types.is_boolean(kind)
    if not (kind == pa.float32() or (exact and not any(chunk.null_count for chunk in column.chunks()))):
        kind = pa.float64()
    elif pa.types.is_boolean(kind):
        kind = pa.uint8()
    values = allocate((column.rows,), kind.to_pandas_dtype())
    for rows, chunk in column.placed_chunks():
        values[rows] = (chunk if chunk.type == kind else chunk.cast(kind, safe=False)).to_numpy(False)
    return values


def _from_lists(column: ArrowColumn, conventions: Conventions, allocate: Allocate) -> Column:
    lengths = {n for chunk in column.chunks() for n in pc.unique(pc.list_value_length(chunk)).to_pylist()}
    if len(lengths := lengths - {None}) != 1:
        return Column(
            column.name, None, fault=f"Column {column.name!r} holds lists of unequal length.", note=LEFT_OUT
        )
    width = lengths.pop()
    values = allocate(
        (column.rows, width), np.float32 if column.type.value_type == pa.float32() else np.float64
    )
    for rows, chunk in column.placed_chunks():
        cells = chunk.flatten().cast(pa.float64(), safe=False).to_numpy(False)
        values[rows] = np.nan
        values[rows][np.asarray(chunk.is_valid())] = cells.reshape(len(chunk) - chunk.null_count, width)
    return checked(column.name, values, conventions, allocate)


def _from_text(column: ArrowColumn, conventions: Conventions, allocate: Allocate) -> Column:
    name = column.name
    codes, spellings, counts = _encode(column, allocate)
    meaning = interpret(name, spellings, counts, conventions)
    fault = ""
    if meaning.suspects is not None and meaning.suspects.any():
        hits = (rows.start + np.flatnonzero(meaning.suspects[codes[rows]]) for rows in _runs(codes))
        row = next(found[0] for found in hits if len(found))
        word = tidy(spellings[codes[row] :][:1])[0].as_py()
        fault = _fault(name, row, word, meaning.complaint, others=counts[meaning.suspects].sum() - 1)
    values = codes if meaning.levels is not None else allocate(codes.shape, np.float64)
    for rows in _runs(codes):
        values[rows] = meaning.values[codes[rows]]
    if meaning.levels is not None:
        return Column(name, values, meaning.levels, note=meaning.note)
    numbers = checked(name, values, conventions, allocate)
    return Column(name, numbers.values, fault=fault or numbers.fault, note=meaning.note)


def _encode(column: ArrowColumn, allocate: Allocate) -> tuple[np.ndarray, pa.Array, np.ndarray]:
    """Each row's index into the column's distinct strings, those strings, and how often each occurs."""
    codes = allocate((column.rows,), np.int64)
    dictionaries, offset = [pa.array([], pa.large_string())], 0
    for rows, chunk in column.placed_chunks():
        encoded = _spell(chunk).fill_null("").dictionary_encode()
        codes[rows] = np.asarray(encoded.indices, dtype=np.int64) + offset
        dictionaries.append(encoded.dictionary)
        offset += len(encoded.dictionary)
    merged = pa.concat_arrays(dictionaries).dictionary_encode()
    counts = np.zeros(len(merged.dictionary), np.int64)
    for rows in _runs(codes):
        codes[rows] = np.asarray(merged.indices)[codes[rows]]
        counts += np.bincount(codes[rows], minlength=len(counts))
    return codes, merged.dictionary, counts


def _spell(chunk: pa.Array) -> pa.Array:
    """Values as a text file would have them, so that levels match across formats."""
    if pa.types.is_dictionary(chunk.type):
        return _spell(chunk.dictionary).take(chunk.indices)
    if pa.types.is_floating(chunk.type):
        chunk = pc.if_else(pc.is_nan(chunk), None, chunk)
    text = chunk.cast(pa.large_string())
    if pa.types.is_timestamp(chunk.type) or pa.types.is_time(chunk.type):
        return pc.replace_substring_regex(text, r"( 00:00:00)?(\.0+)?$", "")
    return text


def _runs(values: np.ndarray) -> Iterator[slice]:
    size = max(1, CHUNK_CELLS // max(1, values[:1].size))
    return (slice(start, start + size) for start in range(0, len(values), size))


def _fault(name: str, row: int, word: str, complaint: str, others: int = 0) -> str:
    more = f" (and {others:,} more like it)" if others else ""
    return f"Column {name!r} has {word[:40]!r} in data row {row + 1}{more}, {complaint}"


def _list_some(names: list[str], most: int = 8) -> str:
    return ", ".join(map(repr, names[:most])) + (f" and {len(names) - most} more" if names[most:] else "")


def _is_numeric(kind: pa.DataType) -> bool:
    types = pa.types
    tests = types.is_integer, types.is_floating, types.is_boolean, types.is_decimal, types.is_null
    return any(test(kind) for test in tests)


def _is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
