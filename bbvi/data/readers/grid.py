"""The cells below a header into a ``Table``, less empty columns, comments, totals and footnotes."""

import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice, repeat

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bbvi.data.readers.cells import Conventions
from bbvi.data.readers.columns import UNNAMED, ArrowColumn, assemble, convert, labels_rows, left_out
from bbvi.data.readers.layout import Outline, Record
from bbvi.data.readers.summaries import count_data
from bbvi.data.table import Table
from bbvi.errors import InputError

BATCH_CELLS = 2**18
FOOTNOTE = re.compile(r"[#*`(©].*|.*: .*|(\S+\s+){3}.*", re.DOTALL)


@dataclass(frozen=True)
class Grid:
    columns: list[pa.ChunkedArray]  # strings, or floats where the parser has already read them
    places: np.ndarray | None = None  # each row's line and count of fields, where rows may be short

    def filled(self) -> np.ndarray:
        """Each row's count of cells that are not blank, up to 3: enough to tell data from remarks."""
        counts = np.zeros(len(self.columns[0]), np.uint8)
        for column in sorted(self.columns, key=lambda c: (c.type == pa.string(), c.null_count)):
            counts += _is_filled(column) & (counts < 3)
            if counts.min() == 3:
                break
        return counts

    def cells(self, row: int) -> list[str]:
        """A row's first two filled cells."""
        cells = (str(column[row].as_py()).strip() for column in self.columns if column[row].is_valid)
        return list(islice(filter(None, cells), 2))

    def label(self, row: int) -> str:
        return self.cells(row)[0].casefold().rstrip(":.")


def collect(records: Iterable[Record], layout: Outline) -> Grid:
    """The data's records as columns of strings, padded to the header's width."""
    width, first, blanks = len(layout.names), layout.first_line, layout.blank_is_row
    records = (r for r in records if r.line >= first and (len(r.cells) > 1 or blanks or r.filled))
    chunks: list[list[pa.Array]] = [[] for _ in range(width)]
    places = []
    while batch := list(islice(records, 1 + BATCH_CELLS // width)):
        rows = [record.cells if len(record.cells) == width else _fit(record, width) for record in batch]
        for column, cells in zip(chunks, zip(*rows, strict=True), strict=True):
            column.append(pa.array(cells, pa.string()))
        places.append(np.array([[r.line for r in batch], [len(r.cells) for r in batch]]))
    return Grid(list(map(pa.chunked_array, chunks)), np.hstack(places))


def to_table(grid: Grid, layout: Outline, conventions: Conventions) -> Table:
    names, notes, filled = layout.names, layout.notes, grid.filled()
    keep = _data_rows(grid, filled, notes, conventions)
    arrays = grid.columns if keep.all() else [column.filter(keep) for column in grid.columns]
    present = [j for j, array in enumerate(arrays) if _is_filled(array[:1])[0] or _is_filled(array).any()]
    # A row may lack only columns that are empty throughout; otherwise its cells may have slipped.
    if grid.places is not None and (short := keep & (filled > 0) & (grid.places[1] <= present[-1])).any():
        raise _ragged(len(names), *grid.places[:, short.argmax()])
    if len(present) > 1 and present[0] == 0 and labels_rows(names[0], arrays[0], notes):
        present.pop(0)
    wanted = [names[j] or f"column{j + 1}" for j in present]
    cells = [ArrowColumn.of(arrays[j]) for j in present]
    with ThreadPoolExecutor(pa.cpu_count() if len(keep) > 50_000 else 1) as pool:
        read = pool.map(convert, wanted, cells, repeat(conventions), repeat(np.empty))
    empty = sorted({name for name in names if not UNNAMED.fullmatch(name)} - {*wanted})
    table = assemble([*zip(wanted, read, strict=True), *((n, left_out("no values")) for n in empty)], notes)
    return replace(table, units=layout.units | table.units)


def _fit(record: Record, width: int) -> list[str]:
    if record.is_comment or "".join(record.cells[:1]).startswith("#"):
        return ["# " + " ".join(record.cells), *[""] * (width - 1)]
    if any(cell.strip() for cell in record.cells[width:]):
        raise _ragged(width, record.line, len(record.cells))
    return [*record.cells[:width], *[""] * (width - len(record.cells))]


def _data_rows(grid: Grid, filled: np.ndarray, notes: list[str], conventions: Conventions) -> np.ndarray:
    """Which rows are data. An empty one among them stays, so that no later row moves up."""
    keep = np.ones(len(filled), bool)
    if grid.columns[0].type == pa.string():
        keep = (filled != 1) | ~np.asarray(pc.starts_with(grid.columns[0], "# "))
        if not keep.all():
            notes.append(f"Skipped {(~keep).sum():,} comment line(s) that begin with '#'.")
    rows = np.flatnonzero(keep & (filled > 0))
    if not (end := len(rows)):
        raise InputError("it has a header but no data rows.")
    widest = filled.max()
    while min(end, widest) > 1 and _is_footnote(grid, widest, *rows[end - 2 : end]):
        end -= 1
    end = count_data(grid.columns, rows[:end], grid.label, conventions.mark or ".")
    last = rows[end - 1]
    if end < len(rows):
        first = grid.cells(rows[end])[0]
        notes.append(f"Skipped {len(rows) - end} line(s) below the data, from {first[:50]!r}.")
    elif conventions.trained is not None:  # each new row gets its line, but blank lines at the end are none
        last = len(keep) - 1 if grid.places is None else np.flatnonzero(grid.places[1])[-1]
    keep[last + 1 :] = False
    return keep


def _is_footnote(grid: Grid, widest: int, above: int, row: int) -> bool:
    cells = grid.cells(row)
    if len(cells) != 1 or not re.search(r"[^\W\d]|`", cells[0]):
        return False
    short = grid.places is not None and grid.places[1, row] == 1
    return row - above > 1 or ((short or widest > 2) and FOOTNOTE.fullmatch(cells[0]) is not None)


def _ragged(width: int, line: int, fields: int) -> InputError:
    return InputError(
        f"line {line} has {fields} field(s) where the table has {width}. "
        "Correct the line, or set data.header=LINE or data.delimiter= (none for a single column)."
    )


def _is_filled(column: pa.ChunkedArray) -> np.ndarray:
    if column.type == pa.string():
        return np.asarray(pc.not_equal(pc.utf8_trim_whitespace(column), ""))
    return np.asarray(column.is_valid())
