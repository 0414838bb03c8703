"""The quickest call that has a kernel put its result in a given tensor."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

aten = torch.ops.aten
Call = Callable[[], Any]
# torch's own bindings take two thirds of the time of `torch.ops`.
BINDINGS = (torch._C._VariableFunctions, torch._C._nn, torch._C._linalg, torch._C._special, Tensor)  # type: ignore[attr-defined]
ARITHMETIC = (aten.add, aten.sub, aten.mul, aten.div, aten.add_, aten.sub_, aten.mul_, aten.div_)


def bind(kernel: OpOverload, args: list[Any], kwargs: dict[str, Any], results: list[Any]) -> Sequence[Call]:
    """The calls that do this step. They are made once, here: that shows which the bindings accept."""
    if kernel.overloadpacket in ARITHMETIC and _by_number(*args):
        args = [args[0], torch.tensor(args[1], dtype=args[0].dtype), *args[2:]]  # or each call converts it
    for calls in _ways(kernel, args, kwargs, results):
        try:
            for call in calls:
                call()
        except TypeError:
            continue
        return calls
    raise AssertionError


def _ways(
    kernel: OpOverload, args: list[Any], kwargs: dict[str, Any], results: list[Any]
) -> Iterator[Sequence[Call]]:
    name = kernel.overloadpacket.__name__
    quick = [
        getattr(space, name) for space in BINDINGS if kernel.namespace == "aten" and hasattr(space, name)
    ]
    if not results:
        yield from ([partial(function, *args, **kwargs)] for function in (*quick, kernel))
        return
    if all(result is not None for result in results):
        out = results[0] if len(results) == 1 else tuple(results)
        yield from ([partial(function, *args, **kwargs, out=out)] for function in quick)
    yield from (
        [partial(_copy, results, partial(function, *args, **kwargs))] for function in (*quick, kernel)
    )


def _copy(results: list[Tensor | None], call: Call) -> None:
    found = call()
    for result, value in zip(results, [found] if isinstance(found, Tensor) else found, strict=True):
        if result is not None:
            result.copy_(value)


def _by_number(first: Any, second: Any, *others: Any) -> bool:
    return (
        torch.is_tensor(first) and first.is_floating_point() and type(second) in (int, float) and not others
    )
