"""`log_prob` and `sample`, restated where torch's own is wrong, slow or cannot run under `vmap`."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import (
    Bernoulli,
    Beta,
    Binomial,
    Categorical,
    Chi2,
    GeneralizedPareto,
    Geometric,
    Independent,
    LKJCholesky,
    MixtureSameFamily,
    Multinomial,
    Normal,
    Poisson,
    Wishart,
)
from torch.nn.functional import logsigmoid, pad

from bbvi.core.supports import components_at, elementary

SERIES_BELOW = 1e-4  # where four terms of log(1 + t) / t are exact to rounding


def log_prob(distribution: Any, value: Tensor) -> Tensor:
    restated = _RESTATED.get(type(distribution))
    return distribution.log_prob(value) if restated is None else restated(distribution, value)


def sample(distribution: Any, shape: tuple[int, ...] = ()) -> Tensor:
    """Draws from a prior or a likelihood, with ``shape`` as their first axes."""
    base = elementary(distribution)
    if type(base) is LKJCholesky:
        return _onion(base, shape)
    if type(base) is Wishart:
        return _bartlett(base, shape)
    if type(base) is MixtureSameFamily:  # torch needs the weights and the components to share a shape
        base = base.expand(torch.broadcast_shapes(base.batch_shape, base.mixture_distribution.batch_shape))
    return base.sample(torch.Size(shape)) if shape else base.sample()


def _onion(prior: LKJCholesky, shape: tuple[int, ...]) -> Tensor:
    """Row k is a random direction, of squared length Beta(k/2, η + (d − 1 − k)/2), then the rest of 1.

    torch takes k − ½ for k/2, so its correlations are too wide from dimension 3.
    """
    rows = torch.arange(1, prior.dim).to(prior.concentration)
    lengths = Beta(rows / 2, prior.concentration[..., None] + (prior.dim - 1 - rows) / 2).sample(shape)
    directions = torch.randn(*lengths.shape, prior.dim, dtype=rows.dtype).tril()
    below = lengths.sqrt()[..., None] * directions / directions.norm(dim=-1, keepdim=True)
    return pad(below, (0, 0, 1, 0)) + pad((1 - lengths).sqrt(), (1, 0), value=1.0).diag_embed()


def _bartlett(prior: Wishart, shape: tuple[int, ...]) -> Tensor:
    """torch draws again, and warns, whenever a draw is not singular."""
    squares = Chi2(prior.df[..., None] - torch.arange(prior.event_shape[0])).sample(shape)
    triangle = torch.randn(prior._extended_shape(shape), dtype=squares.dtype).tril(-1)
    root = prior.scale_tril @ (triangle + squares.sqrt().diag_embed())
    return root @ root.mT


def normal_log_prob(loc: Tensor, scale: Tensor, value: Tensor) -> Tensor:
    """In four passes over the rows, where torch takes nine, if they share the scale."""
    return (value - loc).square() * (-0.5 / (scale * scale)) - (scale * math.sqrt(2 * math.pi)).log()


def _normal(distribution: Normal, value: Tensor) -> Tensor:
    scale = distribution.scale  # torch has broadcast it; take that back
    unrepeated = tuple(slice(1 if stride == 0 else None) for stride in scale.stride())
    return normal_log_prob(distribution.loc, scale[unrepeated], value)


def _bernoulli(distribution: Bernoulli, value: Tensor) -> Tensor:
    """Under vmap torch's takes some 25 passes over the rows."""
    return value * distribution.logits + logsigmoid(-distribution.logits)


def _binomial(distribution: Binomial, value: Tensor) -> Tensor:
    """torch's second derivative is wrong at a logit of exactly zero."""
    trials, logits = distribution.total_count, distribution.logits
    orders = (trials + 1).lgamma() - (value + 1).lgamma() - (trials - value + 1).lgamma()
    return value * logits + trials * logsigmoid(-logits) + orders


def _categorical(distribution: Categorical, value: Tensor) -> Tensor:
    """torch expands shared probabilities to every row first."""
    if distribution.batch_shape:
        return distribution.log_prob(value)
    return distribution.logits.gather(0, value.long().flatten()).reshape(value.shape)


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


def _generalized_pareto(distribution: GeneralizedPareto, value: Tensor) -> Tensor:
    """torch's has no gradient in the concentration at zero, and is not −∞ outside its support."""
    z = (value - distribution.loc) / distribution.scale
    t = distribution.concentration * z
    possible, small = (z >= 0) & (t > -1), t.abs() < SERIES_BELOW
    large = t.where(possible & ~small, 1.0)
    ratio = torch.where(small, 1 - t * (1 / 2 - t * (1 / 3 - t / 4)), large.log1p() / large)
    return (-distribution.scale.log() - (z + t) * ratio).where(possible, -math.inf)


def _mixture(distribution: MixtureSameFamily, value: Tensor) -> Tensor:
    """torch's lets a component count outside its own support."""
    terms = component_log_probs(distribution.component_distribution, value)
    return (terms + distribution.mixture_distribution.logits).logsumexp(-1)


def component_log_probs(components: Any, value: Tensor) -> Tensor:
    """Each value's log density under each distribution on the last batch axis of ``components``."""
    events = len(components.event_shape)
    padded = value.unsqueeze(-1 - events)
    possible, edges = components_at(components, value)
    if not edges:
        return log_prob(components, padded)
    with (
        torch.no_grad()
    ):  # a component is asked only about a value of its own, so that its gradient is finite
        own = _possible_value(components)
    return log_prob(components, padded.where(possible[(..., *[None] * events)], own)).where(
        possible, -math.inf
    )


def _independent(distribution: Independent, value: Tensor) -> Tensor:
    terms, axes = log_prob(distribution.base_dist, value), distribution.reinterpreted_batch_ndims
    return terms.flatten(-axes).sum(-1) if axes else terms


def _possible_value(distribution: Any) -> Tensor:
    base = elementary(distribution)
    try:
        return base.icdf(torch.full(base.batch_shape, 0.5))
    except NotImplementedError:
        return base.mode


def log_diagonal(triangle: Tensor) -> Tensor:
    return triangle.diagonal(dim1=-2, dim2=-1).log().sum(-1)


_RESTATED: dict[type, Any] = {
    Normal: _normal,
    Bernoulli: _bernoulli,
    Binomial: _binomial,
    Categorical: _categorical,
    Poisson: _poisson,
    Geometric: _geometric,
    Multinomial: _multinomial,
    Wishart: _wishart,
    GeneralizedPareto: _generalized_pareto,
    MixtureSameFamily: _mixture,
    Independent: _independent,
}
