"""Plain descriptions of pictures: what a model offers, and the report draws.

A ``colour`` is an index into the report's palette; None is the neutral ink.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal

import numpy as np

MOST_INTERVALS = 30  # labelled lines in one figure
MOST_RANKS = 400
MOST_BINS = 30


@dataclass
class Mark:
    """``points`` or a ``line`` through (x, y), a closed ``outline``, or an area from y up to ``top``."""

    shape: Literal["points", "line", "outline", "area"]
    x: np.ndarray
    y: np.ndarray
    colour: int | None = 0
    label: str = ""  # for the legend
    top: np.ndarray | None = None


@dataclass
class Plot:
    kind: ClassVar[str] = "plot"
    title: str
    x_label: str
    y_label: str
    marks: list[Mark]
    caption: str = ""
    x_ticks: dict[float, str] = field(default_factory=dict)  # round numbers by default
    y_ticks: dict[float, str] = field(default_factory=dict)


@dataclass
class Intervals:
    """Labelled intervals on one axis."""

    kind: ClassVar[str] = "intervals"
    title: str
    labels: Sequence[str]
    low: np.ndarray
    middle: np.ndarray
    high: np.ndarray
    caption: str = ""


@dataclass
class Bars:
    kind: ClassVar[str] = "bars"
    title: str
    labels: Sequence[str]
    values: np.ndarray
    caption: str = ""
    colour: int = 0


@dataclass
class Images:
    """Named strips of images, each (count, height, width) or (count, height, width, 3), from 0 to 1."""

    kind: ClassVar[str] = "images"
    title: str
    strips: dict[str, np.ndarray]
    caption: str = ""


Figure = Plot | Intervals | Bars | Images


def forest(title: str, labels: Sequence[str], quantiles: np.ndarray, caption: str = "") -> Figure:
    """Intervals from (count, 3) quantiles: a line for each, or one ranked band if there are many."""
    caption = f"Medians and 90% intervals. {caption}".strip()
    if len(labels) <= MOST_INTERVALS:
        return Intervals(title, labels, *quantiles.T, caption)  # type: ignore[call-arg]
    order = quantiles[:, 1].argsort()
    ranks = np.unique(np.linspace(0, len(order) - 1, MOST_RANKS).round().astype(int))
    low, middle, high = quantiles[order[ranks]].T
    marks = [Mark("area", ranks + 1, low, top=high), Mark("line", ranks + 1, middle)]
    ends = f"Lowest: {labels[order[0]]}. Highest: {labels[order[-1]]}."
    return Plot(title, f"all {len(labels):,}, by rank", "value", marks, f"{caption} {ends}")


def predictive_check(
    name: str, observed: np.ndarray, replicas: np.ndarray, levels: Sequence[str] = (), unit: str = "rows"
) -> Plot:
    """The histogram of ``observed`` (rows,) over the range of those of ``replicas`` (copies, rows)."""
    present = np.isfinite(observed)
    observed, replicas = observed[present], replicas[:, present]
    edges = np.arange(len(levels) + 1) - 0.5 if levels else _bin_edges(observed, replicas)
    counts = np.array(
        [np.histogram(np.clip(values, edges[0], edges[-1]), edges)[0] for values in (observed, *replicas)]
    )
    low, high = np.quantile(counts[1:], [0.05, 0.95], axis=0)
    x = edges.repeat(2)[1:-1]
    marks = [
        Mark("area", x, low.repeat(2), 0, "simulated, 90% range", high.repeat(2)),
        Mark("line", edges.repeat(2), np.r_[0, counts[0].repeat(2), 0], None, "observed"),
    ]
    ticks = {}
    if len(edges) <= 9 and (np.diff(edges) == 1).all():  # a bin for each value or level
        ticks = {at: levels[k] if levels else f"{at:g}" for k, at in enumerate((edges[:-1] + 0.5).tolist())}
    return Plot(name, name, unit, marks, x_ticks=ticks)


def _bin_edges(observed: np.ndarray, replicas: np.ndarray) -> np.ndarray:
    """Equal bins that a few far values cannot stretch; whole numbers never straddle an edge."""
    first, last = np.quantile(observed, [0.02, 0.98])
    reach = (last - first) / 2 or np.ptp(observed) or abs(first) / 10 or 1.0
    typical = np.nan_to_num(np.quantile(replicas, [0.005, 0.995], method="nearest"), nan=first)
    low = max(min(observed.min(), typical[0]), first - reach)
    high = min(max(observed.max(), typical[1]), last + reach)
    bins = int(np.clip(np.sqrt(len(observed)), 6, MOST_BINS))
    if (observed % 1 == 0).all() and ((replicas % 1 == 0).all() or np.ptp(observed) >= 3):
        low, high = np.floor(low), np.ceil(high)
        width = np.ceil((high - low + 1) / (bins if high - low >= MOST_BINS else MOST_BINS))
        return low - 0.5 + width * np.arange(np.ceil((high - low + 1) / width) + 1)
    return np.linspace(low, high, bins + 1) if high > low else low + np.array([-reach, reach])
