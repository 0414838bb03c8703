"""Rows that sum up a table instead of belonging to it: Total, Average and the like."""

import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa

from bbvi.data.readers.numerals import parse_numbers, split_units
from bbvi.errors import InputError

TOTAL = re.compile(r"(grand |sub)?(totals?|sum|summe|gesamt)")
STATISTIC = re.compile(rf"{TOTAL.pattern}|average|avg|mean|median|count|st(d|d?\.? ?dev|andard dev.*)")
SUMMARY = re.compile(rf"{STATISTIC.pattern}|m(in|ax)(imum)?|n|s[de]|variance|range|\d\d%")  # or names: Max
NEAR, RECENT = 10, 60  # last rows: where a summary may stand, and where a level would show again
FEWEST_SUMMED = 8  # rows; among fewer, a label or a sum may be unique by chance
ROUNDING = 1e-4  # of a sum, relative to it


def count_data(columns: list[pa.ChunkedArray], rows: np.ndarray, label: Callable, decimal: str) -> int:
    """How many of the ``rows`` come before the summaries. A row's ``label`` is its first filled cell."""
    end, block, recent = len(rows), list[str](), list(map(label, [rows[0], *rows[1:][-NEAR:]]))
    if any(map(SUMMARY.fullmatch, recent)):
        recent = list(map(label, [*rows[:2], *rows[2:][-RECENT:]]))
    while len(recent) > 2 and SUMMARY.fullmatch(recent[-1]) and recent[-1] not in recent[:-1]:
        end, block = end - 1, [recent.pop(), *block]
    if end < FEWEST_SUMMED and not any(map(TOTAL.fullmatch, block)):
        return len(rows)
    doubts = [name for name in (recent[0], *recent[-NEAR:]) if TOTAL.fullmatch(name)]
    doubts = [name for name in doubts if recent.count(name) == 1]
    if block and not STATISTIC.fullmatch(block[0]):
        doubts, end = doubts + block[:-1], len(rows)
    elif len(block) == 1 and not TOTAL.fullmatch(block[0]) and len(set(recent)) < len(recent):
        doubts += block  # among labels that repeat, Average may be a rare level
    if (sums := _sums(columns, rows[:end], decimal)) == 1:  # in one column it may be chance
        doubts.append(label(rows[end - 1]))
    if doubts:
        raise InputError(f"the row {doubts[0]!r} may be data or a summary. Delete, move or relabel it.")
    return end - (sums > 1)


def _sums(columns: list[pa.ChunkedArray], rows: np.ndarray, decimal: str) -> int:
    """How many of the last row's numbers are telling sums of those above them; 0 if any is no sum."""

    def numbers(cells: pa.ChunkedArray) -> np.ndarray:
        if cells.type != pa.string():
            return np.nan_to_num(cells.to_numpy())
        return np.nan_to_num(parse_numbers(split_units(cells.combine_chunks())[0], decimal))

    telling = 0
    for column in (column for column in columns if re.search(r"\d", str(column[rows[-1]].as_py()))):
        recent = numbers(column[rows[-RECENT:][0] : rows[-1] + 1])
        if last := recent[-1]:
            if last < (1 - ROUNDING) * recent[:-1].sum():  # which spares reading the whole column
                return 0
            if abs((above := numbers(column[: rows[-1]])).sum() - last) > ROUNDING * abs(last):
                return 0
            telling += bool(above.min() >= 0 and np.count_nonzero(above) >= FEWEST_SUMMED)
    return telling
