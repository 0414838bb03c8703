"""A design matrix. Each column is a product of numbers and of indicators of levels, standardised."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch

from bbvi.data.table import Table
from bbvi.errors import InputError
from bbvi.models.glm.formula.terms import Term, TermList, Variable
from bbvi.models.glm.survey import complete_chunks
from bbvi.models.levels import Coder

MOST_LEVELS = 2000  # of a feature, and of the cells of an interaction; a group may have any number
Column = list[tuple[str, int | None]]  # a table's columns, each with a level's position if it is a factor


class DesignMatrix:
    """``stored`` has the ``columns``, with their ``mean`` and ``sd``. The intercept is the empty product."""

    def __init__(self, stored: Mapping[str, Any], coders: Mapping[str, Coder]) -> None:
        self.columns: list[Column] = stored["columns"]
        self.mean, self.sd, self.coders = stored["mean"].cpu(), stored["sd"].cpu(), coders
        self.intercept = bool(self.columns) and not self.columns[0]
        levels = {name: list(coder.positions) for name, coder in coders.items()}
        self.labels = [
            ":".join(name if at is None else f"{name}={levels[name][at]}" for name, at in column)
            or "intercept"
            for column in self.columns
        ]

    def matrix(self, table: Table) -> np.ndarray:
        """Transposed, (columns, rows), so that each column is written in one run."""
        matrix = np.empty((len(self.columns), len(table)))
        for row, values in zip(matrix, _values(self.columns, table, self.coders), strict=True):
            row[:] = values
        matrix -= self.mean.numpy()[:, None]
        matrix /= self.sd.numpy()[:, None]
        return matrix


def expand(terms: TermList, levels: Mapping[str, list[str]]) -> list[Column]:
    """The terms' columns, in R's order. A factor loses its first level where other terms span that."""
    columns: list[Column] = [[]] if terms.intercept else []
    for term in _coded(terms):
        choices = [choices_of(variable, levels, reduced) for variable, reduced in term]
        if (count := math.prod(map(len, choices))) > MOST_LEVELS:
            raise InputError(
                f"The feature {':'.join(variable.columns[0] for variable, _ in term)!r} needs {count:,} "
                f"coefficients, and the limit is {MOST_LEVELS:,}. Make it a group instead, or leave it out."
            )
        columns += [list(reversed(column)) for column in itertools.product(*reversed(choices))]
    return columns


def choices_of(variable: Variable, levels: Mapping[str, list[str]], reduced: bool = False) -> Column:
    if variable.factor:
        return [(name, at) for name in variable.columns for at in range(reduced, len(levels[name]))]
    return [(name, None) for name in variable.columns]


def _coded(terms: TermList) -> Iterator[list[tuple[Variable, bool]]]:
    """Terms that together have full rank, and whether each variable in them is without its first level."""
    with_factors = [term for term in terms.terms if any(variable.factor for variable in term)]
    if all(terms.intercept and len(term) == 1 for term in with_factors):
        yield from ([(variable, True) for variable in term] for term in terms.terms)
        return
    from formulaic import Formula

    names = {variable: f"v{k}" for k, variable in enumerate(dict.fromkeys(itertools.chain(*terms.terms)))}
    variables = {name: variable for variable, name in names.items()}

    def written(term: Term) -> str:
        return ":".join(map(names.__getitem__, term))

    two_rows = {name: pd.Categorical([0, 1]) if v.factor else [0.0, 1.0] for v, name in names.items()}
    formula = Formula(" + ".join([str(int(terms.intercept)), *map(written, terms.terms)]))
    for entry in formula.get_model_matrix(
        pd.DataFrame(two_rows, index=[0, 1]), output="numpy"
    ).model_spec.structure:
        for scoped in entry.scoped_terms:
            reduced = {each.factor.expr: each.reduced for each in scoped.factors}
            if ordered := [factor.expr for factor in entry.term.factors if factor.expr in reduced]:
                yield [(variables[name], reduced[name]) for name in ordered]


def moments(
    columns: list[Column], table: Table, coders: Mapping[str, Coder], weights: str | None
) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and sd over the complete rows. The sd of a constant is exactly 0."""
    if not columns:
        return np.empty(0), np.empty(0)
    found = []  # of each chunk and column: weight, mean, variance, least and most
    for chunk, _ in complete_chunks(table):
        counts = np.asarray(chunk.columns[weights], float) if weights else None
        if total := len(chunk) if counts is None else counts.sum():
            each = ((v, np.average(v, weights=counts)) for v in _values(columns, chunk, coders))
            found.append(
                [(total, m, np.average((v - m) ** 2, weights=counts), v.min(), v.max()) for v, m in each]
            )
    sizes, means, variances, least, most = np.moveaxis(np.array(found), 2, 0)
    mean = np.average(means, 0, sizes)
    sd = np.sqrt(np.average(variances + (means - mean) ** 2, 0, sizes))
    return mean, np.where(most.max(0) - least.min(0) > 4 * np.spacing(abs(mean)), sd, 0.0)


def stored(columns: list[Column], mean: np.ndarray, sd: np.ndarray) -> dict[str, Any]:
    """What `DesignMatrix` takes. A column with no spread is left as it is."""
    tensors = {"mean": np.where(sd > 0, mean, 0.0), "sd": np.where(sd > 0, sd, 1.0)}
    return {"columns": columns} | {name: torch.from_numpy(values) for name, values in tensors.items()}


def _values(columns: list[Column], table: Table, coders: Mapping[str, Coder]) -> Iterator[np.ndarray]:
    factors = {name for column in columns for name, at in column if at is not None}
    codes = {name: coders[name](table) for name in factors}
    for column in columns:
        parts = (table.columns[name] if at is None else codes[name] == at for name, at in column)
        yield math.prod(parts, start=np.ones(len(table)))
