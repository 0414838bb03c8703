"""Ordinary least squares on standardised columns, to see what the data alone says before a prior is set."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

TIED = 1e-7  # a combination of columns with less sd than this is constant, as in R's lm


class LeastSquares(NamedTuple):
    coef: np.ndarray  # of least length, where columns are tied
    inflation: np.ndarray  # 1 / the sd of what the other columns leave of each: the root of its VIF
    tied: np.ndarray  # whether each column is a linear function of the others
    noise: float  # the residuals' sd


def least_squares(matrix: np.ndarray, y: np.ndarray) -> LeastSquares:
    """``matrix`` is (columns, rows), with more rows than columns.

    By QR, since the normal equations lose a cubic in the year to rounding.
    """
    rows = len(y)
    triangle = np.linalg.qr(np.vstack([matrix, y]).T, mode="r") / np.sqrt(rows)
    left, sds, right = np.linalg.svd(triangle[:-1, :-1])
    kept, along = sds > TIED, left.T @ triangle[:-1, -1]
    inverse, freedom = right[kept].T / sds[kept], 1 - kept.sum() / rows
    return LeastSquares(
        inverse @ along[kept],
        np.linalg.norm(inverse, axis=1) * np.sqrt(freedom),
        (np.abs(right[~kept]) > 1e-4).any(0),
        float(np.hypot(triangle[-1, -1], np.linalg.norm(along[~kept])) / np.sqrt(freedom)),
    )
