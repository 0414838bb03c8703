"""CSV and its relatives.

The first lines settle the delimiter, the header and the decimal mark. Arrow then parses a large, regular
file in parallel; Python's ``csv`` reads the rest, and knows on which line a mistake lies.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from statistics import median_high
from typing import Any

import pyarrow as pa
import pyarrow.csv

from bbvi import memory
from bbvi.data.readers.cells import LONG_IDENTIFIER, MISSING, Conventions
from bbvi.data.readers.grid import Grid, collect, to_table
from bbvi.data.readers.layout import SAMPLE_ROWS, Outline, Record, find_layout, looks_numeric
from bbvi.data.readers.numerals import guess_decimal
from bbvi.data.readers.text import MAX_LINE, TextFile
from bbvi.data.table import Table
from bbvi.errors import InputError

MARKS = "\t;|,"  # in order of preference: where two split every line evenly, the comma is the decimal one
NO_DELIMITER = "\x1f"  # a file of one column
WITHIN_CELL = re.compile(r"[,;] (?=[^\W\d])|^\W?[\d.]+,\d+( ?[%€]| \w+)? *$")  # prose; a decimal comma
SAMPLE_CHARACTERS, LAST_LINES = 2**20, 20
# Measured peaks: Arrow's copy of a cell and ours; a row's bookkeeping; a level as a Python string.
CELL_BYTES, ROW_BYTES, LEVEL_BYTES = 20, 32, 160


def read_delimited(file: TextFile, conventions: Conventions) -> Table:
    field_limit = csv.field_size_limit(MAX_LINE)  # a document is one field
    try:
        lines = _first_lines(file)
        delimiter = conventions.delimiter or _sniff(lines)
        sample = list(_split(lines, delimiter))
        layout = find_layout(sample, conventions.header)
        body = [record.cells for record in sample if record.line >= layout.first_line]
        cells = pa.array([cell for row in body for cell in row], pa.string())
        conventions = replace(conventions, typed=False, likely_decimal=guess_decimal(cells, delimiter))
        if conventions.likely_decimal == "," and not conventions.decimal:
            layout.notes.append("Read numbers with a decimal comma.")
        grid, start = None, "".join(lines)
        if len(lines) >= SAMPLE_ROWS or len(start) >= SAMPLE_CHARACTERS:
            columns = list(zip(*(row for row in body if len(row) == len(layout.names)), strict=True))
            plain = _plain_columns(layout.names, columns, conventions)
            _require_memory(file, lines, len(cells), [c for j, c in enumerate(columns) if j not in plain])
            grid = _parse_regular(file, delimiter, layout, start, plain, conventions)
        return to_table(grid or _parse_any(file, delimiter, layout), layout, conventions)
    finally:
        csv.field_size_limit(field_limit)


def _first_lines(file: TextFile) -> list[str]:
    lines, size = list[str](), 0
    with closing(file.lines()) as source:
        while len(lines) < (SAMPLE_ROWS if size < SAMPLE_CHARACTERS else 10) and (line := next(source, "")):
            lines.append(line)
            size += len(line)
    return lines


def _sniff(lines: list[str]) -> str:
    """`csv.Sniffer` chooses among the marks that most lines hold outside quotes, titles and comments."""
    if declared := re.match(r'"?sep=(.)"?\W*$', "".join(lines[:1])):  # Excel's convention
        return declared[1]
    text = "".join(line for line in lines if line.strip() and not line.startswith(("# ", "##")))
    top, *rest = lines = re.split(r"[\r\n]+", re.sub(r'"(?<![^\s,;|]")[^"]*"', "0", text).strip("\r\n"))
    if not any(
        re.search(f"[{MARKS}]", line) for line in (top, *(WITHIN_CELL.sub("", line) for line in rest))
    ):
        return " " if _is_spaced(top.split(), [line.split() for line in rest or [top]]) else NO_DELIMITER
    usual = {mark: median_high(line.count(mark) for line in lines[-LAST_LINES:]) for mark in MARKS}
    marks = "".join(filter(usual.get, MARKS)) or "".join(mark for mark in MARKS if mark in top)
    if len(marks) < 2:
        return marks or NO_DELIMITER
    rows = [line for line in lines[:100] if any(line.count(mark) == usual[mark] for mark in marks)]
    sniffer = csv.Sniffer()
    sniffer.preferred = list(marks)
    try:
        return sniffer.sniff(re.sub(f"[^{marks}\n]+", "", "\n".join(rows)), marks).delimiter
    except csv.Error:
        raise InputError(f"any of {list(marks)} may part its fields; set data.delimiter.") from None


def _is_spaced(top: list[str], rows: list[list[str]]) -> bool:
    """Spaces also part words, so they count only among numbers, or in an even table with some."""
    row, *rest = rows[len(rows) // 2 :]
    even = all(len(other) == len(row) for other in rest) and len(row) - len(top) in (0, 1)
    return len(row) > 1 < len(top) and (any if even else all)(map(looks_numeric, row))


def _split(lines: Iterable[str], delimiter: str, **dialect: Any) -> Iterator[Record]:
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, **dialect), 1
    try:
        for cells in reader:
            yield Record(line, cells)
            line = reader.line_num + 1
    except csv.Error:
        raise csv.Error(f"line {line} has a quote that is never closed, or text after one.") from None


def _require_memory(file: TextFile, lines: list[str], cells: int, texts: list[tuple[str, ...]]) -> None:
    """Scale what the first lines take up to the file. Strings seen once tell how many more will be new."""
    if (size := file.size()) < SAMPLE_CHARACTERS:
        return
    new = [cell for column in texts for cell, count in Counter(column).items() if count == 1]
    needed = CELL_BYTES * cells + ROW_BYTES * len(lines) + sum(LEVEL_BYTES + 4 * len(cell) for cell in new)
    needed += sum(len(cell) for column in texts for cell in column)
    scale = size / len("".join(lines).encode(file.encoding))
    memory.require(needed * scale, "it", "Save it as Parquet or .npy, which are streamed.")


def _parse_any(file: TextFile, delimiter: str, layout: Outline, quoting: int = csv.QUOTE_MINIMAL) -> Grid:
    try:
        with closing(file.lines()) as lines:
            body = (line if number >= layout.first_line else "" for number, line in enumerate(lines, 1))
            return collect(_split(body, delimiter, strict=True, quoting=quoting), layout)
    except csv.Error:
        if quoting == csv.QUOTE_NONE or delimiter not in ("\t", NO_DELIMITER):  # these often lack quoting
            raise
        layout.notes.append("Read quotes as ordinary text.")
        return _parse_any(file, delimiter, layout, csv.QUOTE_NONE)


def _parse_regular(
    file: TextFile, delimiter: str, layout: Outline, start: str, plain: set[int], conventions: Conventions
) -> Grid | None:
    """The file as Arrow parses it, or None wherever that might differ from ``_parse_any``."""
    if f'{delimiter} "' in start or not delimiter.isascii():
        return None
    keys = [str(j) for j in range(len(layout.names))]
    read = pyarrow.csv.ReadOptions(column_names=keys, skip_rows=layout.first_line - 1, encoding=file.encoding)
    parse = pyarrow.csv.ParseOptions(
        delimiter=delimiter, newlines_in_values='"' in start, ignore_empty_lines=not layout.blank_is_row
    )
    for floats in [plain, set()] if plain else [plain]:
        convert = pyarrow.csv.ConvertOptions(
            column_types={key: pa.float64() if int(key) in floats else pa.string() for key in keys},
            null_values=sorted(MISSING | conventions.missing),
            decimal_point=conventions.mark or NO_DELIMITER,  # while it is open, only whole numbers pass
        )
        try:
            with pa.input_stream(file.path, compression="gzip" if file.gzipped else None) as stream:
                grid = Grid(pyarrow.csv.read_csv(stream, read, parse, convert).columns)
        except pa.ArrowInvalid:
            continue
        texts = (chunk for column in grid.columns if column.type == pa.string() for chunk in column.chunks)
        if any(b"\n" in (text := chunk.buffers()[2].to_pybytes()) or b"\r" in text for chunk in texts):
            return None  # perhaps an unclosed quote, which Arrow lets swallow rows
        # Among floats a blank and an NA look alike, and only blanks make the last row empty or a footnote.
        if not floats or len(grid.cells(-1)) >= min(2, len(keys)):
            return grid if len(keys) > 1 or grid.cells(-1) else None
    return None


def _plain_columns(names: list[str], columns: list[tuple[str, ...]], conventions: Conventions) -> set[int]:
    """The columns whose sampled cells are all numbers that need no second look."""
    mark = re.escape(conventions.mark or "")
    plain = re.compile(rf"(?!{LONG_IDENTIFIER})[-+]?(\d+({mark}\d*)?|{mark}\d+)([eE][-+]?\d+)?")
    return {
        j
        for j, cells in enumerate(columns)
        if not conventions.keeps_text(names[j])
        and (present := set(cells) - MISSING - conventions.missing)
        and all(len(cell) < 60 and plain.fullmatch(cell) for cell in present)
    }
