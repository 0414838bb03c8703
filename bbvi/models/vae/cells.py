"""An autoencoder's data: a table's columns or one array, as rows of cells of which some may be missing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from bbvi.data.table import Table
from bbvi.errors import InputError
from bbvi.models import numeric_columns
from bbvi.models.levels import Coder

MOST_CLASSES = 256
MOST_LEVELS, ROWS_A_LEVEL = 50, 3  # beyond these a text column is taken for names, unless it is asked for
SAMPLE_CELLS, FEWEST_SAMPLED = 2**19, 200


def choose(
    table: Table, wanted: Sequence[str] | str | None, besides: Sequence[str], most_levels: int
) -> dict[str, Any]:
    """The one array of several cells a row, if there is one; else the columns of numbers or few levels."""
    names = [
        table.find(name)
        for name in ([wanted] if isinstance(wanted, str) else wanted or ())
        if table.has(name)
    ]
    arrays = [name for name in (names if wanted else table.columns) if table.columns[name].ndim > 1]
    if len(arrays) > 1 and not wanted:
        raise InputError(f"The data holds several arrays, {arrays[:10]}; name one in data.columns.")
    reserved = {table.find(name) for name in besides}
    if len(arrays) == 1 and (not wanted or isinstance(wanted, str) or len(wanted) == 1):
        others = (
            {} if wanted else {n: "beside the array" for n in table.columns if n not in {*arrays, *reserved}}
        )
        shape = list(table.columns[table.find(arrays[0])].shape[1:])
        return {"columns": arrays, "array": True, "shape": shape, "left_out": others, "levels": {}}
    flat = table.flat()
    names = [flat.find(name) for name in ([wanted] if isinstance(wanted, str) else wanted or ())]
    if len(set(names)) < len(names):
        raise InputError(f"The columns {names} name one twice.")
    candidates = names or [name for name in flat.columns if name not in reserved]
    left_out = {name: why for name in candidates if (why := _unfit(flat, name, bool(names), most_levels))}
    used = [name for name in candidates if name not in left_out]
    if not used or (names and left_out):
        reasons = ", ".join(f"{name!r} is {why}" for name, why in list(left_out.items())[:8])
        raise InputError(f"This model needs numeric columns, but {reasons or 'there is none'}.")
    levels = {name: flat.levels[name] for name in used if name in flat.levels}
    return {"columns": used, "array": False, "shape": [len(used)], "left_out": left_out, "levels": levels}


def select(table: Table, learned: dict[str, Any], extras: Sequence[str]) -> Table:
    """The training columns, from the training rows or new ones; text becomes the training levels' codes."""
    names, shape = learned["columns"], learned["shape"]
    if learned["array"]:
        arrays = [name for name, column in table.columns.items() if column.ndim > 1]
        if len(arrays) == 1 and not table.has(names[0]):  # an array file has no name to match
            table = replace(
                table, columns={names[0] if k == arrays[0] else k: v for k, v in table.columns.items()}
            )
        table = table.select([*names, *extras])
        if np.prod(found := table.columns[names[0]].shape[1:]) != np.prod(shape) or (
            len(found) > 1 < len(shape) and list(found) != shape
        ):
            raise InputError(f"The model was fitted to rows of shape {tuple(shape)}, but these have {found}.")
        return table
    table = table.flat().select([*names, *extras])
    for name in table.levels.keys() - learned["levels"].keys():
        if table.levels[name]:
            raise InputError(f"The column {name!r} must be numeric, but it holds text.")
    columns = dict(table.columns)
    for name in {*learned["levels"], *table.levels}:
        known, present = learned["levels"].get(name, []), np.flatnonzero(~table.missing(name))
        columns[name] = np.full(len(table), np.nan, np.float32)
        columns[name][present] = Coder(name, known)(table.take(present))
        for row in np.flatnonzero(columns[name] == len(known))[:1]:
            raise InputError(
                f"Column {name!r} has a level in row {row + 1} not seen in training: {known[:10]}."
            )
    return replace(table, columns=columns, levels={})


def matrix(table: Table, learned: dict[str, Any]) -> np.ndarray:
    """A chunk of `select`'s table as (rows, cells), in the dtype that it came in."""
    if not learned["array"]:
        return np.stack([table.columns[name] for name in learned["columns"]], 1)
    column = table.columns[learned["columns"][0]]
    return column.toarray() if hasattr(column, "toarray") else np.asarray(column).reshape(len(table), -1)


def sample(table: Table, learned: dict[str, Any]) -> Table:
    count = min(len(table), max(FEWEST_SAMPLED, SAMPLE_CELLS // math.prod(learned["shape"])))
    return table.take(np.sort(np.random.default_rng(0).choice(len(table), count, replace=False)))


def names(learned: dict[str, Any]) -> list[str]:
    if not learned["array"]:
        return learned["columns"]
    return [f"{learned['columns'][0]}{j + 1}" for j in range(int(np.prod(learned["shape"])))]


def survey(table: Table, learned: dict[str, Any]) -> dict[str, Any]:
    """In one pass: each cell's least and greatest value and share of gaps, and whether it is always whole."""
    width = math.prod(learned["shape"])
    wholes = np.ones(width, bool)
    least, greatest, gaps = np.full(width, np.nan), np.full(width, np.nan), np.zeros(width)
    for chunk in table.chunks():
        x = matrix(chunk, learned)
        least, greatest = np.fmin(least, np.fmin.reduce(x)), np.fmax(greatest, np.fmax.reduce(x))
        gaps += np.isnan(x).sum(0) if has_gaps(x) else 0
        if x.dtype.kind == "f" and wholes.any():
            wholes &= ~(x > np.floor(x)).any(0)
    found = {"least": least, "greatest": greatest, "gaps": gaps / len(table), "wholes": wholes}
    return {name: torch.from_numpy(value).nan_to_num() for name, value in found.items()} | {
        "whole": bool(wholes.all())
    }


def has_gaps(x: np.ndarray) -> bool:
    return x.dtype.kind == "f" and bool(np.isnan(x.min(initial=0)))


def are_whole(x: np.ndarray) -> bool:
    return x.dtype.kind != "f" or not (x > np.floor(x)).any()


def _unfit(table: Table, name: str, strict: bool, most_levels: int) -> str | None:
    if 0 < len(table.levels.get(name, ())) <= most_levels:
        return None
    if why := numeric_columns.unfit(table, name, strict):
        return why
    column = table.columns[name]
    return "constant" if len(table) > 2 and not strict and np.nanmin(column) == np.nanmax(column) else None
