"""CAVI, EM and SVI: updates of the natural parameters of a conjugate model's factors."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from bbvi import distributed
from bbvi.conjugate.ascent import TOLERANCE, Ascent
from bbvi.conjugate.engine import Engine, Rows, Sweep
from bbvi.conjugate.passes import Pass, sample_size
from bbvi.data.dataset import Batch, Dataset
from bbvi.settings import Settings
from bbvi.updates.base import Curves, Update

MOST_EPOCHS = 2000
FORGETTING = 3  # without exact passes, the factors average the latest third of the rows seen


class Coordinate(Update):
    """``cavi`` and ``em``: a step is one pass over the rows. ``weight`` scales up a sample of them."""

    def __init__(
        self, engine: Engine, data: Dataset, settings: Settings, natural: Tensor, weight: float
    ) -> None:
        self.engine, self.data, self.settings = engine, data, settings
        self.rows = Rows(Pass(engine, data), weight, sharded=True)
        slack, tolerance = (len(data) * each for each in (engine.statement.slack, engine.statement.tolerance))
        self.ascent = Ascent(natural, max(TOLERANCE, slack), max(TOLERANCE, tolerance))

    @property
    def converged(self) -> bool:  # type: ignore[override]
        return self.ascent.finished and self.finished

    @property
    def finished(self) -> bool:
        settings = self.settings
        limit = settings.max_epochs or (math.inf if settings.max_steps else MOST_EPOCHS)
        return self._epochs >= limit or (self.ascent.finished and settings.early_stopping is not False)

    @property
    def natural(self) -> Tensor:
        return self.ascent.proposal if self.ascent.best is None else self.ascent.best.natural

    def step(self, batch: Batch | None = None) -> Curves:
        self.ascent.advance(self.engine, self.rows)
        return self._curves(self._best())

    def final(self) -> Sweep:
        return self._best()

    def snapshot(self) -> dict[str, Any]:
        return {"ascent": self.ascent.snapshot()}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.ascent = Ascent.restore(snapshot["ascent"], self.data.device)

    @property
    def _epochs(self) -> float:
        return self.ascent.sweeps

    def _best(self) -> Sweep:
        return self.ascent.best or self.engine.sweep(self.ascent.proposal, self.rows)

    def _curves(self, sweep: Sweep) -> Curves:
        if self.engine.point:
            return {"elbo": sweep.bound, "log_likelihood": sweep.rows_term, "log_prior": sweep.prior_term}
        return {"elbo": sweep.bound, "elbo_rows": sweep.rows_term, "kl_globals": -sweep.prior_term}


class StochasticCoordinate(Coordinate):
    """``svi``: natural-gradient steps on minibatches.

    An epoch sees each row once, so the mean of its targets has almost none of their noise. One exact pass
    checks that mean; if it is no gain, the epoch is undone and the steps shrink. The limit is CAVI's.
    """

    def __init__(
        self, engine: Engine, data: Dataset, settings: Settings, natural: Tensor, weight: float
    ) -> None:
        super().__init__(engine, data, settings, natural, weight)
        self.size = self.batch_size(len(data), settings)
        self.running, self.sum, self.seen, self.steps = natural, torch.zeros_like(natural), 0, 0
        self.memory = float(min(sample_size(engine), len(data) / 4))  # rows that λ averages over

    @staticmethod
    def batch_size(rows: int, settings: Settings) -> int:
        return min(rows, settings.batch_size or max(256, min(rows // 16, 8192)))

    @property
    def finished(self) -> bool:
        return super().finished and (not self.seen or self.rows.weight != 1)

    @property
    def natural(self) -> Tensor:
        return self.running if self.seen else super().natural

    def step(self, batch: Batch | None = None) -> Curves:
        rows, exact = round(self.rows.weight * len(self.data)), self.rows.weight == 1
        if exact and self.ascent.best is None:
            self.ascent.advance(self.engine, self.rows)
            self.running = self._best().target
        if batch is None:
            batch, weight = self.data.minibatch(self.steps, self.size, self.settings.seed)
        else:
            weight = rows / float(distributed.total(torch.tensor(float(batch.size)))[0])
        size, chunks = round(rows / weight), self.engine.chunks(batch, self.engine.chunk_rows())
        sweep = self.engine.sweep(self.running, Rows(chunks, weight, sharded=True))
        self.rate = min(1.0, size / max(self.memory, 0 if exact else self.seen / FORGETTING))
        self.running = self.running.lerp(sweep.target, self.rate)
        self.sum, self.seen, self.steps = (
            self.sum.add(sweep.target, alpha=size),
            self.seen + size,
            self.steps + 1,
        )
        return self._curves(self._check_epoch() if exact and self.seen >= rows else sweep)

    def final(self) -> Sweep:
        if not self.seen:
            return self._best()
        sweeps = self.engine.sweep(self.running, self.rows), self.ascent.best
        return max(filter(None, sweeps), key=lambda sweep: sweep.bound)

    def snapshot(self) -> dict[str, Any]:
        names = "running", "sum", "seen", "memory", "steps"
        return super().snapshot() | {name: getattr(self, name) for name in names}

    def restore(self, snapshot: dict[str, Any]) -> None:
        super().restore(snapshot)
        vars(self).update({name: value for name, value in snapshot.items() if name != "ascent"})

    @property
    def _epochs(self) -> float:
        return max(self.ascent.sweeps - 1, self.seen / (self.rows.weight * len(self.data)) // 1)

    def _check_epoch(self) -> Sweep:
        self.ascent.proposal = self.sum / self.seen
        if not self.ascent.advance(self.engine, self.rows):
            self.ascent.finished |= self.memory > 16 * len(self.data)  # such epochs are CAVI sweeps
            self.memory = min(4 * self.memory, 1e3 * len(self.data))
        self.running, self.sum, self.seen = self._best().target, torch.zeros_like(self.sum), 0
        return self._best()
