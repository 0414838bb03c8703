"""``rows.csv`` for a user's model: each row's locals, and its prediction with an interval."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from bbvi.auto.encoded import DRAWS_OF_LARGE, Encoded
from bbvi.auto.locals import conditional_locals
from bbvi.core.approximation import Approximation
from bbvi.core.bijections import elementary
from bbvi.core.joint import Joint
from bbvi.core.latent import Latent, Values
from bbvi.core.presenter import Scene
from bbvi.data.dataset import Batch, Dataset
from bbvi.errors import InputError
from bbvi.models.custom.columns import CustomColumns
from bbvi.models.predictive import CHUNK_CELLS, FEWEST_DRAWS, Largest, draws_for, intervals
from bbvi.models.reconstruction import MOST_WRITTEN, log_likelihood
from bbvi.models.scoring import Scoring, by_row, inspecting
from bbvi.networks.layers import is_deep
from bbvi.torch_state import generator

INFERRED_DRAWS = 400  # where locals have to be inferred afresh
PROCESS_ROWS = 256  # conditioned on a process at once, which costs the cube of their number
COUPLED = (
    "The model's rows depend on each other, through their number, their order or a statistic of them, so "
    "it can predict only its training rows, all together. To forecast or interpolate, use a prior from "
    "bbvi.distributions, or index the latents by a column; give a lag as a column of its own."
)


def rows_of(model: CustomColumns, approximation: Approximation, data: Dataset) -> Iterator[dict[str, Any]]:
    """Locals are inferred afresh from each row's observation, or follow their prior if there is none."""
    wide = sum(map(math.prod, model.shapes.values())) > MOST_WRITTEN
    if wide and _decodes(model, approximation) and model.finds_observed(data.table):
        yield from _codes(model, approximation, data)  # type: ignore[arg-type]
        return
    draws = approximation.sample(draws_for(len(data)), 0)
    for scene in scenes(model, approximation, draws, data):
        with inspecting(model), Largest() as largest:
            scene.model(latent := Scoring(_first(scene.draws), scene.batch.size), scene.batch)
        own = {name: scene.draws[name] for name in latent.locals if name in scene.draws}
        columns: dict[str, Any] = {}
        for name, value in own.items():
            columns |= _described(name, latent.priors[name], value)
        count = draws_for(largest.cells) if model.transfer.joint or model.transfer.inputs else None
        fewer = {name: value[:count] for name, value in scene.draws.items()}
        parts = {f"_{k}": partial(_part, scene.model, k) for k in model.several if k not in latent.locals}
        for suffix, part in (parts if model.several else {"": scene.model}).items():
            for name, column in intervals(part, fewer, scene.batch).items():
                columns |= _spread(name + suffix, column)
        yield columns or {"prediction": np.full(scene.batch.size, np.nan)}


def _decodes(model: CustomColumns, approximation: Approximation) -> bool:
    return isinstance(approximation, Encoded) and is_deep(model)


def _codes(model: CustomColumns, encoded: Encoded, data: Dataset) -> Iterator[dict[str, Any]]:
    """For rows of too many cells to write: each local's mean, and the log likelihood."""
    for inferred in encoded.infer(data, DRAWS_OF_LARGE):
        columns: dict[str, Any] = {}
        for name, mean in encoded.means(inferred).items():
            columns |= _spread(name, mean.numpy())
        yield columns | {"log_likelihood": log_likelihood(model, inferred).numpy()}


def scenes(
    model: CustomColumns, approximation: Approximation, draws: Values, data: Dataset, count: int | None = None
) -> Iterator[Scene]:
    """The training rows as they were fitted, or any rows that are independent given the latents.

    With a ``count``, one scene holds all the rows and all the draws. Without, only each row's margin
    matters: fewer draws may do, and two runs of rows need not share a new latent.
    """
    transfer, names, together = model.transfer, model.learned["locals"], count is not None
    shared = {k: v for k, v in draws.items() if k not in (*names, *model.learned.get("recorded", ()))}
    with inspecting(model):
        separable = transfer.holds_for(model, _first(shared), data)
    if (transfer.inputs or not separable) and model.was_fitted_to(data.table):
        yield Scene(model.response if together else partial(_each_row, model, model), draws, data.whole())
        return
    if not separable:
        raise InputError(COUPLED)

    anchored = transfer.anchored(model)
    infers = bool(names) and (model.observed is None or model.finds_observed(data.table))
    if count is None:
        most = (
            INFERRED_DRAWS
            if infers
            else draws_for(min(len(data), PROCESS_ROWS) ** 2 if transfer.inputs else len(data))
        )
        most = FEWEST_DRAWS if _decodes(model, approximation) else most
        count = min([most, *map(len, draws.values())])
    chains = infers and not isinstance(approximation, Encoded)
    drawn = max(count, INFERRED_DRAWS) if chains else count  # which learn from each other
    shared = {name: value[torch.arange(drawn) % count] for name, value in shared.items()}
    width = max([1, *(value[0].numel() for value in data.batch(slice(0, 1)).values() if _is_column(value))])
    size = min(max(2, CHUNK_CELLS // (drawn * width)), PROCESS_ROWS if transfer.inputs else len(data))
    joint = None
    for batch in data.chunks(len(data) if together else size, sharded=False):
        with inspecting(model):
            transfer.check(model, _first(shared), batch)
        known = transfer.extended(model, shared, batch)
        if infers and isinstance(approximation, Encoded):
            known = approximation.local_draws(data, batch, known, drawn) | known
        elif infers:
            joint = joint or Joint(anchored, data)
            random = generator(int(torch.randint(2**62, ())) if together else 0)
            known = conditional_locals(joint, known, batch, drawn, random) | known
        yield Scene(partial(_each_row, model, anchored), {k: v[:count] for k, v in known.items()}, batch)


def _each_row(model: CustomColumns, function: Any, latent: Latent, batch: Batch) -> Any:
    output = function(latent, batch)
    return by_row(output, batch.get(model.observed or "")) if model.transfer.joint else output


def _part(function: Any, name: str, latent: Latent, batch: Batch) -> Any:
    return function(latent, batch).whole(name)


def _first(draws: Values) -> Values:
    return {name: value[0] for name, value in draws.items()}


def _is_column(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


def _described(name: str, prior: Distribution, draws: Tensor) -> dict[str, Any]:
    """A local's mean and sd; or a label's likeliest value, and the probability of each."""
    if draws.dim() > 2 or not elementary(prior).has_enumerate_support:
        draws = draws.double()
        return _spread(name, draws.mean(0).numpy()) | _spread(f"{name}_sd", draws.std(0).numpy())
    options = elementary(prior).enumerate_support(expand=False).flatten()
    shares, labels = (draws[..., None] == options).double().mean(0).numpy(), options.long().numpy()
    return {name: labels[shares.argmax(1)]} | {f"{name}={o}": shares[:, k] for k, o in enumerate(labels)}


def _spread(name: str, column: np.ndarray) -> dict[str, Any]:
    if column.ndim == 1:
        return {name: column}
    return {f"{name}_{j + 1}": part for j, part in enumerate(column.reshape(len(column), -1).T)}
