"""The best Gaussian for the latents u at each of several values of the scales θ, and log p(θ) by it.

Its precision is the negative Hessian averaged over its own draws, and its mean makes the average gradient
zero. Every θ gets the same draws, so that the results are smooth in θ. The ELBO falls short of log p(θ) by
about half the variance of the log ratio f, which for a cubic f is E|∇f|²/6; that is added back.
"""

from __future__ import annotations

import math
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from bbvi.core.target import Request, Target
from bbvi.families.sparse import Factors, Root
from bbvi.updates.elimination import Elimination
from bbvi.updates.sparsity import PROBE_ELEMENTS

MOST_SWEEPS, MEAN_STEPS = 15, 3
RATES = (1.0, 0.999, 0.4, 0.05)  # of a step of the precision toward the Hessian, tried in turn
INFLATION = 1e-4  # of the Hessian's diagonal at the lower rates; more than the error of its differences
# In nats: the gain of a last sweep, of a step not worth checking, and the loss that chance explains.
SETTLED, SMALL_GAIN, CHANCE = 0.5, 0.05, 2.0
FAR = 3.0  # sds, of the draw at which concavity is tested
CONTENDER = 5.0  # nats below the peak, within which a fit counts though it has not settled
Rows = TypeVar("Rows")


class Fits(NamedTuple):
    """One row for each θ."""

    scales: Tensor
    log_density: Tensor  # −∞ where the fit failed
    precisions: Tensor  # the entries that were factorised
    factors: Factors


class Trial(NamedTuple):
    factors: Factors
    elbo: Tensor
    slope: Tensor  # of the ELBO in the mean, whitened; so also Newton's step
    gap: Tensor  # from the ELBO to log p(θ)


def take(rows: Rows, chosen: Tensor) -> Rows:
    return tree_map(lambda part: part[chosen], rows)


def join(first: Rows, second: Rows) -> Rows:
    return tree_map(lambda *parts: torch.cat(parts), first, second)


class Profile:
    """``order`` lists θ's coordinates, then u's. The Hessian is averaged over the rows of ``curving``."""

    def __init__(self, target: Target, order: Tensor, elimination: Elimination, noise: Tensor) -> None:
        self.target, self.order, self.elimination = target, order, elimination
        self.noise, self.curving, self.places = noise, noise, order.argsort()
        self.constant = (noise.square().sum(1).mean() + noise.shape[1] * math.log(2 * math.pi)) / 2
        self.slack = max(1.0, noise.shape[1] / 200) ** 0.5  # chance grows as the root of the size

    def __call__(self, scales: Tensor, precisions: Tensor, starts: list[Factors], peak: float) -> Fits:
        """From the best of the ``starts``. It changes the first, and ``precisions``, in place."""
        best, active = self._evaluate(scales, starts[0]), torch.arange(len(scales))
        for start in starts[1:]:
            self._offer(scales, best, active, start)
        for _ in range(MOST_SWEEPS):
            before = best.elbo[active]
            self._curve(scales, best, active, precisions)
            self._shift(scales, best, active)
            if not len(active := active[(best.elbo[active] - before).abs() > SETTLED * self.slack]):
                break
        settled = (_gain(best) < CHANCE * self.slack).index_fill(0, active, False)
        log_density = best.elbo + best.gap
        last = self._moved(best, torch.where(_gain(best) < SMALL_GAIN, 1.0, 0.0))
        known = settled | (log_density > peak - CONTENDER)
        return Fits(scales, log_density.where(known, -math.inf), precisions, last)

    def is_concave(self, fits: Fits) -> bool:
        """Whether the Hessian is definite at a far draw from any of these."""
        entries, ties = self._hessians(fits.scales, fits.factors, FAR * self.noise[:1])
        return bool(self.elimination.factorise(self._inflated(entries), ties).log_sd.isfinite().all(1).any())

    def _inflated(self, entries: Tensor) -> Tensor:
        return entries + INFLATION * (self.elimination.rows == self.elimination.columns) * entries.abs()

    def _curve(self, scales: Tensor, best: Trial, active: Tensor, precisions: Tensor) -> None:
        """Move each precision as far toward the Hessian as does no harm."""
        entries, ties = self._hessians(scales[active], take(best.factors, active), self.curving)
        waiting = entries.isfinite().all(1)
        for rate in RATES:
            if not waiting.any():
                break
            rows, goal = active[waiting], entries[waiting]
            if rate < 1:
                goal = precisions[rows].lerp(self._inflated(goal), rate)
            factors = self.elimination.factorise(goal, ties[waiting])._replace(mean=best.factors.mean[rows])
            kept = self._offer(scales, best, rows, factors, CHANCE * self.slack)
            precisions[rows[kept]], waiting = goal[kept], waiting.masked_scatter(waiting, ~kept)

    def _shift(self, scales: Tensor, best: Trial, active: Tensor) -> None:
        """Newton steps of the mean, shortened where they overshoot."""
        rates, taken = torch.ones_like(best.elbo), torch.zeros_like(best.elbo)
        while len(active := active[((rates * _gain(best) > SMALL_GAIN) & (taken < MEAN_STEPS))[active]]):
            rate = rates[active]
            kept = self._offer(scales, best, active, self._moved(take(best, active), rate))
            rates[active] = torch.where(kept, (2 * rate).clamp(max=1), rate / 4)
            taken[active] += torch.where(kept, 1.0, 0.25)

    def _moved(self, trial: Trial, rates: Tensor) -> Factors:
        slope = (rates[:, None] * trial.slope).nan_to_num(0.0)
        step = Root(self.elimination.levels, trial.factors).times(slope[:, None])[:, 0]
        return trial.factors._replace(mean=trial.factors.mean + step)

    def _offer(
        self, scales: Tensor, best: Trial, rows: Tensor, factors: Factors, loss: float = 0.0
    ) -> Tensor:
        """Put into these ``rows`` of ``best`` the factors that lose less than ``loss``, and say which."""
        usable = factors.log_sd.isfinite().all(1)
        if not usable.any():
            return usable
        rows, trial = rows[usable], self._evaluate(scales[rows[usable]], take(factors, usable))
        better = trial.elbo > best.elbo[rows] - loss
        tree_map(lambda old, new: old.index_copy_(0, rows[better], new[better]), best, trial)
        return usable.masked_scatter(usable, better)

    def _evaluate(self, scales: Tensor, factors: Factors) -> Trial:
        root = Root(self.elimination.levels, factors)
        density, gradient = self._at(scales, factors.mean[:, None] + root.times(self.noise[None]))
        forces = root.whiten(gradient) + self.noise
        slope = forces.mean(1)
        gap = (forces - slope[:, None]).square().mean(1).log1p().sum(
            1
        ) / 6  # tamed where it is far from cubic
        elbo = density.mean(1) + root.log_det + self.constant
        finite = (elbo + gap).isfinite()
        return Trial(factors, elbo.where(finite, -math.inf), slope, gap.where(finite, 0.0))

    def _hessians(self, scales: Tensor, factors: Factors, noise: Tensor) -> tuple[Tensor, Tensor]:
        """By differences of gradients, with one probe for all the columns of a colour."""
        steps = torch.finfo(factors.mean.dtype).eps ** (1 / 3) * factors.log_sd.exp()
        centres = factors.mean[:, None] + Root(self.elimination.levels, factors).times(noise[None])
        masks = (
            self.elimination.colours == torch.arange(self.elimination.probes + 1)[:, None]
        )  # the last is empty
        found = []
        for chunk in torch.arange(len(steps)).split(max(1, PROBE_ELEMENTS // masks.numel() // len(noise))):
            points = centres[chunk, :, None] + (masks * steps[chunk, None])[:, None]
            gradient = self._at(scales[chunk], points.flatten(1, 2))[1].view_as(points).mean(1)
            found.append(self.elimination.hessians(gradient[:, -1:] - gradient[:, :-1], steps[chunk]))
        entries, ties = map(torch.cat, zip(*found, strict=True))
        return entries, ties

    def _at(self, scales: Tensor, latents: Tensor) -> tuple[Tensor, Tensor]:
        """log p and its gradient in u, for ``latents`` (values of θ, draws, n)."""
        points = torch.cat([scales[:, None].expand(-1, latents.shape[1], -1), latents], 2).flatten(0, 1)
        found = self.target(points[:, self.places], {}, Request(gradient=True, isolate=True, padded=True))
        assert found.gradient is not None
        gradient = found.gradient[:, self.order[scales.shape[1] :]]
        return (found.prior + found.likelihood).view(latents.shape[:2]), gradient.view(latents.shape)


def _gain(trial: Trial) -> Tensor:
    """What Newton's step of the mean should add to the ELBO."""
    return trial.slope.square().sum(1) / 2
