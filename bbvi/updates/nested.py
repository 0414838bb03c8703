"""Fitting q(θ) q(u | θ), from the estimates of log p(θ) that a `Profile` gives.

Newton steps on quadratics through those values find the peak. Quasi-random values of θ then explore it, ever
farther where it has a long tail. No derivative passes through a factorisation. This follows INLA (Rue,
Martino and Chopin 2009), with variational Gaussians in place of Laplace's.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from bbvi.data.dataset import Batch
from bbvi.families.conditional import Conditional, Interpolation
from bbvi.families.family import Family, Noise
from bbvi.families.gaussian import Gaussian
from bbvi.families.marginal import Marginal
from bbvi.families.sparse import Factors
from bbvi.objectives.estimator import Estimate, Estimator
from bbvi.torch_state import CPU
from bbvi.updates.base import FamilyUpdate
from bbvi.updates.profile import Fits, Profile, join, take

MOST_RESTARTS, MOST_LEAPS, MOST_SEARCHES, MOST_EXPLORATIONS = 8, 3, 20, 4
# The search.
RADIUS = 1.5  # of its points, in sds; much nearer, and the fits' own errors would pass for curvature
WIDEST_CHANGE = 3.0  # of θ's sd in one step
LONGEST_STEP = 1.0  # of a log scale, unless its sd allows more
STRIDES = (0.3, 1.0, 2.0)  # multiples of Newton's step
LEAPS = (-2.5, 2.5)  # in a log scale: a term that is shrunk to nothing can be a local peak
NEAR_PEAK = 1.0  # nats
# The exploration, in normal scores of θ.
REACH, WIDENING = 3.0, 1.4  # of its points along each scale, and of those at random
STEADY = 0.35  # the most that θ's far quantiles move in its last round
IRRELEVANT = 12.0  # nats below the peak, beyond one for each scale
SURFACE_DRAWS = 4096


class Effort(NamedTuple):
    points: int  # random values of θ in each round of exploration
    basis: int  # the most factors that q mixes
    leaps: bool


class Nested(FamilyUpdate):
    """``starts`` are guesses at θ and at q(u | θ). It ends ``stationary`` only if it succeeds."""

    def __init__(
        self, estimator: Estimator, frame: Gaussian, profile: Profile, starts: Fits, effort: Effort
    ) -> None:
        self.estimator, self.frame, self.profile, self.effort = estimator, frame, profile, effort
        self.fits, self.size = starts, starts.scales.shape[1]
        rows = frame.whiten((profile.order[: self.size, None] == torch.arange(len(frame.loc))).to(frame.loc))
        covariance = rows @ rows.T
        # A rough fit can leave a log scale narrower than it is even given all the other latents.
        least = (WIDEST_CHANGE**2 * covariance.diagonal()).clamp(max=0.5 / len(frame.loc))
        self.marginal = Marginal.gaussian(starts.scales[0], covariance + least.diag_embed())
        self.searches, self.explorations, self.peaked = 0, 0, False
        self.family, self.bounds = Family(frame, {}), []

    def step(self, batch: Batch | None = None) -> Estimate:
        try:
            (self._explore if self.peaked else self._search if self.bounds else self._settle)()
            if self.fits.log_density.isfinite().any():
                self.family = Family(self._conditional(), {})
                self.stationary = self.converged and self.searches < MOST_SEARCHES
        except torch.linalg.LinAlgError:  # log p(θ) is too rugged to have a width
            self.converged = True
        noise = torch.nn.functional.pad(self.profile.noise, (self.size, 0))[:, self.profile.places]
        estimate = self.estimator(self.family, Noise(noise, {}))
        self.bounds.append(estimate.elbo)
        return estimate

    @property
    def log_evidence(self) -> float:
        """By Laplace's method in θ. A rare wild draw can spoil the ELBO, but not this."""
        centre = self.marginal.at(torch.zeros(self.size))[1]
        return float(self.fits.log_density.max() + centre) + self.size * math.log(2 * math.pi) / 2

    def snapshot(self) -> dict[str, Any]:
        return {
            "fits": [*self.fits[:3], *self.fits.factors],
            "marginal": list(self.marginal),
            "progress": [self.searches, self.explorations, self.peaked],
            "bounds": list(self.bounds),
        }

    def restore(self, snapshot: dict[str, Any]) -> None:
        scales, log_density, precisions, *factors = snapshot["fits"]
        self.fits = Fits(scales, log_density, precisions, Factors(*factors))
        self.marginal, self.bounds = Marginal(*snapshot["marginal"]), list(snapshot["bounds"])
        self.searches, self.explorations, self.peaked = snapshot["progress"]

    def _settle(self) -> None:
        """The first fit, from the best of the starts, which may be far off."""
        for _ in range(MOST_RESTARTS):
            scales, before, precisions, factors = self.fits
            self.fits = self.profile(scales, precisions, [factors], -math.inf)
            self.fits = self._best()
            if not self.fits.log_density - before.max() > NEAR_PEAK * self.profile.slack:
                break
        self.converged = not (self.size and self.fits.log_density.isfinite())
        leaps = torch.cat([leap * torch.eye(self.size) for leap in LEAPS])
        for _ in range(MOST_LEAPS if self.effort.leaps and not self.converged else 0):
            self.fits = start = self._best()
            self._add(start.scales + leaps)
            if not self.fits.log_density.max() > start.log_density + NEAR_PEAK:
                break
            leaps = self._best().scales - start.scales

    def _search(self) -> None:
        """A quadratic through points around the best so far, and a line search along its Newton step."""
        size, eye = self.size, torch.eye(self.size)
        root, centre = self.marginal.shape[:, :1] * self.marginal.root, self._best()
        pairs = torch.tril_indices(size, size, -1)
        design = RADIUS * torch.cat([eye, -eye, eye[pairs].sum(0) / math.sqrt(2)])
        self.fits = join(centre, self._fit(centre.scales + design @ root.T))
        rises = self.fits.log_density[1:] - centre.log_density
        up, down, both = rises.nan_to_num(0.0, 0.0, -2 * RADIUS**2).tensor_split([size, 2 * size])
        curvature = -(up + down).diag_embed()
        curvature[*pairs] = 2 * (((up - down) / math.sqrt(8) + (up + down) / 4)[pairs].sum(0) - both)
        values, vectors = torch.linalg.eigh(curvature / RADIUS**2)
        axes = vectors / values.clamp(min=WIDEST_CHANGE**-2 if rises.isfinite().all() else 1).sqrt()
        root, slope = root @ axes, (up - down) / (2 * RADIUS) @ axes
        if slope.square().sum() / 2 > NEAR_PEAK:
            step, allowed = root @ slope, (REACH * root.norm(dim=1)).clamp(min=LONGEST_STEP)
            step = step / (step.abs() / allowed).max().clamp(min=1)
            self._add(centre.scales + torch.tensor(STRIDES)[:, None] * step)
        best, self.searches = self._best(), self.searches + 1
        self.marginal = Marginal.gaussian(best.scales[0], root @ root.T)
        scaled = bool((values.log().abs() < 2 * math.log(WIDEST_CHANGE)).all())
        level = bool(best.log_density - centre.log_density < NEAR_PEAK * self.profile.slack)
        self.peaked = (level and scaled) or self.searches == MOST_SEARCHES

    def _explore(self) -> None:
        """Fit more points, and match q(θ) to a smooth surface through all the values of log p(θ)."""
        before, count = self.marginal, self.effort.points
        scattered = WIDENING * _quasi_normal(count, self.size, self.explorations * count)
        noise = torch.cat([REACH * before.root, -REACH * before.root, scattered])
        peak = self.fits.log_density.max()
        self._add(before.at(noise @ before.root.T)[0])
        if (
            self.fits.log_density.max() > peak + 2 * NEAR_PEAK * self.profile.slack
            and self.searches < MOST_SEARCHES
        ):
            sd = before.shape.sum(1, keepdim=True) * before.root  # the search had stopped on a plateau
            self.marginal, self.peaked = Marginal.gaussian(self._best().scales[0], sd @ sd.T), False
            return
        self.marginal, self.explorations = _matched(before, self.fits), self.explorations + 1
        far = torch.tensor([[-2.0], [2.0]]).expand(2, self.size)
        moved = (self.marginal.scores(before.at(far)[0]) - far).abs().max()
        self.converged = bool(moved < STEADY) or self.explorations == MOST_EXPLORATIONS

    def _best(self) -> Fits:
        return take(self.fits, self.fits.log_density.argmax()[None])

    def _add(self, scales: Tensor) -> None:
        self.fits = join(self.fits, self._fit(scales))

    def _fit(self, scales: Tensor) -> Fits:
        """Each starts from the nearest θ that has been fitted, or from an interpolation if that is better."""
        known, unit = self.fits.log_density.isfinite(), self.marginal.shape.sum(1)
        distances = torch.cdist(scales / unit, self.fits.scales / unit).where(known, math.inf)
        nearest = take(self.fits, distances.argmin(1))
        starts = [nearest.factors]
        if known.sum() > 1:
            factors, weights = self._conditional().factors(self.marginal.scores(scales), scales)
            starts.append(
                factors._replace(
                    entries=weights @ factors.entries, core=torch.tensordot(weights, factors.core, 1)
                )
            )
        return self.profile(scales, nearest.precisions, starts, self.fits.log_density.max().item())

    def _conditional(self) -> Conditional:
        marginal, depths = self.marginal, self.fits.log_density.max() - self.fits.log_density
        relevant = depths < IRRELEVANT + self.size
        (scales, _, _, factors), trust = take(self.fits, relevant), (-depths[relevant] / 2).exp()
        means, most = factors.mean / factors.log_sd.mean(0).exp(), self.effort.basis
        shapes, combinations = Interpolation.through(marginal.scores(scales), means, trust, most)
        sizes, own = Interpolation.through(scales / marginal.shape.sum(1), factors.log_sd, trust, most)
        basis = Factors(*(torch.tensordot(combinations, part, 1) for part in factors))
        # Laid out as `transport` reads them.
        basis = basis._replace(
            log_sd=own @ factors.log_sd,
            entries=basis.entries.T.contiguous().T,
            core=basis.core.mT.contiguous().mT,
        )
        levels = self.profile.elimination.levels
        return Conditional(self.frame, self.profile.order, marginal, shapes, sizes, levels, basis)


def _matched(marginal: Marginal, fits: Fits) -> Marginal:
    """By weighting widened draws from ``marginal`` with a surface through the fits.

    The surface is the log of the ratio of their depth below the peak to its own, which tames walls and tails.
    """
    scores, size = marginal.scores(fits.scales), len(marginal.loc)
    near = (scores.abs().amax(1) < 2 * REACH) & fits.log_density.isfinite()
    if not near.any():
        return marginal
    noise, floor = _quasi_normal(SURFACE_DRAWS, size, 0), 1 + size / 2
    drawn = WIDENING * noise @ marginal.root.T
    own = marginal.log_density(torch.cat([scores[near], drawn]))
    at_fits, at_draws = (floor + own.max() - own).tensor_split([int(near.sum())])
    ratios = ((floor + fits.log_density.max() - fits.log_density[near]) / at_fits).log()[:, None]
    surface, combinations = Interpolation.through(scores[near], ratios, torch.ones(len(ratios)), len(ratios))
    fitted = (surface.weights(drawn) @ combinations @ ratios)[:, 0].clamp(ratios.min(), ratios.max())
    points, log_det = marginal.at(drawn)
    weights = (log_det + noise.square().sum(1) / 2 - (at_draws * fitted.exp()).clamp(min=floor - 1)).softmax(
        0
    )
    weights = weights.clamp(max=SURFACE_DRAWS**-0.5)  # no corner of the surface may decide (Ionides 2008)
    return Marginal.matching(points, weights / weights.sum())


def _quasi_normal(count: int, size: int, skipped: int) -> Tensor:
    with CPU:
        points = SobolEngine(size, True, seed=0).fast_forward(skipped).draw(count, dtype=torch.float64)
    return torch.special.ndtri(points + 2.0**-31).to(torch.get_default_device(), torch.get_default_dtype())
