"""Generalised linear models with varying intercepts."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, HalfNormal, LogNormal, Normal
from torch.nn.functional import pad

from bbvi.core.approximation import Approximation
from bbvi.core.latent import Latent, Values
from bbvi.core.model import Model
from bbvi.data.dataset import Batch, Dataset
from bbvi.data.table import Table
from bbvi.errors import InputError
from bbvi.figures import Figure
from bbvi.likelihoods import resolve
from bbvi.models.glm import figures, learning, results, widening
from bbvi.models.glm.columns import listed
from bbvi.models.glm.design import Design, check_new_rows
from bbvi.models.glm.nesting import nest, parts_of
from bbvi.models.glm.response import choose_likelihood, numbers

# A batch's entries beside the user's own columns.
MATRIX, OFFSET, GROUP = "<design matrix>", "<log exposure>", "<group {}>"
MOVED = {"HalfNormal": HalfNormal, "LogNormal": LogNormal}
Names = Sequence[str] | str | None


class GLM(Model):
    """y ~ likelihood(intercept + x · coef + Σ effect[group] + log exposure).

    Priors are on standardised features, and on a standardised target under an identity link:
    intercept ~ N(0, ``intercept_prior``), coef ~ N(0, ``coef_prior``), and for each group column
    effect ~ N(0, sd) with sd half-normal of scale ``group_sd_prior``. The scales default to 5, 2.5 and 2.5,
    and are then widened where they would hold back strong data. Results are in the data's units.

    >>> model = GLM(target="ticks", features=["height"], groups=["brood"], likelihood="poisson")
    """

    name = "glm"
    open_priors = ("intercept_prior", "coef_prior", "group_sd_prior", "sigma_prior", "concentration_prior")

    def __init__(
        self,
        target: str | None = None,
        features: Names = None,
        groups: Names = None,
        *,
        exposure: str | None = None,
        trials: str | None = None,
        categorical: Names = None,
        columns: Names = None,
        likelihood: str | Callable[..., Any] | None = None,
        intercept_prior: float | None = None,
        coef_prior: float | None = None,
        group_sd_prior: float | None = None,
        sigma_prior: float | None = None,
        concentration_prior: float | None = None,
    ) -> None:
        super().__init__(**{k: v for k, v in locals().items() if k not in ("self", "__class__")})
        for name, value in self.arguments.items():
            if name.endswith("_prior") and value is not None:
                if isinstance(value, bool) or not (isinstance(value, Real) and 0 < float(value) < math.inf):
                    raise InputError(f"model.{name} is a prior's scale and must be above 0, not {value!r}.")
                self.arguments[name] = float(value)
            if name in ("features", "groups", "categorical", "columns") and value is not None:
                self.arguments[name] = listed(value)
        self.observed = target if isinstance(target, str) else None
        self.likelihood = choose_likelihood(self.arguments)

    def forward(self, latent: Latent, batch: Batch) -> Distribution:
        return self.likelihood(latent, self.predictor(latent, batch), batch)

    def predictor(self, latent: Latent, batch: Batch) -> Tensor:
        """(rows,), or (rows, classes) with the first class as the reference."""
        outputs = self.outputs
        zeros = torch.zeros(outputs)
        intercept = latent("intercept", Normal(zeros, self.scale("intercept")), init=zeros + self.start)
        weights = (self.centre / self.unit + intercept)[..., None]
        if self.design.labels:
            coef = latent("coef", Normal(torch.zeros(*outputs, len(self.design.labels)), self.scale("coef")))
            weights = torch.cat([weights, coef], -1)
        predictor = (self.unit * weights) @ batch[MATRIX].T
        for group, effect in self._effects(latent).items():
            codes = batch[GROUP.format(group)].expand(*outputs, -1)
            predictor = predictor + (self.unit * effect).gather(-1, codes)
        if OFFSET in batch:
            predictor = predictor + batch[OFFSET]
        return pad(predictor.T, (1, 0)) if outputs else predictor

    def scale(self, name: str) -> Tensor:
        """Of the prior of ``intercept``, ``coef`` or ``group_sd``: the user's, or else the one learned."""
        given = self.arguments[f"{name}_prior"]
        return torch.as_tensor(
            self.learned["scales"][name] if given is None else given, device=torch.get_default_device()
        )

    def own_priors(self) -> set[str]:
        given = {name.removesuffix("_prior") for name in self.open_priors if self.arguments[name] is not None}
        return given if self.likelihood.built_in else given | set(self.learned.get("latents", ()))

    def _effects(self, latent: Latent) -> Values:
        """A nested group's latent includes its parent's: the data pins down that sum, not the two parts."""
        groups, parents = self.learned["groups"], self.learned["parents"]
        if not groups:
            return {}
        ones = torch.ones(len(groups))
        sds = latent("group_sd", HalfNormal(self.scale("group_sd") * ones), init=0.5 * ones)
        sums: Values = {}
        for group in sorted(groups, key=lambda group: len(self.levels[group])):  # parents first
            centre = self._inherited(group, sums)
            sums[group] = latent(f"{group}_effect", Normal(centre, sds[groups.index(group)]))
        return {g: self._own(g, sums) if g in parents else sums[g] for g in groups}

    def own_effects(self, draws: Values) -> Values:
        """Each group's effects without its parent's, by the latent's name."""
        sums = {group: draws[f"{group}_effect"] for group in self.learned["groups"]}
        return {f"{group}_effect": self._own(group, sums) for group in sums}

    def _inherited(self, group: str, sums: Values) -> Tensor:
        if group not in self.learned["parents"]:
            return torch.zeros(*self.outputs, len(self.levels[group]))
        parent, codes = self.learned["parents"][group]
        return sums[parent].index_select(-1, codes.to(sums[parent].device))

    def _own(self, group: str, sums: Values) -> Tensor:
        """In prediction there is a further level, the unseen one, which inherits nothing."""
        inherited = self._inherited(group, sums)
        return sums[group] - pad(inherited, (0, sums[group].shape[-1] - inherited.shape[-1]))

    # From a table to batches

    def read(self, source: Any, **options: Any) -> Table:
        factors = [*listed(self.arguments["groups"]), *listed(self.arguments["categorical"]), *self.levels]
        factors += [part for group in listed(self.arguments["groups"]) for part in parts_of(group)]
        return super().read(source, **{"as_text": factors, **options})

    def learn(self, table: Table) -> dict[str, Any]:
        target = self.arguments["target"]
        asked = self.arguments | {"target": self.observed if target is None else target}
        learned, sample = learning.learn(table, asked)
        self.adopt(learned)
        if not (self.likelihood.built_in and self.likelihood.link == "identity"):  # there sd(y) bounds all
            rows = Dataset(sample, self)
            batch = rows.batch(rows.random_rows(widening.PILOT_ROWS, 0))
            widening.widen(self, batch, batch[MATRIX][:, 1:], batch.size / learned["rows"])
        return learned

    def adopt(self, learned: dict[str, Any]) -> None:
        super().adopt(learned)
        self.observed, self.design = learned["target"], Design(learned)
        self.likelihood = resolve(choose_likelihood(self.arguments, learned["two_words"]), learned["reads"])
        self.likelihood.adopt(learned["calibration"])
        moved = {k: v for k, v in learned.get("moved", {}).items() if k not in self.own_priors()}
        self.likelihood.priors = {name: MOVED[kind](*values) for name, (kind, *values) in moved.items()}
        self.centre, self.unit = float(self.likelihood.centre), float(self.likelihood.unit)
        self.start = (float(self.likelihood.start) - self.centre) / self.unit
        self.outputs = (self.likelihood.classes - 1,) if self.likelihood.classes else ()

    def select(self, table: Table, *, training: bool) -> Table:
        names = learning.used_columns(self.learned, self.likelihood.columns, training=training)
        flat = nest(table.flat(), self.learned["groups"])[0]
        if training:
            return replace(flat.select(names), notes=(*table.notes, *self.learned["notes"]))
        # An intercept alone needs no column, but the rows must still be counted.
        selected = flat.select(names) if names else Table({MATRIX: np.zeros(len(table))})
        return replace(
            selected, notes=(*table.notes, *check_new_rows(selected, self.learned, self.design.coders))
        )

    def encode(self, table: Table) -> dict[str, Any]:
        learned, coders = self.learned, self.design.coders
        coded = {name: coders[name] for name in learned["coded"]}
        batch = {name: numbers(table, name, coded) for name in self.likelihood.columns}
        if (target := learned["target"]) in table.columns:
            batch[target] = numbers(table, target, coded).astype(float, copy=False)
        if exposure := learned["exposure"]:
            batch[OFFSET] = np.log(numbers(table, exposure, {})) - learned["log_exposure"]
        batch |= {GROUP.format(group): coders[group](table) for group in learned["groups"]}
        return batch | {MATRIX: self.design.matrix(table).T}

    # From draws to results

    def report(self, draws: Values) -> Values:
        reported = dict(draws)
        intercept = self.centre + self.unit * draws["intercept"] - self.learned["log_exposure"]
        if self.design.labels:
            reported["coef"] = self.unit * draws["coef"] / self.design.sd.to(intercept)
            intercept = intercept - reported["coef"] @ self.design.mean.to(intercept)
        reported["intercept"] = intercept
        effects = {name: self.unit * effect for name, effect in self.own_effects(draws).items()}
        if effects:
            reported |= effects | {"group_sd": self.unit * draws["group_sd"]}
        first = [name for name in ("intercept", "coef", "group_sd") if name in draws]
        order = [*first, *(name for name in draws if name not in effects), *effects]  # the long ones last
        return {name: reported[name] for name in order}

    def dims(self) -> dict[str, list[str]]:
        classes = ["class"] if self.outputs else []
        dims = {"intercept": classes, "coef": [*classes, "feature"], "group_sd": ["group"]}
        return dims | {f"{group}_effect": [*classes, f"{group}_level"] for group in self.learned["groups"]}

    def coords(self) -> dict[str, list[Any]]:
        groups = self.learned["groups"]
        coords = {"feature": self.design.labels, "group": groups}
        coords |= {f"{group}_level": self.levels[group] for group in groups}
        return coords | ({"class": self.levels[self.learned["target"]][1:]} if self.outputs else {})

    def predict(self, approximation: Approximation, data: Dataset) -> Iterator[dict[str, Any]]:
        return results.predict(self, approximation, data)

    def figures(self, approximation: Approximation, sample: Dataset) -> list[Figure]:
        return figures.figures(self, approximation, sample)

    def describe(self, approximation: Approximation, data: Dataset) -> list[str]:
        return results.describe(self, approximation)
