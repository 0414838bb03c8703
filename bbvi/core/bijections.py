"""Maps from unconstrained space onto each continuous support."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.distributions import (
    ComposeTransform,
    Distribution,
    Independent,
    TransformedDistribution,
    VonMises,
    biject_to,
    constraints,
)
from torch.distributions.transforms import Transform

from bbvi.core.distributions import Increasing


def elementary(prior: Distribution) -> Distribution:
    """The prior without its `Independent` wrappers."""
    while isinstance(prior, Independent):
        prior = prior.base_dist
    return prior


def bijection(prior: Distribution) -> Transform:
    """Raises NotImplementedError for a support that is not continuous."""
    prior = elementary(prior)
    if isinstance(prior, VonMises):  # torch calls its support real, over which it has infinite mass
        return biject_to(constraints.interval(prior.loc - math.pi, prior.loc + math.pi))
    if type(prior) is TransformedDistribution and all(step.bijective for step in prior.transforms):
        # Its stated support is the last step's codomain, which may be wider than the true one.
        return ComposeTransform([bijection(prior.base_dist), *prior.transforms])
    return _onto(prior.support)


def _onto(support: constraints.Constraint | None) -> Transform:
    if support is None:
        raise NotImplementedError
    if hasattr(support, "base_constraint"):
        return _onto(support.base_constraint)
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
