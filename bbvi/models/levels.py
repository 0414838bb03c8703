"""The levels of a factor as text, whether a file holds them as words or as numbers."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from bbvi.data.readers import times
from bbvi.data.table import Table, fold
from bbvi.errors import InputError

AFFIRMATIVE = {"1", "y", "yes", "t", "true", "success", "pass", "passed", "positive", "present", "on", "ja"}
NEGATIVE = {"0", "n", "no", "f", "false", "failure", "fail", "failed", "negative", "absent", "off", "none"}


def labels(table: Table, column: str, values: Iterable[Any]) -> list[str]:
    """Some of a column's values as text. 7 and 7.0 are both "7"."""
    if column in table.levels:
        return [table.levels[column][code] for code in values]
    return [str(int(value)) if value % 1 == 0 else str(value) for value in values]


def in_order(levels: Iterable[str], table: Table | None = None, column: str = "") -> list[str]:
    """Levels in the order that the user gave this column; or else numbers by size, then words by spelling."""
    if table is not None and column in table.ordered:
        present = set(levels)
        return [level for level in table.levels[column] if level in present]
    return sorted(levels, key=lambda level: (isinstance(value_of(level), str), value_of(level), level))


def zero_then_one(levels: Sequence[str]) -> list[str]:
    """Two levels, the one that counts as 1 last: by its meaning if that is plain, else as they come."""

    def leaning(level: str) -> int:
        word = level.strip().casefold()
        return (word in AFFIRMATIVE) - (word in NEGATIVE or word.startswith(("not ", "no ", "non-")))

    numbers = not any(isinstance(value_of(level), str) for level in levels)
    return sorted(levels, key=value_of if numbers else leaning)


def lookalikes(levels: Iterable[str]) -> list[list[str]]:
    """Sets of levels that differ only in case, spacing, width or a last full stop: typos, or genotypes."""
    spellings: dict[str, list[str]] = {}
    for level in levels:
        spellings.setdefault(fold(unicodedata.normalize("NFKC", level)).rstrip("."), []).append(level)
    return [alike for alike in spellings.values() if len(alike) > 1]


class Coder:
    """Maps a column to positions among the training levels; an unseen level gets the position after them."""

    def __init__(self, column: str, levels: Sequence[str]) -> None:
        self.column, self.unseen = column, len(levels)
        self.positions = {level: position for position, level in enumerate(levels)}
        self.by_value = {value_of(level): position for position, level in enumerate(levels)}

    def __call__(self, table: Table) -> np.ndarray:
        codes, values = pd.factorize(np.asarray(table.columns[self.column]))
        positions = np.array([self._position(text) for text in labels(table, self.column, values)], np.int64)
        if self.column in table.levels and (unseen := positions == self.unseen).any():
            positions[unseen] = self._by_time(table.levels[self.column], values[unseen])
        return positions[codes]

    def _position(self, text: str) -> int:
        exact = self.positions.get(text)
        return self.by_value.get(value_of(text), self.unseen) if exact is None else exact

    def _by_time(self, levels: list[str], codes: np.ndarray) -> list[int]:
        """The positions of dates and durations that are spelt in another way than in training."""
        first = next(iter(self.positions), "")
        if not (re.match(times.ANY_DATE, first) or re.match(times.DURATION, first)):
            return [self.unseen] * len(codes)
        parse = times.parse_durations if re.match(times.DURATION, first) else times.parse_dates
        (known, then), (found, now) = parse(pa.array(list(self.positions))), parse(pa.array(levels))
        dated = [code for code in codes if re.match(times.ANY_DATE, levels[code])]
        unclear = [levels[code] for code in dated if now != then or np.isnan(found[code])]
        if unclear and re.match(times.ISO_DATE, first):
            raise InputError(
                f"Column {self.column!r} has {unclear[0]!r}, whose month or time zone is not clear; "
                f"write it as in training, like {first!r}."
            )
        positions = {time: position for position, time in enumerate(known) if now == then}
        return [positions.get(time, self.unseen) for time in found[codes]]


def value_of(level: str) -> Any:
    """What a level is read as in a file where its column holds only numbers: "007" is 7 and "True" is 1."""
    for number in (int, float):
        try:
            value = number(level)
            return level if value != value else int(value) if value % 1 == 0 else value  # "Nan" is a name
        except ValueError:
            continue
    return {"true": 1, "false": 0}.get(level.casefold(), level)
