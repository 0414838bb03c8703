"""``rows.csv`` for a user's model: each row's locals, and its prediction with an interval."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from bbvi.amortized.encoded import Encoded
from bbvi.auto.locals import conditional_locals
from bbvi.core.approximation import Approximation
from bbvi.core.joint import Joint
from bbvi.core.model import Model
from bbvi.core.sites import Site
from bbvi.data.dataset import Dataset
from bbvi.data.fingerprint import fingerprint
from bbvi.errors import InputError
from bbvi.models.predictive import CHUNK_CELLS, draws_for, intervals
from bbvi.torch_state import generator

INFERRED_DRAWS = 400  # where locals have to be inferred afresh


def rows_of(model: Model, approximation: Approximation, data: Dataset) -> Iterator[dict[str, Any]]:
    """Locals are inferred afresh from each row's observation, or follow their prior if there is none."""
    observed = model.observed is None or model.observed in data.table.columns
    joint = Joint(model, data) if observed else None
    draws = {
        name: value.to(data.device) for name, value in approximation.sample(draws_for(len(data)), 0).items()
    }
    local_names = model.learned["locals"]
    fitted = {name: draws.pop(name) for name in local_names if name in draws}
    coupled = joint is not None and joint.coupled
    if local_names and joint and not coupled:
        draws = {name: value[:INFERRED_DRAWS] for name, value in draws.items()}
    count = next((len(value) for value in draws.values()), INFERRED_DRAWS)
    width = max([1, *(value[0].numel() for value in data.batch(slice(0, 1)).values() if _is_column(value))])
    for batch in data.chunks(len(data) if coupled else max(2, CHUNK_CELLS // (count * width)), sharded=False):
        own: dict[str, Tensor] = {}
        if local_names and joint and not joint.rows_independent:
            if fingerprint(data.table) != model.learned["data"]:
                raise InputError(
                    "The model's rows depend on each other, so only the training rows have locals."
                )
            own = fitted
        elif local_names and joint:
            if isinstance(approximation, Encoded):
                found = approximation.local_draws(data, batch, draws, count)
            else:
                found = conditional_locals(joint, draws, batch, count, generator(0))
            own = {name: found[name] for name in local_names}
        columns: dict[str, Any] = {}
        for name, value in own.items():
            columns |= _described(joint.sites[name], value)  # type: ignore[union-attr]
        if joint is None or joint.trace.output is not None:
            for name, column in intervals(model, draws | own, batch).items():
                columns |= _spread(name, column)
        yield columns or {"prediction": np.full(batch.size, np.nan)}


def _is_column(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


def _described(site: Site, draws: Tensor) -> dict[str, Any]:
    if site.options is None or draws.dim() > 2:
        draws = draws.double()
        return _spread(site.name, draws.mean(0).cpu().numpy()) | _spread(
            f"{site.name}_sd", draws.std(0).cpu().numpy()
        )
    shares = (draws[..., None] == site.options).double().mean(0).cpu().numpy()
    options = site.options.long().cpu().numpy()
    return {site.name: options[shares.argmax(1)]} | {
        f"{site.name}={o}": shares[:, k] for k, o in enumerate(options)
    }


def _spread(name: str, column: np.ndarray) -> dict[str, Any]:
    if column.ndim == 1:
        return {name: column}
    return {f"{name}_{j + 1}": part for j, part in enumerate(column.reshape(len(column), -1).T)}
