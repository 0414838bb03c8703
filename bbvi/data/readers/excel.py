"""Excel and OpenDocument workbooks."""

from __future__ import annotations

import datetime
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import python_calamine as calamine

from bbvi.data.readers.cells import Conventions
from bbvi.data.readers.grid import collect, to_table
from bbvi.data.readers.layout import SAMPLE_ROWS, Record, find_layout
from bbvi.data.readers.numerals import guess_decimal
from bbvi.data.table import Table
from bbvi.errors import InputError

MAX_CELLS = 20_000_000


def read_excel(
    path: Path, sheet: str | int | None, header: bool | int | None, conventions: Conventions
) -> Table:
    try:
        with path.open("rb") as stream, calamine.CalamineWorkbook.from_filelike(stream) as workbook:
            chosen, notes = _choose_sheet(workbook, sheet)
    except calamine.PasswordError:
        raise InputError("the workbook has a password; save a copy without one.") from None
    except calamine.CalamineError as error:
        raise InputError(
            f"it is a damaged workbook, or an archive that must be unpacked first ({error})."
        ) from None
    if chosen.start is None:
        raise InputError(f"sheet {chosen.name!r} is empty.")
    if chosen.height * chosen.width > MAX_CELLS:
        raise InputError(f"sheet {chosen.name!r} has over {MAX_CELLS:,} cells, the limit; save it as CSV.")
    rows: list[Any] = chosen.to_python(preserve_errors=True)
    decimal = conventions.decimal or "."
    records = (
        Record(line, [_spell(cell, decimal) for cell in row])
        for line, row in enumerate(rows, chosen.start[0] + 1)
    )
    sample = list(islice(records, SAMPLE_ROWS))
    layout = find_layout(sample, header)
    body = (record for record in chain(sample, records) if record.line >= layout.first_line)
    text = pa.array(
        [cell for row in rows[:SAMPLE_ROWS] for cell in row if isinstance(cell, str)], pa.string()
    )
    conventions = replace(conventions, typed=False, likely_decimal=guess_decimal(text, None))
    return to_table(
        collect(body, len(layout.names)), replace(layout, notes=(*notes, *layout.notes)), conventions
    )


def _choose_sheet(
    workbook: calamine.CalamineWorkbook, sheet: str | int | None
) -> tuple[calamine.CalamineSheet, list[str]]:
    """The sheet with this name or number, or else the first visible one that can hold a table."""
    names = workbook.sheet_names
    if sheet is not None:
        matches = [name for name in names if name.strip().casefold() == str(sheet).strip().casefold()]
        matches += [name for number, name in enumerate(names, 1) if str(number) == str(sheet)]
        if not matches:
            raise InputError(
                f"it has no sheet {sheet!r}; data.sheet= takes one of {names}, or a number from 1."
            )
        return workbook.get_sheet_by_name(matches[0], load_merged_cells=False), []
    visible = [
        workbook.get_sheet_by_name(entry.name, load_merged_cells=False)
        for entry in workbook.sheets_metadata
        if entry.typ == calamine.SheetTypeEnum.WorkSheet
        and entry.visible == calamine.SheetVisibleEnum.Visible
    ]
    filled = [candidate for candidate in visible if candidate.start is not None]
    if not filled:
        raise InputError("it is empty.")
    chosen = next(
        (candidate for candidate in filled if min(candidate.height - 1, candidate.width) > 1), filled[0]
    )
    return chosen, [f"Read sheet {chosen.name!r} of {names}; data.sheet= picks another."] if filled[
        1:
    ] else []


def _spell(cell: object, decimal: str) -> str:
    """A cell as a text file would have it, without loss."""
    if isinstance(cell, float):
        text = repr(cell).removesuffix(".0")
        padding = "0" if text[-4:-3] == "." and "e" not in text else ""  # 1.2340 cannot be taken for 1234
        return (text + padding).replace(".", decimal)
    if isinstance(cell, datetime.datetime):
        return str(cell).removesuffix(" 00:00:00")
    return cell.value if isinstance(cell, calamine.CellError) else str(cell)
