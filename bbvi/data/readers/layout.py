"""Where a table starts in a sheet or a text file, and what its columns are called."""

from __future__ import annotations

import re
import unicodedata
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from bbvi.data.readers.cells import MISSING_NUMBER
from bbvi.errors import InputError

SAMPLE_ROWS = 200
MAX_COLUMNS = 20_000
NUMBER_LIKE = re.compile(r"[-+−($€£]{0,2}[.,]?\d[\d.,'\u00a0\u202f]*( \d{3}[\d.,]*)*([eE][-+]?\d+)? ?[-%)€]?")


class Record(NamedTuple):
    line: int  # where it starts, from 1
    cells: list[str]

    @property
    def filled(self) -> list[int]:
        return [j for j, cell in enumerate(self.cells) if cell.strip()]

    @property
    def is_comment(self) -> bool:
        """True of '# text' and of a lone '#some text', but not of '#ff0000,3' or a column called '#'."""
        first = self.cells[0].lstrip() if self.cells else ""
        return first.startswith("#") and (
            first.startswith(("# ", "##")) or (self.filled == [0] and " " in first)
        )

    def excerpt(self) -> str:
        return repr(" ".join(cell.strip() for cell in self.cells if cell.strip())[:50])


@dataclass(frozen=True)
class Layout:
    names: list[str]  # "" where the header has none
    first_line: int  # of the data
    notes: tuple[str, ...]


def find_layout(sample: list[Record], header: bool | int | None) -> Layout:
    """Find the header among the first records: below titles and comments, and above the numbers."""
    sample = [record for record in sample if record.filled]
    content = [record for record in sample if not record.is_comment]
    if not content:
        raise InputError("it holds no table.")
    if (width := max(len(record.cells) for record in content)) > MAX_COLUMNS:
        raise InputError(f"it has {width:,} columns and the limit is {MAX_COLUMNS:,}; save it as .npy.")
    if isinstance(header, bool) or header is None:
        head, first_line = _find_header(sample, content, header)
    else:
        head = next((record for record in sample if record.line == header), None)
        if head is None:
            raise InputError(f"data.header={header} must be a filled line among the first {SAMPLE_ROWS}.")
        first_line = header + 1
    body = [record for record in sample if record.line >= first_line]
    if not body:
        raise InputError("it has a header but no data rows.")
    skipped = [record for record in sample if record.line < first_line and record is not head]
    notes = (
        [f"Skipped {len(skipped)} line(s) above the data, from {skipped[0].excerpt()}."] if skipped else []
    )
    names = _names(head, body) if head else [f"x{j + 1}" for j in range(len(body[0].cells))]
    if header is None and not head:
        notes.append("Found no header, so the columns are x1, x2, ...; data.header=true says there is one.")
    elif header is None and all(map(looks_numeric, names[1:] or names)):
        notes.append("Took a row of numbers for the column names; data.header=false reads it as data.")
    return Layout(names, body[0].line, tuple(notes))


def _names(head: Record, body: list[Record]) -> list[str]:
    names = [unicodedata.normalize("NFC", " ".join(cell.split())) for cell in head.cells]
    if names[0] == "#" and len(names) > len(body[0].cells):
        return names[1:]
    if names[0].startswith("# ") and not names[0].startswith("# of "):
        names[0] = names[0][2:]
    return ["", *names] if _has_row_names(body, len(names)) else names


def _has_row_names(body: list[Record], width: int) -> bool:
    """Whether each row starts with a label that has no header cell, as R's ``write.table`` leaves it."""
    if any(len(record.cells) != width + 1 for record in body) or not any(r.cells[-1] for r in body):
        return False
    labels = [record.cells[0] for record in body]
    counted = labels == [str(row + 1) for row in range(len(body))]
    return counted or (len(set(labels)) == len(labels) and not any(map(looks_numeric, labels)))


def _find_header(
    sample: list[Record], content: list[Record], header: bool | None
) -> tuple[Record | None, int]:
    """The header, if there is one, and the first line that may hold data."""
    body = content[len(content) // 2 :][:20]
    used = {j for record in body for j in record.filled}
    numeric = {j for j in used if _mostly_numbers([r.cells[j] for r in body if j < len(r.cells)])}
    typical = max(len(record.filled) for record in body)
    wide = [record for record in content if _is_wide(record, typical)] or content
    first = next((record for record in wide if _is_data(record, numeric)), None)
    above = [record for record in wide if first and record.line < first.line]
    if not above:
        first = wide[0]
        if header is None and not numeric and _is_sentence(first):
            return None, first.line
        if header is None and _is_data(first, numeric) and not _is_numbered_header(first, body):
            comments = [r for r in sample if r.line == first.line - 1 and _is_commented_header(r, first)]
            return next(iter(comments), None), first.line
        above = [first]
    longest = max(len(record.cells) for record in body)
    named = used - {min(used)}  # the first column may be an unnamed index
    head = max(above, key=lambda r: len(named.intersection(r.filled)) - (len(r.cells) > longest) / 2)
    if header is False:
        return None, head.line
    below = next((record for record in content if record.line > head.line), None)
    return head, 1 + (below if below and _is_units(below, numeric) else head).line


def _is_wide(record: Record, typical: int) -> bool:
    """Whether it fills enough of the table's width to be no title and no 'key:,value' line."""
    cells = [record.cells[j].rstrip() for j in record.filled]
    if [cell.endswith(":") for cell in cells] == [True, False]:
        return False
    return 2 * len(cells) > typical or (record.filled == [1] and len(record.cells) == 2)  # an unnamed index


def _is_sentence(record: Record) -> bool:
    return len(record.cells) == 1 and len(record.cells[0].split()) > 4


def _is_data(record: Record, numeric: set[int]) -> bool:
    cells = [record.cells[j] for j in record.filled if j in numeric and not _is_missing(record.cells[j])]
    return bool(cells) and all(map(looks_numeric, cells))


def _is_units(record: Record, numeric: set[int]) -> bool:
    """Whether it holds only dashes, or only words above numeric columns and remarks in brackets."""
    if len(record.filled) > 1 and not "".join(record.cells).strip("- "):
        return True
    present = {j: record.cells[j].strip() for j in record.filled if not _is_missing(record.cells[j])}
    wordy = all(cell[0] in "([" or j in numeric for j, cell in present.items())
    above_numbers = len(record.cells) > 1 and not numeric.isdisjoint(present)
    return wordy and above_numbers and not any(map(looks_numeric, present.values()))


def _is_numbered_header(record: Record, body: list[Record]) -> bool:
    """Whether a row of numbers reads as names: pandas' 0, 1, 2, or years or wavelengths after a label."""
    cells = [cell.strip() for cell in record.cells]
    labelled = not looks_numeric(cells[0])
    if not (cells[labelled:] and all(cell.isdecimal() and len(cell) < 9 for cell in cells[labelled:])):
        return False
    numbers = [int(cell) for cell in cells[labelled:]]
    steps = {after - before for before, after in pairwise(numbers)}
    if numbers == list(range(len(numbers))):
        whole_below = all(cell.strip().isdecimal() for row in body for cell in row.cells)
        return not cells[0] or len(numbers) > 2 or not (labelled or whole_below)
    years = len(numbers) > 1 and all(1800 <= number <= 2100 for number in numbers)
    return labelled and min(steps, default=0) > 0 and (years or (len(numbers) > 3 and len(steps) == 1))


def _is_commented_header(record: Record, first: Record) -> bool:
    """True of the '# a,b,c' that ``numpy.savetxt`` writes."""
    names = [cell for cell in record.cells if cell.strip("# ")]
    return record.is_comment and len(names) == len(first.cells)


def _mostly_numbers(cells: list[str]) -> bool:
    present = [cell for cell in cells if not _is_missing(cell)]
    return 2 * sum(map(looks_numeric, present)) > len(present)


def looks_numeric(cell: str) -> bool:
    return len(cell) < 60 and NUMBER_LIKE.fullmatch(cell.strip()) is not None


def _is_missing(cell: str) -> bool:
    return re.match(MISSING_NUMBER, cell.strip()) is not None
