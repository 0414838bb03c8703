"""A data set's features, chunk by chunk, and a start for the global factors from ever larger samples."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from bbvi import distributed
from bbvi.conjugate.engine import Engine, Rows
from bbvi.conjugate.restarts import optima, race
from bbvi.conjugate.statement import Labels
from bbvi.core.model import Model
from bbvi.data.dataset import Dataset
from bbvi.torch_state import generator

KEPT_CELLS = 2**22  # more features than this are computed afresh in each pass
READ_ROWS = 2**15
SAMPLE_ROWS, SAMPLE_CELLS = 2000, 2**24
GROWTH, LARGEST_STAGE = 8, 2**19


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
    size = min(len(data), sample_size(engine))
    starts = _first_starts(engine, model, data, size, seed)
    while size < len(data):
        grown = size * GROWTH if size * GROWTH <= min(LARGEST_STAGE, len(data) // 3) else len(data)
        starts = [engine.prior.lerp(natural, grown / size) for natural in starts]
        size = grown
        if size < len(data):
            rows = Pass(engine, data.subset(data.random_rows(size, seed, size)), sharded=False).rows()
            starts = [
                sweep.target for sweep in race(engine, rows, starts, slack=engine.statement.slack * size)
            ][:1]
    if len(starts) > 1:
        starts = [race(engine, Pass(engine, data, sharded=False).rows(), starts)[0].natural]
    return distributed.total(starts[0] * (distributed.rank() == 0))[0]  # machines may round differently


def _first_starts(engine: Engine, model: Model, data: Dataset, size: int, seed: int) -> list[Tensor]:
    batch, random = data.batch(data.random_rows(size, seed, size)), generator(seed)
    if given := list(model.starts(batch, random)):
        rows, typical = Rows(list(engine.chunks(batch, engine.chunk_rows()))), engine.mode(engine.prior)
        values = [{k: torch.as_tensor(one.get(k, v)).to(v) for k, v in typical.items()} for one in given]
        return [engine.update(engine.statistics(one), rows)[2] for one in values]
    features, components = engine.features(batch), engine.shape[0]
    if components == 1 or not isinstance(engine.statement.local, Labels):
        return [engine.update(engine.expected(engine.priors), Rows([features]))[2]]
    points = features.matrix.T / features.matrix.std(1, correction=0).clamp(min=1e-300)
    points = points[:, features.matrix.amax(1) > features.matrix.amin(1)]
    return [sweep.target for sweep in optima(engine, features, points, components, random)]
