"""A fitted model on other rows, with what it computes from all its rows held at the training values.

That is R's safe prediction: in ``(x - x.mean()) / x.std()`` the mean and sd stay those of the training rows.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from bbvi.core.generative import GenerativeModel
from bbvi.core.latent import Latent
from bbvi.data.dataset import Batch

REDUCTIONS = frozenset(
    "mean nanmean std var std_mean var_mean median nanmedian quantile nanquantile "  # noqa: SIM905
    "min max amin amax aminmax sum nansum norm linalg_norm linalg_vector_norm".split()
)


class Reduction(NamedTuple):
    """One call, such as ``x.mean()``."""

    name: str
    shape: torch.Size  # of its input
    results: list[Tensor]


class Anchored(GenerativeModel):
    """``model``, with some of its reductions replaced. They are numbered in the order of their calls.

    Args:
        statistics: the results that stand in for these calls.
        growing: those of them that size a latent, as in ``g.max() + 1``, and so may be exceeded.
        watched: whether to note each run's `reductions`, and whether it `wraps` a negative index around.
    """

    def __init__(
        self,
        model: GenerativeModel,
        statistics: dict[int, list[Tensor]],
        growing: list[int],
        *,
        watched: bool = False,
    ) -> None:
        super().__init__()
        self.model, self.observed, self.dtype = model, model.observed, model.dtype
        self.statistics, self.growing, self.watched = statistics, growing, watched
        self.reductions: list[Reduction] = []
        self.wraps = False

    def forward(self, latent: Latent, batch: Batch) -> Any:
        if not (self.statistics or self.watched):
            return self.model(latent, batch)
        self.reductions, self.wraps = [], False
        with _Interception(self) as interception:
            return self.model(_Unwatched(latent, interception), batch)

    def reduce(self, name: str, values: Tensor, call: Callable[[], Any]) -> Any:
        number = len(self.reductions)
        held = self.statistics.get(number)
        if held is None:
            result = call()
        elif number in self.growing:
            result = call().maximum(held[0])
        elif len(held) == 1:
            result = held[0].clone()
        else:
            result = tree_unflatten([part.clone() for part in held], tree_flatten(call())[1])
        self.reductions.append(Reduction(name, values.shape, tree_leaves(result) if self.watched else []))
        return result


class _Interception(TorchFunctionMode):
    def __init__(self, anchored: Anchored) -> None:
        super().__init__()
        self.anchored, self.on = anchored, True

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, call = getattr(func, "__name__", ""), partial(func, *args, **(kwargs or {}))
        if self.on and name in REDUCTIONS and args:
            return self.anchored.reduce(name, args[0], call)
        if self.on and name == "__getitem__" and self.anchored.watched:
            self.anchored.wraps |= any(
                torch.is_tensor(at) and bool((at < 0).any()) for at in tree_leaves(args[1])
            )
        return call()


class _Unwatched:
    """Hides what a `Latent` computes, which differs from one kind to the next, from the count of calls."""

    def __init__(self, latent: Latent, interception: _Interception) -> None:
        self._latent, self._interception = latent, interception

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._call(self._latent, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return partial(self._call, getattr(self._latent, name))

    def _call(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._interception.on = False
        try:
            return method(*args, **kwargs)
        finally:
            self._interception.on = True
