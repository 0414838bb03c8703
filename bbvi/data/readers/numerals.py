"""Numbers as people write them: 1,234.5 and 1.234,5, (12) and −12, $5 and 5 %."""

from __future__ import annotations

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

OTHER_MARK = {".": ",", ",": "."}
UNIT = r"^[-+(]?(?P<before>[$€£¥] ?)?[-+]?[\d.,' ]*\d(?P<after> ?[%$€£¥]| [A-Za-zµμ°][\w/²³]{0,5})?\)?$"


def parse_numbers(text: pa.Array, decimal: str) -> np.ndarray:
    """The value of each string under this decimal mark, or NaN where it is not a number."""
    if decimal == ".":
        try:
            return text.cast(pa.float64()).to_numpy(zero_copy_only=False)
        except pa.ArrowInvalid:
            pass
    text = pc.replace_substring_regex(text, r"^(?:[−–]([\d.,].*)|\(([\d.,].*)\)|([\d.,].*)-)$", r"-\1\2\3")
    valid = _is_number(text, decimal)
    digits = pc.replace_substring_regex(text.filter(valid), _separator(decimal), "")
    values = np.full(len(text), np.nan)
    values[np.asarray(valid)] = pc.replace_substring(digits, decimal, ".").cast(pa.float64())
    return values


def guess_decimal(cells: pa.Array, delimiter: str | None) -> str | None:
    """The decimal mark that a sample of a file's cells points to, or None if it could be either."""
    cells = pc.utf8_trim_whitespace(cells)
    points, commas = (_is_number(cells, mark).true_count for mark in ".,")
    if points != commas:
        return "." if points > commas else ","
    if delimiter == ",":
        return "."
    in_doubt = delimiter == ";" or pc.match_substring_regex(cells, r"^[-+]?\d+,\d{3}$").true_count
    return None if in_doubt else "."


def strip_unit(text: pa.Array) -> tuple[pa.Array, str]:
    """The strings without the unit or currency that nearly all their numbers carry, and that unit."""
    if not pc.match_substring_regex(text, r"[%$€£¥]|\d \D").true_count:
        return text, ""
    affixes = pc.extract_regex(text, UNIT).drop_null().flatten()
    joined = pc.binary_join_element_wise(*affixes, pa.scalar("", text.type))
    for unit, count in Counter(pc.utf8_trim_whitespace(joined).to_pylist()).most_common(1):
        if unit and count >= 0.9 * len(joined):
            pattern = rf"^([-+(]?)\Q{unit}\E ?|(\d) ?\Q{unit}\E(\)?)$"
            return pc.replace_substring_regex(text, pattern, r"\1\2\3"), unit
    return text, ""


def _separator(decimal: str) -> str:
    return f"[{OTHER_MARK[decimal]}'’ \u00a0\u2009\u202f]"


def _is_number(text: pa.Array, decimal: str) -> pa.BooleanArray:
    separator = _separator(decimal)
    grouped = rf"[1-9]\d{{0,2}}({separator}\d{{3}})+|[1-9]\d?(,\d\d)+{separator}\d{{3}}"  # Western, Indian
    mantissa = rf"(\d+|{grouped})([{decimal}]\d*)?|[{decimal}]\d+"
    return pc.match_substring_regex(text, rf"^[-+]?({mantissa})([eE][-+]?\d+)?$")
