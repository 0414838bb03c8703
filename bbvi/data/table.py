"""The user's data as named columns, before any model has looked at it."""

from __future__ import annotations

import difflib
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bbvi.errors import InputError

CHUNK_CELLS = 2**21
VOCABULARY = "vocabulary"  # the constant that names a matrix's columns
LISTED = 10  # rows or columns named in a message


def fold(name: str) -> str:
    """A column's name without the differences that matching ignores."""
    return " ".join(unicodedata.normalize("NFC", name).replace("_", " ").split()).casefold()


def some(items: Sequence[Any], count: int | None = None) -> str:
    """The first few of ``count`` items, in words."""
    more = (len(items) if count is None else count) - LISTED
    return ", ".join(map(str, items[:LISTED])) + (f" and {more:,} more" if more > 0 else "")


@dataclass(frozen=True)
class Table:
    """Columns with rows on their first axis, in memory or memory-mapped.

    A numeric column has any numeric dtype and any trailing shape, with NaN for a missing cell.
    A text column holds integer codes into its ``levels``, with -1 for a missing cell.
    """

    columns: dict[str, Any]
    levels: dict[str, list[str]] = field(default_factory=dict)
    constants: dict[str, Any] = field(default_factory=dict)  # entries of a dict that have no rows
    faults: dict[str, str] = field(default_factory=dict)  # why a column is unusable, or was left out
    notes: tuple[str, ...] = ()  # what reading skipped or assumed, to be shown to the user
    units: dict[str, str] = field(default_factory=dict)  # of the numeric columns that came with one
    ordered: frozenset[str] = frozenset()  # columns whose levels are in the user's order; others' are sorted
    index: Any = None  # the pandas Index of the frame or series that the rows came from, if they did

    def __len__(self) -> int:
        return next((column.shape[0] for column in self.columns.values()), 0)

    def find(self, name: str) -> str:
        """The column that ``name`` means, despite case, spaces and underscores; it is fit for use."""
        name = str(name)
        if name in self.columns and name not in self.faults:
            return name
        folded = {column: fold(column) for column in [*self.columns, *self.faults]}
        matches = [name] if name in folded else [c for c in folded if folded[c] == fold(name)]
        if len(matches) > 1:
            raise InputError(f"Column {name!r} could mean any of {matches}; give the exact name.")
        if not matches:
            close = difflib.get_close_matches(fold(name), folded.values(), cutoff=0.6)
            similar = [column for column in folded if folded[column] in close]
            hint = f"Did you mean one of {similar}?" if similar else f"The columns are {list(folded)[:30]}."
            raise InputError(f"There is no column {name!r}. {hint}")
        if matches[0] in self.faults:
            raise InputError(self.faults[matches[0]])
        return matches[0]

    def has(self, name: str) -> bool:
        return name in self.columns or fold(name) in map(fold, [*self.columns, *self.faults])

    def with_blanks(self, shapes: Mapping[str, Sequence[int]]) -> Table:
        """With those of these columns that it lacks, each row of the given shape and wholly missing."""
        present = set(map(fold, [*self.columns, *self.faults]))
        blanks = {
            k: np.full((len(self) or 1, *v), np.nan) for k, v in shapes.items() if fold(k) not in present
        }
        return replace(self, columns=self.columns | blanks)

    def select(self, names: Sequence[str]) -> Table:
        """The named columns alone, under the names given."""
        found = {name: self.find(name) for name in names}
        return replace(
            self,
            columns={name: self.columns[column] for name, column in found.items()},
            levels={name: self.levels[column] for name, column in found.items() if column in self.levels},
            units={name: self.units[column] for name, column in found.items() if column in self.units},
            ordered=frozenset(name for name, column in found.items() if column in self.ordered),
            faults={},
        )

    def take(self, rows: slice | np.ndarray) -> Table:
        columns = {name: column[rows] for name, column in self.columns.items()}
        return replace(self, columns=columns, index=None if self.index is None else self.index[rows])

    def chunks(self) -> Iterator[Table]:
        """Consecutive runs of rows, each small enough to copy freely."""
        width = sum(int(np.prod(column.shape[1:])) for column in self.columns.values())
        size = max(1, CHUNK_CELLS // max(1, width))
        return (self.take(slice(start, start + size)) for start in range(0, len(self), size))

    def flat(self) -> Table:
        """The table with each matrix column ``x`` split into views ``x1``, ``x2``, ..."""
        columns, faults = {}, dict(self.faults)
        for name, column in self.columns.items():
            if column.ndim == 1:
                columns[name] = column
                continue
            matrix = column.toarray() if hasattr(column, "toarray") else column.reshape(len(self), -1)
            parts = {f"{name}{j + 1}": matrix[:, j] for j in range(matrix.shape[1])}
            if clashes := sorted(parts.keys() & self.columns.keys()):
                raise InputError(
                    f"The matrix {name!r} has parts named like the columns {clashes}; rename it."
                )
            columns.update(parts)
            if name in faults:
                faults.update(dict.fromkeys(parts, faults[name]))
        return replace(self, columns=columns, faults=faults)

    def with_misfits(self) -> Table:
        """With each array of another length as a faulty column too, so that taking all columns fails.

        A list of words that is far shorter names classes or features, and is let be.
        """
        rows, first = len(self), next(iter(self.columns), "")
        faults = {
            name: f"The entry {name!r} has {np.shape(entry)[0]:,} rows and {first!r} has {rows:,}. "
            "Give them the same length, or name the columns to use."
            for name, entry in self.constants.items()
            if name != VOCABULARY and (2 * len(entry) > rows if isinstance(entry, list) else np.ndim(entry))
        }
        columns = self.columns | dict.fromkeys(faults, np.broadcast_to(0.0, rows))
        return replace(self, columns=columns, faults=self.faults | faults)

    def missing(self, name: str) -> np.ndarray:
        """For each row, whether any of its cells in this column is missing."""
        column = self.columns[name]
        if name in self.levels:
            return column < 0
        if hasattr(column, "toarray"):  # a sparse matrix has zeros, never gaps
            return np.zeros(len(self), bool)
        return np.isnan(column).any(axis=tuple(range(1, column.ndim)))
