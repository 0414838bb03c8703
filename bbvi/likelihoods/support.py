"""Which observations a likelihood rules out, whatever its parameters."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints


class Inside(constraints.interval):
    """An interval without its ends."""

    def check(self, value: Tensor) -> Tensor:
        return (self.lower_bound < value) & (value < self.upper_bound)


def impossible(distribution: Distribution, y: Tensor) -> tuple[Tensor, str]:
    """For each cell whether it is outside the support, and the support in words. NaN passes as missing."""
    support = _fixed_support(distribution)
    return (~support.check(y) | y.isinf()) & ~y.isnan(), _in_words(support)


def _fixed_support(distribution: Distribution) -> Any:
    """Continuous bounds that are tensors may move with the latents, so they rule nothing out."""
    try:
        support: Any = distribution.support
        movable = not support.is_discrete and any(map(torch.is_tensor, vars(support).values()))
        return constraints.real if movable or support.event_dim else support
    except (NotImplementedError, AttributeError):
        return constraints.real


def _in_words(support: Any) -> str:
    if support is constraints.boolean:
        return "0 or 1"
    lower, upper = getattr(support, "lower_bound", None), getattr(support, "upper_bound", None)
    if isinstance(support, Inside):
        return f"a number above {lower:g} and below {upper:g}"
    words = "a whole number" if support.is_discrete else "a finite number"
    if lower is not None and not torch.is_tensor(lower):
        words += f" {'above' if isinstance(support, constraints.greater_than) else 'from'} {lower:g}"
    if upper is not None:
        words += " up to the row's trials" if torch.is_tensor(upper) else f" up to {upper:g}"
    return words
