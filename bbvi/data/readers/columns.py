"""Arrow columns, chunk by chunk, into the NumPy columns of a ``Table``."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bbvi.data.readers import times
from bbvi.data.readers.cells import NOT_A_NUMBER, Conventions, interpret, tidy
from bbvi.data.table import CHUNK_CELLS, Table, fold, some
from bbvi.errors import InputError

Allocate = Callable[[tuple[int, ...], Any], np.ndarray]
UNNAMED = re.compile(r"|Unnamed: \d+|\.\.\.\d+")  # as saved, and as pandas and readr rename it
STRINGS = pa.string(), pa.large_string(), pa.string_view()
LISTS = pa.ListType, pa.LargeListType, pa.FixedSizeListType


@dataclass(frozen=True)
class Column:
    name: str
    values: Any  # None if the column cannot be represented at all
    levels: list[str] | None = None
    fault: str = ""
    note: str = ""  # with {} for the names of all the columns that share it
    unit: str = ""
    ordered: bool = False

    @classmethod
    def left_out(cls, name: str, content: str) -> Column:
        return cls(name, None, fault=f"Column {name!r} has {content}.", note=f"Left out {{}}: {content}.")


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
    name, count = max(Counter(column.name for column in columns).items(), key=lambda c: c[1], default=("", 0))
    if count > 1:
        raise InputError(f"The column name {name!r} appears {count} times; give each column its own name.")
    sharing = defaultdict(list)
    for column in columns:
        sharing[column.note].append(repr(column.name))
        sharing[column.unit and f"Read {{}} in {column.unit}."].append(repr(column.name))
    return Table(
        columns={column.name: column.values for column in columns if column.values is not None},
        levels={column.name: column.levels for column in columns if column.levels is not None},
        faults={column.name: column.fault for column in columns if column.fault},
        notes=(*notes, *(note.format(some(names)) for note, names in sharing.items() if note)),
        units={column.name: column.unit for column in columns if column.unit},
        ordered=frozenset(column.name for column in columns if column.ordered),
    )


def labels_rows(name: str, values: pa.Array | pa.ChunkedArray, notes: list[str]) -> bool:
    """Whether a first column is the index that R and pandas write: unnamed, and not measurements."""
    if not UNNAMED.fullmatch(name) or pa.types.is_nested(values.type):
        return False
    text = [cell for cell in values[:1000].cast(pa.string()).to_pylist() if cell]
    counts = all(cell.strip().isdecimal() for cell in text)  # even with repeats, as in stacked frames
    decimals = any(re.fullmatch(r"-?\d*[.,]\d+", cell) for cell in text)
    if labels := counts or (not decimals and len(set(text)) == len(text)):
        notes.append("Left out the unnamed first column, which labels the rows.")
    return labels


def convert(column: ArrowColumn, conventions: Conventions, allocate: Allocate = np.empty) -> Column:
    name, kind, types = column.name, column.type, pa.types
    factor = types.is_dictionary(kind) and not types.is_nested(kind.value_type)
    if (factor and conventions.trained_unit(name) is None) or types.is_time(kind):
        conventions = replace(conventions, as_text=conventions.as_text | {fold(name)})
    dated, lasting = types.is_timestamp(kind) or types.is_date(kind), types.is_duration(kind)
    if (dated or lasting or _is_numeric(kind)) and not conventions.keeps_text(name):
        unit = times.UTC_DAYS if getattr(kind, "tz", None) else times.DAYS if dated else ""
        numbers = checked(name, _numbers(column, allocate), conventions, allocate)
        return replace(numbers, unit=times.SECONDS if lasting else unit)
    if factor or types.is_temporal(kind) or _is_numeric(kind) or kind in STRINGS:
        return _from_text(column, conventions, allocate, factor and (kind.ordered or conventions.from_pandas))
    if isinstance(kind, LISTS) and _is_numeric(kind.value_type):
        return _from_lists(column, conventions, allocate)
    return Column.left_out(name, "neither numbers nor text")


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
        timed = pa.types.is_temporal(chunk.type)
        values[rows] = times.count(chunk) if timed else chunk.cast(kind, safe=False).to_numpy(False)
    return values


def _from_lists(column: ArrowColumn, conventions: Conventions, allocate: Allocate) -> Column:
    lengths = {n for chunk in column.chunks() for n in pc.unique(pc.list_value_length(chunk)).to_pylist()}
    if len(lengths := lengths - {None}) != 1:
        return Column.left_out(column.name, "lists of unequal length")
    width, single = lengths.pop(), column.type.value_type == pa.float32()
    values = allocate((column.rows, width), np.float32 if single else np.float64)
    for rows, chunk in column.placed_chunks():
        cells = chunk.flatten().cast(pa.float64(), safe=False).to_numpy(False)
        values[rows] = np.nan
        values[rows][np.asarray(chunk.is_valid())] = cells.reshape(len(chunk) - chunk.null_count, width)
    return checked(column.name, values, conventions, allocate)


def _from_text(column: ArrowColumn, conventions: Conventions, allocate: Allocate, ordered: bool) -> Column:
    name = column.name
    codes, spellings, counts = _encode(column, allocate)
    meaning, fault = interpret(name, spellings, counts, conventions, ordered), ""
    if meaning.suspects is not None and meaning.suspects.any():
        hits = (rows.start + np.flatnonzero(meaning.suspects[codes[rows]]) for rows in _runs(codes))
        row = next(found[0] for found in hits if len(found))
        word = tidy(spellings[codes[row] :][:1])[0].as_py()
        fault = _fault(name, row, word, meaning.complaint, others=counts[meaning.suspects].sum() - 1)
    values = codes if meaning.levels is not None else allocate(codes.shape, np.float64)
    for rows in _runs(codes):
        values[rows] = meaning.values[codes[rows]]
    if meaning.levels is not None:
        return Column(name, values, meaning.levels, note=meaning.note, ordered=ordered)
    numbers = checked(name, values, conventions, allocate)
    return Column(name, numbers.values, fault=fault or numbers.fault, note=meaning.note, unit=meaning.unit)


def _encode(column: ArrowColumn, allocate: Allocate) -> tuple[np.ndarray, pa.Array, np.ndarray]:
    """Each row's index into the column's distinct strings, those strings, and how often each occurs."""
    codes = allocate((column.rows,), np.int64)
    dictionaries, offset = [pa.array([""], pa.large_string())], 1  # the first stands for a missing cell
    for rows, chunk in column.placed_chunks():
        encoded = chunk.dictionary_encode()
        codes[rows] = pc.add(encoded.indices.cast(pa.int64()), offset).fill_null(0)
        dictionaries.append(_spell(encoded.dictionary).fill_null(""))
        offset += len(encoded.dictionary)
    merged = pa.concat_arrays(dictionaries).dictionary_encode()
    counts = np.zeros(len(merged.dictionary), np.int64)
    for rows in _runs(codes):
        codes[rows] = np.asarray(merged.indices)[codes[rows]]
        counts += np.bincount(codes[rows], minlength=len(counts))
    return codes, merged.dictionary, counts


def _spell(values: pa.Array) -> pa.Array:
    """Values as pandas would write them to a text file, so that levels match across formats."""
    if pa.types.is_duration(values.type) or pa.types.is_timestamp(values.type):
        values = pa.array([str(value) for value in values.to_pandas()], pa.string())
        values = pc.replace_substring_regex(values, r"(-\d\d) 00:00:00$", r"\1")
    elif pa.types.is_time(values.type):
        values = pc.replace_substring_regex(values.cast(pa.string()), r"\.0+$", "")
    elif pa.types.is_floating(values.type):
        values = pc.if_else(pc.is_nan(values), None, values)
    return values.cast(pa.large_string())


def _runs(values: np.ndarray) -> Iterator[slice]:
    size = max(1, CHUNK_CELLS // max(1, values[:1].size))
    return (slice(start, start + size) for start in range(0, len(values), size))


def _fault(name: str, row: int, word: str, complaint: str, others: int = 0) -> str:
    more = f" (and {others:,} more like it)" if others else ""
    return f"Column {name!r} has {word[:40]!r} in data row {row + 1}{more}, {complaint}"


def _is_numeric(kind: pa.DataType) -> bool:
    types = pa.types
    tests = types.is_integer, types.is_floating, types.is_boolean, types.is_decimal, types.is_null
    return any(test(kind) for test in tests)
