"""How a model's data becomes its batches."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from bbvi.data.read import read_table
from bbvi.data.table import Table


class Preprocessor:
    """Learns columns, scaling and levels from the training table, and applies them to any rows."""

    observed: str | None
    dtype: torch.dtype  # of the batches' floating entries
    learned: dict[str, Any]  # tensors and plain values

    def read(self, source: Any, **options: Any) -> Table:
        return read_table(source, rows_of=self.observed, **options)

    def prepare(self, table: Table) -> Table:
        """Learn from the training table, and return the part of it that the model uses."""
        units = {name: table.units.get(name, "") for name in table.columns if name not in table.levels}
        self.adopt(self.learn(table) | {"column_units": units})
        return self.select(table, training=True)

    def learn(self, table: Table) -> dict[str, Any]:
        """Check the training data, and return all that must be remembered of it."""
        raise NotImplementedError

    def adopt(self, learned: dict[str, Any]) -> None:
        """Take on what `learn` returned, now or in an earlier run; networks are built here."""
        self.learned = learned

    def adopt_format_1(self, table: Table) -> None:
        """Go back to what checkpoint format 1 learned from the selected table, to resume a run of then."""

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
