"""From data values to positions on the page, with round numbers for ticks."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

MARGIN = 0.04  # of the range, on each side


class Axis:
    """Maps the range of the finite ``values`` onto positions from ``start`` to ``end``."""

    def __init__(
        self, values: Iterable[np.ndarray], start: float, end: float, ticks: dict[float, str] | None = None
    ) -> None:
        known = np.concatenate([np.ravel(part) for part in values]).astype(float)
        known = known[np.isfinite(known)]
        low, high = (known.min(), known.max()) if len(known) else (0.0, 1.0)
        margin = MARGIN * (high - low) if high - low > 1e-13 * abs(high) else abs(high) / 10 or 1.0
        self.low, self.high, self.start, self.end = low - margin, high + margin, start, end
        ticks = ticks or _round_ticks(self.low, self.high, whole=bool((known % 1 == 0).all()))
        self.ticks = [(float(self(at)), text) for at, text in ticks.items() if self.low <= at <= self.high]

    def __call__(self, values: np.ndarray | float) -> np.ndarray:
        share = (np.asarray(values, float) - self.low) / (self.high - self.low)
        return (self.start + share * (self.end - self.start)).round(1)


def number(value: float, resolution: float | None = None) -> str:
    """``value`` down to the first digit of ``resolution``, or else to four digits."""
    if not math.isfinite(value):
        return str(value)
    if not value:
        return "0"
    size = math.floor(math.log10(abs(value)))
    known = resolution is not None and 0 < resolution < math.inf
    last = max(math.floor(math.log10(resolution) + 1e-9), size - 14) if known else size - 3  # type: ignore[arg-type]
    if last < -6 or (size > 6 and last > 2):
        mantissa, exponent = f"{value:.{max(size - last, 0)}e}".split("e")
        text = f"{mantissa}e{int(exponent)}"
    else:
        text = f"{round(value, max(-last, 0)) + 0.0:,.{max(-last, 0)}f}"
    return text.replace("-", "−")


def _round_ticks(low: float, high: float, whole: bool) -> dict[float, str]:
    power = 10.0 ** math.floor(math.log10((high - low) / 6))
    step = next(power * factor for factor in (1, 2, 5, 10) if (high - low) / (power * factor) <= 6.01)
    step = max(step, 1) if whole else step
    ticks = [
        (k * step, number(k * step, step)) for k in range(math.ceil(low / step), math.floor(high / step) + 1)
    ]
    if max(-low, high) < 10_000:  # they may be years
        ticks = [(at, text.replace(",", "")) for at, text in ticks]
    return dict(ticks[:: 2 if sum(len(text) for _, text in ticks) > 40 else 1])
