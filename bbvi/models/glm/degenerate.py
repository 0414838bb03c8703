"""Targets that leave a regression nothing to estimate its noise from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse, special
from scipy.sparse.linalg import lsmr

from bbvi.errors import InputError
from bbvi.likelihoods import Likelihood
from bbvi.models.glm.design import DesignMatrix
from bbvi.models.glm.layout import TrainingRows
from bbvi.models.glm.nesting import by_level
from bbvi.models.glm.predictor import offset
from bbvi.models.levels import Coder

EXACT = 1e-11  # residuals' sd over the target's: rounding
COINCIDENCE = 1e-6  # a discrete target may agree within groups by a chance above this
FIRST_ROWS = 500  # a fit that is not exact on some rows is not exact on all
MOST_ITERATIONS = 300
LINKS = {"identity": np.positive, "log_scale": np.log, "logit": special.logit}  # of continuous targets


def check_target(
    learned: Mapping[str, Any], likelihood: Likelihood, rows: TrainingRows, *, known_noise: bool
) -> np.ndarray | None:
    """Refuse a target that is constant, or is so within groups.

    If the likelihood fits the noise of a continuous one, returns its sample on the predictor's scale.
    """
    target, main, link = learned["target"], learned["predictors"][""], likelihood.link
    y = np.asarray(rows.sample.columns[target], float)
    noisy = likelihood.built_in and link in LINKS and bool(learned["latents"])
    if (noisy or link in ("identity", "log_scale")) and not rows.moments([[(target, None)]])[1].any():
        raise InputError(f"The target {target!r} is the same in every usable row; there is nothing to fit.")
    confounded = noisy and "sigma" in learned["latents"] and "sigma" not in learned["predictors"]
    agreement = np.square(np.unique(y, return_counts=True)[1] / len(y)).sum() if main["groups"] else 1.0
    for group in _with_intercepts(main, rows):
        repeats = learned["rows"] - group.unseen
        if not repeats and confounded and not known_noise:
            raise InputError(
                f"Each level of {group.column!r} has one row, so its effects cannot be told from the noise "
                f"of the likelihood {likelihood.name}. Leave that group out."
            )
        telling = repeats and (noisy or agreement**repeats < COINCIDENCE)
        if telling and by_level(rows.table, group, lambda chunk: chunk.columns[target]) is not None:
            raise InputError(
                f"The target {target!r} is constant within each level of {group.column!r}, so its rows are "
                f"copies of {group.unseen:,} observations and say nothing of the noise. Keep one row for "
                "each level, and leave that group out."
            )
    if not noisy:
        return None
    y = LINKS[link](y) - offset(main, rows.sample)
    return y - y.mean() if main["fixed"]["columns"][:1] == [[]] else y


def check_noise(learned: Mapping[str, Any], rows: TrainingRows, y: np.ndarray, noise: float) -> None:
    """Refuse a y that the features, which leave this ``noise``, or they and the groups give exactly."""
    target, main = learned["target"], learned["predictors"][""]
    if noise <= EXACT * y.std():
        raise InputError(
            f"The target {target!r} is an exact linear function of the features, so its noise has no "
            "posterior. Leave out the features that it was computed from."
        )
    codes = {group.column: group(rows.sample) for group in _with_intercepts(main, rows)}
    if codes and _fitted_exactly(
        DesignMatrix(main["fixed"], rows.coders).matrix(rows.sample), [*codes.values()], y
    ):
        raise InputError(
            f"The features and the groups {list(codes)} give the target {target!r} exactly, so its "
            "noise has no posterior. Leave out those that it was computed from."
        )


def _with_intercepts(predictor: Mapping[str, Any], rows: TrainingRows) -> list[Coder]:
    return [rows.coders[each["group"]] for each in predictor["groups"] if not each["columns"][0]]


def _fitted_exactly(matrix: np.ndarray, groups: list[np.ndarray], y: np.ndarray) -> bool:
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
