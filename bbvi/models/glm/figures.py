"""A regression's pictures: coefficients, group effects, and observations against predictions."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch

from bbvi.core.approximation import Approximation
from bbvi.data.dataset import Dataset
from bbvi.figures import Figure, Mark, Plot
from bbvi.models import latent_figures
from bbvi.models.predictive import simulate

if TYPE_CHECKING:
    from bbvi.models.glm.model import GLM

MOST_GROUPS = 6
MEAN_DRAWS = 50
BINS, ROWS_A_BIN = 10, 10


def figures(model: GLM, approximation: Approximation, sample: Dataset) -> list[Figure]:
    draws, weights = model.summarised(approximation)
    found = []
    if "coef" in draws:
        sds = torch.where(_is_level(model), 1.0, model.design.sd)
        caption = "On the linear predictor: of one sd of a number, or of a level against the reference."
        found.append(
            latent_figures.intervals(model, "coef", draws["coef"] * sds, weights, "Effects", caption)
        )
    found += _against_predictions(model, approximation, sample)
    for group in model.learned["groups"][:MOST_GROUPS]:
        name = f"{group}_effect"
        found.append(latent_figures.intervals(model, name, draws[name], weights, f"Effects of {group}"))
    return found


def _is_level(model: GLM) -> torch.Tensor:
    numeric = set(model.learned["features"]) - model.levels.keys()
    return torch.tensor([label not in numeric for label in model.design.labels])


def _against_predictions(model: GLM, approximation: Approximation, sample: Dataset) -> list[Plot]:
    batch, target = sample.whole(), model.learned["target"]
    means = simulate(model, approximation.sample(MEAN_DRAWS, 0), batch).get("mean")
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
