"""The fitted global factors, as an `Approximation`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from bbvi.conjugate.engine import Engine
from bbvi.conjugate.passes import Pass
from bbvi.core.approximation import SUMMARY_DRAWS, Approximation
from bbvi.core.generative import GenerativeModel
from bbvi.core.latent import Values
from bbvi.data.dataset import Dataset
from bbvi.torch_state import scope, seeded

SUMMARY_CELLS = 2**24
LEAST_DRAWS = 50


class Factorised(Approximation):
    """Independent exponential-family factors or, with ``point``, their modes."""

    kind = "factorised"

    def __init__(self, model: GenerativeModel, natural: Tensor, point: bool) -> None:
        self.model, self.natural, self.point = model, natural.cpu(), point

    def engine(self) -> Engine:
        return Engine(self.model.conjugate(), point=self.point)

    def factors(self) -> list[Any]:
        with scope(self.model.dtype), torch.device("cpu"):
            return self.engine().factors(self.natural)

    def sample(self, count: int, seed: int, names: Collection[str] = ()) -> Values:
        """With ``names``, only from the factors of those latents."""
        with scope(self.model.dtype), torch.device("cpu"), seeded(seed):
            engine = self.engine()
            if self.point:
                return {k: v.expand(count, *v.shape).clone() for k, v in engine.mode(self.natural).items()}
            return {
                name: value
                for own, factor in zip(engine.names, engine.factors(self.natural), strict=True)
                if not names or any(name in names for name in own)
                for name, value in zip(own, factor.sample(count), strict=True)
            }

    def weighted(self, names: Collection[str] = ()) -> tuple[Values, Tensor]:
        count = min(SUMMARY_DRAWS, max(LEAST_DRAWS, SUMMARY_CELLS // len(self.natural)))
        count = 2 if self.point else count
        return self.sample(count, 0, names), self.natural.new_full((count,), 1 / count)

    def mean(self, report: Callable[[Values], Values]) -> Values:
        with scope(self.model.dtype), torch.device("cpu"):
            engine = self.engine()
            if self.point or (central := engine.statement.central) is None:
                return super().mean(report)
            values = engine.named(central(*engine.factors(self.natural)))
            return {k: v[0] for k, v in report({k: v[None] for k, v in values.items()}).items()}

    def memberships(self, data: Dataset) -> Iterator[Tensor]:
        """The rows' expected local latents, (K, rows) on the CPU, for consecutive runs of rows."""
        with scope(self.model.dtype, data.device):
            engine = self.engine()
            coefficients = engine.coefficients(self.natural.to(data.device))
            size = engine.chunk_rows()
        for run in data.chunks(max(size, 2**20 // (len(coefficients) + 16)), sharded=False):
            with scope(self.model.dtype, data.device):
                local = engine.statement.local
                found = [local.memberships(coefficients, part) for part in engine.chunks(run, size)]
            yield torch.cat(found, 1).cpu()

    def held_out(self, data: Dataset) -> float | None:
        """The mean log probability of a new observation at the factors' modes; None if there is none."""
        engine = Engine(self.model.conjugate(), point=True)
        coefficients, sums = engine.coefficients(self.natural.to(data.device)), torch.zeros(2)
        for features in Pass(engine, data, sharded=False):
            sums += torch.stack(engine.statement.local.held_out(coefficients, features))
        return float(sums[0] / sums[1]) if sums[1] else None

    def snapshot(self) -> dict[str, Any]:
        return {"natural": self.natural, "point": self.point}

    @classmethod
    def restore(cls, snapshot: dict[str, Any], model: GenerativeModel) -> Factorised:
        return cls(model, snapshot["natural"], snapshot["point"])
