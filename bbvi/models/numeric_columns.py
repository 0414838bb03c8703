"""The numeric columns of a closed-form model: which they are, and their centre and scale."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from bbvi.data.readers.times import DAYS
from bbvi.data.table import CHUNK_CELLS, Table, some
from bbvi.errors import InputError

SAMPLE_ROWS = 2000
LARGEST = 1e150  # its square is still finite
ID_NAME = re.compile(r"(?i:(^|[\W_])id|^index|^level_0|^row[\W_]?(|id|no|nr|num|number|names?))$|[a-z]I[dD]$")


def survey(table: Table, wanted: Sequence[str] | str | None, besides: Sequence[str] = ()) -> dict[str, Any]:
    """The ``wanted`` columns, or else the numeric ones that vary, with those ``left_out`` and why."""
    flat = table.flat()
    names = [_found(flat, name) for name in ([wanted] if isinstance(wanted, str) else wanted or ())]
    if len(set(names)) < len(names):
        raise InputError(f"The columns {names} name one twice.")
    reserved = {flat.find(name) for name in besides}
    candidates = names or [name for name in flat.columns if name not in reserved]
    left_out = {name: why for name in candidates if (why := unfit(flat, name, strict=bool(names)))}
    used = [name for name in candidates if name not in left_out]
    if used:
        rows, centre, scale, ends = _moments(numeric(table, used), used)
        if rows < 2:
            raise InputError(f"At least two rows need a value in each of {used[:30]}; choose data.columns.")
        varies = scale > 1e-14 * centre.abs()
        left_out |= {name: "constant" for name, kept in zip(used, varies.tolist(), strict=True) if not kept}
        used = [name for name in used if name not in left_out]
    if not used or (names and left_out):
        reasons = ", ".join(f"{name!r} is {why}" for name, why in list(left_out.items())[:8])
        raise InputError(f"This model needs numeric columns that vary, but {reasons or 'there is none'}.")
    moments = {"centre": centre[varies], "scale": scale[varies], "range": ends[:, varies]}
    return {"columns": used, "left_out": left_out, **moments}


def notes(learned: dict[str, Any]) -> tuple[str, ...]:
    """What `survey` left out, in words."""
    listed = [f"{name} ({why})" for name, why in learned["left_out"].items()]
    return (f"Columns left out: {some(listed)}.",) if listed else ()


def numeric(table: Table, names: Sequence[str]) -> Table:
    """These columns alone. A matrix that holds just them stays whole, which is far quicker to read."""
    flat = table.flat()
    for name in names:
        if _found(flat, name) in flat.levels:
            raise InputError(f"The column {name!r} must be numeric, but it holds text.")
    if len(table.columns) == 1 and list(flat.columns) == list(names):
        ((name, column),) = table.columns.items()
        if isinstance(column, np.ndarray) and column.ndim == 2:
            return replace(table, columns={name: column})
    return replace(flat.select(names), constants={})


def matrix(table: Table, besides: Sequence[str] = ()) -> torch.Tensor:
    """A chunk of `numeric`'s table as a fresh float64 tensor, (rows, columns)."""
    columns = [column for name, column in table.columns.items() if name not in besides]
    if columns[0].ndim == 2:
        return torch.from_numpy(np.array(columns[0], np.float64))
    return torch.from_numpy(np.stack(columns, dtype=np.float64)).T


def complete(table: Table) -> np.ndarray:
    """For each row, whether all its cells are finite."""
    usable = np.ones(len(table), bool)
    for column in table.columns.values():
        if not (finite := np.isfinite(column)).all():
            usable &= finite.reshape(len(table), -1).all(1)
    return usable


def spaced_rows(table: Table) -> Table:
    """Complete rows from all over the table, however it is sorted."""
    sample = table.take(np.linspace(0, len(table) - 1, min(len(table), SAMPLE_ROWS)).astype(np.int64))
    for chunk in (sample, *table.chunks()):
        if (usable := complete(chunk)).any():
            return chunk.take(np.flatnonzero(usable)[:SAMPLE_ROWS])
    raise InputError("No row can be used: each one has a missing cell.")


def _found(table: Table, name: str) -> str:
    """`Table.find` looks at every column, which adds up in a table with thousands."""
    return name if name in table.columns and name not in table.faults else table.find(name)


def unfit(table: Table, name: str, strict: bool) -> str | None:
    column = table.columns[_found(table, name)]
    if name in table.levels:
        return "text"
    if np.isnan(column[0]) and np.isnan(column).all():
        return "empty"
    if strict or len(table.columns) == 1:
        return None
    if table.units.get(name, "").startswith(DAYS):
        return "a date"
    counts = len(column) > 20 and column[0] in (0, 1) and column[-1] - column[0] == len(column) - 1
    if is_identifier(table, name) or (counts and (np.diff(column[:SAMPLE_ROWS]) == 1).all()):
        return "a row number"
    return None


def is_identifier(table: Table, name: str) -> bool:
    """Whether a column is named like an ID or a row label, and holds distinct whole numbers."""
    if name in table.levels or not ID_NAME.search(name.strip()):
        return False
    values = np.asarray(table.columns[name][:CHUNK_CELLS])
    values = values[~np.isnan(values)]
    labels = name.lower().startswith("row") and "name" in name.lower()  # these repeat in stacked tables
    return bool((values % 1 == 0).all() and (labels or len(np.unique(values)) == len(values)))


def _moments(table: Table, names: list[str]) -> tuple[int, torch.Tensor, torch.Tensor, torch.Tensor]:
    """The complete rows' number, mean, sd and range. Sums are about a row, so offsets cost no digits."""
    rows = start = 0
    origin, sums, squares = torch.zeros(3, len(names), dtype=torch.float64, device="cpu")
    ends = []
    for chunk in table.chunks():
        x = matrix(chunk)
        if not (extremes := _range(x)).abs().max() < LARGEST:
            if (huge := x.abs() >= LARGEST).any():
                row, column = huge.nonzero()[0].tolist()
                where = f"Column {names[column]!r} has {float(x[row, column]):g} in row {start + row + 1}"
                raise InputError(f"{where}; correct it or leave the cell empty.")
            x = x[~x.isnan().any(1)]
            extremes = _range(x) if len(x) else x
        ends.append(extremes)
        origin = x[0].clone() if len(x) and not rows else origin
        sums += x.sub_(origin).T @ x.new_ones(len(x))
        squares += x.square_().T @ x.new_ones(len(x))
        rows, start = rows + len(x), start + len(chunk)
    mean = sums / max(rows, 1)
    sd = (squares / max(rows, 1) - mean**2).clamp(min=0).sqrt()
    return rows, origin + mean, sd, _range(torch.cat([*ends, origin[None]]))


def _range(x: torch.Tensor) -> torch.Tensor:
    """Each column's least and greatest value, (2, columns)."""
    columns = x.T.contiguous()
    return torch.stack([columns.amin(1), columns.amax(1)])
