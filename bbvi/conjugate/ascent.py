"""Sweeps with momentum, kept only when they raise the bound."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor

from bbvi.conjugate.engine import Engine, Rows, Sweep
from bbvi.errors import InputError

TOLERANCE = 1e-3  # nats
WINDOW = 5


@dataclass
class Ascent:
    """Plain sweeps crawl where components overlap. Nesterov's momentum takes about the root of their number.

    ``slack`` is a gain per sweep, in nats, too small to be worth a pass over the data.
    """

    proposal: Tensor  # where the next sweep is taken
    slack: float = TOLERANCE
    best: Sweep | None = None
    streak: int = 0
    gains: list[float] = field(default_factory=list)
    finished: bool = False

    def advance(self, engine: Engine, rows: Rows) -> bool:
        """Take one sweep; say whether it raised the bound."""
        sweep, last = engine.sweep(self.proposal, rows), self.best
        if last is None and not math.isfinite(sweep.bound):
            raise InputError("The expected log joint is not finite at the start; check the data and priors.")
        if last is not None and not sweep.bound > last.bound:
            self.finished = self.proposal.equal(last.target)  # not even the exact update gains anything
            self.proposal, self.streak = last.target, 0
            return False
        self.best, self.proposal = sweep, sweep.target
        if last is not None:
            self.gains = [*self.gains[1 - WINDOW :], sweep.bound - last.bound]
            if sweep.gain > self.gains[-1] / 20:  # a fast descent would only overshoot
                self.streak += 1
                self.proposal = last.target.lerp(sweep.target, 1 + self.streak / (self.streak + 3))
        crawling = len(self.gains) == WINDOW and sum(self.gains) < WINDOW * self.slack
        self.finished = crawling or sweep.gain < TOLERANCE
        return True

    def run(self, engine: Engine, rows: Rows, sweeps: int) -> Sweep:
        """The best sweep after at most so many more."""
        for _ in range(sweeps):
            if not self.finished:
                self.advance(engine, rows)
        assert self.best is not None
        return self.best

    def snapshot(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def restore(cls, snapshot: dict[str, Any]) -> Ascent:
        return cls(**snapshot | {"best": snapshot["best"] and Sweep(**snapshot["best"])})
