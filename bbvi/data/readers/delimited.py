"""CSV and its relatives.

The first lines settle the delimiter, the header and the decimal mark. Arrow then parses a large, regular
file in parallel; Python's ``csv`` reads the rest, and knows on which line a mistake lies.
"""

from __future__ import annotations

import codecs
import contextlib
import csv
import gzip
import io
import re
from collections.abc import Generator
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import webencodings

from bbvi.data.readers.cells import LONG_IDENTIFIER, MISSING, Conventions
from bbvi.data.readers.dialect import NO_DELIMITER, QuotingError, guess_delimiter, split_records
from bbvi.data.readers.grid import Grid, collect, to_table
from bbvi.data.readers.layout import SAMPLE_ROWS, Layout, Record, find_layout
from bbvi.data.readers.numerals import guess_decimal
from bbvi.data.table import Table
from bbvi.errors import InputError

MAX_LINE = 2**24
SAMPLE_CHARACTERS = 2**20
NOT_TEXT = "it is a binary file of no known kind. If it is UTF-16 text, set data.encoding=utf-16-le."


@dataclass(frozen=True)
class TextFile:
    path: Path
    gzipped: bool
    encoding: str

    def open_bytes(self) -> io.BufferedReader | gzip.GzipFile:
        return gzip.GzipFile(self.path) if self.gzipped else self.path.open("rb")

    def with_marked_encoding(self) -> TextFile:
        """The file under the encoding that its byte-order mark declares, if it has one."""
        with self.open_bytes() as stream:
            given = webencodings.Encoding(self.encoding, codecs.lookup(self.encoding))
            return replace(self, encoding=webencodings.decode(stream.read(3), given)[1].codec_info.name)

    def lines(self) -> Generator[str, None, None]:
        with io.TextIOWrapper(self.open_bytes(), self.encoding, newline="") as text:
            line = text.readline(MAX_LINE).removeprefix("\ufeff")
            while line:
                if len(line) >= MAX_LINE - 1:
                    raise InputError(f"it has a line of over {MAX_LINE:,} characters, which is the limit.")
                yield line
                line = text.readline(MAX_LINE)


def read_delimited(
    file: TextFile, delimiter: str | None, header: bool | int | None, conventions: Conventions
) -> Table:
    file = file.with_marked_encoding()
    field_limit = csv.field_size_limit(MAX_LINE)  # a document is one field
    try:
        return _read(file, delimiter, header, conventions)
    except UnicodeError as error:
        raise InputError(_explain(error, file.encoding)) from None
    finally:
        csv.field_size_limit(field_limit)


def _read(
    file: TextFile, delimiter: str | None, header: bool | int | None, conventions: Conventions
) -> Table:
    lines = _first_lines(file)
    delimiter = delimiter or guess_delimiter(lines)
    sample = list(split_records(lines, delimiter, strict=False))
    layout = find_layout(sample, header)
    body = [record for record in sample if record.line >= layout.first_line]
    cells = pa.array([cell for record in body for cell in record.cells], pa.string())
    conventions = replace(conventions, typed=False, likely_decimal=guess_decimal(cells, delimiter))
    if conventions.likely_decimal == "," and not conventions.decimal:
        layout = replace(layout, notes=(*layout.notes, "Read numbers with a decimal comma."))
    grid = None
    if len(lines) >= SAMPLE_ROWS or sum(map(len, lines)) >= SAMPLE_CHARACTERS:
        grid = _parse_regular(file, delimiter, layout, "".join(lines), body, conventions)
    if grid is None:
        grid, layout = _parse_any(file, delimiter, layout)
    return to_table(grid, layout, conventions)


def _first_lines(file: TextFile) -> list[str]:
    lines: list[str] = []
    size = 0
    with contextlib.closing(file.lines()) as source:
        for line in source:
            lines.append(line)
            size += len(line)
            if len(lines) >= SAMPLE_ROWS or (size >= SAMPLE_CHARACTERS and len(lines) >= 10):
                break
    start = "".join(lines)[:4096]
    if not start.strip():
        raise InputError("it is empty.")
    if _is_binary(start):
        raise InputError(NOT_TEXT)
    return lines


def _parse_any(file: TextFile, delimiter: str, layout: Layout) -> tuple[Grid, Layout]:
    def parse(quoted: bool) -> Grid:
        with contextlib.closing(file.lines()) as lines:
            body = (line if number >= layout.first_line else "" for number, line in enumerate(lines, 1))
            return collect(split_records(body, delimiter, strict=True, quoted=quoted), len(layout.names))

    try:
        return parse(quoted=True), layout
    except QuotingError:
        if delimiter not in ("\t", NO_DELIMITER):  # these two are often written without quoting
            raise
        return parse(quoted=False), replace(layout, notes=(*layout.notes, "Read quotes as ordinary text."))


def _parse_regular(
    file: TextFile, delimiter: str, layout: Layout, start: str, body: list[Record], conventions: Conventions
) -> Grid | None:
    """The file as Arrow parses it, or None wherever that might differ from ``_parse_any``."""
    if f'{delimiter} "' in start or not delimiter.isascii():
        return None
    decimal = conventions.decimal or conventions.likely_decimal
    numeric = _plain_columns(layout, body, conventions)
    keys = [str(j) for j in range(len(layout.names))]
    for floats in [numeric, set()] if numeric else [numeric]:
        try:
            with pa.input_stream(file.path, compression="gzip" if file.gzipped else None) as stream:
                parsed = pyarrow.csv.read_csv(
                    stream,
                    pyarrow.csv.ReadOptions(
                        column_names=keys, skip_rows=layout.first_line - 1, encoding=file.encoding
                    ),
                    pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values='"' in start),
                    pyarrow.csv.ConvertOptions(
                        column_types={
                            key: pa.float64() if int(key) in floats else pa.string() for key in keys
                        },
                        null_values=sorted(MISSING | conventions.missing),
                        decimal_point=decimal or NO_DELIMITER,  # while it is open, only whole numbers pass
                    ),
                )
        except pa.ArrowInvalid:
            continue
        grid = Grid(parsed.columns)
        if any(_has_line_break(column) for column in grid.columns if column.type == pa.string()):
            return None  # perhaps an unclosed quote, which Arrow lets swallow rows
        # Among floats a blank and an NA look alike, and only blanks make a row empty or a footnote.
        if not any(column.null_count for column in grid.columns) or grid.filled().min() > 1:
            return grid
    return None


def _has_line_break(column: pa.ChunkedArray) -> bool:
    characters = (chunk.buffers()[2].to_pybytes() for chunk in column.chunks)
    return any(b"\n" in text or b"\r" in text for text in characters)


def _plain_columns(layout: Layout, body: list[Record], conventions: Conventions) -> set[int]:
    """The columns whose sampled cells are all numbers that need no second look."""
    mark = re.escape(conventions.decimal or conventions.likely_decimal or "")
    plain = re.compile(rf"(?!{LONG_IDENTIFIER})[-+]?(\d+({mark}\d*)?|{mark}\d+)([eE][-+]?\d+)?")
    rows = [record.cells for record in body if len(record.cells) == len(layout.names)]
    absent = MISSING | conventions.missing
    return {
        j
        for j, cells in enumerate(zip(*rows, strict=True))
        if not conventions.keeps_text(layout.names[j])
        and (present := set(cells) - absent)
        and all(len(cell) < 60 and plain.fullmatch(cell) for cell in present)
    }


def _is_binary(text: str) -> bool:
    return len(re.findall(r"[\x00-\x08\x0e-\x19]", text)) > max(2, len(text) / 25)


def _explain(error: UnicodeError, encoding: str) -> str:
    seen = ""
    if isinstance(error, UnicodeDecodeError):
        if encoding == "utf-8" and _is_binary(error.object.decode("latin-1")):
            return NOT_TEXT
        seen = f" (near {error.object[max(0, error.start - 12) : error.end + 12]!r})"
    return (
        f"it is not {encoding} text{seen}. Name its encoding, as in data.encoding=cp1252 for Western Windows."
    )
