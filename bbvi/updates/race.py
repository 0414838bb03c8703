"""Several starts, fitted roughly side by side."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from bbvi.data.dataset import Batch
from bbvi.families.family import Family, Noise
from bbvi.families.gaussian import Gaussian
from bbvi.objectives.estimator import Estimate, Estimator
from bbvi.updates.base import FamilyUpdate
from bbvi.updates.natural import Natural


class Race(FamilyUpdate):
    """A step is a natural step for each start that still gains. ``family`` is the one in the lead."""

    def __init__(self, estimator: Estimator, starts: list[Family], noise: Noise, tolerance: float) -> None:
        self.estimator, self.noise, self.family, self.bounds = estimator, noise, starts[0], []
        self.runner = lambda family: Natural(estimator, family, noise, tolerance)
        self.runners = [self.runner(family) for family in starts]

    def step(self, batch: Batch | None = None) -> Estimate:
        estimates = {}
        for runner in self.runners:
            with suppress(FloatingPointError):
                estimates[runner] = runner.step()
        if not estimates:
            raise FloatingPointError
        self.runners = list(estimates)
        leader = max(self.runners, key=lambda runner: runner.bounds[-1])
        self.family, self.bounds, self.rate = leader.family, leader.bounds, leader.rate
        self.converged = all(runner.converged for runner in self.runners)
        return estimates[leader]

    def snapshot(self) -> dict[str, Any]:
        return {"runners": [(r.family.frame.tensors(), r.family.logits, r.snapshot()) for r in self.runners]}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.runners = []
        for frame, logits, state in snapshot["runners"]:
            self.runners.append(self.runner(Family(Gaussian.from_tensors(frame), logits)))
            self.runners[-1].restore(state)
