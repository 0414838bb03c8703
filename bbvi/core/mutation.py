"""Lets a model fill a tensor in place, as a recursion does, under both `vmap` and autograd."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

FACTORIES = frozenset(
    [
        f"{a}{kind}{b}"
        for kind in ("zeros", "ones", "empty", "full")
        for a, b in (("", ""), ("new_", ""), ("", "_like"))
    ]
) | {"clone", "eye"}


class _OneForEachDraw(TorchFunctionMode):
    def __init__(self, zero: Tensor) -> None:
        super().__init__()
        self.zero = zero

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        fresh = getattr(func, "__name__", "") in FACTORIES and result.is_floating_point()
        return result + self.zero.to(result.dtype) if fresh else result


@contextmanager
def mutable(zero: Tensor) -> Iterator[None]:
    """New tensors take on the draws' axis from ``zero``, and autograd keeps copies of what it needs."""
    with _OneForEachDraw(zero), torch.autograd.graph.saved_tensors_hooks(Tensor.clone, lambda saved: saved):
        yield
