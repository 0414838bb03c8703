"""The usable rows of a table, served as batches of tensors."""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from scipy import sparse

from bbvi import distributed
from bbvi.data.preprocessor import Preprocessor
from bbvi.data.table import Table
from bbvi.torch_state import CPU, derived_seed, share_cores

HELD_CELLS = 2**25  # larger data is encoded a batch at a time
# Entries of a batch in which some observed cells do not count: those that do; the cells with a stand-in for
# each of the others; and those of the others that are not missing.
SEEN, FILLED, EXTREME = "<seen>", "<filled>", "<extreme>"
Rows = slice | np.ndarray


class Batch(dict[str, Any]):
    """Some rows, by column. ``rows`` are their positions in the data set and ``size`` is their count.

    The entries named in ``constants`` have no rows, and are whole in every batch.
    """

    def __init__(
        self,
        columns: Mapping[str, Any],
        levels: dict[str, list[str]],
        rows: Rows,
        constants: Collection[str] = (),
    ) -> None:
        super().__init__(columns)
        self.levels, self.rows, self.constants = levels, rows, tuple(constants)
        self.size = rows.stop - rows.start if isinstance(rows, slice) else len(rows)

    @property
    def numbers(self) -> np.ndarray:
        return np.arange(self.rows.start, self.rows.stop) if isinstance(self.rows, slice) else self.rows

    def take(self, rows: Any) -> Batch:
        """Some of these rows, by a slice or a mask."""
        columns = {k: v if k in self.constants else v[rows] for k, v in self.items()}
        return Batch(
            columns,
            self.levels,
            self.numbers[np.asarray(rows) if torch.is_tensor(rows) else rows],
            self.constants,
        )

    def repeated(self, times: int) -> Batch:
        """So many copies of the rows, end to end."""
        if times == 1:
            return self
        columns = {k: v if k in self.constants else torch.cat([v] * times) for k, v in self.items()}
        return Batch(columns, self.levels, np.tile(self.numbers, times), self.constants)


class Dataset:
    """The rows of ``table`` that a model can use, numbered from 0; ``kept`` maps them back."""

    _order: tuple[Any, np.ndarray]  # which epoch, and its rows

    def __init__(
        self, table: Table, encoding: Preprocessor, device: torch.device = CPU, *, every: bool = False
    ) -> None:
        self.table, self.encoding, self.device = table, encoding, device
        usable = np.concatenate([encoding.usable(chunk) for chunk in table.chunks()] or [np.ones(0, bool)])
        self.constants = {name: self._cast(value) for name, value in table.constants.items()}
        self._keep(None if every or usable.all() else np.flatnonzero(usable))

    def __len__(self) -> int:
        return len(self.table) if self.kept is None else len(self.kept)

    @property
    def in_memory(self) -> bool:
        return self._held is not None

    def positions(self, rows: Rows) -> np.ndarray:
        """Where these rows stand in the table."""
        if self.kept is not None:
            return self.kept[rows]
        return np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows

    def batch(self, rows: Rows) -> Batch:
        columns = self._encode(rows) if self._held is None else {k: v[rows] for k, v in self._held.items()}
        return Batch({**self.constants, **columns}, self.encoding.levels, rows, self.constants)

    def whole(self) -> Batch:
        return self.batch(slice(0, len(self)))

    def chunks(self, size: int, *, sharded: bool = True) -> Iterator[Batch]:
        """This process's rows (or all rows) in order, at most ``size`` at a time."""
        mine = distributed.shard(len(self)) if sharded else slice(0, len(self))
        for start in range(mine.start, mine.stop, size):
            share_cores()  # every long computation passes through here
            yield self.batch(slice(start, min(start + size, mine.stop)))

    def random_rows(self, size: int, *keys: int) -> np.ndarray:
        """Distinct rows from anywhere in the data, in file order; the same on every process."""
        random = np.random.default_rng(derived_seed(*keys))
        return np.sort(random.choice(len(self), min(size, len(self)), replace=False, shuffle=False))

    def minibatch(self, step: int, size: int, seed: int) -> tuple[Batch, float]:
        """This process's part of a step's rows, and the weight that scales their sum to all rows.

        An epoch visits each row once, in batches of nearly equal length.
        """
        steps = self.steps_per_epoch(size)
        epoch, index = divmod(step, steps)
        if self._order[0] != (seed, epoch):
            order = np.arange(len(self), dtype=np.min_scalar_type(-len(self)))
            np.random.default_rng(derived_seed(seed, epoch)).shuffle(order)
            self._order = (seed, epoch), order
        rows = self._order[1][len(self) * index // steps : len(self) * (index + 1) // steps]
        return self.batch(np.sort(rows[distributed.shard(len(rows))]).astype(np.int64)), len(self) / len(rows)

    def steps_per_epoch(self, size: int) -> int:
        return math.ceil(len(self) / size)

    def subset(self, rows: np.ndarray) -> Dataset:
        part = copy.copy(self)
        part._keep(self.positions(rows))
        return part

    def on_cpu(self, rows: np.ndarray | None = None) -> Dataset:
        """These rows, or all, where a finished fit's model and draws are."""
        part = copy.copy(self)
        if rows is not None or self.device != CPU:
            part.device = CPU
            part.constants = {name: part._cast(value) for name, value in self.constants.items()}
            part._keep(self.kept if rows is None else self.positions(rows))
        return part

    def split(self, share: float, seed: int) -> tuple[Dataset, Dataset | None]:
        """Training rows, and a random share held out (None if that is no row at all)."""
        held_out = self.random_rows(int(share * len(self)), seed)
        if not len(held_out):
            return self, None
        return self.subset(np.delete(np.arange(len(self)), held_out)), self.subset(held_out)

    def _keep(self, kept: np.ndarray | None) -> None:
        self.kept = kept
        self._order = None, np.empty(0)
        self._held = None
        if len(self):
            first = self._encode(slice(0, 1))
            width = sum(value.numel() for value in first.values() if torch.is_tensor(value))
            if width * len(self) <= HELD_CELLS * (1 if self.device.type == "cpu" else 16):
                self._held = self._encode(slice(0, len(self)))

    def _encode(self, rows: Rows) -> dict[str, Any]:
        columns = self.encoding.encode(self.table.take(rows if self.kept is None else self.kept[rows]))
        return {name: self._cast(value) for name, value in columns.items()}

    def _cast(self, value: Any) -> Any:
        """Arrays become tensors on the device, floating ones in the model's dtype; the rest stays."""
        if sparse.issparse(value) or not isinstance(value, np.ndarray | torch.Tensor):
            return value
        if isinstance(value, np.ndarray):
            value = torch.from_numpy(np.require(value, requirements=["C", "W"]))
        return value.to(self.device, self.encoding.dtype if value.is_floating_point() else None)
