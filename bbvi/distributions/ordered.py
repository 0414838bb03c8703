"""A prior on increasing vectors."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from bbvi.core.densities import log_prob, sample
from bbvi.core.observations import parts_of
from bbvi.core.supports import Increasing, elementary, stated_support
from bbvi.distributions.tails import log_cdf
from bbvi.errors import InputError

GRID = 200  # points for each element
TRIES = 100  # for a draw of unlike elements; if none is in order, the first is sorted


class Ordered(Distribution):
    """A vector of independent draws, given that they come out increasing: p(x) = ∏ₖ fₖ(xₖ) / P(increasing).

    Args:
        prior: The distributions fₖ, on its last batch axis.

    >>> means = Ordered(torch.distributions.Normal(torch.zeros(3), 5.0))
    """

    def __init__(self, prior: Distribution) -> None:
        prior = elementary(prior)
        if prior.event_shape or not prior.batch_shape:
            raise InputError("Ordered needs a vector of scalar priors, such as Normal(torch.zeros(3), 1.0).")
        self.prior = prior
        super().__init__(prior.batch_shape[:-1], prior.batch_shape[-1:], validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return Increasing(stated_support(self.prior))  # type: ignore[arg-type]

    def expand(self, batch_shape: Any, _instance: Any = None) -> Ordered:
        return Ordered(self.prior.expand((*batch_shape, *self.event_shape)))

    def sample(self, sample_shape: Any = ()) -> Tensor:
        """Sorted draws are right for identical elements; others are drawn until they come out in order."""
        if self._identical():
            return sample(self.prior, sample_shape).sort(-1).values
        tries = sample(self.prior, (TRIES, *sample_shape))
        increasing = (tries.diff(dim=-1) > 0).all(-1, keepdim=True)
        return tries.take_along_dim(increasing.int().argmax(0, keepdim=True), 0)[0].sort(-1).values

    def log_prob(self, value: Tensor) -> Tensor:
        return log_prob(self.prior, value).sum(-1) - self._log_chance()

    def _identical(self) -> bool:
        parameters = (value for part in parts_of(self.prior) for value in vars(part).values())
        return all(_alike(value) for value in parameters if torch.is_tensor(value) and value.dim())

    def _log_chance(self) -> Tensor | float:
        """Of increasing order: 1/K! for identical elements, and else by quadrature."""
        size, prior = self.event_shape[0], self.prior
        if self._identical():
            return -math.lgamma(size + 1)
        levels = torch.special.ndtr(torch.linspace(-5, 5, GRID)).view(-1, *[1] * len(prior.batch_shape))
        try:
            grid = prior.icdf(levels).movedim(-1, 0).flatten(0, 1).sort(0).values
            masses = log_cdf(prior, grid[..., None]).exp().diff(dim=0)
        except NotImplementedError:
            raise InputError(
                f"Ordered needs identical elements for a {type(prior).__name__} prior."
            ) from None
        below = torch.ones_like(masses[..., 0])  # the chance that earlier elements are in order, and lower
        for mass in masses.unbind(-1):
            inside = below * mass
            below = inside.cumsum(0) - inside / 2
        return inside.sum(0).log()


def _alike(parameter: Tensor) -> bool:
    try:
        return parameter.stride(-1) == 0 or bool((parameter == parameter[..., :1]).all())
    except RuntimeError:  # under vmap
        return False
