"""Where a table starts in a sheet or a text file, and what its columns are called."""

import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from bbvi.data.readers.cells import MISSING_NUMBER
from bbvi.errors import InputError

SAMPLE_ROWS = 200
MAX_COLUMNS = 20_000
NUMBER_LIKE = re.compile(r"[-+−($€£]{0,2}[.,]?\d[\d.,'\u00a0\u202f]*( \d{3}[\d.,]*)*([eE][-+]?\d+)? ?[-%)€]?")
UNIT_LIKE = re.compile(
    r"(?i)[(\[].*[)\]]|.*[%°$€£²³].*|(?!n/)[a-zµμ]+/\w+|[kcmµμn]?([gmlsvwj]|m[23]|mol|hz|pa|wh)|pp[mb]|usd|eur"
    r"|(lb|oz|ft|min|h|hr|hour|day|year|yr|unit|count|degree|met(er|re)|gram|second|minute)s?|deg ?[cf]?"
)


@dataclass
class Record:
    line: int  # where it starts, from 1
    cells: list[str]

    @cached_property
    def filled(self) -> list[int]:
        return [j for j, cell in enumerate(self.cells) if cell.strip()]

    @property
    def is_comment(self) -> bool:
        """True of '# text' and of a lone '#some text', but not of '#ff0000,3' or a column called '#'."""
        first = self.cells[0].lstrip() if self.cells else ""
        return first.startswith(("# ", "##")) or (first[:1] == "#" and " " in first and self.filled == [0])


class Outline(NamedTuple):
    names: list[str]  # "" where the header has none
    first_line: int  # of the data
    notes: list[str]
    blank_is_row: bool  # in a single column an empty line is an empty cell, unless all are double-spaced
    units: dict[str, str]  # by name, from a row of them


def find_layout(sample: list[Record], header: bool | int | None) -> Outline:
    """Find the header among the first records: below titles and comments, and above the numbers."""
    filled = [record for record in sample if record.filled]
    content = [record for record in filled if not record.is_comment]
    if not content:
        raise InputError("it is empty.")
    if (width := max(len(record.cells) for record in content)) > MAX_COLUMNS:
        raise InputError(f"it has {width:,} columns and the limit is {MAX_COLUMNS:,}; save it as .npy.")
    if isinstance(header, bool) or header is None:
        head, first_line = _find_header(filled, header)
    elif head := next((record for record in filled if record.line == header), None):
        first_line = header + 1
    else:
        raise InputError(f"data.header={header} must be a filled line among the first {SAMPLE_ROWS}.")
    below = [record for record in sample if record.line >= first_line]
    if not (body := [record.cells for record in below if record.filled]):
        raise InputError("it has a header but no data rows.")
    names, notes = _names(head.cells, body) if head else [f"x{j + 1}" for j in range(len(body[0]))], []
    if skipped := [" ".join(r.cells).strip() for r in filled if r.line < first_line and r is not head]:
        notes.append(f"Skipped {len(skipped)} line(s) above the data, from {skipped[0][:50]!r}.")
    if header is None and not head:
        notes.append("Found no header, so the columns are x1, x2, ...; data.header=true says there is one.")
    elif header is None and all(map(looks_numeric, names[1:] or names)):
        notes.append("Took a row of numbers for the column names; data.header=false reads it as data.")
    stated = next((r.cells for r in content if head and head.line < r.line < first_line), [])
    units = {n: f"[{unit}]" for n, cell in zip(names, stated, strict=False) if (unit := cell.strip("([-]) "))}
    return Outline(names, below[0].line, notes, len(names) == 1 and any(r.cells for r in below[::2]), units)


def _names(cells: list[str], body: list[list[str]]) -> list[str]:
    names = [unicodedata.normalize("NFC", " ".join(cell.split())) for cell in cells]
    if names[0] == "#" and len(names) > len(body[0]):
        return names[1:]
    names[0] = re.sub("^# (?!of )", "", names[0])
    if any(len(row) != len(names) + 1 for row in body) or not any(row[-1] for row in body):
        return names
    labels = [row[0] for row in body]  # R's write.table gives these no header cell
    distinct = len(set(labels)) == len(labels) and not any(map(looks_numeric, labels))
    return ["", *names] if distinct or labels == [str(row + 1) for row in range(len(body))] else names


def _find_header(filled: list[Record], header: bool | None) -> tuple[Record | None, int]:
    """The header, if there is one, and the first line that may hold data."""
    content = [record for record in filled if not record.is_comment]
    body = content[len(content) // 2 :][:20]
    used = {j for record in body for j in record.filled}
    cells = {j: _present([record.cells[j] for record in body if j < len(record.cells)]) for j in used}
    numeric = {j for j in used if 2 * sum(map(looks_numeric, cells[j])) > len(cells[j])}
    typical = max(len(record.filled) for record in body)
    wide = [record for record in content if _is_wide(record, typical)] or content
    data = next((record for record in wide if _is_data(record, numeric)), None)
    first, above = wide[0], [record for record in wide if data and record.line < data.line]
    if header is None and not numeric and len(first.cells) == 1 and len(first.cells[0].split()) > 4:
        return None, first.line  # prose
    if header is None and data is first and not _is_numbered_header(first, wide[1:]):
        comments = (r for r in filled if r.line == first.line - 1 and r.is_comment)  # as numpy.savetxt writes
        names = (r for r in comments if sum(bool(cell.strip("# ")) for cell in r.cells) == len(first.cells))
        return next(names, None), first.line
    if above and typical == 1:  # in a single column only an empty line sets a title apart
        above = [r for r in above if all((o.line + 1, len(o.cells)) != (r.line, 1) for o in above)][-1:]
    longest = max(len(record.cells) for record in body)
    named = used - {min(used)}  # the first column may be an unnamed index
    head = max(above or [first], key=lambda r: len(named & {*r.filled}) - (len(r.cells) > longest) / 2)
    if header is False:
        return None, head.line
    below = next((record for record in content if record.line > head.line), None)
    return head, 1 + (below if below and _is_units(below, numeric) else head).line


def _is_wide(record: Record, typical: int) -> bool:
    """Whether it fills enough of the table's width to be no title and no 'key:,value' line."""
    colons = [record.cells[j].rstrip().endswith(":") for j in record.filled[:3]]
    indexed = record.filled == [1] and len(record.cells) == 2
    return colons != [True, False] and (2 * len(record.filled) > typical or indexed)


def _is_data(record: Record, numeric: set[int]) -> bool:
    cells = _present([record.cells[j] for j in record.filled if j in numeric])
    return bool(cells) and all(map(looks_numeric, cells))


def _is_units(record: Record, numeric: set[int]) -> bool:
    """Whether it holds only rules, or units and no number. Other words may be data, and so they stay."""
    cells = _present(record.cells)
    wordy = all(j in numeric or record.cells[j].strip()[0] in "([" for j in record.filled)
    ruled = len(record.filled) > 1 and all(re.fullmatch(r"\s*-{2,}\s*", cell) for cell in record.cells)
    units = (UNIT_LIKE.fullmatch(cell) and not re.match(r"\W*\d", cell) for cell in cells)
    return ruled or (wordy and bool(numeric) and any(units) and not any(map(looks_numeric, cells)))


def _is_numbered_header(first: Record, body: list[Record]) -> bool:
    """Whether a row of numbers is names: pandas' 0, 1, 2, or years or wavelengths. If it may be data, ask."""
    if not (numbers := _series(first.cells)) or not first.cells[0]:
        return bool(numbers)
    short = numbers[0] == 0 and len(numbers) < 4  # too little of a pattern to stand out among whole numbers
    if not body or any(_series(row.cells) or (short and _whole(row.cells)) for row in body):
        raise InputError(f"line {first.line} may be names or data; set data.header=true or false.")
    return True


def _series(cells: list[str]) -> list[int]:
    numbers = _whole(cells)
    steps = {after - before for before, after in pairwise(numbers)}
    years = all(1800 <= number <= 2100 for number in numbers)
    rising = min(steps, default=0) > 0 and (years or (len(numbers) > 3 and len(steps) == 1))
    return numbers if rising or numbers == list(range(len(numbers))) else []


def _whole(cells: list[str]) -> list[int]:
    """The cells after any label, if they are all whole numbers."""
    cells = [cell.strip() for cell in cells[not looks_numeric(cells[0]) :]]
    return list(map(int, cells)) if all(cell.isdecimal() and len(cell) < 9 for cell in cells) else []


def _present(cells: list[str]) -> list[str]:
    return [
        cell for cell in map(str.strip, cells) if cell[-1:].isdigit() or not re.match(MISSING_NUMBER, cell)
    ]


def looks_numeric(cell: str) -> bool:
    return len(cell) < 60 and NUMBER_LIKE.fullmatch(cell.strip()) is not None
