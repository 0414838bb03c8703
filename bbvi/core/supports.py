"""Where a distribution's density is positive, which is not always what torch's `support` says."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import (
    ComposeTransform,
    Distribution,
    GeneralizedPareto,
    Independent,
    MixtureSameFamily,
    TransformedDistribution,
    constraints,
)


class Support(NamedTuple):
    possible: Tensor  # for each value
    edges: list[Tensor]  # the tensors that it depends on


def elementary(prior: Distribution) -> Distribution:
    """The prior without its `Independent` wrappers."""
    while isinstance(prior, Independent):
        prior = prior.base_dist
    return prior


def stated_support(distribution: Any) -> constraints.Constraint | None:
    """Element by element, or None if there is none. A mixture's spans those of its components."""
    distribution = elementary(distribution)
    if isinstance(distribution, MixtureSameFamily):
        return _hull(stated_support(distribution.component_distribution), -1 - len(distribution.event_shape))
    if isinstance(distribution, GeneralizedPareto):  # torch's has a NaN gradient at a concentration of 0
        bounded = distribution.concentration < 0
        reach = distribution.scale / -distribution.concentration.where(bounded, -1.0)
        return Capped(distribution.loc, (distribution.loc + reach).where(bounded, math.inf))
    try:
        support = distribution.support
    except (AttributeError, NotImplementedError):
        return None
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    return None if support is None or constraints.is_dependent(support) else support


class Capped(constraints.interval):
    """An interval whose upper bound may be infinite, for some elements or some values of the latents."""


class Increasing(constraints.Constraint):
    """Increasing vectors whose elements each meet ``base``."""

    event_dim = 1

    def __init__(self, base: constraints.Constraint) -> None:
        self.base = base

    def check(self, value: Tensor) -> Tensor:
        return self.base.check(value).all(-1) & (value.diff(dim=-1) > 0).all(-1)


def support_at(distribution: Any, value: Tensor) -> Support:
    """Which values are possible. The answer has their shape, less some or all of the event's axes."""
    distribution, edges = elementary(distribution), []
    if hasattr(distribution, "support_at"):
        return distribution.support_at(value)
    while type(distribution) is TransformedDistribution:  # its stated support may be wider than the true one
        value = ComposeTransform(distribution.transforms).inv(value)
        distribution, edges = elementary(distribution.base_dist), [value]
    if isinstance(distribution, MixtureSameFamily):
        possible, own = components_at(distribution.component_distribution, value)
        return Support(possible.any(-1), own + edges)
    support = stated_support(distribution)
    if support is None:
        return Support(torch.ones_like(value, dtype=torch.bool), [])
    edges += [edge for edge in vars(support).values() if torch.is_tensor(edge)]
    return Support(support.check(value), [] if support is constraints.real else edges)


def components_at(components: Distribution, value: Tensor) -> Support:
    """Which components can give each value, on a last axis (of length 1 if they share their support)."""
    padded = value.unsqueeze(-1 - len(components.event_shape))
    possible, edges = support_at(components, padded)
    axes = max(padded.dim() - len(components.event_shape), len(components.batch_shape) if edges else 0)
    return Support(possible.flatten(axes).all(-1) if possible.dim() > axes else possible, edges)


def _hull(support: Any, axis: int) -> Any:
    bounds = {name: bound for name, bound in vars(support or constraints.real).items() if "_bound" in name}
    for name, bound in bounds.items():
        if torch.is_tensor(bound) and bound.dim() >= -axis:
            bounds[name] = bound.amin(axis) if name == "lower_bound" else bound.amax(axis)
    return type(support)(**bounds) if bounds else support
