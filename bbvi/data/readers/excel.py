"""Excel and OpenDocument workbooks."""

import datetime
from dataclasses import replace
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import python_calamine as calamine

from bbvi import memory
from bbvi.data.readers.cells import Conventions
from bbvi.data.readers.grid import collect, to_table
from bbvi.data.readers.layout import SAMPLE_ROWS, Record, find_layout
from bbvi.data.readers.numerals import guess_decimal
from bbvi.data.table import Table, fold
from bbvi.errors import InputError

MAX_CELLS = 20_000_000
FAR = 20  # empty rows or columns, beyond which a lone cell is no part of the table
CELL_BYTES = 80  # as a Python object, as text and as a number


def read_excel(path: Path, conventions: Conventions) -> Table:
    notes: list[str] = []
    try:
        with path.open("rb") as stream, calamine.CalamineWorkbook.from_filelike(stream) as workbook:
            chosen = _choose_sheet(workbook, conventions.sheet, notes)
    except calamine.PasswordError:
        raise InputError("the workbook has a password; save a copy without one.") from None
    except calamine.CalamineError as error:
        if "Cell limit" in str(error):
            raise InputError(
                "a sheet spans over 100 million cells. If that is for a stray cell far from the table "
                "(Ctrl+End finds it), delete that cell's row and column; or save the table as CSV."
            ) from None
        raise InputError(f"it is a damaged workbook, or an archive to unpack first ({error}).") from None
    rows, decimal = _without_stray(chosen.to_python(preserve_errors=True), notes), conventions.decimal or "."
    if len(rows) * len(rows[0]) > MAX_CELLS:
        raise InputError(f"sheet {chosen.name!r} spans over {MAX_CELLS:,} cells, the limit; save it as CSV.")
    memory.require(CELL_BYTES * len(rows) * len(rows[0]), "it", "Save it as CSV or Parquet.")
    records = (
        Record(line, [cell if type(cell) is str else _spell(cell, decimal) for cell in row])
        for line, row in enumerate(rows, (chosen.start or (0, 0))[0] + 1)
    )
    sample = list(islice(records, SAMPLE_ROWS))
    layout = find_layout(sample, conventions.header)
    layout.notes[:0] = notes
    text = pa.array([c for row in rows[:SAMPLE_ROWS] for c in row if isinstance(c, str)], pa.string())
    conventions = replace(conventions, typed=False, likely_decimal=guess_decimal(text, None))
    return to_table(collect(chain(sample, records), layout), layout, conventions)


def _without_stray(rows: list[Any], notes: list[str]) -> list[Any]:
    """The rows without a lone cell far below or beside them."""
    filled = [i for i, row in enumerate(rows) if row.count("") < len(row)]
    if len(filled) < 2:
        return rows
    below = filled[-1] - filled[-2] > FAR and rows[filled[-1]].count("") == len(rows[0]) - 1
    beside = len(rows[0]) > FAR and sum(FAR - rows[i][-FAR:].count("") for i in filled) == 1
    if not (below or beside):
        return rows
    notes.append("Left out a lone cell far from the table.")
    rows = rows[: filled[-2] + 1] if below else [row[:-1] for row in rows]
    width = max(j for row in rows if row.count("") < len(row) for j, cell in enumerate(row) if cell != "")
    return [row[: width + 1] for row in rows]


def _choose_sheet(book: calamine.CalamineWorkbook, wanted: Any, notes: list[str]) -> calamine.CalamineSheet:
    """The sheet with this name or number, or else the first visible one that can hold a table."""
    shown, every = (calamine.SheetTypeEnum.WorkSheet, calamine.SheetVisibleEnum.Visible), book.sheet_names
    names = [entry.name for entry in book.sheets_metadata if (entry.typ, entry.visible) == shown]
    if wanted is not None:
        names = [name for name in every if fold(name) == fold(str(wanted))][:1]
        names = names or [name for number, name in enumerate(every, 1) if str(number) == str(wanted)]
    if not names:
        raise InputError(f"it has no sheet {wanted!r}; data.sheet= takes one of {every}, or a number from 1.")
    sheets, again = tee(book.get_sheet_by_name(name, load_merged_cells=False) for name in names)
    tables = (sheet for sheet in sheets if min(sheet.height - 1, sheet.width) > 1)
    if (chosen := next(chain(tables, (sheet for sheet in again if sheet.start)), None)) is None:
        raise InputError("it is empty." if wanted is None else f"sheet {names[0]!r} is empty.")
    if len(names) > 1:
        notes.append(f"Read sheet {chosen.name!r} of {every}; data.sheet= picks another.")
    return chosen


def _spell(cell: object, decimal: str) -> str:
    """A cell as a text file would have it, without loss."""
    if isinstance(cell, float):
        text = repr(cell).removesuffix(".0")
        padding = "0" if text[-4:-3] == "." and "e" not in text else ""  # 1.2340 cannot be taken for 1234
        return (text + padding).replace(".", decimal)
    if isinstance(cell, datetime.datetime):
        return str(cell).removesuffix(" 00:00:00")
    if isinstance(cell, datetime.timedelta):
        return str(pd.Timedelta(cell))
    return cell.value if isinstance(cell, calamine.CellError) else str(cell)
