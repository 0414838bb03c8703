"""A user's callable, with the data handling and the results that a built-in model has."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from bbvi.core.approximation import Approximation
from bbvi.core.latent import Values
from bbvi.core.presenter import Scene
from bbvi.data import extremes
from bbvi.data.dataset import Batch, Dataset
from bbvi.models.custom import masks
from bbvi.models.custom.amortized import Amortized
from bbvi.models.custom.derived import with_derived
from bbvi.models.custom.rows import rows_of, scenes
from bbvi.models.custom.transfer import survey
from bbvi.models.scoring import UNLIKE_DRAWS, inspecting


class Custom(Amortized):
    def cell_shapes(self) -> dict[str, list[int]]:
        return self.shapes

    def report_observed(self, values: Tensor, batch: Batch) -> tuple[Tensor, list[str]]:
        return values, self._cell_names if self.several else []

    def describe(self, approximation: Approximation, data: Dataset) -> list[str]:
        if (limits := self.learned.get("masks", {}).get("fences")) is None:
            return []
        chunks = (masks.joined(chunk, self.targets) for chunk in data.table.chunks())
        return extremes.notes(chunks, limits, self._cell_names)

    @property
    def _cell_names(self) -> list[str]:
        return [
            f"{name}[{j + 1}]" if shape else name
            for name, shape in self.shapes.items()
            for j in range(math.prod(shape))
        ]

    def coords(self) -> dict[str, list[Any]]:
        return self.levels | self.learned.get("coords", {})

    def dims(self) -> dict[str, list[str]]:
        return self.learned.get("dims", {})

    def places(self) -> Values:
        return {name: at.flatten() for name, at in self.transfer.inputs.items() if at.numel() == len(at)}

    def derive(self, approximation: Approximation, data: Dataset) -> Approximation:
        return with_derived(self, approximation, data) if self.learned["recorded"] else approximation

    def remember(self, approximation: Approximation, data: Dataset) -> None:
        with inspecting(self):
            transfer = survey(self, approximation.sample(UNLIKE_DRAWS, 0), data)
        choices = [self.learned["columns"], [] if transfer.joint else self._features]
        tables = [data.table.select(names) for names in choices if names]
        self.learned |= {"transfer": vars(transfer), "fingerprints": list(map(self._fingerprint, tables))}

    def predict(self, approximation: Approximation, data: Dataset) -> Iterator[dict[str, Any]]:
        return rows_of(self, approximation, data)

    def scene(self, approximation: Approximation, draws: Values, data: Dataset, count: int) -> Scene:
        return next(scenes(self, approximation, draws, data, count))
