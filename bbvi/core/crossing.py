"""Finds a column of shape (n, 1) that met a vector of shape (n,) by mistake, and so made n² terms of n.

Pairwise terms are made the same way, so a crossing counts as meant if both sides come from the same tensors
(``z[:, None] - z``), if the model stood one of two like vectors upright (``sender[:, None] + receiver``),
or if the square is ever used as a square: with another one, or in anything but elementwise steps and sums.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from bbvi.core.operations import is_elementwise, name_of, tensors_in
from bbvi.core.scored import scored
from bbvi.core.sites import Trace
from bbvi.data.dataset import Batch
from bbvi.errors import InputError
from bbvi.torch_state import scope, seeded

SUMS = frozenset({"sum", "mean", "nansum", "nanmean"})
RESHAPES = frozenset({"flatten", "reshape", "view", "squeeze", "contiguous", "to", "double", "as_tensor"})
SCALINGS = frozenset({"add", "sub", "neg", "mul", "div"})
BROADCASTS = frozenset({"broadcast_tensors", "binary_cross_entropy_with_logits", "mse_loss", "l1_loss"})


def check_factors(model: Callable[..., Any], batch: Batch, start: Trace, rows: int) -> None:
    """Refuse such a mistake in a factor. The batch stands for so many ``rows``."""
    values = {
        name: value.clone().requires_grad_(start.differentiable and value.is_floating_point())
        for name, value in start.values.items()
    }
    with torch.enable_grad(), seeded(0), warnings.catch_warnings(), Crossings() as crossings:
        warnings.simplefilter("ignore")
        factors = scored(model, batch, values).factors
    for name, value in factors:
        if n := crossings.origin(value).crossed:
            n = rows if n == batch.size else n
            raise CrossingError(
                f"In factor {name!r} a column of shape ({n}, 1) meets a vector of shape ({n},), which gives "
                f"{n} × {n} terms in place of {n}. Drop the column's last axis with .squeeze(-1). If all "
                "pairs are meant, write the vector as vector[None, :]."
            )


def check_sample(model: Callable[..., Any], sample: Batch, rows: int) -> None:
    """The same on a few rows of a long table, whose square might not fit in memory."""
    try:
        with scope(torch.float64), seeded(0), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model(start := Trace(sample.size), sample)
            if start.has_factor or start.has_local_factor:
                check_factors(model, sample, start, rows)
    except CrossingError:
        raise
    except Exception:  # it may need all its rows; a fault of its own is raised when it is fitted
        pass


class CrossingError(InputError):
    """A column met a vector by mistake."""


class Origin(NamedTuple):
    sources: frozenset[int]  # the columns, latents and outside tensors that it was computed from
    upright: bool = False  # a column that the model made of a vector
    crossed: int = 0  # n, if it comes of a crossing that nothing has shown to be meant
    summed: bool = False  # since that crossing


class Crossings(TorchFunctionMode):
    """While it is on, ``origin(tensor).crossed`` says whether a tensor comes of such a mistake."""

    def __init__(self) -> None:
        super().__init__()
        self._origins = WeakTensorKeyDictionary()
        self._sources = 0

    def origin(self, tensor: Tensor) -> Origin:
        if tensor not in self._origins:
            self._sources += 1
            self._origins[tensor] = Origin(frozenset([self._sources]))
        return self._origins[tensor]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), name_of(func).removesuffix("_")
        inputs = [(tensor, self.origin(tensor)) for tensor in tensors_in(args, kwargs)]
        sources = frozenset[int]().union(*(origin.sources for _, origin in inputs))
        upright = all(origin.upright for tensor, origin in inputs if tensor.dim() > 1)
        crossed, summed = _crossed(name, inputs)
        for tensor in tensors_in(result):
            self._origins[tensor] = Origin(sources, upright, crossed, summed)
        return result


def _crossed(name: str, inputs: list[tuple[Tensor, Origin]]) -> tuple[int, bool]:
    """`Origin.crossed` and `Origin.summed` for the result of an operation."""
    suspect = next((origin for _, origin in inputs if origin.crossed), None)
    others = [tensor for tensor, origin in inputs if not origin.crossed]
    elementwise = is_elementwise(name) or name in BROADCASTS
    if suspect and (name in SUMS or name in RESHAPES):
        return suspect.crossed, suspect.summed or name in SUMS
    if suspect and suspect.summed:
        scaled = name in SCALINGS and (name in ("add", "sub") or all(t.numel() == 1 for t in others))
        return suspect.crossed * scaled, True
    if not elementwise or any(tensor.dim() > 1 and min(tensor.shape[-2:]) > 1 for tensor in others):
        return 0, False
    if suspect:
        return suspect.crossed, False
    for column, first in inputs:
        for vector, second in inputs:
            if vector.dim() == 1 and len(vector) > 1 and column.shape == (len(vector), 1):
                alike = first.upright and column.requires_grad == vector.requires_grad
                if first.sources != second.sources and not alike:
                    return len(vector), False
    return 0, False
