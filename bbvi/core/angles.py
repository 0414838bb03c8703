"""Latents that go round a circle: an angle, a phase, the hour of a peak.

A bijection onto an interval cuts the circle at the interval's ends, and q cannot cover mass on both sides of
the cut. So the cut is moved to the point opposite the mass. That leaves the posterior as it is.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from bbvi.core.bijections import turn_of
from bbvi.core.generative import GenerativeModel
from bbvi.core.latent import Values
from bbvi.core.scored import log_density_at
from bbvi.core.sites import Trace
from bbvi.data.dataset import Batch

POINTS = 16  # round the circle
MISMATCH = 0.02  # between one turn and the next, as a share of the density's range: 6.28 may stand for 2π


def centres(model: GenerativeModel, batch: Batch, start: Trace) -> Values:
    """The likeliest direction of each global latent in which the density repeats with its prior's width."""
    values, found = dict(start.values), {}
    for name, prior in reversed(start.priors.items()):  # the data places children, and they their parents
        if start.differentiable and (turn := turn_of(prior)):
            low, width = (bound.detach().expand_as(values[name]) for bound in turn)
            with suppress(RuntimeError, IndexError, ValueError):  # a model may refuse to leave the interval
                if _repeats(partial(log_density_at, model, batch, values, name, prior=False), low, width):
                    density = partial(log_density_at, model, batch, values, name, prior=True)
                    found[name] = values[name] = _likeliest(density, low, width)
    return {name: centre for name, centre in found.items() if not start.sites[name].local}


def _repeats(density: Callable[[Tensor], Tensor], low: Tensor, width: Tensor) -> bool:
    shares = (0.13, 0.42, 0.79)  # uneven, so that no symmetry passes for a period
    with torch.no_grad():
        this, following = torch.tensor([[density(low + (s + k) * width) for s in shares] for k in (0, 1)])
    return bool((following - this).abs().max() < MISMATCH * (this.max() - this.min()))


def _likeliest(density: Callable[[Tensor], Tensor], low: Tensor, width: Tensor) -> Tensor:
    """All elements go round together, and each one's own profile is the integral of its gradient."""
    slopes = []
    for point in range(POINTS):
        with torch.enable_grad():
            value = (low + width * (point + 0.5) / POINTS).requires_grad_()
            slopes.append(torch.autograd.grad(density(value), value)[0].nan_to_num())
    return low + width * (torch.stack(slopes).cumsum(0).argmax(0) + 1) / POINTS
