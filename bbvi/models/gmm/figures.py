"""A mixture's pictures: its rows by cluster, with ellipses."""

from __future__ import annotations

import itertools
import math

import numpy as np

from bbvi.core.approximation import Approximation
from bbvi.core.presenter import Presenter
from bbvi.data.dataset import Dataset
from bbvi.figures import Mark, Plot

RADIUS = math.sqrt(-2 * math.log(0.1))  # of the ellipse that holds 90% of a Normal
CANDIDATES = 10  # columns among which pairs are compared
MOST_NAMED, MOST_ELLIPSES = 10, 50


def clusters(model: Presenter, approximation: Approximation, sample: Dataset) -> list[Plot]:
    batch = sample.whole()
    values, names = model.report_observed(batch["x"], batch)
    x = values.numpy()
    labels = np.concatenate([rows["cluster"] for rows in model.predict(approximation, sample)]) - 1
    mean = {name: value.numpy() for name, value in approximation.mean(model.report).items()}
    largest = sorted(np.unique(labels).tolist(), key=lambda k: -mean["weights"][k])

    def plot(pair: list[int]) -> Plot:
        marks = []
        for rank, k in sorted(enumerate(largest), key=lambda item: item[1]):
            label = f"cluster {k + 1}: {mean['weights'][k]:.0%}" if rank < MOST_NAMED else ""
            own = x[labels == k][:, pair]
            if len(pair) == 1:
                counts, edges = np.histogram(own, 40, (x.min(), x.max()))
                steps = edges.repeat(2)[1:-1]
                marks.append(Mark("area", steps, np.zeros_like(steps), k, label, counts.repeat(2)))
                continue
            marks.append(Mark("points", own[:, 0], own[:, 1], k, label))
            if "means" in mean and rank < MOST_ELLIPSES:
                marks.append(_ellipse(mean, k, pair))
        caption = "Rows by likeliest cluster."
        if any(mark.shape == "outline" for mark in marks):
            caption += " An ellipse holds 90% of a cluster."
        return Plot("Clusters", names[pair[0]], names[pair[1]] if pair[1:] else "rows", marks, caption)

    return [*map(plot, _telling_pairs(x, labels))]


def _telling_pairs(x: np.ndarray, labels: np.ndarray) -> list[list[int]]:
    """The two pairs of columns that separate the clusters best: least within over total scatter (Wilks)."""
    if x.shape[1] == 1:
        return [[0]]
    total = (x - x.mean(0)) / np.maximum(x.std(0), 1e-300)
    within = total.copy()
    for k in np.unique(labels):
        within[labels == k] -= total[labels == k].mean(0)

    def ratio(pair: tuple[int, ...]) -> float:
        volumes = [
            np.linalg.det(z[:, pair].T @ z[:, pair] / len(z) + 0.01 * np.eye(2)) for z in (within, total)
        ]
        return volumes[0] / volumes[1]

    candidates = sorted((within.var(0) + (total.var(0) < 0.5)).argsort(kind="stable")[:CANDIDATES].tolist())
    best, *others = sorted(itertools.combinations(candidates, 2), key=ratio)
    others.sort(key=lambda pair: len({*pair} & {*best}))
    return [list(pair) for pair in (best, *others[:1])]


def _ellipse(mean: dict[str, np.ndarray], k: int, pair: list[int]) -> Mark:
    if "covariances" in mean:
        covariance = mean["covariances"][k][np.ix_(pair, pair)]
    else:
        covariance = np.diag(mean["variances"][k, pair])
    angles = np.linspace(0, 2 * np.pi, 64, endpoint=False)
    x, y = RADIUS * np.linalg.cholesky(covariance) @ np.stack([np.cos(angles), np.sin(angles)])
    return Mark("outline", mean["means"][k, pair[0]] + x, mean["means"][k, pair[1]] + y, k)
