"""The improper flat prior."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints


class Flat(Distribution):
    """The improper prior that is constant on its support. It gives a model no evidence or prior draws.

    Args:
        support: One of torch's constraints.
        shape: That of the whole latent.

    >>> Flat(torch.distributions.constraints.positive, 3).log_prob(torch.ones(3))
    tensor([0., 0., 0.])
    """

    def __init__(self, support: constraints.Constraint = constraints.real, shape: Sequence[int] | int = ()):
        size = torch.Size([shape] if isinstance(shape, int) else shape)
        split = len(size) - support.event_dim
        self._support = support
        super().__init__(size[:split], size[split:], validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return self._support

    def expand(self, batch_shape: Any, _instance: Any = None) -> Flat:
        return Flat(self._support, (*batch_shape, *self.event_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return torch.zeros(value.shape[: value.dim() - len(self.event_shape)])
