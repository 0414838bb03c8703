"""How a model's draws become its results."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pandas as pd
import torch

from bbvi.core.approximation import Approximation
from bbvi.core.latent import Latent, Values
from bbvi.data.dataset import Batch, Dataset
from bbvi.data.table import Table
from bbvi.errors import InputError
from bbvi.figures import Figure

ROW = "<row>"  # the axis of the data's rows, apart from any that a model calls "row"


class Scene(NamedTuple):
    """Some rows, with the draws and the callable that give the distribution of their observations."""

    model: Callable[[Latent, Batch], Any]
    draws: Values
    batch: Batch
    fresh: bool = False  # locals are drawn from their priors, whatever the draws hold


class Presenter:
    """Takes draws to the data's units, and makes predictions, tables and pictures of them."""

    def report(self, draws: Values) -> Values:
        """Draws (on the first axis) in the data's units."""
        return draws

    def report_observed(self, values: torch.Tensor, batch: Batch) -> tuple[torch.Tensor, list[str]]:
        """The batch's observations, or copies of them, in the data's units; and their columns' names."""
        return values, []

    def cell_shapes(self) -> dict[str, list[int]]:
        """The columns behind the observed cells, each with the shape of a row; none if they are rescaled."""
        return {}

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

    def places(self) -> Values:
        """For each latent that is a process along one axis, the times or places of its elements."""
        return {}

    def derive(self, approximation: Approximation, data: Dataset) -> Approximation:
        """The finished fit with whatever else the model reports for each draw."""
        return approximation

    def remember(self, approximation: Approximation, data: Dataset) -> None:
        """Add to what was learned whatever predicting other rows needs of the finished fit and its rows."""

    def for_new_rows(self, draws: Values, data: Dataset) -> Values:
        """The draws as these rows need them, with an effect for each unseen group."""
        return draws

    def response(self, latent: Latent, batch: Batch) -> Any:
        """The distribution of new observations, which is usually the one that was fitted."""
        return self(latent, batch)  # type: ignore[operator]

    @property
    def rows_are_draws(self) -> bool:
        """Whether each fitted row is one draw of `response`, so that a picture may compare the two."""
        return True

    def scene(self, approximation: Approximation, draws: Values, data: Dataset, count: int) -> Scene:
        """What gives the responses of all these rows, under each of ``count`` draws."""
        return Scene(self.response, self.for_new_rows(draws, data), data.whole(), fresh=True)

    def without_groups(self, table: Table) -> Table:
        """New rows, marked so that every group effect is zero for them; they may lack those columns."""
        raise InputError("This model does not say which of its latents are group effects; leave groups= out.")

    def statement(self) -> list[str]:
        """The model and its priors, a line each. With none, the report reads the priors off the model."""
        return []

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
