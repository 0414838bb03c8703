"""A model with its encoder: all that is needed to take rows to their log ratios."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from bbvi.core.generative import GenerativeModel
from bbvi.core.latent import Values
from bbvi.core.sites import Site
from bbvi.data.dataset import Batch
from bbvi.families.encoder import Design, Encoder

MOST_LEVELS = 1000  # a text column with more is not shown to the encoder


@runtime_checkable
class Autoencoder(Protocol):
    """A model written for an encoder. Any other gets a perceptron on all the columns that it reads."""

    linear: bool  # it has too few parameters to overfit

    def encoder_design(self) -> Design: ...

    def encoder_inputs(self, batch: Batch) -> Tensor:
        """(rows, width), NaN where a cell is missing."""

    def unfamiliar(self, batch: Batch) -> Tensor | None:
        """Which rows have gaps unlike those of the training rows."""

    def pictures(self, batch: Batch, values: Values) -> Values:
        """Images for the training curves, given one draw of the latents."""


@dataclass
class Guide:
    model: GenerativeModel
    sites: dict[str, Site]
    columns: dict[str, int]  # the batch's entries that have rows, with the number of levels of each
    own: Any = None  # the user's network

    def build(self, width: int) -> None:
        design = self.autoencoder.encoder_design() if self.autoencoder else Design()
        self.encoder = Encoder([site for site in self.sites.values() if site.local], width, design, self.own)

    def __post_init__(self) -> None:
        self.autoencoder: Autoencoder | None = self.model if isinstance(self.model, Autoencoder) else None

    def inputs(self, batch: Batch) -> Tensor:
        if self.autoencoder:
            return self.autoencoder.encoder_inputs(batch)
        parts = [torch.zeros(batch.size, 0)]
        for name, levels in self.columns.items():
            if not levels:
                cells = batch[name].reshape(batch.size, -1)
                parts += [cells] if self.own else [cells, cells.asinh()]  # counts and sizes act by their logs
            elif levels <= MOST_LEVELS:
                parts.append(batch[name][:, None] == torch.arange(levels))
        return torch.cat(parts, 1)

    def factors(self, batch: Batch) -> Values:
        return self.encoder(self.inputs(batch))
