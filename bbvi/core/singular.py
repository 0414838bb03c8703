"""Right gradients where a finite density passes through singular values.

The chain rule gives 0 · ∞ = NaN for a zero dose raised to a power, for the root of a zero distance, and for
the branch that `torch.where` does not take. The density does not move with such an element, so its true
share of the gradient is zero. `detour` takes those elements round autograd, in plain torch operations.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from bbvi.core.operations import is_elementwise, name_of, tensors_in

PRODUCTS = frozenset({"matmul", "mm", "mv", "bmm", "dot", "linear", "einsum", "outer", "tensordot"})
SELECTIONS = frozenset({"where", "masked_fill"})
# These pass gradients on, or zeros, whatever their arguments' values.
HARMLESS = SELECTIONS | {"add", "sub", "neg", "clone", "clamp", "maximum", "minimum", "nan_to_num"}
# Nodes of autograd's graph: those that are real only on part of the line, and those that can give exactly 0.
PARTIAL = ("Log", "Sqrt", "Rsqrt", "Pow", "Acos", "Asin", "Atanh", "Xlogy", "SpecialXlog1Py")
TOTAL = ("LogSigmoid", "LogSoftmax", "Logsumexp", "Logaddexp")
FLOORS = ("Relu", "Clamp", "Maximum", "Where")


def regular(name: str, args: tuple[Any, ...], result: Tensor) -> Tensor:
    """For each element of an elementwise operation's result, whether it and its derivatives are finite."""
    size = result.abs()
    if _is_root(name, args) or name == "hypot":
        return (size > 0) & (size < math.inf)
    if name in ("asin", "acos", "acosh"):
        return (size < math.inf) & (args[0].abs() != 1)
    if name in ("xlogy", "xlog1py"):
        return (size < math.inf) & (args[1] > (0 if name == "xlogy" else -1))
    if name == "atan2":
        return (size < math.inf) & ((args[0] != 0) | (args[1] != 0))
    return size < math.inf


def endangers(name: str, args: tuple[Any, ...], result: Any) -> bool:
    """Whether this operation, as it has just run, can put NaN into the gradient of a finite density."""
    if not (isinstance(result, Tensor) and result.requires_grad):
        return False
    if name in PRODUCTS or name == "logsumexp":
        return not result.isfinite().all()
    return is_elementwise(name) and name not in HARMLESS and not regular(name, args, result).all()


def may_endanger(name: str, args: tuple[Any, ...], result: Any, searched: dict[bool, set[Any]]) -> bool:
    """Whether it could at other values: a branch that may be undefined, or a root of what may be zero.

    ``searched`` keeps, for each of the two questions, the nodes that earlier calls have cleared.
    """
    selects = name in SELECTIONS
    if not (isinstance(result, Tensor) and (selects or _is_root(name, args))):
        return False
    nodes = graph_of(result, searched[selects])
    return any(_is_partial(node) if selects else node.name().startswith(FLOORS) for node in nodes)


def graph_of(tensor: Tensor, visited: set[Any] | None = None) -> Iterator[Any]:
    """The nodes of autograd's graph that lead to a tensor, but for those ``visited``, to which it adds."""
    nodes, visited = [tensor.grad_fn], set() if visited is None else visited
    while nodes:
        if (node := nodes.pop()) is not None and node not in visited:
            visited.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
            yield node


def detour(needed: bool) -> AbstractContextManager[Any]:
    """A context that leaves every value as it is, and lets no gradient through a singular element."""
    return _Detour() if needed and torch.is_grad_enabled() else nullcontext()


class _Detour(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        result = func(*args, **kwargs)
        fresh = isinstance(result, Tensor) and not any(result is given for given in tensors_in(args, kwargs))
        if not (fresh and result.is_floating_point()):
            return result
        if name in PRODUCTS:
            finite = _on_floats(lambda value: value.where(value.abs() < math.inf, 0.0), args)
            return func(*finite, **kwargs).where(result.abs() < math.inf, result.detach())
        if is_elementwise(name) and name not in SELECTIONS:
            safe = regular(name, args, result)
            args, kwargs = _on_floats(lambda value: value.where(safe, value.detach()), (args, kwargs))
            return func(*args, **kwargs).where(safe, result.detach())
        return result


def _on_floats(change: Callable[[Tensor], Tensor], arguments: Any) -> Any:
    return tree_map_only(Tensor, lambda x: change(x) if x.is_floating_point() else x, arguments)


def _is_root(name: str, args: tuple[Any, ...]) -> bool:
    """A power that may be fractional."""
    return name == "sqrt" or (name == "pow" and not _is_whole(args[-1]))


def _is_whole(exponent: Any) -> bool:
    return isinstance(exponent, int | float) and exponent % 1 == 0


def _is_partial(node: Any) -> bool:
    whole_power = node.name() == "PowBackward0" and _is_whole(node._saved_exponent)
    return node.name().startswith(PARTIAL) and not node.name().startswith(TOTAL) and not whole_power
