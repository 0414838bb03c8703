"""Maps from unconstrained space onto each continuous support."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.distributions import (
    AffineTransform,
    ComposeTransform,
    Distribution,
    MixtureSameFamily,
    TransformedDistribution,
    Uniform,
    VonMises,
    biject_to,
    constraints,
)
from torch.distributions.transforms import Transform

from bbvi.core.supports import Capped, Increasing, elementary, stated_support


def bijection(prior: Distribution, centre: Tensor | None = None) -> Transform:
    """Raises NotImplementedError for a support that is not continuous.

    A ``centre`` is where zero lands for a latent that goes round a circle.
    """
    prior = elementary(prior)
    if (centre is not None or not isinstance(prior, Uniform)) and (turn := turn_of(prior)):
        low, width = turn
        interval = biject_to(constraints.interval(low, low + width))
        return interval if centre is None else ComposeTransform([interval, Rotation(low, width, centre)])
    if type(prior) is TransformedDistribution and all(step.bijective for step in prior.transforms):
        # Its stated support is the last step's codomain, which may be wider than the true one.
        return ComposeTransform([bijection(prior.base_dist), *prior.transforms])
    support = stated_support(prior)
    if support is None and isinstance(flow := getattr(prior, "transform", None), Transform):
        # zuko's flows state no support. They map the value to a base, and are often slow the other way.
        base = prior.base  # type: ignore[attr-defined]
        unbounded = stated_support(base) is constraints.real
        return _onto(flow.domain) if unbounded else ComposeTransform([bijection(base), flow.inv])
    return _onto(support)


def turn_of(prior: Distribution) -> tuple[Tensor, Tensor] | None:
    """The start and the width of a prior that may span one turn of a circle."""
    prior = elementary(prior)
    if isinstance(prior, Uniform):
        return prior.low, prior.high - prior.low
    if isinstance(prior, VonMises):  # torch calls its support real, over which it has infinite mass
        return prior.loc - math.pi, torch.tensor(2 * math.pi)
    if isinstance(prior, MixtureSameFamily) and isinstance(prior.component_distribution, VonMises):
        return torch.tensor(-math.pi), torch.tensor(2 * math.pi)
    return None


def _onto(support: constraints.Constraint | None) -> Transform:
    if support is None:
        raise NotImplementedError
    if hasattr(support, "base_constraint"):
        return _onto(support.base_constraint)
    if isinstance(support, Capped):
        low, high = support.lower_bound, support.upper_bound
        return ComposeTransform([Saturating(1 / (high - low)), AffineTransform(low, 1.0)])
    if isinstance(support, Increasing):
        element = _onto(support.base)
        return ComposeTransform([Cumulative(rising=element.sign > 0), element])
    if support is constraints.lower_cholesky:
        return Triangle(positive=True)
    if support is constraints.lower_triangular:
        return Triangle(positive=False)
    if support in (constraints.positive_definite, constraints.positive_semidefinite):
        return ComposeTransform([Triangle(positive=True), Gram()])
    return biject_to(support)


class Rotation(Transform):
    """Turns an interval, its ends joined, so that its middle lands on ``centre``."""

    domain = codomain = constraints.real
    bijective, sign = True, 1

    def __init__(self, low: Tensor, width: Tensor, centre: Tensor) -> None:
        super().__init__()
        self.low, self.width, self.shift = low, width, centre - low - width / 2

    def _call(self, x: Tensor) -> Tensor:
        return self.low + (x - self.low + self.shift) % self.width

    def _inverse(self, y: Tensor) -> Tensor:
        return self.low + (y - self.low - self.shift) % self.width

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.zeros_like(y)


class Saturating(Transform):
    """1 / (e⁻ˣ + r): onto (0, 1/r), and the exponential where r is zero."""

    domain, codomain = constraints.real, constraints.positive
    bijective, sign = True, 1

    def __init__(self, reciprocal: Tensor) -> None:
        super().__init__()
        self.reciprocal = reciprocal

    def _call(self, x: Tensor) -> Tensor:
        return 1 / ((-x).exp() + self.reciprocal)

    def _inverse(self, y: Tensor) -> Tensor:
        return -(1 / y - self.reciprocal).log()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return 2 * y.log() - x


class Cumulative(Transform):
    """A first element and the logs of the gaps, to a monotone vector."""

    domain = codomain = constraints.real_vector
    bijective = True

    def __init__(self, rising: bool | Tensor) -> None:
        super().__init__()
        self.direction = 2 * torch.as_tensor(rising).int() - 1

    def _call(self, x: Tensor) -> Tensor:
        return self.direction * torch.cat([x[..., :1], x[..., 1:].exp()], -1).cumsum(-1)

    def _inverse(self, y: Tensor) -> Tensor:
        y = self.direction * y
        return torch.cat([y[..., :1], y.diff(dim=-1).log()], -1)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x[..., 1:].sum(-1)


class Triangle(Transform):
    """The diagonal (its logs, if ``positive``) then the entries below it, to a lower-triangular matrix."""

    domain, codomain = constraints.real_vector, constraints.lower_triangular
    bijective = True

    def __init__(self, positive: bool) -> None:
        super().__init__()
        self.positive = positive

    def _call(self, x: Tensor) -> Tensor:
        side = _side(x.shape[-1])
        diagonal = x[..., :side].exp() if self.positive else x[..., :side]
        entries = torch.cat([diagonal, x[..., side:], torch.zeros_like(x[..., :1])], -1)
        source = torch.full((side, side), x.shape[-1], device=x.device)
        source[_cells(side, x.device)] = torch.arange(x.shape[-1], device=x.device)
        return entries[..., source]

    def _inverse(self, y: Tensor) -> Tensor:
        side = y.shape[-1]
        rows, columns = _cells(side, y.device)
        entries = y[..., rows, columns]
        return torch.cat([entries[..., :side].log(), entries[..., side:]], -1) if self.positive else entries

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x[..., : y.shape[-1] * self.positive].sum(-1)

    def forward_shape(self, shape: torch.Size) -> torch.Size:
        return torch.Size([*shape[:-1], _side(shape[-1]), _side(shape[-1])])

    def inverse_shape(self, shape: torch.Size) -> torch.Size:
        return torch.Size([*shape[:-2], shape[-1] * (shape[-1] + 1) // 2])


class Gram(Transform):
    """A Cholesky factor L to the positive-definite matrix LLᵀ."""

    domain, codomain = constraints.lower_cholesky, constraints.positive_definite
    bijective = True

    def _call(self, x: Tensor) -> Tensor:
        return x @ x.mT

    def _inverse(self, y: Tensor) -> Tensor:
        return torch.linalg.cholesky(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        side = x.shape[-1]
        powers = torch.arange(side, 0, -1, device=x.device)
        return side * math.log(2) + (powers * x.diagonal(dim1=-2, dim2=-1).log()).sum(-1)


def _side(entries: int) -> int:
    return math.isqrt(2 * entries)


def _cells(side: int, device: torch.device) -> tuple[Tensor, ...]:
    diagonal = torch.arange(side, device=device).expand(2, side)
    return torch.cat([diagonal, torch.tril_indices(side, side, -1, device=device)], 1).unbind()
