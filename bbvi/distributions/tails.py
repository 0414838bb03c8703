"""log P(X ≤ x) and log P(X > x), accurate far out and with gradients in every parameter.

torch has no distribution function for Student's t, the beta or most counts, and the gamma's has no gradient
in its shape. Theirs are integrals here, by the double-exponential rule (Takahasi and Mori, 1974).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch import distributions as dist
from torch.nn.functional import logsigmoid

from bbvi.core.supports import stated_support
from bbvi.errors import InputError

NODES, REACH = 81, 3.6  # of the rule, which then spans 1e-12 to 1e12 scales
LARGEST_LOG = 80.0  # whose exponential is finite in float32 too


def log_cdf(distribution: Any, value: Tensor) -> Tensor:
    """log P(X ≤ value)."""
    return _tail(distribution, value, upper=False)


def log_survival(distribution: Any, value: Tensor) -> Tensor:
    """log P(X > value). A distribution may have a ``log_survival`` of its own."""
    return _tail(distribution, value, upper=True)


def log_at_least(distribution: Any, value: Tensor) -> Tensor:
    """log P(X ≥ value)."""
    return log_survival(distribution, just_below(distribution, value))


def just_below(distribution: Any, value: Tensor) -> Tensor:
    """The x for which X ≤ x says that X < value."""
    return value.ceil() - 1 if is_discrete(distribution) else value


def is_discrete(distribution: Any) -> bool:
    return getattr(stated_support(distribution), "is_discrete", False)


def log_complement(log_chance: Tensor) -> Tensor:
    """log(1 − p) from log p."""
    return _log(-log_chance.expm1())


def _tail(d: Any, x: Tensor, upper: bool) -> Tensor:
    if hasattr(d, "log_survival"):
        return d.log_survival(x) if upper else log_complement(d.log_survival(x))
    d = getattr(d, "full", d)  # the built-in likelihoods keep torch's own distribution there
    if isinstance(d, dist.Normal):
        return torch.special.log_ndtr((d.loc - x if upper else x - d.loc) / d.scale)
    if isinstance(d, dist.Exponential):
        above = -d.rate * x.clamp(min=0)
        return above if upper else log_complement(above)
    if isinstance(d, dist.LogNormal):
        return _tail(d.base_dist, _log(x), upper)
    if isinstance(d, dist.Weibull):
        above = -(d.concentration * (_log(x) - d.scale.log())).exp()
        return above if upper else log_complement(above)
    if isinstance(d, dist.HalfNormal) and upper:
        return math.log(2) + _tail(d.base_dist, x.clamp(min=0), upper)
    if isinstance(d, dist.StudentT):
        return _student_t(d.df, (x - d.loc) / d.scale, upper)
    if isinstance(d, dist.Gamma):
        return _gamma(d.concentration, _log(x) + d.rate.log(), upper)
    if isinstance(d, dist.InverseGamma):
        return _gamma(d.concentration, d.rate.log() - _log(x), not upper)
    if isinstance(d, dist.Beta):
        return _beta(d.concentration1, d.concentration0, _log(x) - _log(1 - x), upper)
    if isinstance(d, dist.Poisson | dist.Geometric | dist.NegativeBinomial | dist.Binomial):
        return _count(d, x.floor(), upper)
    if isinstance(d, dist.MixtureSameFamily):
        return (
            d.mixture_distribution.logits + _tail(d.component_distribution, x[..., None], upper)
        ).logsumexp(-1)
    try:
        below = d.cdf(x)
    except (AttributeError, NotImplementedError):
        raise InputError(
            f"{type(d).__name__} has no cdf or log_survival, so it cannot be censored or truncated."
        ) from None
    return _log(1 - below if upper else below)


def _count(d: Any, x: Tensor, upper: bool) -> Tensor:
    """P(X > x) is a lower incomplete gamma or beta function with the shape x + 1."""
    shape, certain = (x + 1).clamp(min=1), (0.0, -math.inf) if upper else (-math.inf, 0.0)
    if isinstance(d, dist.Poisson):
        inside = _log((torch.special.gammainc if upper else torch.special.gammaincc)(shape, d.rate))
    elif isinstance(d, dist.Geometric):
        above = shape * logsigmoid(-d.logits)
        inside = above if upper else log_complement(above)
    elif isinstance(d, dist.NegativeBinomial):
        inside = _beta(shape, d.total_count, d.logits, not upper)
    else:
        inside = _beta(shape, (d.total_count - x).clamp(min=1), d.logits, not upper)
        inside = inside.where(x < d.total_count, certain[1])
    return inside.where(x >= 0, certain[0])


def _student_t(df: Tensor, z: Tensor, upper: bool) -> Tensor:
    normaliser = ((df + 1) / 2).lgamma() - (df / 2).lgamma() - (df * math.pi).log() / 2
    df = df[..., None]
    return _integral(
        lambda w: -(df + 1) / 2 * (w * w / df).log1p(), normaliser, z, 0.0, 1 + z.abs() / 4, upper
    )


def _gamma(shape: Tensor, log_x: Tensor, upper: bool) -> Tensor:
    a = shape[..., None]
    scale = (shape + 1).rsqrt()
    return _integral(
        lambda w: a * w - w.clamp(max=LARGEST_LOG).exp(), -shape.lgamma(), log_x, shape.log(), scale, upper
    )


def _beta(first: Tensor, second: Tensor, logit: Tensor, upper: bool) -> Tensor:
    a, b = first[..., None], second[..., None]
    normaliser = (first + second).lgamma() - first.lgamma() - second.lgamma()
    mode, scale = (first / second).log(), (1 / (first + 1) + 1 / (second + 1)).sqrt()
    return _integral(lambda w: a * logsigmoid(w) + b * logsigmoid(-w), normaliser, logit, mode, scale, upper)


def _integral(
    kernel: Callable[[Tensor], Tensor], normaliser: Tensor, x: Tensor, mode: Any, scale: Tensor, upper: bool
) -> Tensor:
    """A tail of a density on the line with one mode: by integrating away from it, or as the complement."""
    nodes = torch.linspace(-REACH, REACH, NODES, dtype=x.dtype, device=x.device)
    log_offsets = math.pi / 2 * nodes.sinh()
    log_weights = log_offsets + (math.pi * REACH / (NODES - 1) * nodes.cosh()).log()
    rightwards, scale = (x - mode).detach() > 0, scale.detach()
    points = x[..., None] + torch.where(rightwards, scale, -scale)[..., None] * log_offsets.exp()
    away = (kernel(points) + log_weights).logsumexp(-1) + scale.log() + normaliser
    return away.where(rightwards == upper, log_complement(away))


def _log(x: Tensor) -> Tensor:
    """Finite, and with a finite gradient, at zero and below."""
    return x.clamp(min=torch.finfo(x.dtype).tiny).log()
