"""All that a regression remembers of its training table, and the checks on the way."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from bbvi.data.table import Table
from bbvi.errors import InputError
from bbvi.models.glm import response
from bbvi.models.glm.columns import assign, listed
from bbvi.models.glm.design import Design, Survey
from bbvi.models.glm.nesting import find_parents, nest
from bbvi.models.levels import Coder, lookalikes


def learn(table: Table, asked: Mapping[str, Any]) -> dict[str, Any]:
    """Two passes over the table, in chunks. ``asked`` holds the arguments of `GLM`."""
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
        levels[target] = response.target_levels(likelihood, target, levels[target])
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
    tied, exact = Design(learned).dependencies(survey.sample, sample[target].double().numpy())
    if likelihood.link in ("identity", "log_scale") and not survey.varies(target):
        raise InputError(f"The target {target!r} is the same in every usable row; there is nothing to fit.")
    if exact and likelihood.takes_unit:
        raise InputError(
            f"The target {target!r} is an exact linear function of the features, so its noise has no "
            "posterior. Leave out the features that it was computed from."
        )
    if tied:
        notes.append(
            f"The features {tied[:10]} are collinear: only the prior tells their coefficients apart."
        )
    return learned


def used_columns(parts: Mapping[str, Any], reads: list[str], *, training: bool) -> list[str]:
    """New rows need neither the target nor the features that were constant."""
    first = [parts["target"], *parts.get("constant", [])] if training else []
    names = [*first, *parts["features"], *parts["groups"], parts["exposure"], *reads]
    return [name for name in dict.fromkeys(names) if name is not None]
