"""How a model's draws become its results."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import pandas as pd
import torch

from bbvi.core.approximation import Approximation
from bbvi.core.latent import Values
from bbvi.data.dataset import Batch, Dataset
from bbvi.figures import Figure


class Presenter:
    """Takes draws to the data's units, and makes predictions, tables and pictures of them."""

    def report(self, draws: Values) -> Values:
        """Draws (on the first axis) in the data's units."""
        return draws

    def report_observed(self, values: torch.Tensor, batch: Batch) -> tuple[torch.Tensor, list[str]]:
        """The batch's observations, or copies of them, in the data's units; and their columns' names."""
        return values, []

    def dims(self) -> dict[str, list[str]]:
        """The names of each reported latent's axes."""
        return {}

    def coords(self) -> dict[str, list[Any]]:
        """The labels along each named axis."""
        return {}

    def summarised(self, approximation: Approximation) -> tuple[Values, torch.Tensor]:
        """The weighted draws, in the data's units, that make up the summary table."""
        draws, weights = approximation.weighted()
        return self.report(draws), weights

    def predict(self, approximation: Approximation, data: Dataset) -> Iterator[dict[str, Any]]:
        """The columns of ``rows.csv`` for consecutive runs of the data's rows."""
        raise NotImplementedError

    def describe(self, approximation: Approximation, data: Dataset) -> list[str]:
        """A few lines for the closing summary."""
        return []

    def figures(self, approximation: Approximation, sample: Dataset) -> list[Figure]:
        """The report's pictures, given a sample of the rows. With none, it draws the latents."""
        return []

    def tables(self, approximation: Approximation) -> dict[str, pd.DataFrame]:
        """Further files for the run's folder, by file name."""
        return {}
