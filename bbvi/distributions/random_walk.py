"""Random walks of the first and second order."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints
from torch.nn.functional import pad

from bbvi.core.densities import log_prob, normal_log_prob, sample
from bbvi.distributions.modified import floats
from bbvi.distributions.process import Series
from bbvi.errors import InputError


class RandomWalk(Series):
    """A level that wanders: x(t + h) − x(t) ~ N(drift·h, scale²·h), independently.

    Args:
        times: One for each element, at any spacing and in any order; or n, for 0, 1, ..., n − 1.
        scale: The sd of the change in one unit of time. A vector of them gives several walks.
        initial: The distribution at the earliest time, which may be `Flat`.
        drift: The mean change in one unit of time.

    >>> walk = RandomWalk([1990, 1991, 1995], 0.5, torch.distributions.Normal(0.0, 10.0))
    >>> walk.given(torch.tensor([1990.0]), torch.tensor([7.0])).sample()[0]
    tensor(7.)
    """

    arg_constraints = {"scale": constraints.positive}  # noqa: RUF012

    def __init__(self, times: Any, scale: Any, initial: Distribution, drift: Any = 0.0) -> None:
        if not isinstance(initial, Distribution) or initial.event_shape:
            raise InputError("A walk's initial value needs a distribution, such as Normal(0.0, 10.0).")
        self.scale, self.drift, self.initial = floats(scale), floats(drift), initial
        super().__init__(times, self.scale.shape, self.drift.shape, initial.batch_shape)

    @property
    def mean(self) -> Tensor:
        rise = self.drift[..., None] * (self.inputs - self.inputs.min())
        return (self.initial.mean[..., None] + rise).expand(self._extended_shape())

    def log_prob(self, value: Tensor) -> Tensor:
        gaps, value = self._in_order(value)
        steps = normal_log_prob(
            self.drift[..., None] * gaps, self.scale[..., None] * gaps.sqrt(), value.diff()
        )
        return log_prob(self.initial, value[..., 0]) + steps.sum(-1)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        times, index = self.inputs.unique(return_inverse=True)
        first = sample(self.initial.expand(self.batch_shape), sample_shape)
        return (first[..., None] + self._path(times, first.shape))[..., index]

    def _path(self, times: Tensor, shape: torch.Size) -> Tensor:
        """A draw at increasing times that starts from zero."""
        gaps = times.diff()
        noise = self.scale[..., None] * gaps.sqrt() * torch.randn(*shape, len(gaps))
        return pad((self.drift[..., None] * gaps + noise).cumsum(-1), (1, 0))

    def _continued(self, inputs: Tensor, value: Tensor) -> Tensor:
        """A free path, plus the conditional mean of what it misses the known values by (Matheron's rule)."""
        known, order = inputs.sort()
        times, index = torch.cat([known, self.inputs]).unique(return_inverse=True)
        path = self._path(times, value.shape[:-1])[..., index]
        misses = value[..., order] - path[..., : len(known)]
        before = (torch.searchsorted(known, self.inputs.contiguous()) - 1).clamp(0, max(len(known) - 2, 0))
        after = (before + 1).clamp(max=len(known) - 1)
        share = self._reach(((self.inputs - known[before]) / (known[after] - known[before])).nan_to_num())
        return path[..., len(known) :] + (1 - share) * misses[..., before] + share * misses[..., after]

    def _reach(self, share: Tensor) -> Tensor:
        """Where on the line through two known values the mean lies, for a time this share along it."""
        return share.clamp(0, 1)


class SmoothWalk(RandomWalk):
    """A level whose slope wanders: at unit spacing xₜ₊₁ − 2xₜ + xₜ₋₁ ~ N(0, scale²), independently.

    At other spacings the slopes of neighbouring gaps h and h′ differ by N(0, scale²·(h + h′)/2).

    Args:
        times: As for `RandomWalk`; at least two.
        scale: The sd of the slope's change in one unit of time.
        initial: The distribution at the earliest time, which may be `Flat`.
        slope: That of the slope over the first gap, which may be too.

    >>> wide = torch.distributions.Normal(0.0, 10.0)
    >>> SmoothWalk(50, 0.1, wide, wide).sample().shape
    torch.Size([50])
    """

    def __init__(self, times: Any, scale: Any, initial: Distribution, slope: Distribution) -> None:
        super().__init__(times, scale, initial)
        if not isinstance(slope, Distribution) or slope.event_shape:
            raise InputError("A walk's initial slope needs a distribution, such as Normal(0.0, 1.0).")
        self.slope = slope
        self._batch_shape = torch.broadcast_shapes(self.batch_shape, slope.batch_shape)

    @property
    def mean(self) -> Tensor:
        return super().mean + self.slope.mean[..., None] * (self.inputs - self.inputs.min())

    def log_prob(self, value: Tensor) -> Tensor:
        gaps, value = self._in_order(value)
        slopes = value.diff() / gaps
        bends = normal_log_prob(torch.zeros(()), self._bend_scales(gaps), slopes.diff()).sum(-1)
        first = log_prob(self.initial, value[..., 0]) + log_prob(self.slope, slopes[..., 0])
        return first + bends - gaps.log().sum()

    def sample(self, sample_shape: Any = ()) -> Tensor:
        slope = sample(self.slope.expand(self.batch_shape), sample_shape)
        return super().sample(sample_shape) + slope[..., None] * (self.inputs - self.inputs.min())

    def _bend_scales(self, gaps: Tensor) -> Tensor:
        return self.scale[..., None] * ((gaps[1:] + gaps[:-1]) / 2).sqrt()

    def _path(self, times: Tensor, shape: torch.Size) -> Tensor:
        gaps = times.diff()
        slopes = pad((self._bend_scales(gaps) * torch.randn(*shape, len(gaps) - 1)).cumsum(-1), (1, 0))
        return pad((slopes * gaps).cumsum(-1), (1, 0))

    def _reach(self, share: Tensor) -> Tensor:
        if ((share > 0) & (share < 1)).any():
            raise InputError(
                "A SmoothWalk forecasts, but has no value between the times that it was fitted at. Fit it at "
                "all the times that are needed, and give each row its latent[index]."
            )
        return share
