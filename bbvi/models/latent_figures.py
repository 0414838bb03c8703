"""Pictures of a posterior that need no knowledge of the model."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import torch

from bbvi.core.approximation import Approximation
from bbvi.core.presenter import ROW, Presenter
from bbvi.core.summary import split_label, statistics, summarise
from bbvi.figures import MOST_INTERVALS, Figure, Mark, Plot, forest

MOST_FIGURES = 8
MOST_ELEMENTS = 20_000
BINS = 28
SHORTEST_SERIES, MOST_POINTS, MOST_SERIES = 5, 1000, 6


def figures(model: Presenter, approximation: Approximation) -> list[Figure]:
    """The density of each scalar latent, each series along its axis, and the intervals of the others."""
    draws, weights = model.summarised(approximation)
    shown = [(name, value) for name, value in draws.items() if 0 < value[0].numel() <= MOST_ELEMENTS]
    found: list[Figure] = []
    for name, value in shown[:MOST_FIGURES]:
        if value[0].numel() > 1:
            found.append(_series(model, name, value, weights) or intervals(model, name, value, weights))
        elif value.min() < value.max():
            found.append(_density(name, value.flatten().double().numpy(), weights.double().numpy()))
    return found


def intervals(
    model: Presenter,
    name: str,
    draws: torch.Tensor,
    weights: torch.Tensor,
    title: str = "",
    caption: str = "",
) -> Figure:
    dims = {"": model.dims()[name]} if name in model.dims() else {}
    table = summarise({"": draws}, weights, dims, model.coords())
    labels = [split_label(parameter)[1] for parameter in table["parameter"].tolist()]
    return forest(title or name, labels, table[["q05", "q50", "q95"]].to_numpy(), caption)


def _series(model: Presenter, name: str, draws: torch.Tensor, weights: torch.Tensor) -> Plot | None:
    """A vector is a series if it has places, if its labels are numbers or dates, or if it is long and smooth.

    A matrix is one if its longer axis is, and has a line for each of a few elements of the other.
    """
    axes = model.dims().get(name, [""] * (draws.dim() - 1))
    labels = [
        model.coords().get(axis) or list(range(1, n + 1))
        for axis, n in zip(axes, draws.shape[1:], strict=True)
    ]
    along, count = int(np.argmax(draws.shape[1:])), max(draws.shape[1:])
    if draws.dim() > 3 or count < SHORTEST_SERIES or draws[0].numel() > MOST_SERIES * count:
        return None
    quantiles = statistics(draws.movedim(1 + along, -1), weights)[:, 2:].reshape(-1, count, 3)
    x, ticks = _places(labels[along])
    if name in model.places() and along == draws.dim() - 2:
        x = model.places()[name].double().numpy()
    elif x is None or (labels[along] == list(range(1, count + 1)) and not _smooth(quantiles[..., 1])):
        return None
    order = x.argsort(kind="stable")[np.linspace(0, count - 1, min(count, MOST_POINTS)).round().astype(int)]
    marks = []
    for colour, (low, middle, high) in enumerate(quantiles[:, order].transpose(0, 2, 1)):
        label = str(labels[1 - along][colour]) if len(labels) == 2 else ""
        marks += [
            Mark("area", x[order], low, colour, top=high),
            Mark("line", x[order], middle, colour, label),
        ]
    axis = "row" if axes[along] == ROW else axes[along] or ("input" if name in model.places() else "position")
    return Plot(name, axis, name, marks, "The median and its 90% interval.", ticks)


def _places(labels: list[Any]) -> tuple[np.ndarray | None, dict[float, str]]:
    """Where labels that are numbers or ISO dates lie on an axis, and a few dates as its ticks."""
    if not isinstance(labels[0], str):
        return np.array(labels, float), {}
    dates = pd.to_datetime(pd.Index(labels), format="ISO8601", errors="coerce", utc=True)
    if dates.hasnans:
        return None, {}
    x = np.asarray((dates - dates[0]).total_seconds())
    return x, {x[k]: labels[k] for k in x.argsort()[[len(x) // 8, len(x) // 2, -1 - len(x) // 8]]}


def _smooth(medians: np.ndarray) -> bool:
    """Neighbours that are exchangeable differ by twice the variance; those of a series, by far less."""
    return medians.shape[1] > MOST_INTERVALS and np.diff(medians).var() < medians.var(1).mean()


def _density(name: str, values: np.ndarray, weights: np.ndarray) -> Plot:
    low, high = np.quantile(values, [0.002, 0.998], weights=weights, method="inverted_cdf")
    whole = (values % 1 == 0).all() and np.ptp(values) < 200
    bins = np.arange(values.min() - 0.5, values.max() + 1) if whole else BINS
    mass, edges = np.histogram(values, bins, (low, high), weights=weights)
    x, height = edges.repeat(2), np.r_[0, (mass / np.diff(edges)).repeat(2), 0]
    marks = [Mark("area", x, np.zeros_like(x), top=height), Mark("line", x, height)]
    return Plot(name, name, "posterior probability" if whole else "posterior density", marks)
