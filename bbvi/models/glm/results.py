"""A fitted regression in the data's units: its parameters, predictions and closing lines."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from bbvi.core.approximation import Approximation
from bbvi.core.latent import Latent, Values
from bbvi.core.presenter import Presenter
from bbvi.core.summary import summarise
from bbvi.data.dataset import Batch, Dataset
from bbvi.models.glm import statement
from bbvi.models.glm.density import RegressionDensity
from bbvi.models.glm.preprocessing import RegressionPreprocessor
from bbvi.models.predictive import draws_for, predictions
from bbvi.torch_state import generator

SHOWN_PARAMETERS = 16


class RegressionPresenter(RegressionPreprocessor, Presenter):
    """Undoes the standardising, and predicts for old and new groups."""

    def report(self, draws: Values) -> Values:
        main, long = _reported(self, draws)
        return main | long

    def dims(self) -> dict[str, list[str]]:
        dims = {name: axes for each in self.predictors.values() for name, axes in each.dims().items()}
        return dims | {"cutpoints": ["threshold"]} if self.likelihood.link == "cumulative" else dims

    def coords(self) -> dict[str, list[Any]]:
        coords = {axis: labels for each in self.predictors.values() for axis, labels in each.coords().items()}
        coords |= {f"{group}_level": self.levels[group] for group in self.learned["groups"]}
        classes = self.levels.get(self.learned["target"], [])
        if self.likelihood.link == "cumulative":
            coords["threshold"] = [f"{lower}|{upper}" for lower, upper in itertools.pairwise(classes)]
        return coords | {"class": classes[1:]} if self.likelihood.classes else coords

    def for_new_rows(self, draws: Values, data: Dataset, repeatable: bool = False) -> Values:
        """With effects for each level that training did not have, drawn from its group's population."""
        coders, longer = self.group_coders(data.table), dict(draws)
        terms = [
            pair for each in self.predictors.values() for pair in each.with_sds(each.standardised(draws))
        ]
        for index, (effects, sds) in enumerate(terms):
            if effects.group in coders and (count := coders[effects.group].unseen - effects.levels):
                longer[effects.name] = effects.with_new_levels(
                    draws, sds, count, generator(index) if repeatable else None
                )
        return longer

    def predict(self, approximation: Approximation, data: Dataset) -> Iterator[dict[str, Any]]:
        """The response with its interval, or the predictor's if the likelihood offers only `log_prob`."""

        def predictor(latent: Latent, batch: Batch) -> Any:
            return SimpleNamespace(mean=self.predictor(latent, batch))

        count = min(draws_for(len(data)), len(approximation.weighted()[1]))
        draws, classes = (
            self.for_new_rows(approximation.sample(count, 0), data, repeatable=True),
            self.levels.get(self.learned["target"], []),
        )
        for columns in predictions(
            self.response, draws, data, self.likelihood.classes or self.likelihood.grades or 1
        ):
            if not columns:
                break
            yield _of_classes(classes, columns["probabilities"]) if "probabilities" in columns else columns
        else:
            return
        for columns in predictions(predictor, draws, data):
            yield dict(zip(("predictor", "predictor_q05", "predictor_q95"), columns.values(), strict=True))

    @property
    def rows_are_draws(self) -> bool:
        return not (self.learned["weights"] or self.learned["censored"])

    def statement(self) -> list[str]:
        return statement.lines(self)

    def describe(self, approximation: Approximation, data: Dataset) -> list[str]:
        lines = [
            f"Regression of {self.learned['target']!r} with the likelihood {self.likelihood.name}.",
            *statement.coding(self),
        ]
        draws, weights = approximation.weighted()
        table = summarise(_reported(self, draws)[0], weights, self.dims(), self.coords())
        shown = table[:SHOWN_PARAMETERS]
        width = max(map(len, shown["parameter"]), default=0)
        for row in shown.itertuples():
            lines.append(
                f"{row.parameter:<{width}}  {row.mean:>10.4g}   90% from {row.q05:.4g} to {row.q95:.4g}"
            )
        if len(table) > len(shown):
            lines.append(f"The summary has {len(table) - len(shown):,} more.")
        return lines


def _reported(model: RegressionDensity, draws: Values) -> tuple[Values, Values]:
    """The main parameters, and the long arrays of effects and weights."""
    main: Values = {}
    long: Values = {}
    own = dict(draws)
    for predictor in model.predictors.values():
        found = predictor.report(draws)
        main, long = main | found[0], long | found[1]
        own = {name: value for name, value in own.items() if name not in predictor.latents}
    if model.likelihood.link == "cumulative":
        first = model.predictors[""]
        own["cutpoints"] = own["cutpoints"] - first.reported_intercept(first.standardised(draws))[..., None]
    return main | own, long


def _of_classes(classes: list[Any], probabilities: np.ndarray) -> dict[str, Any]:
    classes = classes or list(range(probabilities.shape[1]))
    columns = {f"probability[{name}]": column for name, column in zip(classes, probabilities.T, strict=True)}
    return {"prediction": np.array(classes, dtype=object)[probabilities.argmax(1)], **columns}
