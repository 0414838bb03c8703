"""Default priors give way to strong data: where one would hold its parameter back, it is widened.

A normal prior of scale s moves an estimate b of standard error e by about b·e/s² of its own sds.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.distributions import HalfNormal, LogNormal

from bbvi.core.bijections import bijection
from bbvi.core.latent import Values
from bbvi.data.dataset import Batch, Dataset
from bbvi.distributions import Ordered
from bbvi.models.glm.pilot import Mode, find_mode
from bbvi.models.glm.predictor import Predictor
from bbvi.models.glm.priors import Prior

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
SD_PER_MAD = 1.4826  # of a normal


def beyond(ratio: np.ndarray) -> Tensor:
    """The factor for a prior's scale, given a feature's sd over the spread that informs its slope."""
    return torch.from_numpy(np.where(ratio > INFLATED, ratio, 1.0))


def widen(model: GLM, sample: Dataset) -> None:
    """Widen the scales in ``model.learned`` by pilot fits to some rows.

    Where the link saturates, a slope is decided by the bulk of a skewed feature and not by its sd, so the
    pilot starts from priors on that scale. In the end a default is kept wherever it would do no harm.
    """
    batch = sample.batch(sample.random_rows(PILOT_ROWS, 0))
    usual = {name: dict(each.stored["scales"]) for name, each in model.predictors.items()}
    stale = any([_follow_bulk(each, batch) for each in model.predictors.values()])  # noqa: C419
    mode, least, growth = None, STRONG, (model.learned["rows"] / batch.size) ** 0.5  # of z, in all the rows
    for _ in range(ROUNDS):
        if stale:
            model.adopt(model.learned)
        if (found := _pilot(model, batch, mode.values if mode else {})) is None:
            break
        mode = found
        changes = [_make_room(each, mode, least / growth) for each in model.predictors.values()]
        if not (stale := _move(model, mode, STRONG / growth) or any(changes)):
            break
        least = CLEAR
    for name, predictor in model.predictors.items() if mode else ():
        scales = predictor.stored["scales"]
        for kind, (size, error) in _estimates(predictor, mode).items():  # type: ignore[arg-type]
            scales[kind] = scales[kind].where(_holds_back(size, error, usual[name][kind]), usual[name][kind])


def _follow_bulk(predictor: Predictor, batch: Batch) -> bool:
    matrix, scales = predictor.matrix(batch)[:, predictor.slopes].numpy(), predictor.stored["scales"]
    gaps = np.abs(matrix - (medians := np.median(matrix, axis=0)))
    bulk = [SD_PER_MAD * np.median(gap[gap > 0]) if gap.any() else 1.0 for gap in gaps.T]
    skew = beyond(1 / np.array(bulk))
    scales["coef"] = scales["coef"] * skew
    offsets = (scales["coef"] * torch.from_numpy(medians))[
        skew > 1
    ]  # the intercept is at the means, not the bulk
    scales["intercept"] = scales["intercept"].hypot(offsets.norm())
    return bool((skew > 1).any())


def _pilot(model: GLM, batch: Batch, start: Values) -> Mode | None:
    """With the sds of groups and smooths held at their priors' scales."""
    held: Values = {}
    axes = {}
    for predictor in model.predictors.values():
        for kind in predictor.parameters.keys() & {"group_sd", "smooth_sd"}:
            held |= predictor.parameters[kind].split(predictor.parameters[kind].scale)
        for effects in predictor.effects:
            axes[effects.name] = -2 if effects.correlation else -1
            held |= {effects.correlation: torch.eye(effects.width)} if effects.correlation else {}
    try:
        return find_mode(model, batch, held, axes, start)
    except RuntimeError:  # a likelihood of the user's that has no second derivative
        return None


def _estimates(predictor: Predictor, mode: Mode) -> dict[str, tuple[Tensor, Tensor]]:
    found = {kind: each for kind, each in predictor.parameters.items() if kind in ("intercept", "coef")}
    return {
        kind: (each.assemble(mode.values).abs(), each.assemble(mode.errors)) for kind, each in found.items()
    }


def _make_room(predictor: Predictor, mode: Mode, least: float) -> bool:
    """Widen the priors that hold back an estimate ``least`` standard errors from zero, or crowd an sd."""
    scales, wanted = predictor.stored["scales"], {}
    for kind, (size, error) in _estimates(predictor, mode).items():
        cramped = (
            (size > least * error) & _holds_back(size, error, scales[kind]) & (FAR * size > scales[kind])
        )
        wanted[kind] = size.where(cramped, 0.0)
    if predictor.effects:
        sds = torch.cat(
            [each.by_column(mode.values).flatten(0, -2).square().mean(0).sqrt() for each in predictor.effects]
        )
        wanted["group_sd"] = sds.where(sds > CROWDED * scales["group_sd"], 0.0)
    scales |= {kind: scales[kind].maximum(ROOM * size) for kind, size in wanted.items()}
    return any(size.any() for size in wanted.values())


def _move(model: GLM, mode: Mode, least: float) -> bool:
    """The same for the likelihood's latents. A log-normal is moved, as a wider one would overflow."""
    found = {}
    for name in (model.learned["latents"].keys() & mode.priors.keys()) - model.own_priors():
        prior, free, error = mode.priors[name], mode.values[name], mode.errors[name]
        size = float(bijection(prior)(free).abs().max())
        if isinstance(prior, HalfNormal) and size > CROWDED * prior.scale:
            found[name] = Prior("HalfNormal", (ROOM * size,))
        elif isinstance(prior, Ordered) and size > prior.prior.stddev.max():
            found[name] = Prior("Normal", (0.0, ROOM * size))
        elif isinstance(prior, LogNormal):
            gap = (free - prior.loc).abs()
            if gap > least * error and _holds_back(gap, error, prior.scale):
                found[name] = Prior("LogNormal", (float(free), float(prior.scale)))
    for name, moved in found.items():
        model.learned["latents"][name]["moved"] = str(
            moved._replace(values=tuple(float(f"{value:.3g}") for value in moved.values))
        )
    return bool(found)


def _holds_back(size: Tensor, error: Tensor, scale: Tensor) -> Tensor:
    return ((size + error) * error > PULL * scale**2) | (size > FAR * scale)
