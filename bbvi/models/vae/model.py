"""The variational autoencoder."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from bbvi.core.approximation import Approximation
from bbvi.core.latent import Values
from bbvi.data.dataset import EXTREME, SEEN, Batch, Dataset
from bbvi.figures import Figure
from bbvi.models.vae import cells, figures, results
from bbvi.models.vae.density import Decoding


class VAE(Decoding):
    """zᵢ ~ N(0, I), xᵢ ~ likelihood(decoder(zᵢ)). Missing cells are left out of the likelihood.

    Args:
        latent_dim: the length of a row's code; by default it grows with the number of cells.
        hidden: the width of the encoder's hidden layer, or of each; the decoder mirrors them. [] is linear.
        network: mlp or conv. By default images get convolutions, unless ``hidden`` is given.
        decoder: your own module, from codes to each cell's predictor in units of the data's spread.
        likelihood: a name or a callable. By default each column of a table gets one that suits it; an
            array gets bernoulli for 0/1 data, and otherwise normal.
        columns: a table's columns, or the name of one array.
    """

    def report_observed(self, values: Tensor, batch: Batch) -> tuple[Tensor, list[str]]:
        if SEEN in batch:
            values = values.where(batch[SEEN] | batch.get(EXTREME, False), torch.nan)
        return values, cells.names(self.learned)

    def cell_shapes(self) -> dict[str, list[int]]:
        return dict.fromkeys(self.learned["columns"], self.learned["shape"] if self.learned["array"] else [])

    def pictures(self, batch: Batch, values: Values) -> Values:
        return figures.pictures(self, batch, values)

    def dims(self) -> dict[str, list[str]]:
        if self.mixed:
            axes = {"sigma": "normal", "concentration": "negative_binomial"}
            return {name: [f"{kind}_column"] for name, kind in axes.items() if kind in self.learned["kinds"]}
        return results.dims(self)

    def coords(self) -> dict[str, list[Any]]:
        if self.mixed:
            names = self.learned["columns"]
            return {"column": names} | {
                f"{k}_column": [names[j] for j in v] for k, v in self.learned["kinds"].items()
            }
        return {"column": cells.names(self.learned)} if len(self.learned["shape"]) == 1 else {}

    def predict(self, approximation: Approximation, data: Dataset) -> Iterator[dict[str, Any]]:
        return results.rows(self, approximation, data)

    def figures(self, approximation: Approximation, sample: Dataset) -> list[Figure]:
        return figures.figures(self, approximation, sample)

    def describe(self, approximation: Approximation, data: Dataset) -> list[str]:
        return results.describe(self, data)

    def tables(self, approximation: Approximation) -> dict[str, pd.DataFrame]:
        return results.tables(self, approximation)
