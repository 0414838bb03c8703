"""The posterior predictive check, for any model whose distribution can be sampled."""

from __future__ import annotations

import copy

import numpy as np

from bbvi.core.approximation import Approximation
from bbvi.core.joint import Joint
from bbvi.core.model import Model
from bbvi.core.presenter import Scene
from bbvi.data.dataset import Dataset
from bbvi.figures import Plot, predictive_check
from bbvi.models.predictive import outcomes

COPIES = 60
MOST_COLUMNS = 6
FEWEST_ROWS, USUAL_ROWS = 8, 100
USUAL_CELLS, MOST_CELLS = 2**14, 2**17
ROW_WORK = 2**20
MOST_COUPLED_ROWS = 100_000


def checks(model: Model, approximation: Approximation, data: Dataset, sample: Dataset) -> list[Plot]:
    """Histograms of the observations beside copies simulated from the posterior.

    Each copy draws new locals from their prior, which tests that prior too. Rows that depend on each other
    are simulated all together, and keep their fitted locals.
    """
    if model.observed is None or not model.rows_are_draws:
        return []
    draws = copy.copy(approximation).sample(COPIES, 0)
    if independent := rows_independent(model, sample):
        width = sample.batch(slice(0, 1))[model.observed].numel()
        own = model.learned.get("locals", ())
        rows = _affordable_rows(width, sum(v[0].numel() for k, v in draws.items() if k not in own))
        batch = sample.batch(sample.random_rows(rows, 0))
    elif len(data) <= MOST_COUPLED_ROWS:
        batch = data.whole()
    else:
        return []
    if (copies := outcomes(Scene(model.response, draws, batch, fresh=independent), "sample", COPIES)) is None:
        return []
    observed, names = model.report_observed(batch[model.observed], batch)
    simulated = model.report_observed(copies, batch)[0].reshape(COPIES, batch.size, -1)
    cells = observed.reshape(batch.size, -1).double().numpy()
    replicas = np.where(np.isnan(cells), np.nan, simulated.double().numpy())
    if cells.shape[1] == 1 and not names:
        levels = model.levels.get(model.observed, ())
        return [predictive_check(model.observed, cells[:, 0], replicas[..., 0], levels)]
    return _by_column(names or [f"{model.observed}[{j + 1}]" for j in range(cells.shape[1])], cells, replicas)


def _affordable_rows(width: int, elements: int) -> int:
    """A row of several cells may cost a pass over every latent element, as with a covariance matrix."""
    usual = min(USUAL_CELLS // width, ROW_WORK // max(1, elements) if width > 1 else USUAL_CELLS)
    return max(FEWEST_ROWS, min(USUAL_ROWS, MOST_CELLS // width), usual)


def _by_column(names: list[str], cells: np.ndarray, replicas: np.ndarray) -> list[Plot]:
    """Every column; or, of many, the sum over a row, which tests their dependence, and the most varied."""
    columns = np.flatnonzero(np.isfinite(cells).any(0))
    plots = []
    if len(columns) > MOST_COLUMNS:
        plots.append(predictive_check("sum of a row", np.nansum(cells, -1), np.nansum(replicas, -1)))
        columns = np.sort(columns[np.nanstd(cells[:, columns], 0).argsort()[1 - MOST_COLUMNS :]])
    return plots + [predictive_check(names[j], cells[:, j], replicas[..., j]) for j in columns]


def rows_independent(model: Model, sample: Dataset) -> bool:
    try:
        return Joint(model, sample).rows_independent
    except (RuntimeError, IndexError, ValueError):  # it needs all its rows
        return False
