"""The quickest calls that put a kernel's result, bit for bit, in a given tensor."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

aten = torch.ops.aten
Calls = Sequence[Callable[[], Any]]
# torch's own bindings take two thirds of the time of `torch.ops`.
BINDINGS = (torch._C._VariableFunctions, torch._C._nn, torch._C._linalg, torch._C._special, Tensor)  # type: ignore[attr-defined]
ARITHMETIC = (aten.add, aten.sub, aten.mul, aten.div, aten.add_, aten.sub_, aten.mul_, aten.div_)


def bind(kernel: OpOverload, args: list[Any], kwargs: dict[str, Any], results: list[Any]) -> Calls:
    """The calls that do this step. They are made once, here, which shows whether torch accepts them."""
    if kernel.overloadpacket in ARITHMETIC and _by_number(*args):
        args = [args[0], torch.tensor(args[1], dtype=args[0].dtype)]  # or each call would convert it
    if kernel in _SHORTCUTS:
        with suppress(RuntimeError, IndexError):  # a negative index, or a tensor that cannot be viewed so
            if calls := _SHORTCUTS[kernel](*results, *args):
                return _made(calls)
    *quick, general = _ways(kernel, args, kwargs, results)
    for call in quick:
        with suppress(TypeError):
            return _made([call])
    return _made([general])


def _made(calls: Calls) -> Calls:
    for call in calls:
        call()
    return calls


def _by_number(first: Any, second: Any, *others: Any) -> bool:
    return (
        torch.is_tensor(first) and first.is_floating_point() and type(second) in (int, float) and not others
    )


def _ways(
    kernel: OpOverload, args: list[Any], kwargs: dict[str, Any], results: list[Any]
) -> Iterator[Callable[[], Any]]:
    bound = _bindings(kernel)
    if results and all(result is not None for result in results):
        out = results[0] if len(results) == 1 else tuple(results)
        yield from (partial(function, *args, **kwargs, out=out) for function in bound)
    for function in [*bound, kernel.__call__]:
        call = partial(function, *args, **kwargs)
        yield partial(_copy, results, call) if results else call


@cache
def _bindings(kernel: OpOverload) -> list[Callable[..., Any]]:
    name = kernel.overloadpacket.__name__
    return [getattr(space, name) for space in BINDINGS if kernel.namespace == "aten" and hasattr(space, name)]


def _copy(results: list[Tensor | None], call: Callable[[], Any]) -> None:
    found = call()
    for result, value in zip(results, [found] if isinstance(found, Tensor) else found, strict=True):
        if result is not None:
            result.copy_(value)


def _along(picked: Tensor, indices: list[Tensor | None]) -> tuple[int, Tensor, Tensor] | None:
    """If one axis alone is indexed: which, then the index and what it picks, with the index's axes as one."""
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) > 1 or given[0][1].dtype != torch.long:
        return None
    axis, index = given[0]
    return axis, index.view(-1), picked.view(*picked.shape[:axis], -1, *picked.shape[axis + index.dim() :])


def _index(result: Tensor, source: Tensor, indices: list[Tensor | None]) -> Calls:
    """A group's effect for each row: `gather` takes a fifth of the time of general indexing."""
    if (along := _along(result, indices)) is None:
        return []
    axis, index, out = along
    if axis < source.dim() - 1:
        return [partial(torch.index_select, source, axis, index, out=out)]
    return [partial(torch.gather, source, axis, index.expand_as(out), out=out)]


def _index_put(
    result: Tensor, base: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False
) -> Calls:
    """The gradient of the above."""
    if not accumulate or (along := _along(values, indices)) is None:
        return []
    return [partial(result.copy_, base), partial(result.index_add_, *along)]


def _outer(result: Tensor, first: Tensor, second: Tensor) -> Calls:
    """autograd calls it by an older name, whose `out=` warns."""
    return [partial(torch.outer, first, second, out=result)]


def _clone(result: Tensor, source: Tensor) -> Calls:
    return [partial(result.copy_, source)]


def _slice_backward(result: Tensor, gradient: Tensor, shape: Any, *where: int) -> Calls:
    return [result.zero_, partial(aten.slice(result, *where).copy_, gradient)]


def _select_backward(result: Tensor, gradient: Tensor, shape: Any, axis: int, index: int) -> Calls:
    return [result.zero_, partial(result.select(axis, index).copy_, gradient)]


_SHORTCUTS: dict[OpOverload, Callable[..., Calls]] = {
    aten.index.Tensor: _index,
    aten.index_put.default: _index_put,
    aten.ger.default: _outer,
    aten.clone.default: _clone,
    aten._to_copy.default: _clone,
    aten.slice_backward.default: _slice_backward,
    aten.select_backward.default: _select_backward,
}
