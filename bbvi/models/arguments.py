"""Checks of a built-in model's keywords, which come back as plain Python values."""

from __future__ import annotations

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

from bbvi import memory
from bbvi.errors import InputError

BYTES_A_PARAMETER = 200  # an update holds about 25 float64 copies


def check_count(name: str, value: Any, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= most:
        raise InputError(f"{name} must be a whole number from 1 to {most:,}, not {value!r}.")
    return int(value)


def check_positive(name: str, value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{name} must be a positive number, not {value!r}.")
    return float(value)


def check_choice(name: str, value: Any, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise InputError(f"{name}={value!r} is not one of {', '.join(options)}.")
    return value


def check_memory(parameters: int, remedy: str) -> None:
    """Refuse closed forms with so many global parameters that this machine could not hold their updates."""
    remedy = f"{remedy[0].upper()}{remedy[1:]}."
    memory.require(BYTES_A_PARAMETER * parameters, f"A model of {parameters:,} parameters", remedy)
