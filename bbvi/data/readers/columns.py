"""Arrow columns, chunk by chunk, into the NumPy columns of a ``Table``."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bbvi.data.readers import times
from bbvi.data.readers.cells import NOT_A_NUMBER, Column, Conventions, interpret, tidy
from bbvi.data.readers.numerals import parse_numbers
from bbvi.data.table import CHUNK_CELLS, Table, fold, some
from bbvi.errors import InputError

Allocate = Callable[[tuple[int, ...], Any], np.ndarray]
UNNAMED = re.compile(r"|Unnamed: \d+|\.\.\.\d+")  # as saved, and as pandas and readr rename it
STRINGS = pa.string(), pa.large_string(), pa.string_view()
LISTS = pa.ListType, pa.LargeListType, pa.FixedSizeListType


@dataclass(frozen=True)
class ArrowColumn:
    """A column that can be walked more than once without being held in memory."""

    type: pa.DataType
    rows: int
    chunks: Callable[[], Iterable[pa.Array]]

    @classmethod
    def of(cls, array: pa.Array | pa.ChunkedArray) -> ArrowColumn:
        return cls(array.type, len(array), lambda: getattr(array, "chunks", [array]))

    def placed_chunks(self) -> Iterator[tuple[slice, pa.Array]]:
        start = 0
        for chunk in self.chunks():
            if len(chunk):
                yield slice(start, start + len(chunk)), chunk
                start += len(chunk)


def assemble(named: Iterable[tuple[str, Column]], notes: Iterable[str] = ()) -> Table:
    """One table from its columns, with each shared note given once."""
    columns, sharing = dict[str, Column](), defaultdict(list)
    for name, column in named:
        if columns.setdefault(name, column) is not column:
            raise InputError(f"The column name {name!r} appears twice; give each column its own name.")
        sharing[column.note].append(repr(name))
        sharing[column.unit and f"Read {{}} in {column.unit}."].append(repr(name))
    return Table(
        columns={name: column.values for name, column in columns.items() if column.values is not None},
        levels={name: column.levels for name, column in columns.items() if column.levels is not None},
        faults={name: f"Column {name!r} has {c.fault}" for name, c in columns.items() if c.fault},
        notes=(*notes, *(note.format(some(names)) for note, names in sharing.items() if note)),
        units={name: column.unit for name, column in columns.items() if column.unit},
        ordered=frozenset(name for name, column in columns.items() if column.ordered),
    )


def left_out(content: str) -> Column:
    return Column(None, fault=f"{content}.", note=f"Left out {{}}: {content}.")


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


def convert(name: str, column: ArrowColumn, conventions: Conventions, allocate: Allocate) -> Column:
    kind, types = column.type, pa.types
    factor = types.is_dictionary(kind) and not types.is_nested(kind.value_type)
    if (factor and conventions.trained_unit(name) is None) or types.is_time(kind):
        conventions = replace(conventions, as_text=conventions.as_text | {fold(name)})
    dated, lasting = types.is_timestamp(kind) or types.is_date(kind), types.is_duration(kind)
    if (dated or lasting or _is_numeric(kind)) and not conventions.keeps_text(name):
        unit = times.UTC_DAYS if getattr(kind, "tz", None) else times.DAYS if dated else ""
        numbers = Column(_numbers(column, allocate), unit=times.SECONDS if lasting else unit)
        return checked(numbers, conventions, allocate)
    if factor or types.is_temporal(kind) or _is_numeric(kind) or kind in STRINGS:
        conventions = replace(conventions, ordered=factor and (kind.ordered or conventions.ordered))
        return _from_text(name, column, conventions, allocate)
    if isinstance(kind, LISTS) and _is_numeric(kind.value_type):
        return _from_lists(column, conventions, allocate)
    return left_out("neither numbers nor text")


def checked(column: Column, conventions: Conventions, allocate: Allocate = np.empty) -> Column:
    """A numeric column, with the user's markers made missing and with a fault if it holds an infinity."""
    values, words = column.values, conventions.missing
    markers = parse_numbers(pa.array(words, pa.string()), conventions.decimal or ".") if words else ()
    if words and any(np.isin(values[rows], markers).any() for rows in _runs(values)):
        source, values = values, allocate(values.shape, np.float64)
        for rows in _runs(values):
            values[rows] = np.where(np.isin(source[rows], markers), np.nan, source[rows])
    for rows in _runs(values) if values.dtype.kind == "f" and not column.fault else ():
        if (infinite := np.isinf(values[rows])).any():
            where = f"'{values[rows][infinite][0]}' in data row {rows.start + infinite.nonzero()[0][0] + 1}"
            return replace(column, values=values, fault=f"{where}, {NOT_A_NUMBER}")
    return replace(column, values=values)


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
        return left_out("lists of unequal length")
    width, single = lengths.pop(), column.type.value_type == pa.float32()
    values = allocate((column.rows, width), np.float32 if single else np.float64)
    for rows, chunk in column.placed_chunks():
        cells = chunk.flatten().cast(pa.float64(), safe=False).to_numpy(False)
        values[rows] = np.nan
        values[rows][np.asarray(chunk.is_valid())] = cells.reshape(len(chunk) - chunk.null_count, width)
    return checked(Column(values), conventions, allocate)


def _from_text(name: str, column: ArrowColumn, conventions: Conventions, allocate: Allocate) -> Column:
    codes, spellings, counts = _encode(column, allocate)
    meaning, fault = interpret(name, spellings, counts, conventions), ""
    if meaning.suspects is not None and (count := counts[meaning.suspects].sum()):
        row = meaning.suspects[codes].argmax()
        word = tidy(spellings[codes[row] :][:1])[0].as_py()[:40]
        more = f" (and {count - 1:,} more like it)" if count > 1 else ""
        fault = f"{word!r} in data row {row + 1}{more}, {meaning.fault}"
    values = codes if meaning.levels is not None else allocate(codes.shape, np.float64)
    for rows in _runs(codes):
        values[rows] = meaning.values[codes[rows]]
    meaning = replace(meaning, values=values, fault=fault)
    return meaning if meaning.levels is not None else checked(meaning, conventions, allocate)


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


def _is_numeric(kind: pa.DataType) -> bool:
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal
    return kind in (pa.bool_(), pa.null()) or any(test(kind) for test in tests)
