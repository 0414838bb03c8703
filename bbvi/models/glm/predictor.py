"""One linear predictor: centre + unit × (intercept + x · coef + Σ smooths + Σ group effects) + offsets."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, HalfCauchy, HalfNormal, Normal

from bbvi.core.latent import Latent, Values
from bbvi.data.dataset import Batch
from bbvi.data.table import Table
from bbvi.errors import InputError
from bbvi.models.glm import smooths
from bbvi.models.glm.design import DesignMatrix
from bbvi.models.glm.groups import Effects
from bbvi.models.glm.priors import Parameter, Priors, here
from bbvi.models.levels import Coder

CODES = "<group {}>"  # a batch's entry for a group; a batch without it has no effects of that group
SD_START = 0.5


def prefix_of(latent: str) -> str:
    """Of the names that belong to the predictor of a likelihood's latent; none for the target's."""
    return f"{latent}_" if latent else ""


def about_zero(scale: Tensor) -> Distribution:
    return Normal(torch.zeros_like(scale), scale)


class Predictor:
    """Its latents, its entries in a batch, and its results. All their names begin with ``prefix``.

    ``stored`` is what `learning` found, ``classes`` are those with a predictor each, and ``scales`` are the
    user's for the standardised priors, by parameter.
    """

    def __init__(
        self,
        prefix: str,
        stored: Mapping[str, Any],
        coders: Mapping[str, Coder],
        classes: list[str],
        scales: Mapping[str, float],
        priors: Priors,
    ) -> None:
        self.prefix, self.stored, self.design = prefix, stored, DesignMatrix(stored["fixed"], coders)
        self.centre, self.unit, self.outputs = (
            stored["centre"],
            stored["unit"],
            (len(classes),) if classes else (),
        )
        self.effects = [Effects(prefix, each, coders, self.outputs, priors) for each in stored["groups"]]
        self.smooths = {f"{prefix}{each['label']}_weight": each for each in stored["smooths"]}
        self.by = {name: DesignMatrix(each["by"], coders) for name, each in self.smooths.items()}
        self.slopes = slice(int(self.design.intercept), None)  # of the design's columns
        self.axes = {
            "feature": self.design.labels[self.slopes],
            "group": [label for each in self.effects for label in each.labels],
            "pair": [pair for each in self.effects for pair in each.pairs],
            "smooth": [each["label"] for each in stored["smooths"]],
        }
        for labels in (self.axes["group"], self.axes["smooth"]):
            if repeated := [label for label in labels if labels.count(label) > 1]:
                raise InputError(
                    f"The model has {repeated[0]!r} twice among its groups' terms or its smooths."
                )
        self.parameters: dict[str, Parameter] = {}

        def add(
            kind: str, axes: list[list[str]], default: Callable[[Tensor], Distribution], sd: Any, start: Any
        ) -> None:
            scale = scales[kind] if kind in scales else stored["scales"][kind]
            self.parameters[kind] = Parameter(
                prefix + kind, axes, default, scale, self.unit / sd, start, priors
            )

        leading = [classes] if classes else []
        self.origin = (self.centre - stored["offset"]) / self.unit  # of the standardised intercept
        self.uncentred = stored["has_cutpoints"] and priors.claim("cutpoints") is not None
        if self.design.intercept and not stored["has_cutpoints"]:
            start = stored["start"][0] + (self.origin if priors.claim(prefix + "intercept") else 0)
            add("intercept", leading, about_zero, 1.0, start)
        if self.axes["feature"]:
            add(
                "coef",
                [*leading, self.axes["feature"]],
                about_zero,
                self.design.sd[self.slopes],
                stored["start"][self.slopes],
            )
        if self.effects:
            add(
                "group_sd",
                [self.axes["group"]],
                HalfNormal,
                torch.cat([each.design.sd for each in self.effects]),
                SD_START,
            )
        if self.smooths:
            add("smooth_sd", [self.axes["smooth"]], HalfCauchy, 1.0, SD_START)

    def __call__(self, latent: Latent, batch: Batch) -> Tensor:
        """(*outputs, rows)"""
        values = {kind: parameter.declare(latent) for kind, parameter in self.parameters.items()}
        weights = [values["coef"]] if "coef" in values else []
        if self.design.intercept:
            weights.insert(0, (self.centre / self.unit + self._intercept(values))[..., None])
        total = (self.unit * torch.cat(weights or [torch.zeros(*self.outputs, 0)], -1)) @ self.matrix(batch).T
        for index, (name, smooth) in enumerate(self.smooths.items()):
            zeros = torch.zeros(*self.outputs, smooth["values"].shape[1])
            curve = latent(name, Normal(zeros, values["smooth_sd"][index]))
            total = total + (self.unit * curve) @ batch[self._entry(name)].T
        drawn: Values = {}
        for effects, sds in sorted(self.with_sds(values), key=lambda pair: pair[0].levels):  # parents first
            drawn |= effects.declare(latent, sds, drawn)
        for effects in self.effects:
            if (codes := batch.get(CODES.format(effects.group))) is not None:
                total = total + effects.at_rows(
                    self.unit * effects.own(drawn), codes, batch.get(self._entry(effects.name))
                )
        return total + batch[self._entry("offset")] if self._entry("offset") in batch else total

    def _intercept(self, values: Values) -> Tensor:
        """At the features' means. A latent with a prior of the user's, cutpoints too, is where they are 0."""
        if "intercept" not in values:
            return torch.zeros(()) + self.uncentred * (self._shift(values) - self.origin)
        if not (parameter := self.parameters["intercept"]).given:
            return values["intercept"]
        return values["intercept"] + here(parameter.chosen, values["intercept"]) * (
            self._shift(values) - self.origin
        )

    def reported_intercept(self, values: Values) -> Tensor:
        """The predictor where the features and the offsets are 0."""
        return self.unit * (self._intercept(values) - self._shift(values) + self.origin)

    def _shift(self, values: Values) -> Tensor | float:
        """The standardised predictor at the features' means, less that where they are 0."""
        if "coef" not in values:
            return 0.0
        return values["coef"] @ here((self.design.mean / self.design.sd)[self.slopes], values["coef"])

    def standardised(self, draws: Values) -> Values:
        return {kind: parameter.assemble(draws) for kind, parameter in self.parameters.items()}

    def with_sds(self, values: Values) -> list[tuple[Effects, Tensor]]:
        if not self.effects:
            return []
        return list(
            zip(
                self.effects, values["group_sd"].split([each.width for each in self.effects], -1), strict=True
            )
        )

    @property
    def latents(self) -> set[str]:
        of_groups = (name for each in self.effects for name in (each.name, each.correlation) if name)
        return {
            *itertools.chain(*(each.members for each in self.parameters.values())),
            *self.smooths,
            *of_groups,
        }

    @property
    def chosen(self) -> set[str]:
        """The latents that have a prior of the user's."""
        given = {name for each in self.parameters.values() for name in each.given}
        return given | {each.correlation for each in self.effects if each.correlation and each.prior}

    # From a table to a batch

    def encode(self, table: Table) -> dict[str, np.ndarray]:
        batch = {self._entry("design"): self.design.matrix(table).T}
        if self.stored["offsets"] or self.stored["exposure"]:
            batch[self._entry("offset")] = offset(self.stored, table) - self.stored["offset"]
        for name, smooth in self.smooths.items():
            batch[self._entry(name)] = (
                smooths.basis(smooth, table.columns[smooth["column"]]) * self.by[name].matrix(table).T
            )
        for effects in self.effects:
            if effects.design.columns != [[]]:
                batch[self._entry(effects.name)] = effects.design.matrix(table).T
        return batch

    def matrix(self, batch: Batch) -> Tensor:
        """The standardised design, (rows, columns)."""
        return batch[self._entry("design")]

    def _entry(self, name: str) -> str:
        return f"<{self.prefix}{name}>"

    # From draws to results

    def report(self, draws: Values) -> tuple[Values, Values]:
        """In the data's units: the main parameters, and the long arrays of effects and weights."""
        values, main = self.standardised(draws), {}
        long: Values = {}
        if "intercept" in values:
            main["intercept"] = self.reported_intercept(values)
        if "coef" in values:
            main["coef"] = values["coef"] * here(self.parameters["coef"].unit, values["coef"])
        spreads, correlations = [], []
        for effects, sds in self.with_sds(values):
            change = self.unit * effects.in_units(sds)
            long |= zip(effects.reported, (effects.by_column(draws) @ change.T).unbind(-1), strict=True)
            factor = change @ effects.factor(draws, sds)
            spreads.append(factor.norm(dim=-1))
            rows = (factor / spreads[-1][..., None]).unbind(-2)
            correlations += [(first * second).sum(-1) for first, second in itertools.combinations(rows, 2)]
        if spreads:
            main["group_sd"] = torch.cat(spreads, -1)
        if correlations:
            main["group_cor"] = torch.stack(correlations, -1)
        if self.smooths:
            main["smooth_sd"] = self.unit * values["smooth_sd"]
        long |= {name: self.unit * draws[name] for name in self.smooths}
        return {self.prefix + kind: value for kind, value in main.items()}, long

    def dims(self) -> dict[str, list[str]]:
        classes = ["class"] if self.outputs else []
        own = {"coef": "feature", "group_sd": "group", "group_cor": "pair", "smooth_sd": "smooth"}
        dims = {self.prefix + kind: [self.prefix + axis] for kind, axis in own.items()}
        dims |= {
            f"{self.prefix}intercept": classes,
            f"{self.prefix}coef": [*classes, f"{self.prefix}feature"],
        }
        dims |= {name: [*classes, f"{each.group}_level"] for each in self.effects for name in each.reported}
        return dims | {name: [*classes, f"{name}_number"] for name in self.smooths}

    def coords(self) -> dict[str, list[Any]]:
        shown = {axis: labels for axis, labels in self.axes.items() if labels or axis in ("feature", "group")}
        numbers = {
            f"{name}_number": [*range(1, each["values"].shape[1] + 1)] for name, each in self.smooths.items()
        }
        return {self.prefix + axis: labels for axis, labels in shown.items()} | numbers


def offset(stored: Mapping[str, Any], table: Table) -> np.ndarray:
    """The sum of a predictor's offsets and log exposure."""
    total = sum((table.columns[name] for name in stored["offsets"]), np.zeros(len(table)))
    return total + np.log(table.columns[stored["exposure"]], dtype=float) if stored["exposure"] else total
