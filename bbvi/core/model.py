"""A model callable together with what it knows about its data and its results."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from torch import nn
from torch.distributions import Distribution

from bbvi.core.latent import Latent, Values
from bbvi.data.dataset import Batch, Dataset
from bbvi.data.read import read_table
from bbvi.data.table import Table

if TYPE_CHECKING:
    import pandas as pd

    from bbvi.approximation import Approximation
    from bbvi.figures import Figure


class Model(nn.Module):
    """The base of the built-in models, and of the wrapper around a user's callable.

    Only `forward` is maths, and it has the interface that users get. The rest carries a table to
    batches and draws to results. ``cls(**arguments)`` then ``adopt(learned)`` then ``load_state_dict``
    rebuilds a fitted model without its data.
    """

    name: ClassVar[str]  # as in model=NAME
    observed: str | None = None  # the batch's entry that `forward`'s distribution is over
    dtype = torch.float64
    family = "auto"  # the family that family=auto stands for
    explicit_locals = False  # set by an encoder: declare the locals that would otherwise be summed out

    def __init__(self, **arguments: Any) -> None:
        super().__init__()
        self.arguments = arguments  # plain values, but for the user's own code
        self.learned: dict[str, Any] = {}  # tensors and plain values: columns, scaling, levels

    def forward(self, latent: Latent, batch: Batch) -> Distribution | None:
        raise NotImplementedError

    def starts(self, data: Batch, generator: torch.Generator) -> Iterator[Values]:
        """Candidate values of the latents, from all rows or a random sample; the best ELBO wins."""
        return iter(())

    def conjugate(self) -> Any:
        """The model's conjugate factors and expected log joint, or None if it has no closed forms."""
        return None

    @property
    def log_labellings(self) -> float | None:
        """The log of the number of equivalent modes, of which a fit covers one."""
        return None

    # From a table to batches

    def read(self, source: Any, **options: Any) -> Table:
        return read_table(source, rows_of=self.observed, **options)

    def learn(self, table: Table) -> dict[str, Any]:
        """Check the training data, and return all that must be remembered of it."""
        raise NotImplementedError

    def adopt(self, learned: dict[str, Any]) -> None:
        """Take on what `learn` returned, now or in an earlier run; networks are built here."""
        self.learned = learned

    @property
    def levels(self) -> dict[str, list[str]]:
        return self.learned.get("levels", {})

    def select(self, table: Table, *, training: bool) -> Table:
        """The columns that the model uses. New rows may lack the observed one, and are checked here."""
        raise NotImplementedError

    def usable(self, table: Table) -> np.ndarray:
        """For each row of a chunk of the selected table, whether it can be used."""
        return ~np.any([table.missing(name) for name in table.columns], axis=0)

    def encode(self, table: Table) -> dict[str, Any]:
        """A batch's entries for some usable rows of the selected table."""
        raise NotImplementedError

    # From draws to results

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
