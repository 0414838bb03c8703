"""Draws of the mean response, and of new observations, for any model."""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor

from bbvi.core.approximation import Approximation
from bbvi.core.model import Model
from bbvi.data.dataset import Dataset
from bbvi.errors import InputError
from bbvi.models.predictive import outcomes
from bbvi.torch_state import seeded

SCENE_STREAM = 2  # for the latents that new rows add


def responses(
    model: Model,
    approximation: Approximation,
    rows: Dataset,
    kind: Literal["mean", "sample"],
    count: int,
    seed: int,
) -> Tensor:
    """(count, rows, ...) in the data's units, under the draws that ``seed`` picks."""
    with seeded(seed, SCENE_STREAM):
        scene = model.scene(approximation, approximation.sample(count, seed), rows, count)
    found = outcomes(scene, kind, count, seed)
    if found is None or (kind == "mean" and found.isnan().all()):
        raise InputError(f"This model gives no distribution of a row's observations that has a {kind}.")
    return on_every_row(model.report_observed(found, scene.batch)[0], rows)


def on_every_row(draws: Tensor, rows: Dataset) -> Tensor:
    """With NaN on the second axis for each row of the table that could not be used."""
    if rows.kept is None:
        return draws.contiguous()
    aligned = draws.new_full((len(draws), len(rows.table), *draws.shape[2:]), torch.nan)
    aligned[:, rows.kept] = draws
    return aligned
