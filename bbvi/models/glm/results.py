"""A fitted regression's predictions and its closing lines."""

from __future__ import annotations

from collections.abc import Iterator
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from bbvi.core.approximation import Approximation
from bbvi.core.latent import Latent, Values
from bbvi.core.summary import summarise
from bbvi.data.dataset import Batch, Dataset
from bbvi.models.predictive import draws_for, predictions
from bbvi.torch_state import generator

if TYPE_CHECKING:
    from bbvi.models.glm.model import GLM

SHOWN_PARAMETERS = 16


def predict(model: GLM, approximation: Approximation, data: Dataset) -> Iterator[dict[str, Any]]:
    """The response with its interval, or the predictor's if the likelihood offers only `log_prob`."""

    def predictor(latent: Latent, batch: Batch) -> Any:
        return SimpleNamespace(mean=model.predictor(latent, batch))

    count = min(draws_for(len(data)), len(approximation.weighted()[1]))
    draws = _with_new_groups(approximation.sample(count, 0), model.learned["groups"])
    for columns in predictions(model, draws, data, model.likelihood.classes or 1):
        if not columns:
            break
        yield _classes(model, columns["probabilities"]) if "probabilities" in columns else columns
    else:
        return
    for columns in predictions(predictor, draws, data):
        yield dict(zip(("predictor", "predictor_q05", "predictor_q95"), columns.values(), strict=True))


def _with_new_groups(draws: Values, groups: list[str]) -> Values:
    """Append the effect of a level never seen: a draw from the population of that column's levels."""
    draws = dict(draws)
    for index, group in enumerate(groups):
        effect = draws[f"{group}_effect"]
        ranks = torch.rand(*effect.shape[:-1], 1, generator=generator(index)).argsort(0)
        noise = torch.special.ndtri((ranks + 0.5) / len(ranks))
        sd = draws["group_sd"][:, index].reshape(-1, *[1] * (effect.dim() - 1))
        draws[f"{group}_effect"] = torch.cat([effect, sd * noise], -1)
    return draws


def _classes(model: GLM, probabilities: np.ndarray) -> dict[str, Any]:
    classes = model.levels.get(model.learned["target"], range(probabilities.shape[1]))
    columns = {f"probability[{name}]": column for name, column in zip(classes, probabilities.T, strict=True)}
    return {"prediction": np.array(classes, dtype=object)[probabilities.argmax(1)], **columns}


def describe(model: GLM, approximation: Approximation) -> list[str]:
    target, groups = model.learned["target"], model.learned["groups"]
    lines = [f"Regression of {target!r} with the likelihood {model.likelihood.name}."]
    if levels := model.levels.get(target):
        coding = f"{levels[-1]!r} counts as 1 and {levels[0]!r} as 0"
        lines.append(f"Log odds are against the class {levels[0]!r}." if model.outputs else f"{coding}.")
    if references := [f"{n}={model.levels[n][0]}" for n in model.learned["features"] if n in model.levels]:
        lines.append(f"Reference levels: {', '.join(references)}.")

    draws, weights = model.summarised(approximation)
    for group in groups:
        del draws[f"{group}_effect"]
    table = summarise(draws, weights, model.dims(), model.coords())
    shown = table[:SHOWN_PARAMETERS]
    width = shown["parameter"].str.len().max()
    for row in shown.itertuples():
        lines.append(f"{row.parameter:<{width}}  {row.mean:>10.4g}   90% from {row.q05:.4g} to {row.q95:.4g}")
    if len(table) > len(shown):
        lines.append(f"The summary has {len(table) - len(shown):,} more.")
    return lines
