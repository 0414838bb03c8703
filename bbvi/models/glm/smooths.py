"""Penalised smooths of one variable: thin plate regression splines (Wood 2003), as in mgcv.

A smooth is a line, which is among the coefficients, plus basis · weights. The basis is scaled so that the
penalty ∫f″² is the weights' sum of squares: a normal prior on them, with a fitted sd, is then the penalty.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from scipy.interpolate import CubicSpline
from scipy.linalg import null_space

from bbvi.errors import InputError

MOST_KNOTS = 300
APART = 1e-9  # of the range; between closer knots a slope is all rounding
MOST_CELLS = 2**22  # of the basis at the rows on which it is centred


def learn_basis(name: str, x: np.ndarray, size: int) -> dict[str, torch.Tensor]:
    """The ``knots``, and the ``values`` there of up to ``size`` − 2 natural cubic splines.

    On the rows ``x`` each is orthogonal to a line, and weights of sd 1 give a curve of mean square 1.
    """
    knots, x = np.unique(x), x[:: 1 + len(x) * size // MOST_CELLS]
    knots = knots[np.diff(knots, prepend=-np.inf) > APART * np.ptp(knots)]
    if len(knots) < 3:
        raise InputError(f"The smooth {name} needs at least 3 different values.")
    knots = knots[np.linspace(0, len(knots) - 1, min(len(knots), MOST_KNOTS)).round().astype(int)]
    unit = (knots - knots.mean()) / knots.std()
    values, vectors = np.linalg.eigh(np.abs(unit[:, None] - unit) ** 3)
    kept = np.abs(values).argsort()[-size:]
    values, vectors = values[kept], vectors[:, kept]
    free = null_space(np.vstack([np.ones_like(unit), unit]) @ vectors)  # linear beyond the outer knots
    penalties, axes = np.linalg.eigh(free.T @ (values[:, None] * free))
    basis = (vectors * values) @ free @ axes[:, ::-1] / np.sqrt(np.abs(penalties[::-1]))
    at_rows = _interpolate(knots, basis, x)
    slope, constant = np.polyfit((x - knots.mean()) / knots.std(), at_rows, 1)
    basis -= constant + unit[:, None] * slope
    basis *= np.sign(basis[-1]) / np.sqrt(np.square(_interpolate(knots, basis, x)).sum(1).mean())
    return {"knots": torch.from_numpy(knots), "values": torch.from_numpy(basis)}


def basis(stored: Mapping[str, Any], x: np.ndarray) -> np.ndarray:
    """(rows, weights)"""
    return _interpolate(stored["knots"].numpy(), stored["values"].numpy(), x)


def _interpolate(knots: np.ndarray, values: np.ndarray, x: np.ndarray) -> np.ndarray:
    spline, inside = CubicSpline(knots, values, bc_type="natural"), np.clip(x, knots[0], knots[-1])
    return spline(inside) + (x - inside)[:, None] * spline(inside, 1)
