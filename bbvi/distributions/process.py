"""What the distributions over times or places share."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from bbvi.distributions.modified import floats
from bbvi.errors import InputError


class Conditioned(NamedTuple):
    """A process at new inputs, given its values at others."""

    sample: Callable[[], Tensor]


class Process(Distribution):
    """A vector with an element for each of ``inputs``. The parameters' ``shapes`` make the batch shape."""

    support = constraints.real_vector

    def __init__(self, inputs: Any, *shapes: torch.Size) -> None:
        self.inputs = floats(torch.arange(inputs) if isinstance(inputs, int) else inputs)
        if not (self.inputs.dim() and len(self.inputs)):
            raise InputError(f"{type(self).__name__} needs a length, or a tensor of times or places.")
        Distribution.__init__(
            self, torch.broadcast_shapes(*shapes), self.inputs.shape[:1], validate_args=False
        )

    def expand(self, batch_shape: Any, _instance: Any = None) -> Self:
        expanded = copy.copy(self)
        expanded._batch_shape = torch.Size(batch_shape)
        return expanded

    def given(self, inputs: Tensor, value: Tensor) -> Conditioned:
        """The same process at its own inputs, if it has ``value`` at these ``inputs``."""
        return Conditioned(lambda: self._continued(inputs, value))

    def _continued(self, inputs: Tensor, value: Tensor) -> Tensor:
        raise NotImplementedError


class Series(Process):
    """A process in time."""

    def __init__(self, times: Any, *shapes: torch.Size) -> None:
        super().__init__(times, *shapes)
        if self.inputs.dim() != 1:
            raise InputError(
                f"{type(self).__name__} needs a vector of times, not {tuple(self.inputs.shape)}."
            )

    def _in_order(self, value: Tensor) -> tuple[Tensor, Tensor]:
        """The gaps between its times, and the value from the earliest time to the latest."""
        if ((gaps := self.inputs.diff()) > 0).all():
            return gaps, value
        times, order = self.inputs.sort()
        if not (times.diff() > 0).all():
            raise InputError(
                f"The times of a {type(self).__name__} must be distinct numbers. Where rows share them, take "
                "times, index = column.unique(return_inverse=True), and give each row its latent[index]."
            )
        return times.diff(), value[..., order]
