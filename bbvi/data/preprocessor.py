"""How a model's data becomes its batches."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from bbvi.data.read import read_table, words
from bbvi.data.readers.times import TIME_UNITS
from bbvi.data.table import Table, fold


class Preprocessor:
    """Learns columns, scaling and levels from the training table, and applies them to any rows."""

    observed: str | None
    dtype: torch.dtype  # of the batches' floating entries
    learned: dict[str, Any]  # tensors and plain values

    @property
    def targets(self) -> list[str]:
        """The columns behind ``observed``."""
        return [self.observed] if self.observed else []

    def anticipate(self, amortized: Any) -> None:
        """Before `learn`: the settings of a fit with an encoder, or None for any other."""

    def read(self, source: Any, **options: Any) -> Table:
        """The training rows; or, once those are learned, new rows, which must mean what they meant."""
        units = self.learned.get("column_units", {}) if self.learned else None
        factors = [*self.text_columns, *words(options.pop("as_text", ()))]
        table = read_table(
            source, rows_of=next(iter(self.targets), None), as_text=factors, trained=units, **options
        )
        return replace(table, faults=_in_other_units(table, units or {}) | table.faults).with_misfits()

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

    @property
    def text_columns(self) -> list[str]:
        """Those that are read as text, though they may look like numbers."""
        return list(self.levels)

    def select(self, table: Table, *, training: bool) -> Table:
        """The columns that the model uses. New rows may lack the observed one, and are checked here."""
        raise NotImplementedError

    def select_observed(self, table: Table) -> Table:
        """`select` of new rows that are to be fitted or scored, and so keep what is observed."""
        return self.select(table, training=False)

    def usable(self, table: Table) -> np.ndarray:
        """For each row of a chunk of the selected table, whether it can be used."""
        return ~np.any([table.missing(name) for name in table.columns], axis=0)

    def encode(self, table: Table) -> dict[str, Any]:
        """A batch's entries for some usable rows of the selected table."""
        raise NotImplementedError


def _in_other_units(table: Table, trained: dict[str, str]) -> dict[str, str]:
    """A plain number is taken in the training unit, unless programs differ on it: is 5% 5 or 0.05?

    A unit in brackets was declared apart from the cells, so training rows without one say nothing against it.
    """
    faults, trained = {}, {fold(name): unit for name, unit in trained.items()}
    for name in table.columns.keys() - table.levels.keys():
        now = table.units.get(name, "")
        then = trained.get(fold(name), now)
        same = now.strip("[]") == then.strip("[]") or (now[:1] == "[" and not then)
        if not same and (now or then in ("%", *TIME_UNITS)) and not table.missing(name).all():
            remedy = "Write it as text, such as 5%; a spreadsheet keeps 5% as 0.05" if then == "%" else ""
            faults[name] = (
                f"Column {name!r} was in {then or 'plain numbers'} in training, and is now in "
                f"{now or 'plain numbers'}. {remedy or 'Give it as it was given then'}."
            )
    return faults
