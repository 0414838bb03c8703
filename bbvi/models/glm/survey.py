"""One pass over a regression's complete rows, and the checks of each cell."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bbvi.data.table import Table
from bbvi.errors import InputError
from bbvi.models.levels import in_order, labels

SAMPLE_CELLS = 2**20
RULES = {  # for the columns with these parts
    "exposure": (lambda values: values <= 0, "an exposure must be above 0"),
    "weights": (lambda values: values < 0, "a weight cannot be negative"),
    "censored": (lambda values: (values != 0) & (values != 1), "it must be 1 for a lower bound, and else 0"),
}


def complete_chunks(table: Table) -> Iterator[tuple[Table, np.ndarray]]:
    """The rows with no missing cell, in memory a run at a time, and their numbers in the user's file."""
    done = 0
    for chunk in table.chunks():
        chunk = replace(chunk, columns={name: np.ascontiguousarray(v) for name, v in chunk.columns.items()})
        kept = np.flatnonzero(~np.any([chunk.missing(name) for name in chunk.columns], axis=0))
        if len(kept):
            yield chunk if len(kept) == len(chunk) else chunk.take(kept), done + kept + 1
        done += len(chunk)


def refuse(chunk: Table, rows: np.ndarray, column: str, wrong: np.ndarray, why: str) -> None:
    """Name the first row in which a column is ``wrong``, if there is one."""
    if wrong.any():
        at = int(wrong.argmax())
        value = chunk.columns[column][at]
        shown = repr(chunk.levels[column][value]) if column in chunk.levels else f"{value:.12g}"
        raise InputError(f"Column {column!r} has {shown} in row {rows[at]}, {why}.")


def check_numbers(chunk: Table, rows: np.ndarray, parts: Mapping[str, Any]) -> None:
    """``parts`` names the columns that `RULES` are for."""
    for name, values in chunk.columns.items():
        if values.dtype.kind == "f" and (wrong := np.isinf(values)).any():
            raise InputError(f"Column {name!r} must be finite, but is not in row {rows[wrong.argmax()]}.")
    for part, (breaks, rule) in RULES.items():
        if (name := parts[part]) in chunk.columns:
            refuse(chunk, rows, name, breaks(chunk.columns[name]), f"but {rule}")


class Census:
    """The number of complete ``rows``, the ``levels`` that they have, and a random ``sample`` of them."""

    def __init__(self, table: Table, factors: Sequence[str], parts: Mapping[str, Any]) -> None:
        self.rows = 0
        found: dict[str, set[Any]] = {name: set() for name in factors}
        samples: list[Table] = []
        share, random = SAMPLE_CELLS / len(table.columns) / len(table), np.random.default_rng(0)
        for chunk, rows in complete_chunks(table):
            check_numbers(chunk, rows, parts)
            for name in factors:
                found[name].update(pd.unique(chunk.columns[name]).tolist())
            picked = random.random(len(chunk)) < share
            picked[0] |= not samples
            samples.append(chunk.take(np.flatnonzero(picked)))
            self.rows += len(chunk)
        if not self.rows:
            gaps = {name: sum(int(c.missing(name).sum()) for c in table.chunks()) for name in table.columns}
            worst = max(gaps, key=gaps.__getitem__)
            raise InputError(f"Every row has a missing cell; column {worst!r} lacks {gaps[worst]:,} values.")
        columns = {name: np.concatenate([each.columns[name] for each in samples]) for name in table.columns}
        self.sample = replace(table, columns=columns, index=None)
        self.levels = {name: in_order(labels(table, name, found[name]), table, name) for name in factors}
