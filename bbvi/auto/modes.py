"""Looking for the posterior's other modes, once a rough fit has found one."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from bbvi.auto.regression import in_conflict, is_plain_regression
from bbvi.auto.scouts import Peaks, climb, dispersed
from bbvi.auto.starts import narrow_enough, on_the_data
from bbvi.auto.symmetry import Symmetry
from bbvi.core.target import Request, Target
from bbvi.families.family import Family, Noise
from bbvi.families.gaussian import Gaussian
from bbvi.objectives.estimator import Estimator
from bbvi.torch_state import generator
from bbvi.updates.natural import Natural


class Wave(NamedTuple):
    """As many scouts in this range as make a step cost so many times what a lone scout's does."""

    fewest: int
    most: int
    dearness: float
    steps: int


FIRST, LATER = Wave(12, 64, 2.0, 30), Wave(32, 384, 4.0, 40)
RUGGED = 0.1  # the share of the first wave that must settle elsewhere, for a second to follow
MOST_WAVES = 4
PARTLY_KNOWN = 1 / 3  # of the scouts; each draws anything from one number to all from the prior
NEGLIGIBLE = 7.0  # nats of ELBO below the best: a thousandth of its mass
WIDER = 3.0  # nats for each dimension, by which a lower peak may make up in width
VALLEY = 0.5  # nats; chains cross a shallower dip freely
BETTER = 1.0  # nats; rough fits of one mode differ by less
FIT_STEPS = 30
FEWEST_FITS, MOST_FITS, FITTING_BUDGET = 3, 24, 3.0  # the budget is in nominal seconds


@dataclass(eq=False)
class Mode:
    frame: Gaussian
    elbo: float
    peak: Peaks  # one
    copies: set[str] = field(default_factory=set)  # the latents in which its symmetric copies differ


@dataclass
class Search:
    """``modes`` are the distinct ones so far, the best first."""

    estimator: Estimator
    scouted: Target  # the same posterior, perhaps on fewer rows
    noise: Noise
    tolerance: float
    effort: float
    seed: int
    modes: list[Mode] = field(default_factory=list)
    found: list[Mode] = field(default_factory=list)  # those that were new, in turn
    complete: bool = True  # whether every peak that may carry mass was fitted

    def __post_init__(self) -> None:
        self.random = generator(self.seed, 5)
        affordable = FITTING_BUDGET / (FIT_STEPS * self.estimator.target.cost(len(self.noise.normal)))
        self.fits = math.ceil(self.effort * min(max(affordable, FEWEST_FITS), MOST_FITS))

    def run(self, frame: Gaussian) -> list[Mode]:
        """The modes that carry mass, given a rough fit to one; none if there is no need to look."""
        if is_plain_regression(self.scouted, frame, self.random) and not in_conflict(self.scouted, frame):
            return []
        for number in range(MOST_WAVES):
            wave, known = LATER if number else FIRST, len(self.found)
            frame = self.modes[0].frame if self.modes else frame
            peaks = climb(self.scouted, self._widened(frame), self._scouts(frame, wave, number), wave.steps)
            self.modes = self.modes or [Mode(frame, -math.inf, peaks.take([0]))]
            elsewhere = self._examine(peaks.take(~peaks.home & peaks.heights.isfinite()))
            rugged = not number and elsewhere >= RUGGED * len(peaks)
            if not (rugged or any(mode in self.found[known:] for mode in self.carrying())):
                break
        return self.carrying()

    def carrying(self) -> list[Mode]:
        return [mode for mode in self.modes if mode.elbo >= self.modes[0].elbo - NEGLIGIBLE]

    def _scouts(self, frame: Gaussian, wave: Wave, number: int) -> Tensor:
        """The first is on the known mode. Others keep part of it, in case it is wrong only in part."""
        target, random, size = self.scouted, self.random, len(frame.loc)
        affordable = target.affordable(wave.dearness * target.cost(1), wave.fewest, wave.most)
        drawn = dispersed(target, count := math.ceil(self.effort * affordable), self.seed, 5, number)
        kept = torch.rand(count, size, generator=random) > size ** -torch.rand(count, 1, generator=random)
        kept &= ~kept.all(1, keepdim=True) & (torch.arange(count) < PARTLY_KNOWN * count)[:, None]
        known = frame.loc + frame.times(0.01 * torch.randn(1, size, generator=random))  # off any saddle
        scouts = [known, frame.loc.where(kept, drawn)]
        if not target.layout.locals:
            placed = on_the_data(target, target.joint.probe, random)
            scouts += [target.layout.pack(trace.start)[None] for trace in placed]
        if not number and in_conflict(target, frame):
            scouts.append(climb(target, self._widened(frame), known, wave.steps, prior=False).points)
        return torch.cat(scouts)

    def _examine(self, peaks: Peaks) -> int:
        """Fit the new peaks that may carry mass, the highest first. Returns how many were new."""
        peaks = peaks.take(peaks.settled | (peaks.heights > self._height - NEGLIGIBLE))
        for mode in self.modes:
            peaks = peaks.take(~self._explains(mode, peaks))
        elsewhere, margin = int(peaks.settled.sum()), NEGLIGIBLE + WIDER * self.scouted.layout.size
        while len(peaks := peaks.take(peaks.heights > self._height - margin)):
            highest = peaks.take([top := int(peaks.heights.argmax())])
            if not self.fits:
                self.complete &= not (highest.settled and highest.heights > self._height - NEGLIGIBLE)
                break
            mode = self._fit(highest.points[0])
            alike = self._explains(replace(mode, peak=highest), peaks)
            alike[top] = True
            if self.modes[0].copies and mode in self.carrying()[1:]:
                self._align(mode, peaks.take(alike & (peaks.heights > highest.heights - BETTER)))
            peaks = peaks.take(~alike)
        return elsewhere

    @property
    def _height(self) -> Tensor:
        return self.modes[0].peak.heights

    def _fit(self, point: Tensor) -> Mode:
        """The mode that a rough fit reaches from here. It joins the list unless that has one as good."""
        self.fits -= 1
        if (first := self.modes[0]).elbo == -math.inf:  # the first q may straddle two modes
            fits = self._fitted(first.frame), self._fitted(self._narrow(first.peak.points[0]))
            first.frame, first.elbo = max(fits, key=lambda fit: fit[1])
        mode = self._mode(point)
        twins = [old for old in self.modes if self._joined(old, mode.peak) or self._is_copy(old, mode)]
        if all(mode.elbo > old.elbo + BETTER for old in twins):
            self.modes = [mode, *(old for old in self.modes if old not in twins)]
            self.modes.sort(key=lambda mode: -mode.elbo)
            self.found += [] if twins else [mode]
        return mode

    def _align(self, mode: Mode, copies: Peaks) -> None:
        """Of a mode's copies, the one nearest the best mode is likeliest to share its labels."""
        nearest = self._mode(copies.points[(copies.points - self.modes[0].frame.loc).norm(dim=1).argmin()])
        if nearest.elbo > mode.elbo - BETTER and self._is_copy(mode, nearest):
            mode.frame, mode.peak = nearest.frame, nearest.peak

    def _mode(self, point: Tensor) -> Mode:
        frame, elbo = self._fitted(self._narrow(point))
        return Mode(frame, elbo, climb(self.scouted, self._widened(frame), frame.loc[None], FIRST.steps))

    def _narrow(self, point: Tensor) -> Gaussian:
        start = Gaussian.diagonal(point, torch.ones_like(point), self.modes[0].frame.structure)
        return narrow_enough(self.estimator.target, Family(start, {}), self.random)[1].frame

    def _fitted(self, frame: Gaussian) -> tuple[Gaussian, float]:
        return fitted(self.estimator, frame, self.noise, self.tolerance)

    def _explains(self, mode: Mode, peaks: Peaks) -> Tensor:
        """Which peaks are this mode or a copy. One that is higher than its summit may be a better one."""
        if not len(peaks):
            return torch.zeros(0, dtype=torch.bool)
        lower = (peaks.heights < mode.peak.heights + BETTER) | ~mode.peak.settled
        joined = self._joined(mode, peaks)
        return lower & (
            joined if joined.all() else joined | self._copies(mode, mode.peak.points, peaks.points, ~joined)
        )

    def _joined(self, mode: Mode, peaks: Peaks) -> Tensor:
        """Which peaks no valley parts from the mode."""
        shares = torch.tensor([0.1, 0.3, 0.5, 0.7, 0.9])[:, None, None]
        points = mode.peak.points.lerp(peaks.points, shares).flatten(0, 1)
        found = self.scouted(points, {}, Request(isolate=True))
        floor = (found.prior + found.likelihood).view(len(shares), -1).amin(0)
        return floor > peaks.heights.minimum(mode.peak.heights) - VALLEY

    def _is_copy(self, mode: Mode, other: Mode) -> bool:
        """Summits compare exactly, but in many dimensions they lie far off, and the means must do."""
        pairs = (mode.peak.points, other.peak.points), (mode.frame.loc[None], other.frame.loc[None])
        return any(self._copies(mode, *pair) for pair in pairs)

    def _copies(self, mode: Mode, own: Tensor, others: Tensor, apart: Tensor | bool = True) -> Tensor:
        copies, moved = Symmetry(self.scouted, self._widened(mode.frame), own, self.random).copies(others)
        mode.copies.update(self.scouted.layout.names(moved[copies & apart].any(0)))
        return copies

    def _widened(self, frame: Gaussian) -> Gaussian:
        return frame.narrowed(math.sqrt(len(self.estimator.target.data) / len(self.scouted.data)))


def fitted(estimator: Estimator, frame: Gaussian, noise: Noise, tolerance: float) -> tuple[Gaussian, float]:
    """The Gaussian that natural steps reach from this one, and its ELBO."""
    update = Natural(estimator, Family(frame, {}), noise, tolerance)
    with suppress(FloatingPointError):
        for _ in range(FIT_STEPS):
            update.step()
            if update.converged:
                break
        return update.family.frame, update.bounds[-1]
    return frame, -math.inf
