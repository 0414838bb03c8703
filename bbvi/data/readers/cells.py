"""What the distinct strings of one column mean: numbers, dates, or the levels of a factor."""

import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bbvi.data.readers import times
from bbvi.data.readers.numerals import OTHER_MARK, parse_numbers, split_units
from bbvi.data.table import fold

MISSING = frozenset(
    {"", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "#N/A", "<NA>", "NaT", "\\N", "?", "."}
)
# Among numbers these mean missing too, in any case; among words they may be real levels.
MISSING_NUMBER = r"(?i)^(|n[./]?a\.?|n\.d\.|-?nan|nat|null|none|nil|missing|#n/a|<na>|\\n|[-–—_.?*]+)$"
LONG_IDENTIFIER = r"^\d{16,}$"  # float64 would merge neighbours
FEW_LEVELS = 20  # strings that repeat and are no more than this may be a factor, though they read as numbers
MOST_UNITS = 3  # a column with more is text, such as addresses

NOT_A_NUMBER = "which is not a finite number. Correct it, or list it in data.missing=[...]."
NOT_A_TIME = "which is no clear date or duration like the rest. Write 2024-01-31 08:00, or 1 days 08:00:00."
AMBIGUOUS = "whose mark may separate decimals or thousands. Set data.decimal=point or data.decimal=comma."


@dataclass(frozen=True)
class Conventions:
    """How one source is laid out and spells its cells: `read_table`'s options, and what the source shows."""

    encoding: str | None
    delimiter: str | None
    header: bool | int | None
    sheet: str | int | None
    rows_of: str | None
    decimal: str | None
    missing: frozenset[str]
    as_text: frozenset[str]  # these two go by folded names
    trained: Mapping[str, str] | None
    likely_decimal: str | None = "."  # as the cells suggest; None if they leave it open
    typed: bool = True  # the source has types of its own, so a string there is meant as one
    ordered: bool = False  # its categories are in an order that the user can see and set, as in pandas

    @property
    def mark(self) -> str | None:
        return self.decimal or self.likely_decimal

    def trained_unit(self, name: str) -> str | None:
        """None unless these are new rows and the column held numbers in training."""
        return (self.trained or {}).get(fold(name))

    def keeps_text(self, name: str) -> bool:
        return fold(name) in self.as_text


@dataclass(frozen=True)
class Column:
    """What was read. From `interpret` it has a value, or a code, for each distinct string."""

    values: Any  # None if the column cannot be represented at all
    levels: list[str] | None = None
    suspects: np.ndarray | None = None  # which strings make the column unusable
    fault: str = ""  # what is wrong, and the remedy
    note: str = ""  # what was assumed, with {} for the names of all the columns that share it
    unit: str = ""
    ordered: bool = False


def interpret(name: str, text: pa.Array, counts: np.ndarray, conventions: Conventions) -> Column:
    """Numbers or dates if at least half of the filled cells are such, and otherwise levels.

    Typed text is levels, unless it is plainly measurements that a program failed to parse.
    """
    text, trained = tidy(text), conventions.trained_unit(name)
    declared = _is_in(text, conventions.missing) | (counts == 0)
    absent = declared | _is_in(text, {""} if conventions.typed else MISSING)
    if conventions.keeps_text(name):
        if _matches(text, r"(?i)^(-?\d+(\.0+)?|true|false)$")[~absent].all():  # 3.0 is 3, and TRUE is true
            text = pc.replace_substring_regex(pc.utf8_lower(text), r"\.0+$", "")
        return _as_levels(text, absent, ordered=conventions.ordered)
    filled = ~(declared | _matches(text, MISSING_NUMBER))
    if not filled.any():
        empty = absent.all() or trained is not None
        return Column(np.full(len(text), np.nan)) if empty else _as_levels(text, absent)
    truth = _matches(text, "(?i)^true$")
    if (truth | _matches(text, "(?i)^false$"))[filled].all():
        return Column(np.where(filled, truth, np.nan))

    def most(cells: np.ndarray) -> bool:
        return 2 * counts[cells & filled].sum() >= counts[filled].sum()

    typed, digits = conventions.typed and trained is None, _matches(text, r"^\d+$")
    few = conventions.trained is None and filled.sum() <= min(FEW_LEVELS, counts[filled].sum() / 2)
    if (typed and (few or digits[~absent].all())) or not most(_matches(text, r"\d")):
        return _as_levels(text, absent)
    if digits[filled].all() and _matches(text, LONG_IDENTIFIER).any():
        return _as_levels(text, absent, "Kept whole numbers of 16 digits or more as labels in {}.")
    timed = not typed and most(_matches(text, r"\d[-:]\d"))  # a quick look, since most columns are not
    lasting = trained == times.SECONDS or (timed and most(_matches(text, times.DURATION)))
    if lasting or trained in times.TIME_UNITS or (timed and most(_matches(text, times.ISO_DATE))):
        values, unit = (times.parse_durations if lasting else times.parse_dates)(pc.if_else(filled, text, ""))
        return Column(values, suspects=filled & np.isnan(values), fault=NOT_A_TIME, unit=unit)
    meaning = _as_numbers(pc.if_else(filled, text, "nan"), counts * filled, few, conventions)
    numbers = ~np.isnan(meaning.values)
    codes = typed and digits[numbers].all() and not numbers[filled].all()  # such as 01, 23 and 7p
    if most(numbers) and not codes:
        return meaning
    dates = most(_matches(text, f"^({times.ANY_DATE})"))
    return _as_levels(text, absent, "Kept dates as labels in {}, not being typed or ISO." if dates else "")


def tidy(text: pa.Array) -> pa.Array:
    """Strings with no padding, plain spaces and composed accents, so that what looks equal is equal."""
    text = pc.utf8_trim(text, " \t\r\n\0\u00a0\u200b\u202f\u3000\ufeff")
    if pc.string_is_ascii(text).false_count:
        cells = pc.replace_substring(text, "\u00a0", " ").to_pylist()
        return pa.array([unicodedata.normalize("NFC", cell) for cell in cells], text.type)
    return text


def _as_levels(text: pa.Array, absent: np.ndarray, note: str = "", ordered: bool = False) -> Column:
    levels = pc.unique(text.filter(~absent))
    levels = levels if ordered else levels.sort()
    codes = np.asarray(pc.index_in(text, levels).fill_null(-1))
    if len(levels) <= 1000 and len(pc.unique(pc.utf8_trim(pc.utf8_lower(levels), "."))) < len(levels):
        note = "Kept apart levels that differ only in case or a full stop in {}."
    return Column(codes, levels.to_pylist(), note=note, ordered=ordered)


def _as_numbers(text: pa.Array, counts: np.ndarray, few: bool, conventions: Conventions) -> Column:
    (text, units), filled = split_units(text), counts > 0
    mark, likely = conventions.mark or ".", conventions.likely_decimal
    values = parse_numbers(text, mark)
    if not conventions.decimal and (not likely or np.isnan(values[filled]).any()):
        other = parse_numbers(text, OTHER_MARK[mark])
        gain = np.isnan(values).sum() - np.isnan(other).sum()
        two_ways = (values < other) | (values > other)  # as 1,234 is
        if gain > (two_ways.sum() if likely else 0):  # one typo must not rescale a whole column
            mark, values = OTHER_MARK[mark], other
        elif gain == 0 and two_ways.any() and not likely:
            return Column(values, suspects=two_ways, fault=AMBIGUOUS)
    kind, kinds = np.asarray((units := units.dictionary_encode()).indices), units.dictionary.to_pylist()
    bare = kind == (kinds.index("") if "" in kinds else -1)
    measured = ~np.isnan(values) & ((values != 0) | ~bare)  # a bare zero fits any unit
    shares = np.bincount(kind, counts * measured)
    unit, named = kinds[shares.argmax()], sum(map(bool, kinds))
    if shares.max() < 0.9 * shares.sum() and named > (1 if few else MOST_UNITS):  # 1 week, 2 weeks, 1 month
        return Column(np.full(len(text), np.nan))
    suspects, complaint = filled & np.isnan(values), NOT_A_NUMBER
    if not suspects.any():
        suspects = measured & (kind != shares.argmax())
        complaint = f"where the others have {f'the unit {unit!r}' if unit else 'no unit'}. Give all the same."
    assumed = mark != (conventions.mark or ".") or _matches(text, rf"\d[{OTHER_MARK[mark]}]\d{{3}}").any()
    note = f"Read {{}} with {mark!r} for decimals and {OTHER_MARK[mark]!r} for thousands." if assumed else ""
    return Column(values, suspects=suspects, fault=complaint, note=note, unit=unit)


def _matches(text: pa.Array, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(text, pattern))


def _is_in(text: pa.Array, options: Iterable[str]) -> np.ndarray:
    return np.asarray(pc.is_in(text, pa.array(options, text.type)))
