"""Default priors give way to strong data: where one would hold its parameter back, it is widened.

A normal prior of scale s moves an estimate b of standard error e by about b·e/s² of its own sds.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import HalfNormal, LogNormal

from bbvi.core.latent import Values
from bbvi.data.dataset import Batch
from bbvi.models.glm.pilot import Mode, find_mode

if TYPE_CHECKING:
    from bbvi.models.glm.model import GLM

PILOT_ROWS = 2000
ROUNDS = 8
INFLATED = 2.0  # a feature's sd, over the spread that informs its slope; beyond this its prior follows
PULL = 0.1  # posterior sds by which a default may move an estimate
FAR = 2.0  # prior sds; a default that puts an estimate further out would distort the evidence
STRONG, CLEAR = 5.0, 3.0  # standard errors from zero: to overrule a default, and to go on widening
ROOM = 3.0  # a widened scale, over the estimate
CROWDED = 0.7  # an sd over its prior's scale. The pilot's sds are shrunk, so this errs low.


def beyond(ratio: np.ndarray) -> Tensor:
    """The factor for a prior's scale, given a feature's sd over the spread that informs its slope."""
    return torch.from_numpy(np.where(ratio > INFLATED, ratio, 1.0))


def widen(model: GLM, batch: Batch, matrix: Tensor, share: float) -> None:
    """Widen ``model.learned["scales"]`` by pilot fits to ``batch``, which is this ``share`` of the rows.

    Where the link saturates, a slope is decided by the bulk of a skewed feature and not by its sd, so the
    pilot starts from priors on that scale. In the end a default is kept wherever it would do no harm.
    """
    scales = model.learned["scales"]
    usual = dict(scales)
    if "coef" in scales:
        skew = beyond(1 / _bulk(matrix.numpy()))
        scales["coef"] = scales["coef"] * skew
        if (
            "intercept" in scales
        ):  # it is the predictor at the features' means, which may be far from the bulk
            offsets = (scales["coef"] * matrix.median(0).values)[..., skew > 1]
            scales["intercept"] = scales["intercept"].hypot(offsets.norm(dim=-1))
    groups, mode, least = [f"{group}_effect" for group in model.learned["groups"]], None, STRONG
    for _ in range(ROUNDS):
        held = {"group_sd": model.scale("group_sd").expand(len(groups))} if groups else {}
        try:
            found = find_mode(model, batch, held, groups, mode.values if mode else {})
        except RuntimeError:  # a likelihood of the user's that has no second derivative
            found = None
        if found is None:
            break
        mode = found
        wider, moved = _wider(model, mode, least * share**0.5), _moved(model, mode, STRONG * share**0.5)
        if not wider and not moved:
            break
        scales |= wider
        model.learned["moved"] |= moved
        model.adopt(model.learned)
        least = CLEAR
    for name in usual.keys() & {"intercept", "coef"} if mode else ():
        harmful = _holds_back(mode.values[name], mode.errors[name], usual[name])  # type: ignore[union-attr]
        scales[name] = scales[name].where(harmful, usual[name])


def _wider(model: GLM, mode: Mode, least: float) -> Values:
    """New scales for the default priors that hold back an estimate ``least`` standard errors from zero."""
    scales, found = model.learned["scales"], {}
    for name in scales.keys() & {"intercept", "coef"}:
        size, error = mode.values[name].abs(), mode.errors[name]
        cramped = (
            (size > least * error) & _holds_back(size, error, scales[name]) & (FAR * size > scales[name])
        )
        if cramped.any():
            found[name] = scales[name].where(~cramped, ROOM * size)
    if "group_sd" in scales:
        effects = model.own_effects(mode.values).values()
        sds = torch.stack([effect.square().mean().sqrt() for effect in effects])
        if (cramped := sds > CROWDED * scales["group_sd"]).any():
            found["group_sd"] = scales["group_sd"].where(~cramped, ROOM * sds)
    return found


def _moved(model: GLM, mode: Mode, least: float) -> dict[str, list[Any]]:
    """As `_wider`, for a built-in likelihood's own latents.

    A log-normal prior is moved to the estimate, as a wider one would reach values that overflow.
    """
    found: dict[str, list[Any]] = {}
    for name in mode.priors.keys() - model.own_priors():
        prior, log, error = mode.priors[name], mode.values[name], mode.errors[name]
        if name == "sigma" and isinstance(prior, HalfNormal) and log.exp() > CROWDED * prior.scale:
            found[name] = ["HalfNormal", ROOM * float(log.exp())]
        elif isinstance(prior, LogNormal):
            gap = (log - prior.loc).abs()
            if gap > least * error and _holds_back(gap, error, prior.scale):
                found[name] = ["LogNormal", float(log), float(prior.scale)]
    return found


def _holds_back(estimate: Tensor, error: Tensor, scale: Tensor) -> Tensor:
    return ((estimate.abs() + error) * error > PULL * scale**2) | (estimate.abs() > FAR * scale)


def _bulk(matrix: np.ndarray) -> np.ndarray:
    """Each column's spread by the median absolute deviation, among the rows that are not at its median."""
    gaps = np.abs(matrix - np.median(matrix, axis=0))
    return np.array([1.4826 * np.median(gap[gap > 0]) if gap.any() else 1.0 for gap in gaps.T])
