"""Observations of which only a bound is known."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from bbvi.core.densities import log_prob, sample
from bbvi.core.supports import stated_support
from bbvi.distributions.modified import Modified, floats
from bbvi.distributions.tails import log_at_least, log_cdf


class Censored(Modified):
    """A likelihood in which some values are only bounds: P(X ≥ y) or P(X ≤ y) stands for the density.

    Say which with flags, as in a survival study, or with the limits of an instrument. Draws and predictions
    are of the true value under flags, and of the reading under limits.

    Args:
        base: The distribution of the true value.
        right: 1 where the true value is at least the one recorded, else 0.
        left: 1 where it is at most the one recorded, else 0.
        low: A reading at or below this limit says only that the true value is.
        high: A reading at or above this limit says only that the true value is.

    >>> lifetimes = Censored(torch.distributions.Exponential(0.5), right=torch.tensor([0, 1]))
    >>> lifetimes.log_prob(torch.tensor([2.0, 2.0])).exp()
    tensor([0.1839, 0.3679])
    """

    arg_constraints = {"right": constraints.boolean, "left": constraints.boolean}  # noqa: RUF012

    def __init__(
        self, base: Distribution, right: Any = None, left: Any = None, *, low: Any = None, high: Any = None
    ) -> None:
        given = [None if part is None else floats(part) for part in (right, left, low, high)]
        self.right, self.left, self.low, self.high = given
        super().__init__(base, *(part.shape for part in given if part is not None))

    @property
    def support(self) -> Any:
        return stated_support(self.base)

    @property
    def mean(self) -> Tensor:
        if self.low is not None or self.high is not None:
            raise NotImplementedError
        return self.base.mean.expand(self.batch_shape)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self._reading(sample(self.full_base, sample_shape))

    def icdf(self, value: Tensor) -> Tensor:
        return self._reading(self.full_base.icdf(value))

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._reading(value)
        result = log_prob(self.base, value)
        for flags, limit, tail in ((self.right, self.high, log_at_least), (self.left, self.low, log_cdf)):
            if flags is not None:
                result = torch.where(flags != 0, tail(self.base, value), result)
            if limit is not None:
                result = torch.where(value == limit, tail(self.base, limit), result)
        return result

    def _reading(self, value: Tensor) -> Tensor:
        return value if self.low is None and self.high is None else value.clamp(self.low, self.high)
