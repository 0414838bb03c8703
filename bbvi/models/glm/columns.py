"""Which column of a table plays which part in a regression. The keys are a way to write a formula."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bbvi.data.table import Table
from bbvi.errors import InputError
from bbvi.models.glm.formula.frame import Frame
from bbvi.models.glm.formula.syntax import Node
from bbvi.models.glm.formula.terms import Bar, Formula, Reader, Side, Term, TermList, Variable
from bbvi.models.glm.nesting import nest
from bbvi.models.numeric_columns import is_identifier

MOST_DEFAULT_LEVELS = 100
PARTS = {
    "target": "the target",
    "features": "a feature",
    "groups": "a group",
    "exposure": "the exposure",
    "weights": "the weights",
    "censored": "the mark of censoring",
}
SINGLE = ("exposure", "weights", "censored")
COMPATIBLE = PARTS["features"], PARTS["exposure"]


def read_formula(
    table: Table, asked: Mapping[str, Any], reads: Sequence[str]
) -> tuple[Formula, Frame, dict[str, Any]]:
    """The formula that was ``asked`` for, as text or by the keys, and the table with what it derives.

    Then come the table's own names for the columns with a further part, and ``notes`` on those left out.
    The likelihood ``reads`` some columns, which are no default features.
    """
    table, groups, combined = nest(table, listed(asked["groups"]))
    flat, asked = table.flat(), {**asked, "groups": groups}
    if asked["formula"] is None and asked["target"] is None:
        raise InputError(
            f"glm needs model.target, the column to predict, or model.formula. "
            f"The columns are {list(flat.columns)[:30]}."
        )
    if isinstance(asked["target"], str) and "~" in asked["target"] and asked["target"] not in flat.columns:
        raise InputError(
            f"{asked['target']!r} is no column. A formula goes in model.formula, or GLM(formula=...)."
        )
    asked["target"] = None if asked["formula"] else asked["target"]
    parts = {part: _found(table, flat, asked[part]) for part in (*PARTS, "categorical", "columns")}
    if several := [part for part in ("target", *SINGLE) if len(parts[part]) > 1]:
        raise InputError(f"model.{several[0]} must be one column, not {parts[several[0]][:5]}.")
    taken: dict[str, str] = {}
    for part, words in PARTS.items():
        for name in parts[part]:
            if taken.setdefault(name, words) != words and (taken[name], words) != COMPATIBLE:
                raise InputError(f"Column {name!r} cannot be both {taken[name]} and {words}.")
    notes, categorical, spoken_for = [], parts["categorical"], {*taken, *combined, *map(flat.find, reads)}

    def others(besides: set[str]) -> list[str]:
        found = []
        for name in dict.fromkeys([*(parts["columns"] or flat.columns), *categorical]):
            if name in spoken_for or name in besides:
                continue
            if name not in categorical and (reason := _no_feature(flat, flat.find(name))):
                notes.append(f"Column {name!r} is not used as a feature: {reason}.")
            else:
                found.append(name)
        return found

    reader = Reader(table, categorical, others)
    if asked["formula"] is not None:
        formula = reader.read(asked["formula"])
    else:
        features = others(set()) if asked["features"] is None else parts["features"]
        if stray := sorted(set(categorical) - {*features, *spoken_for}):
            raise InputError(f"Column {stray[0]!r} is in model.categorical but not among model.features.")
        formula = _of_keys(flat, parts["target"][0], features, parts["groups"], categorical)
    formula.orders |= {flat.find(name): levels for name, levels in (asked["reference"] or {}).items()}
    return formula, reader.frame, {part: next(iter(parts[part]), None) for part in SINGLE} | {"notes": notes}


def _of_keys(
    table: Table, target: str, features: list[str], groups: list[str], categorical: list[str]
) -> Formula:
    terms: list[Term] = [
        (Variable((name,), name in table.levels or name in categorical),) for name in features
    ]
    shown = [
        f"factor({Node('name', name)})" if name in categorical else str(Node("name", name))
        for name in features
    ]
    shown += [f"(1 | {':'.join(str(Node('name', part)) for part in group.split(':'))})" for group in groups]
    side = Side(TermList(True, terms), [Bar(TermList(True, []), group) for group in groups])
    return Formula(f"{Node('name', target)} ~ {' + '.join(shown) or 1}", target, {"": side})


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
