"""The time of one step of a fit, without what comes before and after the steps."""

import time

from pytorch_lightning.loggers.logger import DummyLogger


class StepClock(DummyLogger):
    """A logger that notes when each step's curves arrive."""

    def __init__(self) -> None:
        super().__init__()
        self.times: dict[int, float] = {}

    def log_metrics(self, metrics: dict, step: int) -> None:
        self.times.setdefault(step, time.perf_counter())

    def seconds_a_step(self, steps: int) -> float:
        """Of a fit of so many steps; the last is left out, as it waits for the diagnostics."""
        first, last = min(self.times), max(step for step in self.times if step < steps - 1)
        return (self.times[last] - self.times[first]) / (last - first)
