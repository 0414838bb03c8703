"""Which column of a table plays which part in a regression."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bbvi.data.table import Table
from bbvi.errors import InputError
from bbvi.models.numeric_columns import is_identifier

MOST_DEFAULT_LEVELS = 100
PARTS = {
    "target": "the target",
    "features": "a feature",
    "groups": "a group",
    "exposure": "the exposure",
}
COMPATIBLE = PARTS["features"], PARTS["exposure"]


def assign(table: Table, asked: Mapping[str, Any], reserved: Sequence[str]) -> dict[str, Any]:
    """The table's own names for the columns that were ``asked`` for, and ``notes`` on those left out.

    Features default to the ``columns`` (or all columns) with no other part, the ``reserved`` ones aside.
    """
    flat = table.flat()
    if asked["target"] is None:
        raise InputError(f"glm needs model.target, the column to predict: one of {list(flat.columns)[:30]}.")
    parts = {part: _found(table, flat, asked[part]) for part in (*PARTS, "categorical", "columns")}
    for part in ("target", "exposure"):
        if len(parts[part]) > 1:
            raise InputError(f"model.{part} must be one column, not {parts[part][:5]}.")
    taken: dict[str, str] = {}
    for part, words in PARTS.items():
        for name in parts[part]:
            if taken.setdefault(name, words) != words and (taken[name], words) != COMPATIBLE:
                raise InputError(f"Column {name!r} cannot be both {taken[name]} and {words}.")

    notes, spoken_for = [], {*taken, *map(flat.find, reserved)}
    if asked["features"] is None:
        for name in dict.fromkeys([*(parts["columns"] or flat.columns), *parts["categorical"]]):
            if name in spoken_for:
                continue
            if name not in parts["categorical"] and (reason := _no_feature(flat, flat.find(name))):
                notes.append(f"Column {name!r} is not used as a feature: {reason}.")
            else:
                parts["features"].append(name)
    if stray := sorted(set(parts["categorical"]) - {*parts["features"], *spoken_for}):
        raise InputError(f"Column {stray[0]!r} is in model.categorical but not among model.features.")
    return {
        "target": parts["target"][0],
        "features": parts["features"],
        "groups": parts["groups"],
        "exposure": next(iter(parts["exposure"]), None),
        "categorical": parts["categorical"],
        "notes": notes,
    }


def listed(names: Any) -> list[str]:
    """None, one name or several, as a list."""
    return [] if names is None else [str(names)] if np.isscalar(names) else list(map(str, names))


def _found(table: Table, flat: Table, names: Any) -> list[str]:
    """The columns that a name or a list of names means; a matrix's name stands for all its columns."""
    found: list[str] = []
    for name in listed(names):
        is_matrix = name in table.columns and table.columns[name].ndim > 1
        found += map(flat.find, table.select([name]).flat().columns if is_matrix else [name])
    return list(dict.fromkeys(found))


def _no_feature(table: Table, name: str) -> str | None:
    """Why a column that nobody asked for would make a bad feature."""
    column = table.select([name])
    if all(chunk.missing(name).all() for chunk in column.chunks()):
        return "it is empty"
    if name in table.levels:
        count, rows = len(table.levels[name]), len(table)
        if count > MOST_DEFAULT_LEVELS or count > max(2, rows * (0.5 if count > 20 else 0.9)):
            return (
                f"with {count:,} different values it looks like an ID or free text "
                "(name it in model.groups or model.features to use it)"
            )
    elif is_identifier(table, name):
        return "it looks like an ID (name it in model.features to use it)"
    return None
