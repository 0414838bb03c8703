"""Whether a user's model deals with a column's missing cells itself, so that their rows can be kept."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bbvi.core.operations import name_of, tensors_in
from bbvi.core.scored import scored
from bbvi.core.sites import Trace
from bbvi.data.dataset import FILLED, Batch
from bbvi.data.extremes import with_medians
from bbvi.torch_state import scope, seeded

QUESTIONS = frozenset({"isnan", "isfinite", "nan_to_num", "nan_to_num_", "nansum", "nanmean"})
EXITS = frozenset({"numpy", "array", "tolist", "item", "bool", "int", "float", "sign", "heaviside"})


def columns_with_own_gaps(
    model: Callable[..., Any],
    observed: str | None,
    source: Batch,
    entries: list[str],
    stand_ins: Tensor | None = None,
    tried: Collection[str] = (),
) -> list[str]:
    """Those of these entries whose NaN cells leave the log density a number, and not by accident.

    ``x > 0`` and ``x.long()`` swallow a NaN, which counts only if the model also asks where they are. With
    ``stand_ins`` for the observations, it is a matter of what else the model does with them. The ``tried``
    columns are given a gap if they have none.
    """
    batch = {name: source[name] for name in entries}
    floats = [name for name, value in batch.items() if torch.is_tensor(value) and value.is_floating_point()]
    names = [name for name in floats if batch[name].shape[:1] == (source.size,)]
    filled = {name: with_medians(batch[name]) for name in names}
    batch |= {} if stand_ins is None else {FILLED: stand_ins}

    def run(columns: dict[str, Tensor]) -> _Gaps:
        own = {name: column.clone() for name, column in (filled | columns).items()}
        return _watched(model, observed, Batch(batch | own, source.levels, source.rows), bool(columns))

    complete, kept = run({}), []
    for name in names:
        column = batch[name].clone()
        if not column.isnan().any():
            if not (complete.asks or name in tried):
                continue
            column[len(column) // 2] = math.nan  # later rows, or new ones, may have gaps
        found = run({name: column})
        survives = found.finite or (found.finds and found.ran and not complete.finite)
        if survives and (found.finds or not found.swallows):
            kept.append(name)
    return kept


class _Gaps(TorchFunctionMode):
    """What a run did about NaNs."""

    asks = finds = swallows = ran = finite = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = name_of(func)
        asks = name in QUESTIONS or (name in ("eq", "ne") and args[0] is args[-1])
        result = func(*args, **(kwargs or {}))
        discrete = any(not tensor.is_floating_point() for tensor in tensors_in(result))
        self.asks |= asks
        if (asks or discrete or name in EXITS) and any(x.isnan().any() for x in tensors_in(args, kwargs)):
            self.finds, self.swallows = self.finds or asks, True
        return result


def _watched(model: Callable[..., Any], observed: str | None, batch: Batch, gapped: bool) -> _Gaps:
    gaps, start = _Gaps(), Trace(batch.size, differentiable=False)
    with scope(torch.float64), seeded(0), torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            with gaps:
                model(start, batch)
            if gapped or gaps.asks:
                gaps.finite = bool(scored(model, batch, start.values).log_density(batch, observed).isfinite())
            gaps.ran = True
        except Exception:  # a gap may break it in any way; a fault of its own is raised when it is fitted
            pass
    return gaps
