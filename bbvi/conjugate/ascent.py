"""Sweeps with momentum, kept only when they raise the bound."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from bbvi.conjugate.engine import Engine, Rows, Sweep
from bbvi.errors import InputError
from bbvi.updates.stopping import WINDOW, resolvable, stalled

TOLERANCE = 1e-3  # nats


@dataclass
class Ascent:
    """Plain sweeps crawl where components overlap. Nesterov's momentum takes about the root of their number.

    It ends when the exact update would gain under ``tolerance`` nats, or sweeps keep gaining under ``slack``.
    """

    proposal: Tensor  # where the next sweep is taken
    slack: float = TOLERANCE
    tolerance: float = TOLERANCE
    best: Sweep | None = None
    sweeps: int = 0
    streak: int = 0
    bounds: list[float] = field(default_factory=list)
    finished: bool = False

    def advance(self, engine: Engine, rows: Rows) -> bool:
        """Take one sweep; say whether it raised the bound."""
        sweep, last = engine.sweep(self.proposal, rows), self.best
        self.sweeps += 1
        if last is None and not math.isfinite(sweep.bound):
            raise InputError("The expected log joint is not finite at the start; check the data and priors.")
        if last is not None and not sweep.bound > last.bound:
            self.finished = self.proposal.equal(last.target)  # not even the exact update gains anything
            self.proposal, self.streak = last.target, 0
            return False
        self.best, self.proposal = sweep, sweep.target
        self.bounds = [*self.bounds[-WINDOW:], sweep.bound]
        if last is not None and sweep.gain > (sweep.bound - last.bound) / 20:  # else it would overshoot
            self.streak += 1
            self.proposal = last.target.lerp(sweep.target, 1 + self.streak / (self.streak + 3))
        arrived = sweep.gain < resolvable(self.tolerance, sweep.bound)
        self.finished = arrived or stalled(self.bounds, self.slack / 2)
        return True

    def run(self, engine: Engine, rows: Rows, sweeps: int) -> Sweep:
        """The best sweep after at most so many more."""
        for _ in range(sweeps):
            if not self.finished:
                self.advance(engine, rows)
        assert self.best is not None
        return self.best

    def snapshot(self) -> dict[str, Any]:
        return vars(self) | {"best": self.best and vars(self.best)}

    @classmethod
    def restore(cls, snapshot: dict[str, Any], device: torch.device) -> Ascent:
        def moved(fields: dict[str, Any]) -> dict[str, Any]:
            return {name: x.to(device) if torch.is_tensor(x) else x for name, x in fields.items()}

        ascent = cls(**moved(snapshot))
        ascent.best = snapshot["best"] and Sweep(**moved(snapshot["best"]))
        return ascent
