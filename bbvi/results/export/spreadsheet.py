"""Results as CSV files that a spreadsheet opens safely."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

if TYPE_CHECKING:
    import pandas as pd

BATCH_ROWS = 2**16


def write_csv(frames: Iterable[pd.DataFrame], path: str | os.PathLike) -> None:
    """Write the frames one below the other, as UTF-8 with missing values as empty cells.

    Text that a spreadsheet would run as a formula gets a leading apostrophe; numbers are untouched.
    The file appears only once it is whole.
    """
    path = Path(path)
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file:
            names = None
            for frame in frames:
                if names is None:
                    names = list(frame.columns)
                    file.write(_lines([_text_cells(pa.array([str(name)])) for name in names]))
                elif list(frame.columns) != names:
                    raise ValueError(f"The columns changed from {names} to {list(frame.columns)}.")
                for start in range(0, len(frame), BATCH_ROWS):
                    batch = frame.iloc[start : start + BATCH_ROWS]
                    file.write(_lines([_cells(series) for _, series in batch.items()]))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _cells(series: pd.Series) -> pa.Array:
    try:
        array = pa.chunked_array([pa.array(series, from_pandas=True)]).combine_chunks()
    except pa.ArrowException:  # numbers and text in one column
        return pa.concat_arrays([_cells(series.iloc[row : row + 1]) for row in range(len(series))])
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if pa.types.is_string(array.type) or pa.types.is_large_string(array.type):
        return _text_cells(array)
    return array.cast(pa.large_string())


def _text_cells(text: pa.Array) -> pa.Array:
    """Each distinct string disarmed, and quoted if any common dialect would split it."""
    encoded = text.cast(pa.large_string()).dictionary_encode()
    words = pc.replace_substring_regex(encoded.dictionary, r"^(\s*[-=+@]|[\t\r])", r"'\1", max_replacements=1)
    quoted = pc.replace_substring_regex(pc.replace_substring(words, '"', '""'), r"(?s)^(.+)$", r'"\1"')
    return pc.if_else(pc.match_substring_regex(words, r'[",;\t\r\n]'), quoted, words).take(encoded.indices)


def _lines(columns: list[pa.Array]) -> pa.Buffer:
    def join(*parts: pa.Array | str, by: str) -> pa.Array:
        typed = [
            pa.scalar(part, pa.large_string()) if isinstance(part, str) else part for part in (*parts, by)
        ]
        return pc.binary_join_element_wise(*typed, null_handling="replace")

    if len(columns) == 1:  # readers skip an empty line
        columns = [columns[0].fill_null('""')]
    lines = join(join(*columns, by=","), "", by="\n")
    return lines.buffers()[2][: pc.sum(pc.binary_length(lines)).as_py()]
