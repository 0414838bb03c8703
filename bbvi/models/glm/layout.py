"""What a `Predictor` keeps of the training rows: its designs, bases, starts and default priors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from bbvi.data.table import Table
from bbvi.models.glm import design, smooths
from bbvi.models.glm.design import Column, DesignMatrix
from bbvi.models.glm.formula.terms import Bar, Curve, Side
from bbvi.models.glm.nesting import find_parents
from bbvi.models.glm.predictor import offset, prefix_of
from bbvi.models.glm.survey import complete_chunks
from bbvi.models.glm.widening import beyond
from bbvi.models.least_squares import LeastSquares, least_squares
from bbvi.models.levels import Coder

INTERCEPT_SCALE, SCALE = 5.0, 2.5  # of the default priors
MOST_CELLS = 2**22  # of a design that is searched for collinearity
REMOTE = (
    10.0  # sds. Where 0 is further from a slope's mean, a group's intercept there is no sensible parameter.
)


@dataclass
class TrainingRows:
    """The training table's used columns, a random sample of its complete rows, and what reads them."""

    table: Table
    sample: Table
    levels: Mapping[str, list[str]]
    coders: Mapping[str, Coder]
    weights: str | None

    def moments(self, columns: list[Column]) -> tuple[np.ndarray, np.ndarray]:
        return design.moments(columns, self.table, self.coders, self.weights)

    def mean_offset(self, stored: Mapping[str, Any]) -> float:
        total = count = 0.0
        for chunk, _ in complete_chunks(self.table) if stored["offsets"] or stored["exposure"] else ():
            counts = self.counts(chunk)
            total, count = total + counts @ offset(stored, chunk), count + counts.sum()
        return float(total / count) if count else 0.0

    def counts(self, table: Table) -> np.ndarray:
        return np.asarray(table.columns[self.weights], float) if self.weights else np.ones(len(table))


def lay_out(
    side: Side, rows: TrainingRows, latent: str, exposure: str | None, *, may_centre: bool
) -> dict[str, Any]:
    """The designs. Columns are centred only where an intercept takes that up, so the model stays the same."""
    columns = design.expand(side.fixed, rows.levels)
    curves = [each for curve in side.curves for each in _smooths(curve, rows)]
    for curve in curves:  # the part that has no penalty; `by` a number, that includes its own effect
        (by,) = curve["by"]["columns"]
        columns += [by] if by and by[0][1] is None and by not in columns else []
        columns.append([(curve["column"], None), *by])
    mean, sd = rows.moments(columns)
    if side.fixed.intercept:
        kept = [at for at, column in enumerate(columns) if len(column) != 1 or sd[at] > 0]
        fixed = design.stored([columns[at] for at in kept], mean[kept], sd[kept])
    else:
        fixed = design.stored(columns, np.zeros_like(mean), np.hypot(mean, sd))
    groups = [each for bar in side.bars for each in _groups(bar, rows, may_centre)]
    alone = {each["group"]: each for each in groups if each["columns"] == [[]]}
    for name, (parent, codes) in find_parents(
        rows.table, {name: rows.levels[name] for name in alone}
    ).items():
        alone[name]["parent"] = f"{prefix_of(latent)}{parent}_effect", codes
    stored = {
        "fixed": fixed,
        "groups": groups,
        "smooths": curves,
        "offsets": side.offsets,
        "exposure": exposure,
    }
    return stored | {"offset": rows.mean_offset(stored) if side.fixed.intercept else 0.0}


def _groups(bar: Bar, rows: TrainingRows, may_centre: bool) -> list[dict[str, Any]]:
    """One for correlated columns, and else one for each. ``reach`` widens the prior of an intercept's sd."""
    columns = design.expand(bar.terms, rows.levels)
    mean, sd = rows.moments(columns) if columns != [[]] else (np.ones(1), np.zeros(1))
    distance = np.divide(np.abs(mean), sd, out=np.zeros_like(sd), where=sd > 0)
    centred = (distance > REMOTE) & (bar.terms.intercept and bar.correlated and may_centre)
    reach = np.ones(len(columns))
    if bar.terms.intercept:
        reach[0] = np.hypot(1, np.linalg.norm(distance[~centred]))
    else:
        sd = np.hypot(mean, sd)
    runs = [slice(None)] if bar.correlated else [slice(at, at + 1) for at in range(len(columns))]
    return [
        design.stored(columns[run], (mean * centred)[run], sd[run])
        | {"group": bar.group, "reach": reach[run].tolist()}
        for run in runs
    ]


def _smooths(curve: Curve, rows: TrainingRows) -> list[dict[str, Any]]:
    basis = smooths.learn_basis(curve.column, rows.sample.columns[curve.column], curve.size)
    found = []
    for by in [[choice] for choice in design.choices_of(curve.by, rows.levels)] if curve.by else [[]]:
        size = np.hypot(*rows.moments([by])) if curve.by and not curve.by.factor else np.ones(1)
        multiplier = design.stored([by], np.zeros(1), size)
        label = (
            ":".join([curve.column, *DesignMatrix(multiplier, rows.coders).labels]) if by else curve.column
        )
        found.append(basis | {"label": label, "column": curve.column, "by": multiplier})
    return found


def fit_sample(stored: dict[str, Any], rows: TrainingRows, y: np.ndarray) -> LeastSquares | None:
    """None where there are too few rows to tell anything, or too many cells to be quick."""
    fixed = DesignMatrix(stored["fixed"], rows.coders)
    if not (fixed.columns and len(fixed.columns) < len(y) <= MOST_CELLS / len(fixed.columns)):
        return None
    counts = rows.counts(rows.sample)
    roots = np.sqrt(counts / (counts.mean() or 1.0))
    return least_squares(fixed.matrix(rows.sample) * roots, y * roots)


def place(
    stored: dict[str, Any],
    rows: TrainingRows,
    fit: LeastSquares | None,
    centre: float,
    unit: float,
    start: float,
) -> None:
    """Add the predictor's ``centre`` and ``unit``, coefficients that give this ``start``, and priors.

    With no intercept the coefficients must reach the centre by themselves, so their priors are wider.
    """
    columns, reach = stored["fixed"]["columns"], 1.0
    first, begin = int(columns[:1] == [[]]), np.zeros(len(columns))
    if first:
        begin[0] = (start - centre) / unit
    else:
        reach = np.hypot(1, centre / unit)
        if level := fit_sample(stored, rows, start - offset(stored, rows.sample)):
            begin = level.coef / unit
    inflation = fit.inflation if fit else np.ones(len(columns))
    scales = {
        "intercept": torch.tensor(INTERCEPT_SCALE),
        "coef": SCALE * reach * beyond(inflation[first:]),
        "group_sd": SCALE * torch.tensor([size for each in stored["groups"] for size in each["reach"]]),
        "smooth_sd": torch.tensor(SCALE),
    }
    stored |= {"centre": centre, "unit": unit, "start": torch.from_numpy(begin), "scales": scales}
