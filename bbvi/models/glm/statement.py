"""A regression's model and priors in words, in the data's units."""

from __future__ import annotations

from collections.abc import Iterator

from bbvi.models.glm.predictor import Predictor
from bbvi.models.glm.preprocessing import RegressionPreprocessor
from bbvi.models.glm.priors import in_words

MOST_PRIORS = 20  # lines for one array
FURTHER = {
    "trials": "Trials",
    "exposure": "Exposure",
    "weights": "Frequency weights",
    "censored": "Censored where 1",
}


def lines(model: RegressionPreprocessor) -> list[str]:
    learned = model.learned
    found = [learned["formula"], f"Likelihood: {model.likelihood.name}", *coding(model)]
    found += [f"{words}: {learned[part]}" for part, words in FURTHER.items() if learned[part]]
    for predictor in model.predictors.values():
        found += _priors(predictor)
    for name, own in learned["latents"].items():
        if name not in model.predictors:
            prior = model.replaced[name][0] if name in model.replaced else own["prior"]
            centred = (
                name == "cutpoints"
                and model.predictors[""].stored["has_cutpoints"]
                and not model.predictors[""].uncentred
            )
            found.append(f"{name}, at the features' means, ~ {prior}" if centred else f"{name} ~ {prior}")
    return found


def coding(model: RegressionPreprocessor) -> list[str]:
    """What the target's levels count as, and what the coefficients of factors are measured against."""
    found, levels = [], model.levels.get(model.learned["target"])
    if levels and model.likelihood.link == "cumulative":
        found.append(f"The classes' order is {' < '.join(levels)}.")
    elif levels and model.likelihood.classes:
        found.append(f"Log odds are against the class {levels[0]!r}.")
    elif levels:
        found.append(f"{levels[-1]!r} counts as 1 and {levels[0]!r} as 0.")
    columns = dict.fromkeys(
        tuple(column) for each in model.predictors.values() for column in each.design.columns
    )
    references = dict.fromkeys(  # of the factors whose second level has a column that the first lacks
        name
        for column in columns
        for name, at in column
        if at == 1 and tuple((other, 0 if other == name else k) for other, k in column) not in columns
    )
    if references:
        found.append(
            f"Reference levels: {', '.join(f'{name}={model.levels[name][0]}' for name in references)}."
        )
    return found


def _priors(predictor: Predictor) -> Iterator[str]:
    for kind, parameter in predictor.parameters.items():
        scales, chosen = (parameter.scale * parameter.unit).flatten(), parameter.chosen.flatten()
        defaults = [at for at in range(len(scales)) if not chosen[at]]
        for at in defaults[:MOST_PRIORS]:
            label, prior = parameter.labels[at], in_words(parameter.default(scales[at]))
            if kind == "intercept":
                middle = predictor.unit * predictor.origin
                label, prior = f"{label}, at the features' means,", f"Normal({middle:.6g}, {scales[at]:.3g})"
            yield f"{label} ~ {prior}"
        if len(defaults) > MOST_PRIORS:
            yield f"... and {len(defaults) - MOST_PRIORS:,} more of {parameter.name}"
        yield from (f"{name} ~ {prior}" for name, prior in parameter.given.items())
    for effects in predictor.effects:
        if effects.correlation:
            where = ", at the slopes' means," if effects.design.mean.any() else ""
            yield f"The correlations of {', '.join(effects.labels)}{where} ~ LKJ({effects.concentration:g})"
