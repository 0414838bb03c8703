"""The cells below a header into a ``Table``, less empty rows and columns, comments and footnotes."""

from __future__ import annotations

import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bbvi.data.readers.cells import Conventions
from bbvi.data.readers.columns import ArrowColumn, Column, assemble, convert
from bbvi.data.readers.layout import Layout, Record
from bbvi.data.table import Table
from bbvi.errors import InputError

BATCH_CELLS = 2**18
UNNAMED = re.compile(r"|Unnamed: \d+|\.\.\.\d+")  # as saved, and as pandas and readr rename it
TOTAL = re.compile(r"(grand )?totals?:?|sum", re.IGNORECASE)
FOOTNOTE = re.compile(r"[#*`(©].*|.*: .*|(\S+\s+){3}.*", re.DOTALL)


@dataclass(frozen=True)
class Grid:
    columns: list[pa.ChunkedArray]  # strings, or floats where the parser has already read them
    widths: np.ndarray | None = None  # each row's count of fields, where rows may be short
    lines: np.ndarray | None = None

    def filled(self) -> np.ndarray:
        """Each row's count of cells that are not blank, up to 3: enough to tell data from remarks."""
        counts = np.zeros(len(self.columns[0]), np.uint8)
        for column in sorted(
            self.columns, key=lambda column: (column.type == pa.string(), column.null_count)
        ):
            counts += _is_filled(column) & (counts < 3)
            if counts.min() == 3:
                break
        return counts

    def cells(self, row: int) -> list[str]:
        return [
            text
            for column in self.columns
            if (cell := column[row].as_py()) is not None and (text := str(cell).strip())
        ]


def collect(records: Iterable[Record], width: int) -> Grid:
    """Records as columns of strings, padded to the header's width."""
    records = (record for record in records if record.cells)
    chunks: list[list[pa.Array]] = [[] for _ in range(width)]
    widths, lines = [], []
    while batch := list(islice(records, 1 + BATCH_CELLS // width)):
        rows = [record.cells if len(record.cells) == width else _fit(record, width) for record in batch]
        for column, cells in zip(chunks, zip(*rows, strict=True), strict=True):
            column.append(pa.array(cells, pa.string()))
        widths.append(np.array([len(record.cells) for record in batch]))
        lines.append(np.array([record.line for record in batch]))
    return Grid(
        [pa.chunked_array(column) for column in chunks], np.concatenate(widths), np.concatenate(lines)
    )


def to_table(grid: Grid, layout: Layout, conventions: Conventions) -> Table:
    keep, notes = _data_rows(grid)
    if not keep.any():
        raise InputError("it has a header but no data rows.")
    arrays = grid.columns if keep.all() else [column.filter(keep) for column in grid.columns]
    present = [j for j, array in enumerate(arrays) if _has_values(array)]
    _refuse_short_rows(grid, keep, needed=present[-1] + 1)
    if len(present) > 1 and present[0] == 0 and is_row_labels(layout.names[0], arrays[0]):
        present.pop(0)
        notes.append("Left out the unnamed first column, which labels the rows.")
    names = layout.names
    wanted = [ArrowColumn.of(names[j] or f"column{j + 1}", arrays[j]) for j in present]
    with ThreadPoolExecutor(pa.cpu_count() if len(keep) > 50_000 else 1) as pool:
        columns = list(pool.map(lambda column: convert(column, conventions), wanted))
    taken = {column.name for column in columns}
    for name in dict.fromkeys(name for name in names if name not in taken and not UNNAMED.fullmatch(name)):
        columns.append(
            Column(name, None, fault=f"Column {name!r} has no values.", note="Left out {}: no values.")
        )
    return assemble(columns, [*layout.notes, *notes])


def is_row_labels(name: str, values: pa.Array | pa.ChunkedArray) -> bool:
    """Whether a first column is the index that R and pandas write: unnamed, and not measurements."""
    if not UNNAMED.fullmatch(name) or pa.types.is_nested(values.type):
        return False
    text = values[:1000].cast(pa.string())
    if pc.all(pc.match_substring_regex(text, r"^\s*\d+\s*$")).as_py():
        return True  # even with repeats, as after concatenating frames
    decimals = pc.any(pc.match_substring_regex(text, r"^-?\d*[.,]\d+$")).as_py()
    return not decimals and len(pc.unique(values)) == len(values)


def _fit(record: Record, width: int) -> list[str]:
    if record.is_comment or record.cells[0].startswith("#"):
        return ["# " + " ".join(record.cells), *[""] * (width - 1)]
    if any(cell.strip() for cell in record.cells[width:]):
        raise _ragged(record.line, len(record.cells), width)
    return [*record.cells[:width], *[""] * (width - len(record.cells))]


def _data_rows(grid: Grid) -> tuple[np.ndarray, list[str]]:
    """Which rows are data, and notes on the others."""
    filled = grid.filled()
    keep = filled > 0
    notes = [] if keep.all() else [f"Skipped {(~keep).sum():,} empty row(s)."]
    if grid.columns[0].type == pa.string():
        comments = (filled == 1) & np.asarray(pc.starts_with(grid.columns[0], "# "))
        if comments.any():
            keep &= ~comments
            notes.append(f"Skipped {comments.sum():,} comment line(s) that begin with '#'.")
    rows = np.flatnonzero(keep)
    end, widest = len(rows), filled.max()
    while (
        end > 1 and widest > 1 and _is_footnote(grid, row := rows[end - 1], widest, apart=not keep[row - 1])
    ):
        end -= 1
    if end > 2 and widest > 1 and _ends_in_total(grid, rows[:end]):
        end -= 1
    if end < len(rows):
        keep[rows[end:]] = False
        notes.append(
            f"Skipped {len(rows) - end} line(s) below the data, from {grid.cells(rows[end])[0][:50]!r}."
        )
    return keep, notes


def _ends_in_total(grid: Grid, rows: np.ndarray) -> bool:
    """Whether the last row is labelled Total, and that is not a level like any other."""
    label = grid.cells(rows[-1])[0]
    return bool(TOTAL.fullmatch(label)) and all(grid.cells(row)[0] != label for row in rows[-50:-1])


def _is_footnote(grid: Grid, row: int, widest: int, apart: bool) -> bool:
    cells = grid.cells(row)
    if len(cells) != 1 or not re.search(r"[^\W\d]|`", cells[0]):
        return False
    short = grid.widths is not None and grid.widths[row] == 1
    return apart or ((short or widest > 2) and FOOTNOTE.fullmatch(cells[0]) is not None)


def _refuse_short_rows(grid: Grid, keep: np.ndarray, needed: int) -> None:
    """A row may lack only columns that are empty throughout; otherwise its cells may have slipped."""
    if grid.widths is not None and grid.lines is not None:
        for row in np.flatnonzero(keep & (grid.widths < needed))[:1]:
            raise _ragged(grid.lines[row], grid.widths[row], len(grid.columns))


def _ragged(line: int, fields: int, width: int) -> InputError:
    return InputError(
        f"line {line} has {fields} field(s) where the table has {width}. "
        "Correct the line, or set data.header=LINE or data.delimiter= (none for a single column)."
    )


def _is_filled(column: pa.ChunkedArray) -> np.ndarray:
    if column.type == pa.string():
        return np.asarray(pc.not_equal(pc.utf8_trim_whitespace(column), ""))
    return np.asarray(column.is_valid())


def _has_values(column: pa.ChunkedArray) -> bool:
    return bool(_is_filled(column[:1]).any() or _is_filled(column).any())
