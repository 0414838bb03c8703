"""A user's callable as a density."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from bbvi.core.latent import Latent, Values
from bbvi.core.model import Model
from bbvi.data.dataset import Batch
from bbvi.models.custom.naming import Named, checked_coords
from bbvi.models.custom.transfer import Transfer
from bbvi.models.scoring import by_row


class Function(Model):
    name = "custom"

    def __init__(self, model: Callable[..., Any], observed: str | None = None, coords: Any = None) -> None:
        super().__init__(model=model)
        self.function = model.to(self.dtype) if isinstance(model, nn.Module) else model
        self.observed = observed
        self.labels = {} if coords is None else checked_coords(coords)

    def forward(self, latent: Latent, batch: Batch) -> Any:
        return self.function(latent if isinstance(latent, Named) else Named(latent), batch)

    def starts(self, data: Batch, generator: torch.Generator) -> Iterator[Values]:
        return iter(self.function.starts(data, generator) if hasattr(self.function, "starts") else ())

    def conjugate(self) -> Any:
        return self.function.conjugate() if hasattr(self.function, "conjugate") else None

    @property
    def transfer(self) -> Transfer:
        return Transfer(**self.learned.get("transfer", {}))

    def response(self, latent: Latent, batch: Batch) -> Any:
        output = self(latent, batch)
        return _AllRows(output, batch.get(self.observed or "")) if self.transfer.joint else output


class _AllRows:
    """A distribution over all the rows. It is sampled whole, and a row's mean is that given the others."""

    def __init__(self, joint: Any, values: Tensor | None) -> None:
        self.joint, self.values = joint, values

    def sample(self) -> Tensor:
        return self.joint.sample()

    @property
    def mean(self) -> Tensor:
        return by_row(self.joint, self.values).mean
