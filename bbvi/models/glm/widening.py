"""Default priors give way to strong data: where one would hold its parameter back, it is widened.

A normal prior of scale s moves an estimate b of standard error e by about b·e/s² of its own sds.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor
from torch.distributions import HalfNormal, LogNormal

from bbvi.core.bijections import bijection
from bbvi.core.latent import Values
from bbvi.data.dataset import Batch, Dataset
from bbvi.data.table import Table
from bbvi.distributions import Ordered
from bbvi.models.glm.pilot import PilotFit, find_mode
from bbvi.models.glm.predictor import CODES, Predictor
from bbvi.models.glm.preprocessing import RegressionPreprocessor
from bbvi.models.glm.priors import Prior
from bbvi.models.least_squares import TIED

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


def widen(model: RegressionPreprocessor, sample: Table) -> None:
    """Widen the scales in ``model.learned`` by pilot fits to some rows.

    A slope may be decided by a spread far below its feature's sd, so the pilot starts from priors on that
    spread. In the end a default is kept wherever it would do no harm.
    """
    learned, likelihood = model.learned, model.likelihood
    bounded = likelihood.built_in and likelihood.link == "identity"  # every effect, by the target's sd
    bounded &= len(model.predictors) == 1 and not learned["censored"]
    if bounded and not (learned["groups"] and learned["features"]):
        return
    rows = np.random.default_rng(0).choice(len(sample), min(len(sample), PILOT_ROWS), replace=False)
    batch = Dataset(sample.take(rows), model).whole()
    usual = {name: dict(each.stored["scales"]) for name, each in model.predictors.items()}
    within = [name for name, each in model.predictors.items() if _follow_groups(each, batch)]
    if bounded and not within:
        return
    skewed = [name for name, each in model.predictors.items() if not bounded and _follow_bulk(each, batch)]
    stale, mode, least = bool(within or skewed), None, STRONG
    growth = (learned["rows"] / batch.size) ** 0.5  # of a z score, in all the rows
    for _ in range(ROUNDS):
        if stale:
            model.adopt(learned)
        if (found := _pilot(model, batch, mode.values if mode else {})) is None:
            break
        mode = found
        changes = [_make_room(each, mode, least / growth) for each in model.predictors.values()]
        if not (stale := _move(model, mode, STRONG / growth) or any(changes)):
            break
        least = CLEAR
    if mode:
        for name, predictor in model.predictors.items():
            if _settle(predictor, mode, usual[name]) and name in within:
                start = {key: mode.values[key] for key in sorted(predictor.latents & mode.values.keys())}
                sds = predictor.parameters["group_sd"].split(_group_sds(predictor, mode))
                learned["rival"] = learned.get("rival", {}) | start | sds


def _follow_bulk(predictor: Predictor, batch: Batch) -> bool:
    """Where the link saturates, the bulk of a skewed feature decides its slope."""
    matrix, scales = predictor.matrix(batch)[:, predictor.slopes].numpy(), predictor.stored["scales"]
    gaps = np.abs(matrix - (medians := np.median(matrix, axis=0)))
    bulk = [SD_PER_MAD * np.median(gap[gap > 0]) if gap.any() else 1.0 for gap in gaps.T]
    skew = beyond(1 / np.array(bulk))
    scales["coef"] = scales["coef"] * skew
    offsets = scales["coef"] * torch.from_numpy(medians)  # the intercept is at the means, not in the bulk
    scales["intercept"] = scales["intercept"].hypot(offsets[..., skew > 1].norm())
    return bool((skew > 1).any())


def _follow_groups(predictor: Predictor, batch: Batch) -> bool:
    """A feature's spread within groups may decide its slope, with their effects undoing the rest."""
    matrix, scales = predictor.matrix(batch)[:, predictor.slopes], predictor.stored["scales"]
    ratios = torch.ones(matrix.shape[1])
    for group in dict.fromkeys(each.group for each in predictor.effects):
        _, codes, counts = batch[CODES.format(group)].unique(return_inverse=True, return_counts=True)
        means = matrix.new_zeros(len(counts), len(ratios)).index_add(0, codes, matrix) / counts[:, None]
        spread = ((matrix - means[codes]).square().sum(0) / (batch.size - len(counts))).sqrt()
        ratios = ratios.maximum(beyond((1 / spread).where(spread > TIED, 1.0).numpy()))
    if not (ratios > 1).any():
        return False
    scales |= {"coef": scales["coef"] * ratios, "group_sd": scales["group_sd"] * ratios.max()}
    return True


def _settle(predictor: Predictor, mode: PilotFit, usual: Values) -> bool:
    """Go back to the ``usual`` scales where they do no harm. Returns whether a group's sd needs more."""
    scales = predictor.stored["scales"]
    for kind, (size, error) in _estimates(predictor, mode).items():
        scales[kind] = scales[kind].where(_holds_back(size, error, usual[kind]), usual[kind])
    crowded = _group_sds(predictor, mode) > CROWDED * usual["group_sd"]
    scales["group_sd"] = scales["group_sd"].where(crowded, usual["group_sd"])
    return bool(crowded.any())


def _group_sds(predictor: Predictor, mode: PilotFit) -> Tensor:
    squares = [each.by_column(mode.values).flatten(0, -2).square().mean(0) for each in predictor.effects]
    return torch.cat([torch.zeros(0), *squares]).sqrt()


def _pilot(model: RegressionPreprocessor, batch: Batch, start: Values) -> PilotFit | None:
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


def _estimates(predictor: Predictor, mode: PilotFit) -> dict[str, tuple[Tensor, Tensor]]:
    found = {kind: each for kind, each in predictor.parameters.items() if kind in ("intercept", "coef")}
    return {
        kind: (each.assemble(mode.values).abs(), each.assemble(mode.errors)) for kind, each in found.items()
    }


def _make_room(predictor: Predictor, mode: PilotFit, least: float) -> bool:
    """Widen the priors that hold back an estimate ``least`` standard errors from zero, or crowd an sd."""
    scales, wanted = predictor.stored["scales"], {}
    for kind, (size, error) in _estimates(predictor, mode).items():
        cramped = (
            (size > least * error) & _holds_back(size, error, scales[kind]) & (FAR * size > scales[kind])
        )
        wanted[kind] = size.where(cramped, 0.0)
    sds = _group_sds(predictor, mode)
    wanted["group_sd"] = sds.where(sds > CROWDED * scales["group_sd"], 0.0)
    scales |= {kind: scales[kind].maximum(ROOM * size) for kind, size in wanted.items()}
    return any(size.any() for size in wanted.values())


def _move(model: RegressionPreprocessor, mode: PilotFit, least: float) -> bool:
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
