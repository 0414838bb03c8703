"""All that a regression remembers of its training table, and the checks on the way."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from bbvi.data.table import Table
from bbvi.errors import InputError
from bbvi.likelihoods import Likelihood
from bbvi.models.glm import degenerate, response
from bbvi.models.glm.columns import assign, listed
from bbvi.models.glm.design import Design, Survey
from bbvi.models.glm.nesting import find_parents, nest
from bbvi.models.glm.widening import beyond
from bbvi.models.least_squares import least_squares
from bbvi.models.levels import Coder, lookalikes

MOST_CELLS = 2**22  # of a design that is searched for collinearity


def learn(table: Table, asked: Mapping[str, Any]) -> tuple[dict[str, Any], Table]:
    """What to remember, and a sample of the usable rows. ``asked`` holds the arguments of `GLM`."""
    table, groups, combined = nest(table, listed(asked["groups"]))
    flat = table.flat()
    words = flat.levels.get(flat.find(asked["target"]), []) if isinstance(asked["target"], str) else []
    likelihood = response.with_columns_read(response.choose_likelihood(asked, len(words) == 2), flat)
    parts = assign(table, {**asked, "groups": groups}, [*likelihood.columns, *combined])
    target, exposure, notes = parts["target"], parts["exposure"], parts["notes"]

    used = flat.select(used_columns(parts, likelihood.columns, training=True))
    factors = {*used.levels, *parts["groups"], *parts["categorical"]} - {target}
    if target in used.levels or likelihood.link == "softmax":
        factors.add(target)
    for name in filter(None, [exposure, *(likelihood.columns if likelihood.roles else [])]):
        if name in factors:
            raise InputError(f"Column {name!r} must hold numbers, not levels.")
    survey = Survey(used, sorted(factors), exposure)
    levels = dict(survey.levels)
    if target in levels:
        levels[target] = response.target_levels(likelihood, target, levels[target], target in used.ordered)
    features = list(filter(survey.varies, parts["features"]))
    constant = [name for name in parts["features"] if not survey.varies(name)]
    notes += [f"Column {name!r} is not used as a feature: it is constant." for name in constant]
    for name in used.levels:
        if alike := lookalikes(levels.get(name, ())):
            notes.append(
                f"Column {name!r} has levels that look alike but count as different: "
                f"{', '.join(str(spellings[:4]) for spellings in alike[:3])}. Respell any that are the same."
            )

    coded = {target, *used.levels} & levels.keys()
    coders = {name: Coder(name, levels[name]) for name in coded}
    sample = response.as_batch(survey.sample.select([target, *likelihood.columns]), coders)
    sample.levels = levels
    calibration = likelihood.calibrate(sample[target], sample)
    if likelihood.link == "softmax":
        calibration["classes"] = len(levels[target])
    likelihood.adopt(calibration)
    response.check_target(likelihood, used, target, coders)
    if exposure and likelihood.link in ("identity", "logit", "softmax"):
        raise InputError(
            f"model.exposure needs a log link, which the likelihood {likelihood.name} does not have; "
            "try likelihood=poisson or likelihood=negative_binomial."
        )

    learned = {
        **parts,
        **survey.scaling(features),
        "features": features,
        "constant": constant,
        "levels": levels,
        "parents": find_parents(used, {group: levels[group] for group in parts["groups"]}),
        "coded": sorted(coded),  # the columns that the likelihood gets as codes
        "calibration": calibration,
        "log_exposure": survey.log_exposure,
        "reads": likelihood.columns,
        "two_words": len(words) == 2,
    }
    if likelihood.link in ("identity", "log_scale") and not survey.varies(target):
        raise InputError(f"The target {target!r} is the same in every usable row; there is nothing to fit.")
    inflation = _check_design(learned, likelihood, used, survey, sample[target].double().numpy())
    outputs = (likelihood.classes - 1,) if likelihood.classes else ()
    scales = {
        "intercept": torch.full(outputs, 5.0),
        "coef": 2.5 * beyond(inflation).expand(*outputs, -1),
        "group_sd": torch.full((len(parts["groups"]),), 2.5),
    }
    learned["scales"] = {
        k: scale for k, scale in scales.items() if asked[f"{k}_prior"] is None and scale.numel()
    }
    return learned | {
        "moved": {},
        "rows": survey.rows,
        "latents": likelihood.latents(sample[target], sample),
    }, survey.sample


def _check_design(
    learned: dict[str, Any], likelihood: Likelihood, table: Table, survey: Survey, y: np.ndarray
) -> np.ndarray:
    """Refuse a target that has no noise, note collinear features, and return each one's inflation."""
    design, target = Design(learned), learned["target"]
    groups = [design.coders[group] for group in learned["groups"]]
    noisy = likelihood.built_in and likelihood.link in ("identity", "log_scale")
    for group in groups:
        if noisy and likelihood.link == "identity" and group.unseen == survey.rows:
            raise InputError(
                f"Each level of {group.column!r} has one row, so its effects cannot be told from the noise "
                f"of the likelihood {likelihood.name}. Leave that group out."
            )
        degenerate.check_group(table, target, group, y, survey.rows, noisy=noisy)
    if not len(design.labels) + 1 < len(y) <= MOST_CELLS / max(1, len(design.labels)):
        return np.ones(len(design.labels))
    matrix, y = design.matrix(survey.sample), np.log(y) if noisy and likelihood.link == "log_scale" else y
    fit = least_squares(matrix, y - y.mean())
    if noisy and not learned["exposure"]:
        if fit.noise < degenerate.EXACT * y.std():
            raise InputError(
                f"The target {target!r} is an exact linear function of the features, so its noise has no "
                "posterior. Leave out the features that it was computed from."
            )
        if groups and degenerate.fitted_exactly(matrix, [group(survey.sample) for group in groups], y):
            raise InputError(
                f"The features and the groups {learned['groups']} give the target {target!r} exactly, so its "
                "noise has no posterior. Leave out those that it was computed from."
            )
    if tied := [label for label, is_tied in zip(design.labels, fit.tied[1:], strict=True) if is_tied]:
        learned["notes"].append(
            f"The features {tied[:10]} are collinear: only the prior tells their coefficients apart."
        )
    return fit.inflation[1:]


def used_columns(parts: Mapping[str, Any], reads: list[str], *, training: bool) -> list[str]:
    """New rows need neither the target nor the features that were constant."""
    first = [parts["target"], *parts.get("constant", [])] if training else []
    names = [*first, *parts["features"], *parts["groups"], parts["exposure"], *reads]
    return [name for name in dict.fromkeys(names) if name is not None]
