"""`log_prob`, restated for the distributions whose own is slow or cannot run under `vmap`."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Geometric, Multinomial, Normal, Poisson, Wishart


def log_prob(distribution: Any, value: Tensor) -> Tensor:
    restated = _RESTATED.get(type(distribution))
    return distribution.log_prob(value) if restated is None else restated(distribution, value)


def normal_log_prob(loc: Tensor, scale: Tensor, value: Tensor) -> Tensor:
    """In four passes over the rows, where torch takes nine, if they share the scale."""
    return (value - loc).square() * (-0.5 / (scale * scale)) - (scale * math.sqrt(2 * math.pi)).log()


def _normal(distribution: Normal, value: Tensor) -> Tensor:
    scale = distribution.scale  # torch has broadcast it; take that back
    unrepeated = tuple(slice(1 if stride == 0 else None) for stride in scale.stride())
    return normal_log_prob(distribution.loc, scale[unrepeated], value)


def _poisson(distribution: Poisson, value: Tensor) -> Tensor:
    """A rate that a discrete latent switches off would otherwise put NaN into every gradient."""
    rate = distribution.rate
    return value * (rate + torch.finfo(rate.dtype).tiny).log() - rate - (value + 1).lgamma()


def _geometric(distribution: Geometric, value: Tensor) -> Tensor:
    return torch.special.xlog1py(value, -distribution.probs) + distribution.probs.log()


def _multinomial(distribution: Multinomial, value: Tensor) -> Tensor:
    orders = (value.sum(-1) + 1).lgamma() - (value + 1).lgamma().sum(-1)
    return orders + (value * torch.where(value == 0, 0.0, distribution.logits)).sum(-1)


def _wishart(distribution: Wishart, value: Tensor) -> Tensor:
    df, scale, side = distribution.df, distribution.scale_tril, value.shape[-1]
    root = torch.linalg.cholesky(value)
    trace = torch.linalg.solve_triangular(scale, root, upper=False).square().sum((-2, -1))
    log_gamma = (df[..., None] / 2 - torch.arange(side) / 2).lgamma().sum(-1)
    normaliser = (
        df * (side * math.log(2) / 2 + log_diagonal(scale)) + side * (side - 1) * math.log(math.pi) / 4
    )
    return (df - side - 1) * log_diagonal(root) - trace / 2 - normaliser - log_gamma


def log_diagonal(triangle: Tensor) -> Tensor:
    return triangle.diagonal(dim1=-2, dim2=-1).log().sum(-1)


_RESTATED: dict[type, Any] = {
    Normal: _normal,
    Poisson: _poisson,
    Geometric: _geometric,
    Multinomial: _multinomial,
    Wishart: _wishart,
}
