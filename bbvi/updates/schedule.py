"""The step size, and when to stop."""

from __future__ import annotations

import math
from dataclasses import dataclass

WARM_UP = 30  # steps
OPEN_RATE = 0.5  # of the peak, while no end is in sight
LONG_RUN = 2000  # steps; a longer run peaks lower
PATIENCE, PATIENT_SHARE = 4, 0.2  # checks, and share of the steps so far, that may pass without a gain
DESCENT_SHARE = 0.25  # of the steps before it
CUT, WORTH_A_CUT = 3.0, 25  # a stall cuts the step size, if the last cut gained so many tolerances
MOST_STEPS = 100_000


@dataclass
class Schedule:
    """A short rise, then a straight fall to zero: at the ``horizon``, or soon after the bound levels off."""

    horizon: int | None
    shortest: int = 100  # steps in that descent
    best: float = -math.inf  # of the watched bound, in nats a row
    record: float = -math.inf  # its value when it last made a clear gain, which was at the step ``gained``
    gained: int = 0
    plateau: float = -math.inf  # the record when it last stalled, which was at the step ``cut``
    cut: int = 0
    turned: int | None = None  # the step at which the last descent began
    levelled: bool = False
    caution: float = 1.0  # lowered when the bound stalls, or the fit breaks down
    gentle: bool = True  # as networks need: with no horizon, rise to only a share of the peak

    @property
    def end(self) -> float:
        return min(self.horizon or math.inf, self.settled)

    @property
    def settled(self) -> float:
        """The step at which the last descent would end, were there no horizon."""
        return (
            math.inf
            if self.turned is None
            else self.turned + max(self.shortest, int(DESCENT_SHARE * self.turned))
        )

    def rate(self, step: int) -> float:
        """The share of the peak step size."""
        if step >= self.end:
            return 0.0
        if self.turned is not None and step > self.turned:
            return self.rate(self.turned) * (self.end - step) / (self.end - self.turned)
        if self.horizon is None:
            return self.caution * (OPEN_RATE * min(1.0, (step + 1) / WARM_UP) if self.gentle else 1.0)
        warm_up, peak = (
            min(WARM_UP, self.horizon // 5),
            max(OPEN_RATE, min(1.0, LONG_RUN / self.horizon) ** 0.5),
        )
        return (
            self.caution
            * peak
            * min((step + 1) / (warm_up + 1), (self.horizon - step) / (self.horizon - warm_up))
        )

    def observe(self, step: int, bound: float, tolerance: float, patience: float) -> bool:
        """Take in the watched bound, and say whether it is the best so far. ``patience`` is in steps."""
        is_best, self.best = bound > self.best, max(self.best, bound)
        tolerance *= max(1.0, step / LONG_RUN)  # a crawl is not worth ever more steps
        if bound > self.record + tolerance:
            self.record, self.gained = bound, step
        if self.turned is not None or step >= self.end:
            return is_best
        if step - self.gained >= max(patience, PATIENT_SHARE * step):
            self.levelled = self.record < self.plateau + WORTH_A_CUT * tolerance
            self.plateau, self.gained, self.cut = self.record, step, step
            self.caution /= 1 if self.levelled else CUT
        if self.levelled or (step >= MOST_STEPS and self.horizon is None):
            self.turned = step
        return is_best
