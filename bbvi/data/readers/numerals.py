"""Numbers as people write them: 1,234.5 and 1.234,5, (12) and −12, $5 and 5 %."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

OTHER_MARK = {".": ",", ",": "."}
WITH_UNIT = (
    r"^(?P<sign>[-−+(]?)(?P<before>[$€£¥]?) ?(?P<digits>[-+]?[\d.,' ]*\d)"
    r"(?P<after> ?[%$€£¥]| [A-Za-zµμ°][\w/²³]{0,5}|)(?P<close>\)?)$"
)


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
    if delimiter == "," and not pc.match_substring(cells, ",").true_count:
        return "."
    cells = pc.utf8_trim_whitespace(cells)
    points, commas = (_is_number(cells, mark).true_count for mark in ".,")
    if points != commas:
        return "." if points > commas else ","
    in_doubt = delimiter == ";" or pc.match_substring_regex(cells, r"^[-+]?\d+,\d{3}$").true_count
    return None if in_doubt and delimiter != "," else "."


def split_units(text: pa.Array) -> tuple[pa.Array, pa.Array]:
    """The strings without their unit or currency, and that unit, which is "" where there is none."""
    nothing = pa.scalar("", text.type)
    if not pc.match_substring_regex(text, r"[%$€£¥]|\d \D").true_count:
        return text, pa.repeat(nothing, len(text))
    sign, before, digits, after, close = pc.extract_regex(text, WITH_UNIT).flatten()
    units = pc.utf8_trim_whitespace(pc.binary_join_element_wise(before, after, nothing))
    return pc.coalesce(pc.binary_join_element_wise(sign, digits, close, nothing), text), units.fill_null("")


def _separator(decimal: str) -> str:
    return f"[{OTHER_MARK[decimal]}'’ \u00a0\u2009\u202f]"


def _is_number(text: pa.Array, decimal: str) -> pa.BooleanArray:
    separator = _separator(decimal)
    grouped = rf"[1-9]\d{{0,2}}({separator}\d{{3}})+|[1-9]\d?(,\d\d)+{separator}\d{{3}}"  # Western, Indian
    mantissa = rf"(\d+|{grouped})([{decimal}]\d*)?|[{decimal}]\d+"
    return pc.match_substring_regex(text, rf"^[-+]?({mantissa})([eE][-+]?\d+)?$")
