"""Groups within groups. ``school:class`` is each pair of labels, and ``school/class`` adds ``school``."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from bbvi.data.table import Table
from bbvi.models.glm.survey import complete_chunks
from bbvi.models.levels import Coder, labels, value_of


def parts_of(group: str) -> list[str]:
    return re.split("[:/]", group)


def nest(table: Table, groups: Sequence[str]) -> tuple[Table, list[str], list[str]]:
    """The table with a text column for each combination, all the groups, and the columns combined."""
    names, combined = [], []
    for group in groups:
        if len(parts_of(group)) == 1 or group.strip().casefold() in map(str.casefold, table.columns):
            names.append(group)
            continue
        terms = ([table.find(part) for part in term.split(":")] for term in group.split("/"))
        for columns in itertools.accumulate(terms):
            names.append(name := ":".join(columns))
            combined += columns
            if len(columns) > 1:
                codes, levels = _combinations(table.select(columns))
                table = replace(
                    table, columns=table.columns | {name: codes}, levels=table.levels | {name: levels}
                )
    return table, names, combined


def find_parents(table: Table, levels: dict[str, list[str]]) -> dict[str, Any]:
    """For each group that lies within a coarser one, its name and the parent of each level.

    ``levels`` are those of the groups. A parent gets one child at most, so the groups form chains.
    """
    coders = [Coder(name, found) for name, found in sorted(levels.items(), key=lambda item: len(item[1]))]
    parents: dict[str, Any] = {}
    for index, child in enumerate(coders):
        for parent in reversed(coders[:index]):
            free = all(name != parent.column for name, _ in parents.values())
            if free and (codes := by_level(table, child, parent)) is not None:
                parents[child.column] = [parent.column, torch.from_numpy(codes).long()]
                break
    return parents


def by_level(table: Table, group: Coder, values: Callable[[Table], np.ndarray]) -> np.ndarray | None:
    """The one value that each level of the group has; None if a level has several."""
    found = np.full(group.unseen, np.nan)
    for chunk, _ in complete_chunks(table):
        inner, outer = group(chunk), values(chunk)
        found[inner] = np.where(np.isnan(found[inner]), outer, found[inner])
        if (found[inner] != outer).any():
            return None
    return found


def _combinations(table: Table) -> tuple[np.ndarray, list[str]]:
    known: dict[tuple[str, ...], int] = {}
    codes, done = np.full(len(table), -1, np.int32), 0
    for chunk in table.chunks():
        complete = np.flatnonzero(~np.any([chunk.missing(name) for name in chunk.columns], axis=0))
        own, distinct = pd.MultiIndex.from_arrays([v[complete] for v in chunk.columns.values()]).factorize()
        texts = [labels(table, name, distinct.get_level_values(i)) for i, name in enumerate(table.columns)]
        keys = zip(*([str(value_of(text)) for text in column] for column in texts), strict=True)
        codes[done + complete] = np.array([known.setdefault(key, len(known)) for key in keys], np.int32)[own]
        done += len(chunk)
    return codes, [":".join(part.replace(":", r"\:") for part in key) for key in known]
