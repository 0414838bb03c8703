"""Pictures of a posterior that need no knowledge of the model."""

from __future__ import annotations

import numpy as np
import torch

from bbvi.core.approximation import Approximation
from bbvi.core.presenter import Presenter
from bbvi.core.summary import split_label, summarise
from bbvi.figures import Figure, Mark, Plot, forest

MOST_FIGURES = 8
MOST_ELEMENTS = 20_000
BINS = 28


def figures(model: Presenter, approximation: Approximation) -> list[Figure]:
    """The density of each scalar latent, and the intervals of each larger one."""
    draws, weights = model.summarised(approximation)
    shown = [(name, value) for name, value in draws.items() if 0 < value[0].numel() <= MOST_ELEMENTS]
    found: list[Figure] = []
    for name, value in shown[:MOST_FIGURES]:
        if value[0].numel() > 1:
            found.append(intervals(model, name, value, weights))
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


def _density(name: str, values: np.ndarray, weights: np.ndarray) -> Plot:
    low, high = np.quantile(values, [0.002, 0.998], weights=weights, method="inverted_cdf")
    whole = (values % 1 == 0).all() and np.ptp(values) < 200
    bins = np.arange(values.min() - 0.5, values.max() + 1) if whole else BINS
    mass, edges = np.histogram(values, bins, (low, high), weights=weights)
    x, height = edges.repeat(2), np.r_[0, (mass / np.diff(edges)).repeat(2), 0]
    marks = [Mark("area", x, np.zeros_like(x), top=height), Mark("line", x, height)]
    return Plot(name, name, "posterior probability" if whole else "posterior density", marks)
