"""A bare log density as a model."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bbvi.core.approximation import Approximation
from bbvi.core.latent import Latent
from bbvi.core.model import Model
from bbvi.data.dataset import Batch, Dataset
from bbvi.data.table import Table
from bbvi.distributions import Flat
from bbvi.errors import InputError


class Density(Model):
    """One vector ``z`` with a flat prior, weighted by ``log_density``. It has no data."""

    name = "density"

    def __init__(self, log_density: Callable[[Tensor], Tensor], dim: int, init: Any = None) -> None:
        super().__init__(log_density=log_density, dim=dim)
        if not callable(log_density):
            raise InputError(f"log_density must be a function of a vector, not {type(log_density).__name__}.")
        if not isinstance(dim, int | np.integer) or dim < 1:
            raise InputError(f"dim must be a whole number of at least 1, not {dim!r}.")
        self.log_density = log_density
        self.dim = int(dim)
        self.init = init

    def forward(self, latent: Latent, batch: Batch) -> None:
        value = torch.as_tensor(self.log_density(latent("z", Flat(shape=self.dim), self.init)))
        if value.numel() != 1:
            raise InputError(f"log_density must return a scalar, not shape {tuple(value.shape)}.")
        latent.factor("log_density", value)

    def learn(self, table: Table) -> dict[str, Any]:
        return {}

    def select(self, table: Table, *, training: bool) -> Table:
        return table

    def encode(self, table: Table) -> dict[str, Any]:
        return {}

    def predict(self, approximation: Approximation, data: Dataset) -> Iterator[dict[str, Any]]:
        yield {"prediction": np.full(len(data), np.nan)}
