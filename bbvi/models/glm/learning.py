"""All that a regression remembers of its training table."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from bbvi.data.table import Table
from bbvi.errors import InputError
from bbvi.likelihoods import Likelihood
from bbvi.models.glm import degenerate, response
from bbvi.models.glm.columns import listed, read_formula
from bbvi.models.glm.design import DesignMatrix
from bbvi.models.glm.formula.terms import Formula
from bbvi.models.glm.layout import TrainingRows, fit_sample, lay_out, place
from bbvi.models.glm.nesting import nest
from bbvi.models.glm.predictor import offset
from bbvi.models.glm.survey import RULES, Census
from bbvi.models.levels import Coder, lookalikes


def learn(table: Table, asked: Mapping[str, Any]) -> tuple[dict[str, Any], Table]:
    """What to remember, and a sample of the usable rows. ``asked`` holds the arguments of `GLM`."""
    likelihood = response.choose_likelihood(asked)
    if likelihood.built_in and asked["formula"]:  # which may give the trials
        reads = listed(asked["trials"])
    else:
        reads = response.with_columns_read(likelihood, table.flat()).columns
    formula, frame, learned = read_formula(table, asked, reads)
    if formula.trials and asked["trials"]:
        raise InputError("cbind() gives the number of trials; leave model.trials out.")
    learned |= {"formula": formula.text, "target": formula.target, "groups": formula.groups}
    learned |= {"derived": frame.derived, "summaries": frame.summaries}
    learned["trials"] = formula.trials or asked["trials"]
    learned["two_words"] = len(frame.table.levels.get(formula.target, ())) == 2
    likelihood = response.choose_likelihood({**asked, "trials": learned["trials"]}, learned["two_words"])
    likelihood = response.with_columns_read(likelihood, frame.table)
    rows = _survey(learned, formula, likelihood, frame.table)

    may_centre = not any("group_" in name for name in asked["priors"] or ())
    learned["predictors"] = {
        name: lay_out(side, rows, name, None if name else learned["exposure"], may_centre=may_centre)
        | {"has_cutpoints": not name and likelihood.link == "cumulative"}
        for name, side in formula.sides.items()
    }
    _drop_constants(learned)
    _calibrate(learned, likelihood, rows)
    y = degenerate.check_target(learned, likelihood, rows, known_noise="sigma" in (asked["priors"] or ()))
    for name in formula.sides:
        _place(learned, name, likelihood, rows, y)
    return learned, rows.sample


def _survey(learned: dict[str, Any], formula: Formula, likelihood: Likelihood, table: Table) -> TrainingRows:
    """Add which columns are used and how, and the levels of those that have them."""
    target, groups, variables = formula.target, formula.groups, formula.variables
    features = list(dict.fromkeys(name for each in variables for name in each.columns))
    factors = {name for each in variables if each.factor for name in each.columns}
    amounts = [learned[part] for part in (*RULES, "trials") if learned[part]]
    names = dict.fromkeys([target, *features, *groups, *amounts, *likelihood.columns])
    used = nest(table, groups)[0].select(list(names))
    if texts := [name for name in amounts if name in used.levels]:
        raise InputError(f"Column {texts[0]!r} must hold numbers, not levels.")
    coded = set(used.levels)  # the columns that the likelihood gets as codes
    if likelihood.link in response.OF_CLASSES or target in formula.orders:
        coded.add(target)
    survey = Census(used, sorted({*coded, *factors, *groups}), learned)
    levels = _in_order(survey.levels, formula.orders)
    if target in coded:
        named = len(formula.orders.get(target, ()))
        levels[target] = response.target_levels(
            likelihood, target, levels[target], named, target in used.ordered
        )
    for name in used.levels:
        if alike := lookalikes(levels[name]):
            learned["notes"].append(
                f"Column {name!r} has levels that look alike but count as different: "
                f"{', '.join(str(spellings[:4]) for spellings in alike[:3])}. Respell any that are the same."
            )
    numbers = {name for each in variables if not each.factor for name in each.columns}
    learned |= {
        "features": features,
        "reads": likelihood.columns,
        "levels": levels,
        "coded": sorted(coded),
        "factors": sorted(factors | coded.difference(groups)),
        "numbers": [name for name in names if name in numbers or name not in levels],
        "rows": survey.rows,
    }
    coders = {name: Coder(name, found) for name, found in levels.items()}
    rows = TrainingRows(used, survey.sample, levels, coders, learned["weights"])
    if not rows.counts(rows.sample).any():
        raise InputError(f"The weights in {learned['weights']!r} are all 0.")
    return rows


def _in_order(levels: dict[str, list[str]], orders: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """With the levels that the user named first."""
    for name, order in orders.items():
        if name not in levels:
            raise InputError(f"model.reference names {name!r}, which is no factor of this model.")
        coder = Coder(name, levels[name])
        places = coder(Table({name: np.arange(len(order))}, {name: order})).tolist()
        if coder.unseen in places:
            absent = order[places.index(coder.unseen)]
            raise InputError(f"No usable row has {absent!r} in {name!r}; its levels are {levels[name][:20]}.")
        levels[name] = [levels[name][at] for at in dict.fromkeys([*places, *range(coder.unseen)])]
    return levels


def _drop_constants(learned: dict[str, Any]) -> None:
    """New rows need not have the features that no design has."""
    predictors = learned["predictors"].values()
    designs = [design for each in predictors for design in (each["fixed"], *each["groups"])]
    needed = {name for design in designs for column in design["columns"] for name, _ in column}
    needed.update(*(each["offsets"] for each in predictors))
    learned["constant"] = constant = [name for name in learned["features"] if name not in needed]
    learned["features"] = [name for name in learned["features"] if name in needed]
    learned["notes"] += [f"Column {name!r} is not used as a feature: it is constant." for name in constant]


def _calibrate(learned: dict[str, Any], likelihood: Likelihood, rows: TrainingRows) -> None:
    """Fit the likelihood to the target's units, and check that it suits the target and the formula."""
    target, main = learned["target"], learned["predictors"][""]
    coders = {name: rows.coders[name] for name in learned["coded"]}
    sample = response.as_batch(rows.sample.select([target, *likelihood.columns]), coders)
    sample.levels, y = learned["levels"], sample[target]
    counts = torch.from_numpy(rows.counts(rows.sample)) if rows.weights else None
    calibration = likelihood.calibrate(y, sample, counts)
    if calibration["link"] == "identity" and main["offsets"]:
        rest = y - torch.from_numpy(offset(main, rows.sample) - main["offset"])
        calibration = likelihood.calibrate(rest, sample, counts)
    if likelihood.link in response.OF_CLASSES:  # the sample may lack the last
        calibration = likelihood.calibrate(torch.cat([y, torch.tensor([coders[target].unseen - 1])]))
    likelihood.adopt(calibration)
    response.check_target(likelihood, rows.table, target, coders)
    learned |= {"calibration": calibration, "latents": response.own_latents(likelihood, y, sample)}
    if learned["exposure"] and likelihood.link in ("identity", "logit", *response.OF_CLASSES):
        raise InputError(
            f"model.exposure needs a log link, which the likelihood {likelihood.name} does not have; "
            "try likelihood=poisson or likelihood=negative_binomial."
        )
    if likelihood.link == "softmax" and (main["offsets"] or learned["censored"]):
        raise InputError("Classes with no order can have neither an offset nor censoring.")
    if main["has_cutpoints"] and main["fixed"]["columns"][:1] != [[]]:
        raise InputError("Under likelihood=ordinal the cutpoints are the intercept; leave out 0 + and - 1.")


def _place(
    learned: dict[str, Any], name: str, likelihood: Likelihood, rows: TrainingRows, y: np.ndarray | None
) -> None:
    """Give a predictor its start and default priors. ``y`` is a continuous target, on the link's scale."""
    stored = learned["predictors"][name]
    fit = fit_sample(stored, rows, np.zeros(len(rows.sample)) if y is None else y)
    if fit and y is not None and not name:
        degenerate.check_noise(learned, rows, y, fit.noise)
    if fit and fit.tied.any():
        fixed = DesignMatrix(stored["fixed"], rows.coders)
        tied = [fixed.labels[at] for at in np.flatnonzero(fit.tied) if fixed.columns[at]]
        learned["notes"].append(
            f"The features {tied[:10]} are collinear: only the prior tells their coefficients apart."
        )
    scalars = {
        latent: own["centre"] for latent, own in learned["latents"].items() if own["centre"] is not None
    }
    if not name:
        place(stored, rows, fit, *map(float, (likelihood.centre, likelihood.unit, likelihood.start)))
    elif name in scalars:
        place(stored, rows, fit, scalars[name], 1.0, scalars[name])
    else:
        raise InputError(
            f"The formula predicts {name!r}, but the likelihood {likelihood.name} has "
            f"{list(scalars) or 'no latent'} to predict."
        )
