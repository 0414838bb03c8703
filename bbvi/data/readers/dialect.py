"""Which character separates the fields of a text file.

``csv.Sniffer`` is misled by titles, comments and decimal commas, so each candidate is tried instead.
"""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from bbvi.data.readers.layout import Record, looks_numeric
from bbvi.errors import InputError

NO_DELIMITER = "\x1f"  # a file of one column
DELIMITER_NAMES = {
    "comma": ",",
    "semicolon": ";",
    "tab": "\t",
    "\\t": "\t",
    "pipe": "|",
    "space": " ",
    "none": NO_DELIMITER,
}


def split_records(
    lines: Iterable[str], delimiter: str, *, strict: bool, quoted: bool = True
) -> Iterator[Record]:
    reader = csv.reader(
        lines,
        delimiter=delimiter,
        skipinitialspace=True,
        strict=strict,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
    )
    line = 1
    try:
        for cells in reader:
            yield Record(line, cells)
            line = reader.line_num + 1
    except csv.Error:
        raise QuotingError(
            f"line {line} has a quote that is never closed, or text after a closing one."
        ) from None


class QuotingError(InputError):
    """The text breaks CSV's rules for quotes."""


def guess_delimiter(lines: list[str]) -> str:
    lines = [line for line in lines if line.strip() and not line.startswith(("# ", "##"))][:100]
    if lines and (declared := re.fullmatch(r'"?sep=(.)"?\s*', lines[0])):  # Excel's convention
        return declared[1]
    named = len(lines) > 1 and not re.search(r"[\t;|,]", lines[0]) and not looks_numeric(lines[0])
    if named and all(re.fullmatch(r"-?\d+(,\d+)?|NA", line.strip()) for line in lines[1:]):
        return NO_DELIMITER  # one column with decimal commas
    scores = {delimiter: _score(lines, delimiter) for delimiter in "\t;|,"}
    best = max(scores, key=scores.__getitem__)
    if scores[best] > 0:
        return best
    return " " if _is_spaced(lines) else NO_DELIMITER


def _score(lines: list[str], delimiter: str) -> float:
    """High when most rows split into the same number of fields, and those hold no rival delimiter."""
    if not any(delimiter in line for line in lines):
        return 0
    rows = [record.cells for record in split_records(lines, delimiter, strict=False)]
    split = [row for row in rows if len(row) > 1]
    if not split or (2 * len(split) < len(rows) and len(rows[-1]) == 1):
        return 0
    cells = [cell for row in split[-20:] for cell in row[:50]]
    if len({len(row) for row in rows}) > 1 and _is_punctuation(delimiter, "".join(lines), cells):
        return 0
    even = max(Counter(map(len, split)).values())
    clean = sum(looks_numeric(cell) or not re.search(r"[\t;|,]", cell) for cell in cells)
    return (even + len(split)) / len(rows) * (clean + 1) / (len(cells) + 1)


def _is_punctuation(delimiter: str, text: str, cells: list[str]) -> bool:
    """In prose a space follows the mark, and few of the pieces are numbers."""
    if delimiter not in ",;" or sum(map(looks_numeric, cells)) >= len(cells) / 10:
        return False
    unquoted = re.sub(r'"[^"]*"', '""', text)
    return unquoted.count(f"{delimiter} ") > 0.8 * unquoted.count(delimiter) and not re.match(
        rf"[^\n ]*{delimiter}\S", text
    )


def _is_spaced(lines: list[str]) -> bool:
    """Spaces also part words, so they count only in an even table with numbers or quotes in it."""
    rows = [record.cells for record in split_records(map(str.strip, lines), " ", strict=False)]
    if not rows:
        return False
    body = rows[len(rows) // 2 :]
    even = len({len(row) for row in body}) == 1 and len(body[0]) > 1
    headed = len(body[0]) - len(rows[0]) in (0, 1) and len(rows[0]) > 1
    numbers = [looks_numeric(cell) for cell in body[0]]
    return even and (all(numbers) or (headed and (any(numbers) or '" "' in lines[0])))
