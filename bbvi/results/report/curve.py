"""The ELBO over the steps."""

from __future__ import annotations

import math

import numpy as np

from bbvi.figures import Mark, Plot
from bbvi.results.report.axes import number

FLATTENED = 300  # early steps this much farther from the end than the later ones would hide them
DOTTED_STEPS = 40


def elbo_curve(history: dict[int, float], final: float) -> list[Plot]:
    steps, values = np.array(sorted(history.items()), float).reshape(-1, 2).T
    steps, values = steps[np.isfinite(values)], values[np.isfinite(values)]
    if not len(steps):
        return []
    plot = Plot("ELBO", "step", "nats", [], "Higher is better. The last point is the final estimate.")
    gaps = values - (final if math.isfinite(final) else values[-1])
    unit = 10.0 ** math.floor(math.log10(max(np.median(abs(gaps[len(gaps) // 2 :])), 1)))
    if abs(gaps).max() > FLATTENED * unit:
        values = np.arcsinh(gaps / unit)
        decades = math.ceil(math.log10(abs(gaps).max() / unit))
        stride = math.ceil(decades * np.ptp(values) / abs(values).max() / 7)
        ticks = [
            sign * unit * 10.0**power for power in range(stride - 1, decades + 1, stride) for sign in (-1, 1)
        ]
        plot.y_ticks = {math.asinh(tick / unit): number(tick, abs(tick)) for tick in (0.0, *ticks)}
        plot.y_label = "nats from the final ELBO"
        plot.caption += " The scale is logarithmic away from it."
    dotted = slice(0 if len(steps) <= DOTTED_STEPS else -1, None)
    plot.marks = [Mark("line", steps, values), Mark("points", steps[dotted], values[dotted])]
    return [plot]
