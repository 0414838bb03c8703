"""Dates and durations as numbers, in one unit each whatever their source."""

import numpy as np
import pandas as pd
import pyarrow as pa

DAYS, SECONDS = "days since 1970-01-01", "seconds"
UTC_DAYS = f"{DAYS} UTC"
TIME_UNITS = (DAYS, UTC_DAYS, SECONDS)
ISO_DATE = r"^\d{4}-(0\d|1[0-2])-([0-2]\d|3[01])([ T]\d\d:\d\d[\d:.]*(Z| ?[-+][\d:]+| UTC)?)?$"
DURATION = r"^-?\d+ days?,? \+?\d?\d:\d\d:[\d.]+$"  # as pandas and Python write one
DAY_AND_MONTH = r"^(\d\d?)[-/.](\d\d?)[-/.]\d{4}"
MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
ANY_DATE = rf"\d{{4}}[-/.]\d\d?[-/.]\d|\d\d?[-/.]\d\d?[-/.]\d{{4}}|.{{0,16}}\b{MONTH}.{{0,12}}[- ]\d{{4}}"
ZONE = r".*\d:\d\d.*(?:Z|UTC|GMT|[-+]\d\d:?\d?\d?)$"


def count(typed: pa.Array | pd.Series) -> np.ndarray:
    """Dates in days and durations in seconds, with NaN for NaT."""
    if (times := np.asarray(typed)).dtype.kind == "m":
        return times / np.timedelta64(1, "s")
    return (times.astype("datetime64[us]") - np.datetime64(0, "D")) / np.timedelta64(1, "D")


def parse_durations(cells: pa.Array) -> tuple[np.ndarray, str]:
    """Seconds, or NaN where a cell is no duration; a bare number is none."""
    text = cells.to_pandas()
    durations = pd.to_timedelta(text.where(text.str.match(r".*\d ?[A-Za-z:]")), errors="coerce")
    return count(durations), SECONDS


def parse_dates(cells: pa.Array) -> tuple[np.ndarray, str]:
    """Days and their unit, with NaN where a cell is no date, or has a time zone unlike most.

    So is 01/02/2024, unless the column has a cell such as 13/02/2024 that shows which is the month.
    """
    text = cells.to_pandas()
    dated, zoned = text.str.match(ANY_DATE), text.str.match(ZONE)
    in_utc = 2 * zoned.sum() > dated.sum()
    text = text.where(dated & (zoned == in_utc))
    if text.str.match(DAY_AND_MONTH, na=False).any():
        first, second = (part for _, part in text.str.extract(DAY_AND_MONTH).astype(float).items())
        if (first > 12).any() == (second > 12).any():
            text = text.mask(abs(first - second) > 0)
        order = r"\3-\2-\1" if (first > 12).any() else r"\3-\1-\2"
        text = text.str.replace(r"^(\d\d?)[-/.](\d\d?)[-/.](\d{4})", order, regex=True)
    dates = pd.to_datetime(text, format="mixed", utc=True, errors="coerce")
    return count(dates.dt.tz_localize(None)), UTC_DAYS if in_utc else DAYS
