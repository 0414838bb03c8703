"""What a model records, worked out once for each draw of a finished fit."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor

from bbvi.core.approximation import Approximation, Pool
from bbvi.core.latent import Given, Values
from bbvi.core.model import Model
from bbvi.data.dataset import Dataset
from bbvi.models.custom.naming import Dims, Named
from bbvi.models.predictive import each_draw
from bbvi.models.scoring import inspecting
from bbvi.torch_state import seeded

MOST_CELLS = 2**25  # draws × elements of one quantity, all of which a checkpoint keeps

log = logging.getLogger("bbvi")


def with_derived(model: Model, approximation: Approximation, data: Dataset) -> Pool:
    """The same draws, with the derived quantities beside the latents."""
    pool = approximation if isinstance(approximation, Pool) else Pool(*approximation.weighted())
    first = {name: value[0] for name, value in pool.draws.items()}
    with inspecting(model):
        values, redrawn = (_recorded(model, data, model.learned["recorded"], first) for _ in range(2))
    lacking = any(name not in first for name in model.learned["locals"])
    names = []
    for name, value in values.items():
        if lacking and not value.equal(redrawn[name]):
            log.warning(
                "%r is not recorded: it needs the rows' locals, and there are too many to keep.", name
            )
        elif value.numel() * len(pool.weights) > MOST_CELLS:
            log.warning("%r is not recorded: it has too many elements. See Posterior.expected.", name)
        else:
            names.append(name)
    return _extended(model, data, names, pool) if names else pool


def _extended(model: Model, data: Dataset, names: list[str], pool: Pool) -> Pool:
    longer = copy.copy(pool)
    with inspecting(model), seeded(len(pool.weights)):
        found = each_draw(lambda draw, _: _recorded(model, data, names, draw), pool.draws, pool.weights)
    longer.draws = pool.draws | {name: value.contiguous() for name, value in found.items()}
    longer.refill = pool.refill and partial(_refilled, partial(_extended, model, data, names), pool.refill)
    return longer


def _refilled(
    extend: Callable[[Pool], Pool], refill: Callable[[int, int], Pool], count: int, seed: int
) -> Pool:
    return extend(refill(count, seed))


def _recorded(model: Model, data: Dataset, names: list[str], draw: Values) -> Values:
    handle = _Until(Given(draw, len(data)))
    handle.last = names[-1]
    with suppress(StopIteration):
        model(handle, data.whole())
    return {name: handle.values[name] for name in names}


class _Until(Named):
    """Ends the run at the ``last`` record, which often spares the likelihood of all the rows."""

    last: str

    def record(self, name: str, value: Any, dims: Dims = None) -> Tensor:
        value = super().record(name, value, dims)
        if name == self.last:
            raise StopIteration
        return value
