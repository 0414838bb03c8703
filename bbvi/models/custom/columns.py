"""The columns that a user's callable reads, and how they become its batches."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from bbvi.core.crossing import check_sample
from bbvi.core.sites import Trace
from bbvi.data.dataset import Batch, Dataset
from bbvi.data.extremes import with_medians
from bbvi.data.fingerprint import fingerprint
from bbvi.data.table import Table
from bbvi.errors import InputError
from bbvi.models.custom import masks
from bbvi.models.custom.function import Function
from bbvi.models.custom.gaps import columns_with_own_gaps
from bbvi.models.custom.naming import Named, axes
from bbvi.models.levels import Coder
from bbvi.models.scoring import inspecting
from bbvi.torch_state import scope

LONG, SAMPLED = 4096, 211  # a longer table is first tried on so many rows, an unlikely size for another axis


class CustomColumns(Function):
    """Only the columns that the callable reads are kept, so a gap in another one costs no row."""

    masks_cells = False  # of a single observed column, as several always are

    def prepare(self, table: Table) -> Table:
        """Axes are measured on the rows that are fitted, and may be named after any column."""
        selected = super().prepare(table)
        if self.learned["dims"] or self.labels:
            rows = Dataset(selected, self)
            with scope(self.dtype), inspecting(self):
                self(handle := Named(Trace(len(rows), differentiable=False)), rows.whole())
            fitted = table if rows.kept is None else table.take(rows.kept)
            self.learned |= axes(handle, fitted, self.learned["columns"], self.labels)
        return selected

    def learn(self, table: Table) -> dict[str, Any]:
        if not len(table):
            raise InputError("The data has no rows.")
        read, output = dict[str, bool](), None
        self.shapes = {name: list(table.columns[table.find(name)].shape[1:]) for name in self.targets}
        first = next(table.chunks())
        if len(table) > LONG:
            few = first.take(np.flatnonzero(self.usable(first))[:SAMPLED])
            with inspecting(self):
                check_sample(self, _Reading(few, {}), len(table))
        complete = np.flatnonzero(self.usable(first))
        # A gap may break the model, and so may too few rows. A fault of its own is raised when it is fitted.
        for rows in (first.take(complete), table) if 0 < len(complete) < len(table) else (table,):
            handle = Named(Trace(len(rows), differentiable=False))
            with suppress(RuntimeError, IndexError), warnings.catch_warnings(), _Held(self):
                warnings.simplefilter("ignore")
                output = self(handle, _Reading(rows, read))
                break
        named = dict.fromkeys([*self.targets, *read])
        columns = [name for name in named if name not in table.constants] or list(table.columns)[:1]
        constants = {name: table.constants[name] for name in read if name in table.constants}
        sample = _Reading(table if len(rows) == len(table) else first, {})
        with inspecting(self):  # a NaN must not reach a network's running statistics
            gaps, masked = self._gaps(table, sample, [*columns, *constants], read, output)
        used = replace(table.select(columns), constants=constants)
        return {
            "columns": columns,
            "levels": used.levels,
            "gaps": gaps,
            "masks": masked,
            "shapes": self.shapes,
            "reads_observed": any(name in read for name in self.targets),
            "locals": handle.locals,
            "recorded": handle.recorded,
            "dims": handle.dims,
            "constants": {
                k: torch.tensor(v) if isinstance(v, np.ndarray) else v for k, v in constants.items()
            },
        }

    def _gaps(
        self, table: Table, sample: _Reading, entries: list[str], read: dict[str, bool], output: Any
    ) -> tuple[list[str], dict[str, Any]]:
        """The columns whose gaps the model deals with, and what it takes to mask the observed ones'."""
        names, filled = self.targets, None
        events = masks.events(output, names) if output is not None else names
        if names and (self.several or (self.masks_cells and not events and any(self.shapes.values()))):
            filled = with_medians(torch.tensor(masks.joined(sample.table, names)))
            filled = filled if self.several else filled.unflatten(1, self.shapes[names[0]])
        gaps = columns_with_own_gaps(self, self.observed, sample, entries, filled if self.several else None)
        if filled is None or (not self.several and names[0] in gaps):
            return gaps, {}
        if tried := [name for name in names if read.get(name)]:  # a gap may spoil what is made of them
            safe = columns_with_own_gaps(self, self.observed, sample, entries, filled, tried)
            names = [name for name in names if name not in tried or name in safe]
        return gaps, {"columns": names, "events": events} | masks.survey(table, self.targets) if names else {}

    def adopt(self, learned: dict[str, Any]) -> None:
        super().adopt(learned)
        self.shapes = learned.get("shapes", {})

    def select(self, table: Table, *, training: bool) -> Table:
        names = self.learned["columns"]
        if not training and self._features and not self.finds_observed(table):
            names = self._features
        elif not training and self.several:
            table = table.with_blanks({name: self.shapes[name] for name in self._masked})
        constants = {
            name: table.constants.get(name, kept) for name, kept in self.learned["constants"].items()
        }
        table = replace(table.select(names), constants=constants)
        return table if training else self._with_training_levels(table)

    def finds_observed(self, table: Table) -> bool:
        return any(map(table.has, self.targets))

    def usable(self, table: Table) -> np.ndarray:
        """A row needs every column whose gaps nothing deals with, and one observed cell."""
        masked = [name for name in self._masked if name in table.columns]
        lacking = [
            table.missing(k) for k in table.columns if k not in (*self.learned.get("gaps", ()), *masked)
        ]
        if masked == self.targets != [] and np.all([table.missing(name) for name in masked], axis=0).any():
            lacking.append(np.isnan(masks.joined(table, masked, np.float32)).all(1))
        return ~np.any([np.zeros(len(table), bool), *lacking], axis=0)

    def encode(self, table: Table) -> dict[str, Any]:
        dtype = np.float64 if self.dtype == torch.float64 else np.float32
        batch = {name: masks.column(table, name, dtype) for name in table.columns}
        if self.observed is None or not batch.keys() >= set(self.targets):
            return batch
        if self.several:
            batch[self.observed] = masks.joined(table, self.several, dtype)
        return (
            batch | masks.entries(batch[self.observed], self.shapes, self.learned["masks"])
            if self._masked
            else batch
        )

    @property
    def _masked(self) -> list[str]:
        return self.learned.get("masks", {}).get("columns", [])

    def was_fitted_to(self, table: Table) -> bool:
        """Whether these are the training rows, with or without their observations."""
        return bool({self._fingerprint(table), fingerprint(table)} & set(self.learned["fingerprints"]))

    @property
    def _features(self) -> list[str]:
        """The columns that suffice for predicting, if the model does not read its observations."""
        names = [] if self.learned["reads_observed"] else self.learned["columns"]
        return [name for name in names if name not in self.targets]

    def _fingerprint(self, table: Table) -> str:
        """The same whichever numeric types the file had."""
        parts = (fingerprint(replace(chunk, columns=self.encode(chunk))) for chunk in table.chunks())
        return "".join(parts)

    def _with_training_levels(self, table: Table) -> Table:
        if name := min(table.levels.keys() - self.levels.keys(), default=None):
            raise InputError(
                f"Column {name!r} held numbers in training, but has text: {table.levels[name][:3]}."
            )
        columns = dict(table.columns)
        for name in self.levels.keys() & columns.keys():
            known, present = self.levels[name], np.flatnonzero(~table.missing(name))
            columns[name] = np.full(len(table), -1)
            columns[name][present] = Coder(name, known)(table.take(present))
            if (unseen := columns[name] == len(known)).any():
                row = unseen.argmax() + 1
                raise InputError(
                    f"Column {name!r} has a level in row {row} not seen in training: {known[:10]}."
                )
        return replace(table, columns=columns, levels={k: v for k, v in self.levels.items() if k in columns})


class _Held(TorchFunctionMode):
    """Refuses a trainable weight that the model does not hold, which would stay as it is."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.held = {id(parameter) for parameter in model.parameters()}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.requires_grad_ or getattr(func, "__name__", "") == "__get__":
            return func(*args, **(kwargs or {}))
        weights = (value for value in tree_leaves((args, kwargs)) if isinstance(value, nn.Parameter))
        if torch.is_grad_enabled() and any(w.requires_grad and id(w) not in self.held for w in weights):
            raise InputError(
                "The model uses trainable weights that it makes anew in each call, or that bbvi cannot find. "
                "Make them once, as attributes of an nn.Module; or freeze them with requires_grad_(False)."
            )
        return func(*args, **(kwargs or {}))


class _Reading(Batch):
    """A batch that notes in ``read`` which entries the model asks for, and whether for their cells."""

    def __init__(self, table: Table, read: dict[str, bool]) -> None:
        super().__init__({**table.constants, **table.columns}, _Levels(table, read), slice(0, len(table)))
        self.table, self.read = table, read

    def __getitem__(self, name: str) -> Any:
        self.read[name] = True
        value = self.table.constants[name] if name in self.table.constants else masks.column(self.table, name)
        if isinstance(value, np.ndarray):
            value = torch.tensor(value)
        return value.to(Function.dtype) if isinstance(value, Tensor) and value.is_floating_point() else value

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def values(self) -> Any:
        return [self[name] for name in self]

    def items(self) -> Any:
        return [(name, self[name]) for name in self]


class _Levels(dict[str, list[str]]):
    def __init__(self, table: Table, read: dict[str, bool]) -> None:
        super().__init__(table.levels)
        self.table, self.read = table, read

    def __getitem__(self, name: str) -> list[str]:
        self.read.setdefault(name, False)
        if (column := self.table.find(name)) not in self.table.levels:
            raise InputError(
                f"Column {name!r} holds numbers, so it has no levels; index with batch[...].long()."
            )
        return self.table.levels[column]
