"""Targets that leave a regression nothing to estimate its noise from."""

from __future__ import annotations

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import lsmr

from bbvi.data.table import Table
from bbvi.errors import InputError
from bbvi.models.glm.nesting import by_level
from bbvi.models.levels import Coder

EXACT = 1e-11  # residuals' sd over the target's: rounding
COINCIDENCE = 1e-6  # a discrete target may agree within groups by a chance above this
FIRST_ROWS = 500  # a fit that is not exact on some rows is not exact on all
MOST_ITERATIONS = 300


def check_group(table: Table, target: str, group: Coder, y: np.ndarray, rows: int, *, noisy: bool) -> None:
    """Refuse a target with one value in each group. ``y`` is a sample of it, and ``rows`` counts all.

    A likelihood that is ``noisy`` fits the spread of a continuous target.
    """
    repeats, name = rows - group.unseen, group.column
    if not repeats or by_level(table, group, lambda chunk: chunk.columns[target]) is None:
        return
    agreement = np.square(np.unique(y, return_counts=True)[1] / len(y)).sum()
    if noisy or agreement**repeats < COINCIDENCE:
        raise InputError(
            f"The target {target!r} is constant within each level of {name!r}, so its rows are copies of "
            f"{group.unseen:,} observations and say nothing of the noise. Keep one row for each level, and "
            "leave that group out."
        )


def fitted_exactly(matrix: np.ndarray, groups: list[np.ndarray], y: np.ndarray) -> bool:
    """Whether y is a linear function of ``matrix`` (columns, rows) plus an effect for each group's code."""
    order = max(groups, key=np.max).argsort(kind="stable")
    for rows in (order[: FIRST_ROWS + 2 * len(matrix)], order):
        blocks = [sparse.csr_array(matrix[:, rows].T / np.sqrt(len(rows)))]
        for codes in groups:
            _, own, counts = np.unique(codes[rows], return_inverse=True, return_counts=True)
            blocks.append(sparse.csr_array((counts[own] ** -0.5, (np.arange(len(rows)), own))))
        design, centred = sparse.hstack(blocks, "csr"), y[rows] - y.mean()
        residual = lsmr(design, centred, atol=EXACT / 100, btol=EXACT / 100, maxiter=MOST_ITERATIONS)[3]
        if residual > EXACT * y.std() * np.sqrt(len(rows)):
            return False
    return len(y) > design.shape[1]
