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
    if end < FEWEST_SUMMED:
        return end + next((at for at, name in enumerate(block) if TOTAL.fullmatch(name)), len(block))
    doubts = [name for name in (recent[0], *recent[-NEAR:]) if TOTAL.fullmatch(name)]
    doubts = [name for name in doubts if recent.count(name) == 1]
    if block and not STATISTIC.fullmatch(block[0]):
        doubts, end = doubts + block[:-1], len(rows)
    elif len(block) == 1 and not TOTAL.fullmatch(block[0]) and len(set(recent)) < len(recent):
        doubts += block  # among labels that repeat, Average may be a rare level
    if doubts:
        raise InputError(
            f"the row {doubts[0]!r} may be data or a summary of the others. "
            "Delete it, or give it another label if it is data."
        )
    return end - _ends_in_sum(columns, rows[:end], decimal)


def _ends_in_sum(columns: list[pa.ChunkedArray], rows: np.ndarray, decimal: str) -> bool:
    """Whether each number in the last row, whatever its label, is the sum of those above it."""

    def numbers(cells: pa.ChunkedArray) -> np.ndarray:
        if cells.type != pa.string():
            return np.nan_to_num(cells.to_numpy())
        return np.nan_to_num(parse_numbers(split_units(cells.combine_chunks())[0], decimal))

    telling = False
    for column in columns:
        recent = numbers(column[rows[-RECENT:][0] : rows[-1] + 1])
        if last := recent[-1]:
            if last < (1 - ROUNDING) * recent[:-1].sum():  # which spares reading the whole column
                return False
            if abs((above := numbers(column[: rows[-1]])).sum() - last) > ROUNDING * abs(last):
                return False
            telling |= bool(above.min() >= 0 and np.count_nonzero(above) >= FEWEST_SUMMED)
    return telling
