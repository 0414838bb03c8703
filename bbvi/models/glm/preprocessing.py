"""From a table to a regression's batches."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from bbvi.data.preprocessor import Preprocessor
from bbvi.data.table import Table
from bbvi.errors import InputError
from bbvi.likelihoods import resolve
from bbvi.models.glm.columns import listed
from bbvi.models.glm.density import CENSORED, WEIGHTS, RegressionDensity
from bbvi.models.glm.formula.frame import Frame
from bbvi.models.glm.formula.syntax import parse
from bbvi.models.glm.formula.terms import only_factors
from bbvi.models.glm.nesting import nest, parts_of
from bbvi.models.glm.predictor import CODES, Predictor, prefix_of
from bbvi.models.glm.priors import Prior, Priors
from bbvi.models.glm.response import check_target, choose_likelihood, numbers
from bbvi.models.glm.survey import check_numbers, complete_chunks, refuse
from bbvi.models.levels import Coder, labels, value_of

SCALES = ("intercept_prior", "coef_prior", "group_sd_prior", "sigma_prior", "concentration_prior")
NEW_LEVELS = "<new levels>"  # among a table's constants: for each group to use, a `Coder` with its new levels


class RegressionPreprocessor(RegressionDensity, Preprocessor):
    """Builds the density from what was learned, and gives any rows the training columns and scaling."""

    arguments: dict[str, Any]
    coders: dict[str, Coder]

    def adopt(self, learned: dict[str, Any]) -> None:
        super().adopt(learned)
        asked, priors = self.arguments, Priors(self.arguments["priors"])
        self.observed = learned["target"]
        self.coders = {name: Coder(name, levels) for name, levels in self.levels.items()}
        chosen = choose_likelihood(asked | {"trials": learned["trials"]}, learned["two_words"])
        self.likelihood = resolve(chosen, learned["reads"])
        self.likelihood.adopt(learned["calibration"])
        classes = self.levels[learned["target"]][1:] if self.likelihood.classes else []
        scales = {name.removesuffix("_prior"): asked[name] for name in SCALES if asked[name]}
        self.predictors = {
            name: Predictor(
                prefix_of(name), stored, self.coders, [] if name else classes, {} if name else scales, priors
            )
            for name, stored in learned["predictors"].items()
        }
        self._replace_priors(priors, scales)
        priors.check_all_claimed()
        if twice := [name for name in scales if priors.claim(name)]:
            raise InputError(f"model.priors and model.{twice[0]}_prior both set a prior; leave one out.")
        self.chosen = {*scales, *(name for each in self.predictors.values() for name in each.chosen)}
        self.chosen |= {
            name for name in learned["latents"] if priors.claim(name) or not self.likelihood.built_in
        }

    def _replace_priors(self, priors: Priors, scales: dict[str, float]) -> None:
        """Of the likelihood's latents: by the user's, or by a default that was moved towards the data."""
        self.replaced = {}
        for name, own in self.learned["latents"].items():
            given = priors.claim(name) if own["bounds"] and name not in self.predictors else None
            moved = Prior.of(own["moved"]) if own["moved"] and name not in scales else None
            if prior := given.within(name, *own["bounds"]) if given else moved:
                start = prior.start(own["start"], own["start"].abs() + (own["start"] == 0))
                tied = start.dim() and (start != own["start"]).any()  # cutpoints, moved to the same end
                self.replaced[name] = prior, None if tied else start

    @property
    def text_columns(self) -> list[str]:
        """Not a column that is also used as a number, as in ``year + (1 | year)``."""
        asked, groups = self.arguments, listed(self.arguments["groups"])
        factors = [
            *groups,
            *(part for group in groups for part in parts_of(group)),
            *listed(asked["categorical"]),
        ]
        return [
            *factors,
            *self.learned.get("coded", ()),
            *(only_factors(asked["formula"]) if asked["formula"] else ()),
        ]

    def without_groups(self, table: Table) -> Table:
        return replace(table, constants={NEW_LEVELS: {}})

    def select(self, table: Table, *, training: bool) -> Table:
        learned = self.learned
        groups = [] if NEW_LEVELS in table.constants else learned["groups"]
        names = [*learned["features"], *groups, learned["exposure"], *learned["reads"]]
        if training:
            names = [learned["target"], *learned["constant"], *names, learned["weights"], learned["censored"]]
        names = [name for name in dict.fromkeys(names) if name is not None]
        frame, wanted = (
            Frame(table.flat(), learned["summaries"]),
            {*names, *(p for g in groups for p in parts_of(g))},
        )
        for expression, columns in learned["derived"].items():
            if wanted.intersection(columns):
                frame.add(*parse(expression))
        selected = nest(frame.table, groups)[0].select(names)
        if training:
            return replace(selected, notes=(*table.notes, *learned["notes"]))
        if not names:  # an intercept alone needs no column, but the rows must still be counted
            selected = replace(selected, columns={"<rows>": np.zeros(len(table))})
        return self._checked(selected, groups)

    def select_observed(self, table: Table) -> Table:
        """Unlike a prediction, these rows can bring no new group: q has no effect for one."""
        selected = self.select(table, training=True)
        for chunk, rows in complete_chunks(selected):
            for name in [name for name in selected.columns if name in self.coders]:
                unseen = self.coders[name](chunk) == self.coders[name].unseen
                refuse(chunk, rows, name, unseen, f"a level not seen in training: {self.levels[name][:10]}")
        self._checked(selected, [])
        coded = {name: self.coders[name] for name in self.learned["coded"]}
        check_target(self.likelihood, selected, self.learned["target"], coded)
        return selected

    def _checked(self, table: Table, groups: list[str]) -> Table:
        """Refuse text where there were numbers, and a feature's unseen level. Unseen groups are noted."""
        if texts := [name for name in self.learned["numbers"] if name in table.levels]:
            shown = table.levels[texts[0]][:3]
            raise InputError(f"Column {texts[0]!r} held numbers in training, but has text: {shown}.")
        strangers: dict[str, Counter[str]] = {group: Counter() for group in groups}
        for chunk, rows in complete_chunks(table):
            check_numbers(chunk, rows, self.learned)
            for name in [name for name in table.columns if name in self.coders]:
                unseen = self.coders[name](chunk) == self.coders[name].unseen
                if name in self.learned["factors"]:
                    refuse(
                        chunk, rows, name, unseen, f"a level not seen in training: {self.levels[name][:10]}"
                    )
                elif name in strangers:
                    values, counts = np.unique(chunk.columns[name][unseen], return_counts=True)
                    strangers[name].update(
                        dict(zip(labels(chunk, name, values), counts.tolist(), strict=True))
                    )
        notes = [
            f"{found.total():,} of {len(table):,} rows have a level of {group!r} not seen in training, such "
            f"as {next(iter(found))!r} (training had {self.levels[group][0]!r}, ...). They are predicted as "
            "new groups."
            for group, found in strangers.items()
            if found
        ]
        coders = {
            group: Coder(group, [*self.levels[group], *{value_of(new): new for new in found}.values()])
            for group, found in strangers.items()
        }
        return replace(table, notes=(*table.notes, *notes), constants={NEW_LEVELS: coders})

    def group_coders(self, table: Table) -> dict[str, Coder]:
        """Of the groups whose effects these rows get, with any levels that are new in them."""
        return table.constants.get(
            NEW_LEVELS, {group: self.coders[group] for group in self.learned["groups"]}
        )

    def encode(self, table: Table) -> dict[str, Any]:
        learned = self.learned
        coded = {name: self.coders[name] for name in learned["coded"]}
        batch = {name: numbers(table, name, coded) for name in learned["reads"]}
        if NEW_LEVELS not in table.constants:
            entries = {
                learned["target"]: learned["target"],
                WEIGHTS: learned["weights"],
                CENSORED: learned["censored"],
            }
            batch |= {
                key: numbers(table, name, coded).astype(float, copy=False)
                for key, name in entries.items()
                if name
            }
        batch |= {CODES.format(group): coder(table) for group, coder in self.group_coders(table).items()}
        for predictor in self.predictors.values():
            batch |= predictor.encode(table)
        return batch
