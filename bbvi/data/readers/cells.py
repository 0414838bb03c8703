"""What the distinct strings of one column mean: numbers, or the levels of a factor."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bbvi.data.readers.numerals import OTHER_MARK, parse_numbers, strip_unit
from bbvi.data.table import fold

MISSING = frozenset(
    {"", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "#N/A", "<NA>", "NaT", "\\N", "?", "."}
)
# Among numbers these mean missing too, in any case; among words they may be real levels.
MISSING_NUMBER = r"(?i)^(|n[./]?a\.?|n\.d\.|-?nan|null|none|nil|missing|#n/a|<na>|\\n|[-–—_.?*]+)$"
LONG_IDENTIFIER = r"^\d{16,}$"  # float64 would merge neighbours

NOT_A_NUMBER = "which is not a finite number. Correct it, or list it in data.missing=[...]."
AMBIGUOUS = "whose mark may separate decimals or thousands. Set data.decimal=point or data.decimal=comma."


@dataclass(frozen=True)
class Conventions:
    """How one source spells its cells."""

    missing: frozenset[str] = frozenset()  # the user's own markers
    as_text: frozenset[str] = frozenset()  # folded names of the columns that are never numbers
    decimal: str | None = None  # as the user gave it
    likely_decimal: str | None = "."  # as the other cells suggest; None if they leave it open
    typed: bool = True  # the source has types of its own, so a string there is meant as one

    def keeps_text(self, name: str) -> bool:
        return fold(name) in self.as_text

    def with_text(self, name: str) -> Conventions:
        return replace(self, as_text=self.as_text | {fold(name)})

    @cached_property
    def missing_numbers(self) -> np.ndarray:
        values = parse_numbers(pa.array(self.missing, pa.string()), self.decimal or ".")
        return values[~np.isnan(values)]


@dataclass(frozen=True)
class Meaning:
    """For each distinct string, its number, or its code into ``levels``."""

    values: np.ndarray
    levels: list[str] | None = None
    suspects: np.ndarray | None = None  # which strings make the column unusable
    complaint: str = ""  # what is wrong with a suspect, and the remedy
    note: str = ""  # what was assumed, with {} for the names of the columns


def interpret(name: str, spellings: pa.Array, counts: np.ndarray, conventions: Conventions) -> Meaning:
    """Numbers if at least half of the filled cells are numbers, and otherwise levels."""
    text = tidy(spellings)
    declared = _is_in(text, conventions.missing)
    absent = declared | _is_in(text, {""} if conventions.typed else MISSING)
    if conventions.keeps_text(name):
        return _as_levels(_standardise(text, absent), absent)
    if absent.all():
        return Meaning(np.full(len(text), np.nan))
    if conventions.typed and _matches(text, r"^\d+$")[~absent].all():  # identifiers, as strings on purpose
        return _as_levels(text, absent)
    filled = ~(declared | _matches(text, MISSING_NUMBER))
    if not filled.any():
        return _as_levels(text, absent)
    truth = _matches(text, "(?i)^true$")
    if (truth | _matches(text, "(?i)^false$"))[filled].all():
        return Meaning(np.where(filled, truth, np.nan))
    if _matches(text, LONG_IDENTIFIER).any() and _matches(text, r"^\d+$")[filled].all():
        return _as_levels(text, absent, "Kept whole numbers of 16 digits or more as labels in {}.")
    if 2 * counts[filled & _matches(text, r"\d")].sum() >= counts[filled].sum():
        meaning = _as_numbers(text, filled, conventions)
        if 2 * counts[~np.isnan(meaning.values)].sum() >= counts[filled].sum():
            return meaning
    return _as_levels(text, absent)


def tidy(text: pa.Array) -> pa.Array:
    """Strings with no padding, plain spaces and composed accents, so that what looks equal is equal."""
    text = pc.utf8_trim(text, " \t\r\n\0\u00a0\u200b\u202f\u3000\ufeff")
    if pc.string_is_ascii(text).false_count:
        cells = pc.replace_substring(text, "\u00a0", " ").to_pylist()
        return pa.array([unicodedata.normalize("NFC", cell) for cell in cells], text.type)
    return text


def _standardise(text: pa.Array, absent: np.ndarray) -> pa.Array:
    """One spelling for codes that each program saves its own way: 3 for 3.0, and true for TRUE."""
    if _matches(text, r"(?i)^(-?\d+(\.0+)?|true|false)$")[~absent].all():
        return pc.replace_substring_regex(pc.utf8_lower(text), r"\.0+$", "")
    return text


def _as_levels(text: pa.Array, absent: np.ndarray, note: str = "") -> Meaning:
    levels = pc.unique(text.filter(~absent)).sort()
    codes = np.asarray(pc.index_in(text, levels).fill_null(-1))
    if len(levels) <= 1000 and len(pc.unique(pc.utf8_trim(pc.utf8_lower(levels), "."))) < len(levels):
        note = "Kept apart levels that differ only in case or a full stop in {}."
    return Meaning(codes, levels.to_pylist(), note=note)


def _as_numbers(text: pa.Array, filled: np.ndarray, conventions: Conventions) -> Meaning:
    text, unit = strip_unit(pc.if_else(filled, text, "nan"))
    mark, likely = conventions.decimal or conventions.likely_decimal or ".", conventions.likely_decimal
    values = parse_numbers(text, mark)
    if not conventions.decimal and (not likely or np.isnan(values[filled]).any()):
        other = parse_numbers(text, OTHER_MARK[mark])
        gain = np.isnan(values).sum() - np.isnan(other).sum()
        two_ways = (values < other) | (values > other)  # as 1,234 is
        if gain > (two_ways.sum() if likely else 0):  # one typo must not rescale a whole column
            mark, values = OTHER_MARK[mark], other
        elif gain == 0 and two_ways.any() and not likely:
            return Meaning(values, suspects=two_ways, complaint=AMBIGUOUS)
    assumed = [
        *(["a decimal comma"] if mark == "," and mark not in (likely, conventions.decimal) else []),
        *(["thousands separators"] if _matches(text, rf"\d[{OTHER_MARK[mark]}]\d{{3}}").any() else []),
        *([f"the unit {unit!r} left off"] if unit else []),
    ]
    note = f"Read {{}} with {' and '.join(assumed)}." if assumed else ""
    return Meaning(values, suspects=filled & np.isnan(values), complaint=NOT_A_NUMBER, note=note)


def _matches(text: pa.Array, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(text, pattern))


def _is_in(text: pa.Array, options: Iterable[str]) -> np.ndarray:
    return np.asarray(pc.is_in(text, pa.array(options, text.type)))
