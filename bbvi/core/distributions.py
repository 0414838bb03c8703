"""Priors that torch lacks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, constraints

from bbvi.errors import InputError

GRID = 200  # points for each element


class Increasing(constraints.Constraint):
    """Increasing vectors whose elements each meet ``base``."""

    event_dim = 1

    def __init__(self, base: constraints.Constraint) -> None:
        self.base = base

    def check(self, value: Tensor) -> Tensor:
        return self.base.check(value).all(-1) & (value.diff(dim=-1) > 0).all(-1)


class Flat(Distribution):
    """The improper prior that is constant on ``support``; ``shape`` is that of the whole latent.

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


class Ordered(Distribution):
    """A vector of independent draws, given that they come out increasing.

    >>> means = Ordered(torch.distributions.Normal(torch.zeros(3), 5.0))
    """

    def __init__(self, prior: Distribution) -> None:
        while isinstance(prior, Independent):
            prior = prior.base_dist
        if prior.event_shape or not prior.batch_shape:
            raise InputError("Ordered needs a vector of scalar priors, such as Normal(torch.zeros(3), 1.0).")
        self.prior = prior
        super().__init__(prior.batch_shape[:-1], prior.batch_shape[-1:], validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return Increasing(self.prior.support)  # type: ignore[arg-type]

    def expand(self, batch_shape: Any, _instance: Any = None) -> Ordered:
        return Ordered(self.prior.expand((*batch_shape, *self.event_shape)))

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.prior.sample(sample_shape).sort(-1).values

    def log_prob(self, value: Tensor) -> Tensor:
        return self.prior.log_prob(value).sum(-1) - self._log_chance()

    def _log_chance(self) -> Tensor | float:
        """Of increasing order: 1/K! for identical elements, and else by quadrature."""
        size, prior = self.event_shape[0], self.prior
        if all(_alike(getattr(prior, name)) for name in prior.arg_constraints):
            return -math.lgamma(size + 1)
        levels = torch.special.ndtr(torch.linspace(-5, 5, GRID)).view(-1, *[1] * len(prior.batch_shape))
        try:
            grid = prior.icdf(levels).movedim(-1, 0).flatten(0, 1).sort(0).values
            masses = prior.cdf(grid[..., None]).diff(dim=0)
        except NotImplementedError:
            raise InputError(
                f"Ordered needs identical elements for a {type(prior).__name__} prior."
            ) from None
        below = torch.ones_like(
            masses[..., 0]
        )  # the chance that the earlier elements are in order, and lower
        for mass in masses.unbind(-1):
            inside = below * mass
            below = inside.cumsum(0) - inside / 2
        return inside.sum(0).log()


def _alike(parameter: Tensor) -> bool:
    try:
        return parameter.stride(-1) == 0 or bool((parameter == parameter[..., :1]).all())
    except RuntimeError:  # under vmap
        return False
