"""Where a likelihood's predictor lives, so that priors and starts make sense in any units.

Models write predictor = centre + unit × (a standardised linear part). A likelihood applies its own link,
so for a user's function the link is worked out from how its log density responds to y and the predictor.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from bbvi.core.latent import Values
from bbvi.likelihoods.adapters import Typical
from bbvi.likelihoods.base import Link

LogDensity = Callable[[Typical, Tensor, Tensor], Tensor]  # latents, predictor, y -> one value a cell
EQUIVARIANT_SHARE = 0.05  # of the cells; censored ones are free to differ
BEYOND_LOGS = 5.0  # a best constant predictor that is the data's mean, and this large, shows a linear link


class Columns:
    """Observations of shape (rows,) or (rows, columns), NaN where missing, and their moments."""

    def __init__(self, y: Tensor, weights: Tensor | None = None) -> None:
        self.seen = ~y.isnan()
        self.weights = 1.0 if weights is None else weights
        self.count = (self.seen * self.weights).sum(0)
        self.count = self.count.where(self.count > 0, 1.0)
        self.values = torch.where(self.seen, y, y.nanmedian(0).values.nan_to_num())
        self.mean = self.average(self.values)
        sd = self.average((self.values - self.mean) ** 2).sqrt()
        self.sd = torch.where(sd > 1e-14 * self.mean.abs(), sd, 1.0)

    def average(self, cells: Tensor) -> Tensor:
        return torch.where(self.seen, cells * self.weights, 0.0).sum(0) / self.count

    def log_mean(self) -> Tensor:
        return torch.where(self.mean > 0, self.mean, 0.5 / self.count).log()

    def logit_mean(self, trials: Tensor | float = 1.0) -> Tensor:
        return torch.logit((self.mean * self.count + 0.5) / (trials * self.count + 1))


def for_link(link: Link, y: Columns, trials: Tensor | float = 1.0) -> dict[str, Any]:
    """The predictor's ``centre`` and ``unit``, and the constant predictor to ``start`` from."""
    zero, one = torch.zeros_like(y.mean), torch.ones_like(y.mean)
    match link:
        case "identity":
            centre, unit, start = y.mean, y.sd, y.mean
        case "log_scale":
            centre, unit, start = y.log_mean(), one, y.log_mean()
        case "log":
            centre, unit, start = zero, one, y.log_mean()
        case "logit":
            centre, unit, start = zero, one, y.logit_mean(trials)
        case _:
            centre, unit, start = zero, one, zero
    return {"link": link, "centre": centre, "unit": unit, "start": start, "shapes": {}, "starts": {}}


def for_grades(y: Tensor) -> dict[str, Any]:
    """As `for_link` for ordered classes, with cutpoints that start at their cumulative log odds."""
    counts = y[y >= 0].long().bincount(minlength=2) + 0.5
    cutpoints = (counts.cumsum(0)[:-1] / counts.sum()).logit()
    return for_link("cumulative", Columns(y)) | {"grades": len(counts), "starts": {"cutpoints": cutpoints}}


def by_trial(log_density: LogDensity, y: Columns) -> dict[str, Any]:
    """As `for_link` when the link is not stated, with ``starts`` for the likelihood's own latents."""
    one = torch.ones_like(y.sd)  # the latents are not yet in the data's units, so both sizes are tried
    sizes = (y.sd, y.sd), (-y.sd, -y.sd), (one, one), (one, y.sd)
    if any(_follows_shifts(log_density, y, 0.3 * residual, 0.05 * shift) for residual, shift in sizes):
        found = for_link("identity", y)
    else:
        found = _by_best_constant(log_density, y)
    return found | {"starts": _best_latents(log_density, y, found["start"])}


def _follows_shifts(log_density: LogDensity, y: Columns, residual: Tensor, shift: Tensor) -> bool:
    """Whether p(y + c | predictor + c) = p(y | predictor)."""
    predictor = y.values + residual
    return _equivariant(log_density, y, predictor, predictor + shift, y.values + shift, 0.0)


def _follows_scaling(log_density: LogDensity, y: Columns, start: Tensor) -> bool:
    """Whether p(cy | predictor ± log c) = p(y | predictor) / c."""
    predictor, log_c = start.expand_as(y.values), 0.01
    scaled = y.values * math.exp(log_c)
    return any(_equivariant(log_density, y, predictor, predictor + s, scaled, log_c) for s in (log_c, -log_c))


def _equivariant(
    log_density: LogDensity, y: Columns, predictor: Tensor, moved: Tensor, moved_y: Tensor, jacobian: float
) -> bool:
    """Whether moving y undoes the change that moving the predictor makes."""
    before = log_density(Typical(), predictor, y.values)
    change = (log_density(Typical(), moved, y.values) - before).abs()
    try:
        left = (log_density(Typical(), moved, moved_y) + jacobian - before).abs()
    except (IndexError, RuntimeError, ValueError):  # the likelihood admits no such y
        return False
    undone = change.isfinite() & (left < 1e-5 * change)
    return bool(y.average(undone.double()).mean() > EQUIVARIANT_SHARE)


def _by_best_constant(log_density: LogDensity, y: Columns) -> dict[str, Any]:
    guesses = [y.log_mean(), -y.log_mean(), y.logit_mean().nan_to_num(), y.mean]
    guesses += [torch.full_like(y.mean, value) for value in (0.0, -2.0, 2.0, -4.0, 4.0)]
    start = _best(
        guesses, lambda guess: y.average(log_density(Typical(), guess.expand_as(y.values), y.values))
    )
    if _follows_scaling(log_density, y, start):
        return for_link("log_scale", y) | {"centre": start, "start": start}
    if ((start == y.mean) & (start.abs() > BEYOND_LOGS)).any():
        return for_link("identity", y)
    return for_link("unknown", y) | {"start": start}


def _best_latents(log_density: LogDensity, y: Columns, start: Tensor) -> Values:
    """For each positive scalar latent in turn: is it a pure number, a scale, a variance or a precision?"""
    predictor, declared = start.expand_as(y.values), Typical()
    log_density(declared, predictor, y.values)
    chosen: Values = {}

    def log_joint(name: str, value: Tensor) -> Tensor:
        latents = Typical({**chosen, name: value})
        fit = y.average(log_density(latents, predictor, y.values)) * y.count
        return fit + latents.priors[name].log_prob(value) + value.log()

    for name, prior in declared.priors.items():
        positive = prior.support in (constraints.positive, constraints.nonnegative)
        if positive and name not in declared.started and declared.values[name].shape == y.sd.shape:
            guesses = [y.sd**power for power in (0, 1, 2, -1, -2)]
            chosen[name] = _best(guesses, lambda value, name=name: log_joint(name, value))  # type: ignore[misc]
    return chosen


def _best(guesses: list[Tensor], score: Callable[[Tensor], Tensor]) -> Tensor:
    """For each column, the guess with the highest finite score; the first if there is none."""
    scores = torch.stack([score(guess) for guess in guesses]).nan_to_num(-math.inf, -math.inf, -math.inf)
    return torch.stack(guesses).gather(0, scores.argmax(0, keepdim=True))[0]
