"""A user's callable, with the data handling that a built-in model has."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bbvi.core.approximation import Approximation
from bbvi.core.latent import Latent, Values
from bbvi.core.model import Model
from bbvi.core.sites import Trace
from bbvi.data.dataset import Batch, Dataset
from bbvi.data.fingerprint import fingerprint
from bbvi.data.table import Table
from bbvi.errors import InputError
from bbvi.models.custom.rows import rows_of
from bbvi.models.levels import Coder


class Custom(Model):
    """Only the columns that the callable reads are kept, so a gap in another one costs no row."""

    name = "custom"

    def __init__(self, model: Callable[..., Any], observed: str | None = None) -> None:
        super().__init__(model=model)
        self.function = model.to(self.dtype) if isinstance(model, nn.Module) else model
        self.observed = observed

    def forward(self, latent: Latent, batch: Batch) -> Any:
        return self.function(latent, batch)

    def starts(self, data: Batch, generator: torch.Generator) -> Iterator[Values]:
        return iter(self.function.starts(data, generator) if hasattr(self.function, "starts") else ())

    def conjugate(self) -> Any:
        return self.function.conjugate() if hasattr(self.function, "conjugate") else None

    def read(self, source: Any, **options: Any) -> Table:
        return super().read(source, **{"as_text": list(self.levels), **options})

    def learn(self, table: Table) -> dict[str, Any]:
        if not len(table):
            raise InputError("The data has no rows.")
        read: dict[str, None] = {}
        first = next(table.chunks())
        complete = np.flatnonzero(self.usable(first))
        # A gap may break the model, and so may too few rows. A fault of its own is raised when it is fitted.
        for rows in [first.take(complete)] * bool(0 < len(complete) < len(table)) + [table]:
            trace = Trace(len(rows), differentiable=False)
            with suppress(RuntimeError, IndexError), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self.function(trace, _Reading(rows, read))
                break
        named = dict.fromkeys([self.observed] if self.observed else []) | read
        columns = [name for name in named if name not in table.constants] or list(table.columns)[:1]
        constants = {name: table.constants[name] for name in read if name in table.constants}
        used = replace(table.select(columns), constants=constants)
        local_names = [site.name for site in trace.sites.values() if site.local]
        return {
            "columns": columns,
            "levels": used.levels,
            "reads_observed": self.observed in read,
            "locals": local_names,
            "data": fingerprint(used) if local_names else None,
            "constants": {
                k: torch.tensor(v) if isinstance(v, np.ndarray) else v for k, v in constants.items()
            },
        }

    def select(self, table: Table, *, training: bool) -> Table:
        names = self.learned["columns"]
        if not training and self.observed and len(names) > 1 and not self.learned["reads_observed"]:
            try:
                table.find(self.observed)
            except InputError:
                names = [name for name in names if name != self.observed]
        constants = {
            name: table.constants.get(name, kept) for name, kept in self.learned["constants"].items()
        }
        table = replace(table.select(names), constants=constants)
        return table if training else self._with_training_levels(table)

    def encode(self, table: Table) -> dict[str, Any]:
        return {name: _column(table, name) for name in table.columns}

    def coords(self) -> dict[str, list[Any]]:
        return dict(self.levels)

    def predict(self, approximation: Approximation, data: Dataset) -> Iterator[dict[str, Any]]:
        return rows_of(self, approximation, data)

    def _with_training_levels(self, table: Table) -> Table:
        for name in table.levels.keys() - self.levels.keys():
            raise InputError(
                f"Column {name!r} held numbers in training, but has text: {table.levels[name][:3]}."
            )
        columns = dict(table.columns)
        for name in self.levels.keys() & columns.keys():
            known, present = self.levels[name], np.flatnonzero(~table.missing(name))
            columns[name] = np.full(len(table), -1)
            columns[name][present] = Coder(name, known)(table.take(present))
            for row in np.flatnonzero(columns[name] == len(known))[:1]:
                raise InputError(
                    f"Column {name!r} has a level in row {row + 1} not seen in training: {known[:10]}."
                )
        return replace(table, columns=columns, levels={k: v for k, v in self.levels.items() if k in columns})


class _Reading(Batch):
    """A batch that notes in ``read`` which entries the model asks for."""

    def __init__(self, table: Table, read: dict[str, None]) -> None:
        super().__init__({**table.constants, **table.columns}, _Levels(table, read), slice(0, len(table)))
        self.table, self.read = table, read

    def __getitem__(self, name: str) -> Any:
        self.read[name] = None
        value = self.table.constants[name] if name in self.table.constants else _column(self.table, name)
        if isinstance(value, np.ndarray):
            value = torch.tensor(value)
        return value.to(Custom.dtype) if isinstance(value, Tensor) and value.is_floating_point() else value

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def values(self) -> Any:
        return [self[name] for name in self]

    def items(self) -> Any:
        return [(name, self[name]) for name in self]


class _Levels(dict[str, list[str]]):
    def __init__(self, table: Table, read: dict[str, None]) -> None:
        super().__init__(table.levels)
        self.table, self.read = table, read

    def __getitem__(self, name: str) -> list[str]:
        self.read[name] = None
        if (column := self.table.find(name)) not in self.table.levels:
            raise InputError(
                f"Column {name!r} holds numbers, so it has no levels; index with batch[...].long()."
            )
        return self.table.levels[column]


def _column(table: Table, name: str) -> np.ndarray:
    column = table.columns[found := table.find(name)]
    dense = column.toarray() if hasattr(column, "toarray") else column
    return np.asarray(dense, np.int64 if found in table.levels else np.float64)
