"""Priors that the data contradicts.

At a posterior draw, take how far a latent's log prior lies below its usual level, and add how far the rest
of the log density would rise if the latent were let go. For a normal prior and likelihood the sum is z²/2,
where z is the distance between them in the sds of their difference (Box, 1980). The first part shows a
prior that strong data overcame; the second, one that won because a noise scale took up the misfit. If
the data came from the model, each part is at most χ²/2, with a degree of freedom for each element.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
from scipy.special import gammainccinv
from torch import Tensor
from torch.distributions import Distribution, Uniform

from bbvi.core.bijections import bijection
from bbvi.core.densities import log_prob, sample
from bbvi.core.joint import Joint
from bbvi.core.latent import Values
from bbvi.core.scored import log_density_at, scored
from bbvi.core.singular import detour
from bbvi.core.sites import middle
from bbvi.core.supports import elementary
from bbvi.torch_state import seeded

FALSE_ALARMS = 1e-5  # the chance for one latent of a right model; about 4.7 sds
LEAST_PULL = 0.1  # the sd of the log prior over the draws, which is how many posterior sds it moves them by
DOUBLINGS = 30  # of the step along which a latent is let go, from one posterior sd


def conflicts(joint: Joint, draws: Values, point: Values) -> list[str]:
    """Advice on each global latent whose prior the data contradicts.

    ``draws`` have equal weights, and ``point`` is the first of them on the rows of the joint's probe.
    """
    model, sites, batch, own = joint.model, joint.sites, joint.probe, joint.model.own_priors()
    continuous = [name for name, site in sites.items() if not (site.local or site.categories)]
    tested = [name for name in continuous if name in draws and (own is None or name in own)]
    if not tested:
        return []
    # An encoder's draws lack the locals, and then the rest of the density cannot be asked.
    complete = joint.trace.differentiable and sites.keys() <= draws.keys()
    advice = []
    with seeded(0), torch.no_grad():
        priors = scored(model, batch, point).priors
        for name in tested:
            rest = partial(_rest, joint, point, name) if complete else None
            if _contradicted(priors[name], draws[name].to(joint.data.device), rest, bool(joint.vectorised)):
                advice.append(
                    f"The data conflicts with the prior of latent {name!r}, and the result is a compromise "
                    "between them. Check that prior's centre and width against the data's units."
                )
    return advice


def _contradicted(
    prior: Distribution, draws: Tensor, rest: Callable[[Tensor], Tensor] | None, vectorised: bool
) -> bool:
    transform, base, at = bijection(prior), elementary(prior), partial(_levels, prior)

    def levels_of(values: Tensor) -> Tensor:
        free = transform.inv(values)
        return torch.func.vmap(at)(free) if vectorised else torch.stack([at(point) for point in free])

    free, levels = transform.inv(draws), levels_of(draws)
    # A bound is no conflict by itself, so a point must be unusual both as it is and unconstrained.
    pull = levels.std(0)
    if not (pull.max() if isinstance(base, Uniform) else pull.min()) > LEAST_PULL:
        return False
    size, centre = free[0].numel(), at(middle(prior, transform).expand_as(free[0]))
    limit, shortfall = gammainccinv(size, FALSE_ALARMS), (centre - levels[0]).min().clamp(min=0)
    if shortfall > limit / 2:
        # Under a spike or heavy tails the prior's own draws fall further; give theirs χ²/2's mean and sd.
        with suppress(NotImplementedError):
            own = levels_of(sample(prior, (len(draws),)))
            excess = (own.mean(0) - levels[0]) / (own.var(0) / (size / 2)).clamp(min=1).sqrt()
            shortfall = shortfall.fmin(size / 2 + excess.min())
    if shortfall > limit or rest is None:
        return bool(shortfall > limit)
    if isinstance(base, Uniform):
        gain, end = _let_go(rest, partial(_within_nature, base), draws)
        return bool(gain > limit and not prior.support.check(end).all())  # type: ignore[union-attr]
    gain, end = _let_go(rest, transform, free)
    # A gain that ends where the prior is content is the fit's fault, not the prior's.
    return bool(shortfall + gain > limit and (centre - at(end)).min() > limit / 2)


def _levels(prior: Distribution, free: Tensor) -> Tensor:
    """The log prior of a latent's value, and of its unconstrained one."""
    transform = bijection(prior)
    value = transform(free)
    level = log_prob(prior, value).sum()
    return torch.stack([level, level + transform.log_abs_det_jacobian(free, value).sum()])


def _rest(joint: Joint, point: Values, name: str, value: Tensor) -> Tensor:
    with detour(joint.trace.watch.singular):
        return log_density_at(joint.model, joint.probe, point, name, value, prior=False)


def _let_go(
    rest: Callable[[Tensor], Tensor], to_value: Callable[[Tensor], Tensor], draws: Tensor
) -> tuple[float, Tensor]:
    """How much ``rest`` rises along its gradient from the first draw, and where it stops rising."""
    start, sd = draws[0].clone().requires_grad_(), draws.std(0)
    with torch.enable_grad():
        first = rest(to_value(start))
    if not first.requires_grad:
        return 0.0, start
    slope = sd * torch.autograd.grad(first, start, materialize_grads=True)[0].nan_to_num()
    step, best, end = sd * slope / slope.norm(), first, start
    with suppress(torch.linalg.LinAlgError, ValueError, ArithmeticError):  # a model may raise far out
        for doubling in range(DOUBLINGS if slope.any() else 0):
            trial = start + 2**doubling * step
            if not (level := rest(to_value(trial))) > best:
                break
            best, end = level, trial
    return float(best - first), end


def _within_nature(prior: Uniform, value: Tensor) -> Tensor:
    """A uniform prior's bounds may be passed, but for 0 and ±1, beyond which a model may mean nothing."""
    low = prior.low.where((prior.low == 0) | (prior.low == -1), -math.inf)
    return value.clamp(low, prior.high.where((prior.high == 0) | (prior.high == 1), math.inf))
