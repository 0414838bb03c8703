"""A distribution kept to an interval."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Normal, constraints

from bbvi.core.densities import log_prob, sample
from bbvi.core.supports import stated_support
from bbvi.distributions.modified import Modified, floats
from bbvi.distributions.tails import is_discrete, just_below, log_cdf, log_complement, log_survival
from bbvi.errors import InputError

REDRAWS = 30  # from a base with no quantile function, before the rest are found by bisection
HALVINGS, FARTHEST = 64, 50.0  # of that bisection, and how far it looks, as asinh x


class Truncated(Modified):
    """``base`` given that low ≤ X ≤ high: p(x) = f(x) / P(low ≤ X ≤ high).

    As a likelihood it says that values outside were never recorded. A count with a ``high`` can be a latent.

    Args:
        base: A continuous distribution, or one of counts.
        low: The least possible value, or None.
        high: The greatest, or None.

    >>> Truncated(torch.distributions.Poisson(1.0), low=1).log_prob(torch.tensor([0.0, 1.0])).exp()
    tensor([0.0000, 0.5820])
    """

    def __init__(self, base: Distribution, low: Any = None, high: Any = None) -> None:
        self.low, self.high = (
            None if bound is None or (isinstance(bound, float) and math.isinf(bound)) else floats(bound)
            for bound in (low, high)
        )
        if self.low is None and self.high is None:
            raise InputError("Truncated needs a low bound, a high one or both.")
        if isinstance(low, int | float) and isinstance(high, int | float) and low >= high:
            raise InputError(f"Truncated needs low below high, not {low} and {high}.")
        super().__init__(base, *(bound.shape for bound in (self.low, self.high) if bound is not None))
        self.has_enumerate_support = is_discrete(base) and self._bounds()[1] is not None

    @property
    def support(self) -> Any:
        low, high = self._bounds()
        if is_discrete(self.base):
            return constraints.integer_interval(low, math.inf if high is None else high)
        if low is None or high is None:
            return constraints.less_than(high) if low is None else constraints.greater_than_eq(low)
        return constraints.interval(low, high)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        low, high = self._bounds()
        values = torch.arange(low.min().ceil(), high.max().floor() + 1).view(-1, *[1] * len(self.batch_shape))
        return values.expand(-1, *self.batch_shape) if expand else values

    @property
    def mean(self) -> Tensor:
        if self.has_enumerate_support:
            values = self.enumerate_support(expand=False)
            return (values * self.log_prob(values).exp()).sum(0).expand(self.batch_shape)
        if is_discrete(self.base) and self.low is not None:
            cut = torch.arange(float(self.low.max().ceil())).view(-1, *[1] * len(self.batch_shape))
            lost = (cut * (cut < self.low) * log_prob(self.base, cut).exp()).sum(0)
            return ((self.base.mean - lost) / self._log_mass().exp()).expand(self.batch_shape)
        if isinstance(self.base, Normal):
            low, high = (0 if x is None else self.log_prob(x).exp() for x in (self.low, self.high))
            return (self.base.loc + self.base.variance * (low - high)).expand(self.batch_shape)
        raise NotImplementedError

    def log_prob(self, value: Tensor) -> Tensor:
        inside = value.clamp(self.low, self.high)
        return (log_prob(self.base, inside) - self._log_mass()).where(inside == value, -math.inf)

    def log_survival(self, value: Tensor) -> Tensor:
        """log P(X > value)."""
        start = value if self.low is None else value.maximum(just_below(self.base, self.low))
        return _log_between(self.base, start, self.high) - self._log_mass()

    def icdf(self, value: Tensor) -> Tensor:
        base, mass = self.full_base, self._log_mass().exp()
        below = 0 if self.low is None else log_cdf(base, self.low).exp()
        found = base.icdf((below + value * mass).clamp(max=1 - torch.finfo(mass.dtype).eps))
        if isinstance(base, Normal):  # each tail from its own side, where probabilities do not round to 1
            above = 0 if self.high is None else log_survival(base, self.high).exp()
            left, right = below + value * mass, above + (1 - value) * mass
            z = torch.special.ndtri(left.minimum(right))
            found = base.loc + base.scale * z.where(left < right, -z)
        return found.clamp(self.low, self.high)

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        shares = torch.rand(self._extended_shape(sample_shape))
        with suppress(NotImplementedError):
            return self.icdf(shares)
        values = torch.full_like(shares, math.nan)
        for _ in range(REDRAWS):
            fresh = sample(self.full_base, sample_shape)
            values = fresh.where(fresh == fresh.clamp(self.low, self.high), values)
            if not values.isnan().any():
                return values
        return values.where(~values.isnan(), self._bisected(shares))

    def _bisected(self, shares: Tensor) -> Tensor:
        """The least values above which no more than these shares lie."""
        low, high = torch.full_like(shares, -FARTHEST), torch.full_like(shares, FARTHEST)
        for _ in range(HALVINGS):
            middle = (low + high) / 2
            short = self.log_survival(middle.sinh()) > shares.log()
            low, high = middle.where(short, low), high.where(short, middle)
        return (high.sinh().round() if is_discrete(self.base) else high.sinh()).clamp(self.low, self.high)

    def _log_mass(self) -> Tensor:
        return _log_between(
            self.base, None if self.low is None else just_below(self.base, self.low), self.high
        )

    def _bounds(self) -> tuple[Any, Any]:
        """The narrower of its own and the base's, or None."""
        support = stated_support(self.base)
        low, high = getattr(support, "lower_bound", None), getattr(support, "upper_bound", None)
        if self.low is not None:
            low = self.low if low is None else self.low.maximum(floats(low))
        if self.high is not None:
            high = self.high if high is None else self.high.minimum(floats(high))
        return tuple(None if bound is None else floats(bound) for bound in (low, high))  # type: ignore[return-value]


def _log_between(base: Distribution, start: Tensor | None, stop: Tensor | None) -> Tensor:
    """log P(start < X ≤ stop), from whichever side keeps its precision."""
    if start is None or stop is None:
        return log_cdf(base, stop) if start is None else log_survival(base, start)  # type: ignore[arg-type]
    above, below = log_survival(base, start), log_cdf(base, stop)
    from_above = above.detach() < below.detach()
    whole, cut = (
        above.where(from_above, below),
        log_survival(base, stop).where(from_above, log_cdf(base, start)),
    )
    return whole + log_complement(cut - whole)
