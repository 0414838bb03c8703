"""A regression's pictures: coefficients, smooths, observations against predictions, and group effects."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch

from bbvi.core.approximation import Approximation
from bbvi.core.latent import Values
from bbvi.core.summary import statistics
from bbvi.data.dataset import Dataset
from bbvi.figures import Figure, Mark, Plot
from bbvi.models.glm import smooths
from bbvi.models.glm.predictor import Predictor
from bbvi.models.glm.results import RegressionPresenter
from bbvi.models.latent_figures import intervals
from bbvi.models.predictive import simulate

MOST_GROUPS, MOST_SMOOTHS = 6, 12
MEAN_DRAWS = 50
BINS, ROWS_A_BIN = 10, 10
CURVE_POINTS = 100


def figures(model: RegressionPresenter, approximation: Approximation, sample: Dataset) -> list[Figure]:
    draws, weights = model.summarised(approximation)
    found: list[Figure] = []
    for latent, predictor in model.predictors.items():
        if (name := f"{predictor.prefix}coef") in draws:
            caption = "As in the table: for one unit of a number, or for a level against the reference."
            found.append(
                intervals(
                    model,
                    name,
                    draws[name],
                    weights,
                    f"Effects on {latent}" if latent else "Effects",
                    caption,
                )
            )
        found += list(_curves(model, predictor, draws, weights))[:MOST_SMOOTHS]
    if model.rows_are_draws and not model.likelihood.grades:
        found += _against_predictions(model, approximation, sample)
    names = [
        name for each in model.predictors.values() for effects in each.effects for name in effects.reported
    ]
    for name in names[:MOST_GROUPS]:
        found.append(
            intervals(model, name, draws[name], weights, f"Effects of {name.removesuffix('_effect')}")
        )
    return found


def _curves(
    model: RegressionPresenter, predictor: Predictor, draws: Values, weights: torch.Tensor
) -> Iterator[Plot]:
    """Each smooth with its linear part, along its own variable."""
    for name, smooth in predictor.smooths.items():
        x = np.linspace(float(smooth["knots"][0]), float(smooth["knots"][-1]), CURVE_POINTS)
        slope = draws[f"{predictor.prefix}coef"][..., predictor.axes["feature"].index(smooth["label"]), None]
        basis = torch.from_numpy(smooths.basis(smooth, x)) / smooth["by"]["sd"]
        curves = (slope * torch.from_numpy(x) + draws[name] @ basis.T).reshape(len(weights), -1, CURVE_POINTS)
        x, marks = x + model.learned["summaries"][smooth["column"]][0], []
        for colour, label in enumerate(model.coords()["class"] if predictor.outputs else [""]):
            low, middle, high = statistics(curves[:, colour], weights)[:, 2:].T
            marks += [Mark("area", x, low, colour, top=high), Mark("line", x, middle, colour, label)]
        variable = smooth["column"].removeprefix("s(").removesuffix(")")
        if unit := model.learned.get("column_units", {}).get(variable):
            variable = f"{variable} ({unit})"
        caption = "The median and 90% interval, about the smooth's mean over the rows."
        yield Plot(name.removesuffix("_weight"), variable, "effect on the predictor", marks, caption)


def _against_predictions(
    model: RegressionPresenter, approximation: Approximation, sample: Dataset
) -> list[Plot]:
    batch, target = sample.whole(), model.learned["target"]
    means = simulate(model.response, approximation.sample(MEAN_DRAWS, 0), batch).get("mean")
    if means is None or not means.isfinite().all():
        return []
    predicted, observed = means.mean(0).numpy(), batch[target].numpy()
    ends = np.array([predicted.min(), predicted.max()])
    marks = [] if np.isin(observed, (0, 1)).all() else [Mark("points", predicted, observed, 0, "rows")]
    marks.append(Mark("line", ends, ends, None, "equality"))
    bins = np.array_split(predicted.argsort(), np.clip(len(observed) // ROWS_A_BIN, 1, BINS))
    x, y = (np.array([values[rows].mean() for rows in bins]) for values in (predicted, observed))
    marks += [Mark("line", x, y, 1, "means of similar rows"), Mark("points", x, y, 1)]
    caption = "The means should follow the line of equality. These rows were in the fit."
    return [Plot(f"{target}, observed and predicted", "predicted mean", "observed", marks, caption)]
