"""What a model with an encoder makes of its observed cells. Each result is (rows, cells)."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Categorical

from bbvi.auto.encoded import Encoded, Inferred
from bbvi.core.cells import SideBySide
from bbvi.core.densities import log_prob, sample
from bbvi.core.latent import Given
from bbvi.core.model import Model
from bbvi.core.supports import elementary, stated_support
from bbvi.data.dataset import EXTREME, FILLED, Batch, Dataset
from bbvi.data.table import Table
from bbvi.errors import InputError
from bbvi.models.predictive import LACKING
from bbvi.torch_state import seeded

MOST_WRITTEN = 200  # cells a row, for rows.csv to hold them
GENERATED_AT_ONCE = 64  # rows that share a draw of the globals


def observed(model: Model, batch: Batch) -> Tensor:
    """With NaN in the gaps."""
    return model.report_observed(batch[str(model.observed)], batch)[0].reshape(batch.size, -1)


def log_likelihood(model: Model, inferred: Inferred) -> Tensor:
    """(rows,). Extreme cells have no say in a row's locals, but they count here."""
    if EXTREME not in inferred.batch:
        return inferred.log_likelihood
    terms = []
    for output, rows in inferred.runs:
        cells = log_prob(elementary(output), rows[str(model.observed)].where(rows[EXTREME], rows[FILLED]))
        terms.append(cells.where(rows[EXTREME], 0.0).flatten(1).sum(1))
    return inferred.log_likelihood + inferred.expected(terms).nan_to_num(-torch.inf)


def reconstructed(model: Model, inferred: Inferred, *, rounded: bool = False) -> Tensor:
    """Each cell's posterior mean, or its likeliest class. With ``rounded``, a count's is whole."""
    outputs, cells = [_by_column(model, *run) for run in inferred.runs], []
    with seeded(0):
        for name, part in outputs[0].parts.items():
            mean = inferred.expected([_mean(output.whole(name)) for output in outputs])
            whole = rounded and getattr(stated_support(part), "is_discrete", False)
            cells.append(
                mean.argmax(-1) if isinstance(part, Categorical) else mean.round() if whole else mean
            )
    return outputs[0].placed(cells)


def imputed(model: Model, inferred: Inferred, *, rounded: bool = False) -> Tensor:
    cells = observed(model, inferred.batch)
    gaps = cells.isnan()
    return cells.where(~gaps, reconstructed(model, inferred, rounded=rounded)) if gaps.any() else cells


def drawn(model: Model, output: Any, batch: Batch, mean: bool) -> Tensor:
    """From what the model returned; with ``mean``, before the likelihood's noise."""
    columns = _by_column(model, output, batch)
    if mean:
        means = ((part, _mean(columns.whole(name))) for name, part in columns.parts.items())
        return columns.joined(v.argmax(-1) if isinstance(part, Categorical) else v for part, v in means)
    try:
        return columns.sample()
    except LACKING:
        raise InputError("The model's distribution has no `sample`, so rows cannot be generated.") from None


def conditions(model: Model, given: Table | None = None) -> Dataset:
    """The rows to generate from: the ``given`` ones, or one, with blanks for the observed columns."""
    table, shapes = given or Table({}), model.cell_shapes()
    table = table.flat() if len(shapes) > 1 and not any(shapes.values()) else table
    try:
        table = model.select(table.with_blanks(shapes), training=False)
    except InputError as error:
        if given is not None:
            raise
        raise InputError(f"The model reads other columns too; give them with given=. {error}") from None
    for name in table.columns.keys() - shapes.keys():
        if table.missing(name).any():
            raise InputError(f"The given column {name!r} has a missing cell.")
    return Dataset(table, model, every=True)


def generated(
    model: Model, encoded: Encoded, rows: Dataset, count: int, seed: int, mean: bool = False
) -> Tensor:
    """``count`` new rows, which take the `conditions` in turn and keep the observed cells that they have."""
    conditioned = any(not observed(model, b).isnan().all() for b in rows.chunks(1024, sharded=False))
    with torch.no_grad(), seeded(seed):
        cells = torch.cat(
            list((_given_cells if conditioned else _from_prior)(model, encoded, rows, count, seed, mean))
        )
    if cells.isnan().any():
        raise InputError(
            "These rows cannot be generated: the model needs observed cells that were not given, or its "
            "distribution has no mean."
        )
    return cells


def _from_prior(
    model: Model, encoded: Encoded, rows: Dataset, count: int, seed: int, mean: bool
) -> Iterator[Tensor]:
    for start in range(0, count, GENERATED_AT_ONCE):
        batch = rows.batch(np.arange(start, min(start + GENERATED_AT_ONCE, count)) % len(rows))
        known = encoded.known(int(torch.randint(len(encoded.weights), ())))
        yield drawn(model, model(Given(known, batch.size), batch), batch, mean)


def _given_cells(
    model: Model, encoded: Encoded, rows: Dataset, count: int, seed: int, mean: bool
) -> Iterator[Tensor]:
    """By importance resampling of each row's locals."""
    for inferred in encoded.infer(rows.subset(np.arange(count) % len(rows)), seed=seed):
        cells = observed(model, inferred.batch)
        if inferred.weights.isfinite().all():
            fresh = inferred.resampled([drawn(model, *run, mean) for run in inferred.runs])
            cells = cells.where(~cells.isnan(), fresh)
        yield cells


def _by_column(model: Model, output: Any, batch: Batch) -> SideBySide:
    if isinstance(output, SideBySide):
        return output
    return SideBySide({"": output}, {"": batch[str(model.observed)].shape[1:]}, batch.size)


def _mean(distribution: Any) -> Tensor:
    """A class's probabilities; without a mean, a draw."""
    if isinstance(distribution, Categorical):
        return distribution.probs
    with suppress(*LACKING):
        return distribution.mean
    with suppress(*LACKING):
        return sample(distribution)
    raise InputError("The model's distribution needs a `mean` or `sample` to give cells back.")
