"""A data set's features, chunk by chunk, and a start for the global factors from ever larger samples."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bbvi import distributed
from bbvi.conjugate import search
from bbvi.conjugate.ascent import Ascent
from bbvi.conjugate.engine import Engine, Rows
from bbvi.conjugate.restarts import improved, optima, race
from bbvi.conjugate.statement import Labels
from bbvi.core.latent import Values
from bbvi.core.model import Model
from bbvi.data.dataset import Batch, Dataset
from bbvi.torch_state import derived_seed, generator

KEPT_CELLS = 2**22  # more features than this are computed afresh in each pass
READ_ROWS = 2**15
SAMPLE_ROWS, SAMPLE_CELLS = 2000, 2**23
SEARCH_CELLS = (2**20, 3 * 2**20)  # of the samples on which components are split
GROWTH, LARGEST_STAGE = 6, 2**19
MOST_OUTLYING = 50
STAGE_SWEEPS, STAGE_TOLERANCE = 50, 0.1
WARMING_STEPS, WARMING_ROWS, FIRST_ROWS = 16, (512, 2048), 8192


class Pass:
    """This process's share of the rows; it can be gone through again and again."""

    def __init__(self, engine: Engine, data: Dataset, *, sharded: bool = True) -> None:
        self.engine, self.data, self.sharded = engine, data, sharded
        self.kept: list[Any] | None = None
        limit = KEPT_CELLS * (1 if data.device.type == "cpu" else 32)
        if engine.shape[1] * len(data) <= limit:
            self.kept = list(self)

    def __iter__(self) -> Iterator[Any]:
        if self.kept is not None:
            return iter(self.kept)
        size = self.engine.chunk_rows()
        batches = self.data.chunks(
            size * max(1, READ_ROWS // max(size, self.engine.shape[1])), sharded=self.sharded
        )
        return (features for batch in batches for features in self.engine.chunks(batch, size))

    def rows(self) -> Rows:
        return Rows(self, sharded=self.sharded)


def sample_size(engine: Engine) -> int:
    """Enough rows to give each component a fair idea of its parameters."""
    components, width = engine.shape
    wanted = components * max(200, int(6 * math.sqrt(2 * len(engine.prior) / components)))
    return max(SAMPLE_ROWS, min(wanted, SAMPLE_CELLS // (components + width)))


def start(engine: Engine, model: Model, data: Dataset, seed: int) -> Tensor:
    """The best of the model's starts, settled on samples so that few passes over all rows remain."""

    outlying = _outlying(engine, data, seed)

    def sample(size: int) -> np.ndarray:
        rows = data.random_rows(size, seed, size)
        return np.union1d(rows, outlying) if len(outlying) else rows

    def scaled(natural: Tensor, factor: float) -> Tensor:
        return engine.prior.lerp(natural, factor)

    if not isinstance(engine.statement.local, Labels):
        return _warmed(engine, model, data, seed)
    size, (components, width) = min(len(data), sample_size(engine)), engine.shape
    starts = _first_starts(engine, model, data.batch(sample(size)), generator(seed))
    for cells in SEARCH_CELLS if components > 1 else ():
        # More rows settle a close race, and may support a component that fewer left nearly empty.
        grown = min(len(data), max(size, min(GROWTH * size, cells // (components + width))))
        if grown == size and len(starts) == 1:
            break
        features = engine.features(data.batch(sample(grown)))
        leaders = race(engine, features, (scaled(natural, grown / size) for natural in starts))
        best = (improved(engine, features, leaders, merges=0) if grown > size else leaders)[0]
        starts, size = [best.target], grown
        sizes = Labels().memberships(engine.coefficients(best.target), features).sum(1)
        if sizes.min() > sample_size(engine) / components / 2:
            break
    natural = starts[0]
    while (grown := GROWTH * size) <= min(LARGEST_STAGE, len(data) // 3):
        rows = Pass(engine, data.subset(sample(grown)), sharded=False).rows()
        ascent = Ascent(scaled(natural, GROWTH), engine.statement.slack * grown, STAGE_TOLERANCE)
        sweep = ascent.run(engine, rows, STAGE_SWEEPS)
        search.report(sweep.bound, grown)
        natural, size = sweep.target, grown
    natural = scaled(natural, len(data) / size)
    return distributed.total(natural * (distributed.rank() == 0))[0]  # machines may round differently


def _outlying(engine: Engine, data: Dataset, seed: int) -> np.ndarray:
    """Some of the rows that are rare, and yet would wreck the component that they had to join."""
    if (marks := engine.statement.outlying) is None:
        return np.empty(0, np.int64)
    batches = data.chunks(max(1, KEPT_CELLS // engine.shape[1]), sharded=False)
    rows = np.flatnonzero(torch.cat([marks(batch) for batch in batches]).cpu())
    return np.random.default_rng(derived_seed(seed)).permutation(rows)[:MOST_OUTLYING]


def _warmed(engine: Engine, model: Model, data: Dataset, seed: int) -> Tensor:
    """Stochastic EM. A sparse Dirichlet's E[log] ties each rare word to its first topic; a mode does not."""
    size = min(max(len(data) // 4, WARMING_ROWS[0]), WARMING_ROWS[1], len(data))
    statement = replace(engine.statement, features=engine.statement.warming or engine.statement.features)
    first, em = data.batch(data.random_rows(FIRST_ROWS, seed)), Engine(statement, point=True)
    natural = _updated(
        em, next(model.starts(first, generator(seed)), {}), data.batch(data.random_rows(size, seed))
    )
    natural = engine.prior.lerp(natural, len(data) / size)
    natural = distributed.total(natural * (distributed.rank() == 0))[0]
    for step in range(max(WARMING_STEPS, data.steps_per_epoch(size))):
        batch, weight = data.minibatch(step, size, seed)
        rows = Rows(em.chunks(batch, size), weight, sharded=True)
        bound, _, target = em.update(em.expected(em.factors(natural)), rows)
        search.report(float(bound), len(data))
        natural.lerp_(target, min(0.7, 3 / math.sqrt(step + 1)))
    return natural


def _first_starts(engine: Engine, model: Model, batch: Batch, random: torch.Generator) -> list[Tensor]:
    given = list(model.starts(batch, random))
    if not given and engine.shape[0] > 1:
        return [sweep.target for sweep in optima(engine, engine.features(batch), random)]
    return [_updated(engine, values, batch) for values in given or [{}]]


def _updated(engine: Engine, given: Values, batch: Batch) -> Tensor:
    """The natural parameters after one sweep from these values, and the prior's mode for the rest."""
    values = {k: torch.as_tensor(given.get(k, v)).to(v) for k, v in engine.mode(engine.prior).items()}
    return engine.update(engine.statistics(values), Rows(engine.chunks(batch, engine.chunk_rows())))[2]
