"""What the distributions share that alter another one, element by element."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from bbvi.errors import InputError


class Modified(Distribution):
    """A scalar ``base`` whose batch shape is broadcast with some further ``shapes``."""

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012

    def __init__(self, base: Distribution, *shapes: torch.Size) -> None:
        kind = type(self).__name__
        if not isinstance(base, Distribution) or base.event_shape:
            raise InputError(f"{kind} needs a distribution of single numbers, such as Normal or Poisson.")
        self.base = base
        super().__init__(torch.broadcast_shapes(base.batch_shape, *shapes), validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> Self:
        expanded = copy.copy(self)
        expanded._batch_shape = torch.Size(batch_shape)
        return expanded

    @property
    def full_base(self) -> Distribution:
        """The base, with this distribution's shape."""
        same = self.base.batch_shape == self.batch_shape
        return self.base if same else self.base.expand(self.batch_shape)


class Widened(constraints.Constraint):
    """The values that meet ``usual``, and those that ``extra`` picks out, which ``words`` describe."""

    def __init__(self, usual: Any, extra: Callable[[Tensor], Tensor], words: str) -> None:
        self.usual, self.extra, self.words = usual or constraints.real, extra, words
        self.is_discrete, self.event_dim = self.usual.is_discrete, self.usual.event_dim
        vars(self).update({k: v for k, v in vars(self.usual).items() if torch.is_tensor(v)})  # its edges

    def check(self, value: Tensor) -> Tensor:
        return self.usual.check(value) | self.extra(value)

    def __repr__(self) -> str:
        return f"{self.usual} or {self.words}"


def floats(value: Any) -> Tensor:
    """A number, a list or a tensor as a floating tensor."""
    if torch.is_tensor(value) and value.is_floating_point():
        return value
    return torch.as_tensor(value, dtype=torch.get_default_dtype())
