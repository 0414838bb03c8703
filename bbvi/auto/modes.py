"""Looking for the posterior's other modes, once a rough fit has found one."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from bbvi.auto.regression import in_conflict, is_plain_regression
from bbvi.auto.scouts import Peaks, climb, dispersed, group_scales, likeliest, ordinary, partly
from bbvi.auto.starts import narrow_enough, on_the_data
from bbvi.auto.symmetry import Symmetry
from bbvi.core.target import Request, Target
from bbvi.families.family import Family, Noise
from bbvi.families.gaussian import Gaussian
from bbvi.objectives.estimator import Estimator, log_ratios
from bbvi.torch_state import generator
from bbvi.updates.natural import Natural


class Wave(NamedTuple):
    """As many scouts in this range as the time of so many lone evaluations affords."""

    fewest: int
    most: int
    evaluations: float


FIRST, LATER = Wave(16, 128, 1.0), Wave(32, 384, 4.0)
FEW = Wave(4, 4, 1.0)  # for a regression, whose only other mode would be by its prior or by its data
MOST_WAVES, STEP_BUDGET = 4, 0.003  # the budget is in nominal seconds
RUGGED = 0.1  # the share of the first wave that must settle elsewhere, for a second to follow
PARTLY_KNOWN = 2  # one in so many scouts takes only a few numbers from the prior
SCREENED, SPARE = 1 / 4, 8  # this share of the scouts are the highest of so many further draws for each
STEPS, LEGS = 30, 3  # of a climb or a fit; a wave climbs on while one that may matter has not settled
NEGLIGIBLE = 7.0  # nats below the best: a thousandth of its mass
WIDER = 3.0  # nats for each dimension, by which a lower peak may make up in width
VALLEY = 0.5  # nats; chains cross a shallower dip freely
BETTER = 1.0  # nats; rough fits of one mode differ by less
FEWEST_FITS, MOST_FITS, FITTING_BUDGET = 3, 24, 3.0  # the budget is in nominal seconds


@dataclass(eq=False)
class Mode:
    frame: Gaussian
    elbo: float  # −∞ for the first, until there is another to compare it with
    peak: Peaks  # one
    copies: set[str] = field(default_factory=set)  # the latents in which its symmetric copies differ


@dataclass
class Search:
    """Waves of scouts find peaks, and a rough fit at each new one tells whether it carries mass."""

    estimator: Estimator
    scouted: Target  # the same posterior, perhaps on fewer rows
    noise: Noise
    tolerance: float
    effort: float
    seed: int
    modes: list[Mode] = field(default_factory=list)  # distinct, and the best first
    found: list[Mode] = field(default_factory=list)  # those that were new, in turn
    complete: bool = True  # whether every peak that may carry mass was fitted
    held: Tensor = field(init=False)  # which coordinates the scouts leave alone
    scales: Tensor = field(init=False)  # a point that has their values

    def __post_init__(self) -> None:
        self.random = generator(self.seed, 5)
        affordable = FITTING_BUDGET / (STEPS * self.estimator.target.cost(len(self.noise.normal)))
        self.fits = math.ceil(max(1, self.effort) * min(max(affordable, FEWEST_FITS), MOST_FITS))

    def run(self, frame: Gaussian) -> list[Mode]:
        """The modes that carry mass, given a rough fit to one; none if there is no need to look."""
        plain = is_plain_regression(self.scouted, frame, self.random)
        if plain and not in_conflict(self.scouted, frame):
            return []
        self.held, self.scales = group_scales(self.scouted, frame, self.random), frame.loc
        for number in range(1 if plain else MOST_WAVES):
            frame, known = self.modes[0].frame if self.modes else frame, len(self.found)
            scouts = self._scouts(frame, FEW if plain else LATER if number else FIRST, number)
            peaks = self._new_peaks(frame, scouts)
            if not number and self._below_its_peak(self.modes[0]):
                self._refit_first()
            self._fit_each(peaks)
            rugged = not number and peaks.settled.sum() >= RUGGED * len(scouts)
            if not (rugged or any(mode in self.found[known:] for mode in self._carrying())):
                break
        return self._carrying()

    def _carrying(self) -> list[Mode]:
        return [mode for mode in self.modes if mode.elbo >= self.modes[0].elbo - NEGLIGIBLE]

    def _scouts(self, frame: Gaussian, wave: Wave, number: int) -> Tensor:
        """The first is on the known mode. Others keep part of it, in case it is wrong only in part."""
        target, random, size = self.scouted, self.random, len(frame.loc)
        fewest = wave.fewest * (2 if target.layout.blocks() else 1)  # such a fit takes far longer anyway
        affordable = target.affordable(min(wave.evaluations * target.cost(1), STEP_BUDGET), fewest, wave.most)
        count = math.ceil(max(1, self.effort) * affordable)
        drawn = dispersed(target, (1 + SPARE) * count, self.seed, 5, number)
        if (free := ordinary(target.layout) & ~self.held).any():
            drawn[::PARTLY_KNOWN] = partly(drawn[::PARTLY_KNOWN], frame.loc, free, random)
        drawn, screened = self.scales.where(self.held, drawn), math.ceil(SCREENED * count)
        known = frame.loc + frame.times(0.01 * torch.randn(1, size, generator=random))  # off any saddle
        scouts = [
            known,
            drawn[screened:count],
            likeliest(target, self._widened(frame), drawn[count:], screened),
        ]
        if not target.layout.locals:
            placed = on_the_data(target, target.joint.probe, random)
            scouts += [target.layout.pack(trace.start)[None] for trace in placed]
        if not number and in_conflict(target, frame):
            scouts.append(self._climb(frame, known, STEPS, prior=False).points)
        return torch.cat(scouts)

    def _climb(self, frame: Gaussian, points: Tensor, steps: int, prior: bool = True) -> Peaks:
        """With a hierarchy's scales held where the first fit has them, so that all peaks compare."""
        points = self.scales.where(self.held, points)
        return climb(self.scouted, self._widened(frame), points, steps, self.held, prior=prior)

    def _new_peaks(self, frame: Gaussian, scouts: Tensor) -> Peaks:
        """Where the scouts get to, but for known modes. One still climbing may only be on a long ridge."""
        for _ in range(LEGS):
            peaks = self._climb(frame, scouts, STEPS)
            self.modes = self.modes or [Mode(frame, -math.inf, peaks.take([0]))]
            if self.modes[0].elbo == -math.inf:
                self.modes[0].peak = peaks.take([0])
            scouts, high = peaks.points, peaks.heights > self.modes[0].peak.heights - NEGLIGIBLE
            peaks = peaks.take(~peaks.home & (peaks.settled | high))
            for mode in self.modes:
                peaks = peaks.take(~self._explains(mode, peaks))
            if peaks.settled.all():
                break
        return peaks

    def _fit_each(self, peaks: Peaks) -> None:
        """Those that may carry mass, the highest first."""
        margin = NEGLIGIBLE + WIDER * self.scouted.layout.size
        while True:
            lead = peaks.heights - self.modes[0].peak.heights
            if not len(peaks := peaks.take(lead > torch.where(peaks.settled, -margin, NEGLIGIBLE))):
                return
            highest = peaks.take([top := int(peaks.heights.argmax())])
            if not self.fits:
                self.complete &= not (highest.settled and lead.max() > -NEGLIGIBLE)
                return
            mode = self._add(highest.points[0])
            alike = self._explains(replace(mode, peak=highest), peaks)
            alike[top] = True
            if self.modes[0].copies and mode in self._carrying()[1:]:
                self._align(mode, peaks.take(alike & (peaks.heights > highest.heights - BETTER)))
            peaks = peaks.take(~alike)

    def _add(self, point: Tensor) -> Mode:
        """The mode that a rough fit reaches from here. It joins the list unless that has one as good."""
        self.fits -= 1
        self._refit_first()
        mode = self._mode(self._start(point))
        twins = [old for old in self.modes if not self._distinct(old, mode)]
        if all(mode.elbo > old.elbo + BETTER for old in twins):
            self.modes = [mode, *(old for old in self.modes if old not in twins)]
            self.modes.sort(key=lambda mode: -mode.elbo)
            self.found += [mode] if all(mode.elbo > old.elbo + NEGLIGIBLE for old in twins) else []
        return mode

    def _refit_first(self) -> None:
        """Its q may straddle two modes, sit on a saddle, or be unfinished."""
        if (first := self.modes[0]).elbo == -math.inf:
            refits = self._mode(first.frame), self._mode(self._narrow(first.peak.points[0]))
            self.modes[0] = replace(max(refits, key=lambda mode: mode.elbo), copies=first.copies)

    def _below_its_peak(self, mode: Mode) -> bool:
        """Whether q's mean is lower than even a skewed posterior explains."""
        found = self.scouted(mode.frame.loc[None], {}, Request(isolate=True))
        return bool(mode.peak.heights - found.prior - found.likelihood > NEGLIGIBLE + len(mode.frame.loc))

    def _align(self, mode: Mode, copies: Peaks) -> None:
        """Of a mode's copies, the one nearest the best mode is likeliest to share its labels."""
        distances = (copies.points - self.modes[0].frame.loc).norm(dim=1)
        nearest = self._mode(self._start(copies.points[distances.argmin()]))
        if nearest.elbo > mode.elbo - BETTER and self._copies(mode, nearest.peak):
            mode.frame, mode.peak = nearest.frame, nearest.peak

    def _mode(self, start: Gaussian) -> Mode:
        frame, elbo = fitted(self.estimator, start, self.noise, self.tolerance)
        return Mode(frame, elbo, self._climb(frame, frame.loc[None], LEGS * STEPS))

    def _start(self, peak: Tensor) -> Gaussian:
        """The best mode's q moved to this peak, if that does better than a narrow one."""
        best = self.modes[0]
        moved = replace(best.frame, loc=best.frame.loc + peak - best.peak.points[0])
        starts = self._narrow(peak), moved
        elbos = [log_ratios(self.estimator.target, Family(q, {}), self.noise, Request()).elbo for q in starts]
        return starts[bool(elbos[1] > elbos[0])]

    def _narrow(self, point: Tensor) -> Gaussian:
        start = Gaussian.diagonal(point, torch.ones_like(point), self.modes[0].frame.structure)
        return narrow_enough(self.estimator.target, Family(start, {}), self.random)[1].frame

    def _distinct(self, old: Mode, new: Mode) -> bool:
        """Only two summits show two modes: fits at two places on one ridge are rivals for the same."""
        summits = old.peak.settled and new.peak.settled
        return bool(summits and not self._joined(old, new.peak) and not self._copies(old, new.peak))

    def _explains(self, mode: Mode, peaks: Peaks) -> Tensor:
        """Which peaks are this mode or a copy. One that is higher than its summit may be a better one."""
        if not len(peaks):
            return torch.zeros(0, dtype=torch.bool)
        lower = (peaks.heights < mode.peak.heights + BETTER) | ~mode.peak.settled
        joined = self._joined(mode, peaks)
        return lower & (joined if joined.all() else joined | self._copies(mode, peaks, ~joined))

    def _joined(self, mode: Mode, peaks: Peaks) -> Tensor:
        """Which peaks no valley parts from the mode."""
        shares = torch.linspace(0.1, 0.9, 5)[:, None, None]
        points = mode.peak.points.lerp(peaks.points, shares).flatten(0, 1)
        found = self.scouted(points, {}, Request(isolate=True))
        floor = (found.prior + found.likelihood).view(len(shares), -1).amin(0)
        return floor > peaks.heights.minimum(mode.peak.heights) - VALLEY

    def _copies(self, mode: Mode, peaks: Peaks, apart: Tensor | bool = True) -> Tensor:
        """Which peaks are copies of the mode. It notes what differs in those that are summits ``apart``."""
        symmetry = Symmetry(self.scouted, self._widened(mode.frame), mode.peak.points, self.random)
        copies, swapped = symmetry.copies(peaks.points)
        certain = copies & apart & peaks.settled & mode.peak.settled
        mode.copies.update(self.scouted.layout.names(swapped[certain].any(0)))
        return copies

    def _widened(self, frame: Gaussian) -> Gaussian:
        """To suit the rows that the scouts see."""
        return frame.narrowed(math.sqrt(len(self.estimator.target.data) / len(self.scouted.data)))


def fitted(estimator: Estimator, frame: Gaussian, noise: Noise, tolerance: float) -> tuple[Gaussian, float]:
    """The Gaussian that natural steps reach from this one, and its ELBO."""
    update = Natural(estimator, Family(frame, {}), noise, tolerance)
    with suppress(FloatingPointError):
        for _ in range(STEPS):
            update.step()
            if update.converged:
                break
        return update.family.frame, update.bounds[-1]
    return frame, -math.inf
