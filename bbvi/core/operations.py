"""What kind of operation a torch function is, for the modes that watch a model's arithmetic."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

SYNONYMS = {
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{f"r{name}": name for name in ("sub", "div", "pow", "matmul")},
    **{f"logical_{name}": f"bitwise_{name}" for name in ("and", "or", "not")},
    "and": "bitwise_and",
    "or": "bitwise_or",
    "invert": "bitwise_not",
    "clip": "clamp",
    "divide": "div",
    "true_divide": "div",
    "multiply": "mul",
    "subtract": "sub",
    "float_power": "pow",
    "expit": "sigmoid",
    "gammaln": "lgamma",
}
UNTAGGED = frozenset({"log_sigmoid", "ndtr"})  # elementwise, though torch does not say so


def name_of(function: Callable[..., Any]) -> str:
    """One name for all of an operation's spellings; an in-place one keeps its trailing underscore."""
    name = getattr(function, "__name__", "").removeprefix("special_")
    name = name.strip("_") if name.startswith("__") else name
    return SYNONYMS.get(name, name)


@cache
def is_elementwise(name: str) -> bool:
    """Whether each element of the result comes from the same element of the broadcast arguments."""
    packets = [getattr(torch.ops.aten, prefix + name, None) for prefix in ("", "special_")]
    overloads = [getattr(p, kind) for p in packets if hasattr(p, "overloads") for kind in p.overloads()]  # type: ignore[union-attr]
    return name in UNTAGGED or any(torch.Tag.pointwise in overload.tags for overload in overloads)


def tensors_in(*arguments: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]
