"""Recognising a plain regression, whose posterior has one mode unless its prior and its data conflict."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch import distributions as dist
from torch.distributions.transforms import identity_transform

from bbvi.core.bijections import bijection, elementary
from bbvi.core.centring import LOCATION_SCALE, placement
from bbvi.core.latent import Values
from bbvi.core.target import Target
from bbvi.distributions import Flat
from bbvi.families.gaussian import Gaussian

CONFLICT = 3.0  # sds between a coefficient's prior and what the data alone says of it
LEAST_SAY = 0.03  # the data's share of a coefficient's precision: a rough fit cannot measure less
PLAIN_PRIORS = (Flat, *LOCATION_SCALE)

# The predictor in which each likelihood is log-concave, and its other parameter.
PREDICTORS: dict[type, Callable[[Any], tuple[Tensor, Tensor]]] = {
    dist.Normal: lambda d: (d.loc, d.scale),
    dist.LogNormal: lambda d: (d.loc, d.scale),
    dist.Bernoulli: lambda d: (d.logits, torch.ones(())),
    dist.Binomial: lambda d: (d.logits, d.total_count),
    dist.Categorical: lambda d: (d.logits - d.logits[..., :1], torch.ones(())),
    dist.Poisson: lambda d: (d.rate.log(), torch.ones(())),
    dist.NegativeBinomial: lambda d: (d.logits + d.total_count.log(), d.total_count),
    dist.Gamma: lambda d: (d.mean.log(), d.concentration),
}


@torch.no_grad()
def is_plain_regression(target: Target, frame: Gaussian, random: torch.Generator) -> bool:
    """Whether the predictor is linear in the unbounded latents, and one bounded one at most is the noise."""
    layout, joint, trace = target.layout, target.joint, target.joint.trace
    predictor = PREDICTORS.get(type(elementary(trace.output)))
    dependent = any(site.local or site.recentred or site.categories for site in joint.sites.values())
    if predictor is None or dependent or trace.has_factor or trace.has_local_factor:
        return False
    maps = {name: bijection(prior) for name, prior in trace.priors.items()}
    bounded = {name for name, transform in maps.items() if transform is not identity_transform}
    plain = all(isinstance(elementary(trace.priors[name]), PLAIN_PRIORS) for name in maps.keys() - bounded)
    if not plain or sum(joint.sites[name].size for name in bounded) > 1:
        return False
    mean = _by_latent(target, frame.loc)
    step = _by_latent(target, 5 * frame.sd() * torch.randn(layout.size, generator=random))

    def at(along: float, noise: float) -> tuple[Tensor, Tensor]:
        """On a line from beyond zero to the fit, so that a kink such as |b| shows too."""
        values = {k: (1.5 * along - 0.5) * mean[k] + (1 + along) * step[k] for k in maps}
        values |= {k: maps[k](mean[k] + noise * step[k]) for k in bounded}
        return predictor(elementary(joint.run({}, joint.probe, {}, values)[1]))

    (low, spread), (high, same_spread), (middle, _) = at(0, 0), at(1, 0), at(0.5, 1)
    curve = (low + high - 2 * middle).abs().max()
    return bool(curve <= 1e-6 * (high - low).abs().max()) and torch.equal(spread, same_spread)


@torch.no_grad()
def in_conflict(target: Target, frame: Gaussian) -> bool:
    """Then there may be one mode by the data, and another by the prior that calls the data noise."""
    mean, sd = _by_latent(target, frame.loc), _by_latent(target, frame.sd())
    for site in [site for site in target.layout.globals if not site.recentred]:
        prior = target.joint.trace.priors[site.name]
        if (place := placement(prior)) and not place.joint and isinstance(elementary(prior), LOCATION_SCALE):
            say = (1 - (sd[site.name] / place.scale).square()).clamp(min=LEAST_SAY)
            if ((mean[site.name] - place.loc).abs() > CONFLICT * place.scale * say.sqrt()).any():
                return True
    return False


def _by_latent(target: Target, vector: Tensor) -> Values:
    return {k: v[0] for k, v in target.layout.unpack(*target.layout.split(vector[None])).items()}
