"""A user's model under an encoder: its precision, and what the encoder is shown."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bbvi.core.latent import Latent
from bbvi.core.scored import scored
from bbvi.core.sites import Trace
from bbvi.data.dataset import Batch, Dataset
from bbvi.data.extremes import FLOAT32_DIGITS
from bbvi.data.table import Table
from bbvi.errors import InputError
from bbvi.families.encoder import Design
from bbvi.models.custom import masks
from bbvi.models.custom.columns import CustomColumns
from bbvi.models.scoring import inspecting
from bbvi.networks import layers
from bbvi.networks.products import linear_layers
from bbvi.settings import Settings
from bbvi.torch_state import scope

TRIAL_ROWS = 16


class Amortized(CustomColumns):
    asked: Settings | None = None
    weights: Sequence[Tensor] = ()

    def anticipate(self, amortized: Settings | None) -> None:
        self.asked, self.masks_cells = amortized, amortized is not None

    def learn(self, table: Table) -> dict[str, Any]:
        learned = super().learn(table)
        if (asked := self.asked) is None:
            return learned
        wanted = [asked.encoder_columns] if isinstance(asked.encoder_columns, str) else asked.encoder_columns
        used = {table.find(name): name for name in learned["columns"]}
        shown = [used.get(found := table.find(name), found) for name in wanted or learned["columns"]]
        learned["columns"] = list(dict.fromkeys([*learned["columns"], *shown]))
        table = table.select(learned["columns"])
        masked = learned["masks"]
        if layers.is_deep(self) and masked and masked["columns"] == self.targets and not masked["events"]:
            masked |= masks.fences(table, self.targets)
        learned |= {"levels": table.levels, "shown": shown}
        return learned | {"design": self._design(masks.sample(table.select(shown)), learned)._asdict()}

    def adopt(self, learned: dict[str, Any]) -> None:
        super().adopt(learned)
        self.dtype = torch.float64 if learned.get("float64", True) else torch.float32
        self.quickened = linear_layers(self) if self.dtype == torch.float32 else []
        self.weights = [weight for weight in self.parameters() if weight.is_floating_point()]
        self.to(self.dtype)

    def forward(self, latent: Latent, batch: Batch) -> Any:
        if self.weights and self.weights[0].dtype != self.dtype:  # the user's module has been elsewhere since
            self.to(self.dtype)
        return super().forward(latent, batch)

    def adopt_format_1(self, table: Table) -> None:
        self.adopt({k: v for k, v in self.learned.items() if k not in ("masks", "design", "float64")})

    def prepare(self, table: Table) -> Table:
        """Networks run in float32 if the data and the code allow it; other models only if asked."""
        selected, precision = super().prepare(table), self.asked.precision if self.asked else "float64"
        if precision == "float64" or (precision == "auto" and not layers.is_deep(self)):
            return selected
        sample = masks.sample(selected)
        if precision == "auto" and not all(_is_ordinary(masks.joined(sample, [k])) for k in sample.columns):
            return selected
        weights = copy.deepcopy(self.state_dict())
        self.adopt(self.learned | {"float64": False})
        if (fault := self._fault_in_float32(sample)) is not None:
            self.adopt(self.learned | {"float64": True})
            self.load_state_dict(weights)
            if precision != "auto":
                raise InputError(
                    f"precision={precision} runs the model in float32, but {fault}. Make its tensors inside "
                    "it or register them as buffers; or leave precision out."
                )
        return selected

    @property
    def encoder_columns(self) -> list[str]:
        return self.learned.get("shown", self.learned["columns"])

    def encoder_design(self) -> Design:
        return Design(**self.learned.get("design", {}))

    @property
    def gap_shares(self) -> Tensor:
        return self.learned["masks"]["shares"]

    def _design(self, shown: Table, learned: dict[str, Any]) -> Design:
        """Beside a network, the built-in VAE's; a model without one has a small encoder."""
        cells, *others = shown.columns.values()
        shape = list(cells.shape[1:]) if not others and cells.ndim > 2 else [-1]
        gaps = bool(learned["masks"]) and bool(learned["masks"]["shares"].any())
        if not layers.is_deep(self):
            return Design(shape=shape, gaps=gaps, logged=[] if len(shape) > 1 else None)
        image = layers.image_of(shape) if layers.suits_convolutions(layers.image_of(shape)) else None
        width = sum(math.prod(each.shape[1:]) for each in shown.columns.values())
        own = self.asked is not None and self.asked.encoder is not None
        counts = (
            []
            if own or len(shape) > 1
            else [k for k in shown.columns if _are_counts(masks.joined(shown, [k]))]
        )
        return Design(layers.default_hidden(width, bool(image)), shape, image, gaps, counts)

    def _fault_in_float32(self, sample: Table) -> str | None:
        with scope(self.dtype), inspecting(self):
            rows = Dataset(sample, self)
            if not len(rows):
                return None
            batch = rows.batch(slice(0, min(TRIAL_ROWS, len(rows))))
            try:
                self(start := Trace(batch.size, differentiable=False), batch)
                found = scored(self, batch, start.values).log_density(batch, self.observed).dtype
            except (RuntimeError, IndexError) as error:
                return f"there it fails ({error!s:.100})"
        return None if found == torch.float32 else "some of its tensors are in float64"


def _are_counts(cells: np.ndarray) -> bool:
    seen = cells[~np.isnan(cells)]
    return bool(seen.min(initial=0) >= 0 and seen.max(initial=0) > 1 and (seen % 1 == 0).all())


def _is_ordinary(cells: np.ndarray) -> bool:
    """Whether float32 keeps what differs between these cells, and the likelihood of a count."""
    seen = cells[~np.isnan(cells)]
    size, spread = np.abs(seen).max(initial=0), seen.std() if len(seen) else 0.0
    return bool(size <= FLOAT32_DIGITS * (min(1.0, spread) or 1.0))
