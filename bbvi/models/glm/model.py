"""Generalised linear and additive mixed models."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

from bbvi.core.model import Model
from bbvi.data.dataset import Dataset
from bbvi.data.table import Table
from bbvi.errors import InputError
from bbvi.likelihoods import resolve
from bbvi.models.glm import learning, widening
from bbvi.models.glm.columns import listed
from bbvi.models.glm.formula.terms import statements
from bbvi.models.glm.predictor import Predictor, prefix_of
from bbvi.models.glm.priors import Prior, Priors, written
from bbvi.models.glm.response import choose_likelihood
from bbvi.models.glm.results import RegressionPresenter
from bbvi.models.levels import Coder

Names = Sequence[str] | str | None


class GLM(RegressionPresenter, Model):
    """y ~ likelihood(intercept + x · coef + Σ smooths + Σ group effects + offsets).

    >>> model = GLM(formula="Reaction ~ Days + (Days | Subject)")
    >>> model = GLM(target="ticks", features=["height"], groups=["brood"], likelihood="poisson")

    Args:
        target: the column to predict. With ``features`` and ``groups``, it is a way to write a formula.
        features: by default all the ``columns``, or all columns, that have no other part.
        groups: columns whose levels each get an intercept.
        formula: in lme4's syntax, with ``s(x)`` for a smooth. Parts after ``;`` predict the likelihood's
            own latents.
        exposure: a column whose log is added to the predictor.
        trials: the column of trials, for the binomial likelihood.
        weights: a column of frequency weights.
        censored: a column that is 1 where the target is only a lower bound, and else 0.
        categorical: features whose numbers are codes.
        reference: for some factors, the first level, or a list of levels in order.
        columns: those that default features, or a formula's ``.``, are taken from.
        likelihood: a built-in's name, or a callable ``(latent, predictor) -> Distribution``.
        priors: by a parameter's name in the summary, a torch distribution or its text, in the data's units.
        intercept_prior, coef_prior, group_sd_prior, sigma_prior, concentration_prior: scales of the priors on
            standardised columns. They default to 5, 2.5, 2.5, 2.5 and 2, which give way to strong data.
    """

    name = "glm"
    open_priors = ("intercept_prior", "coef_prior", "group_sd_prior", "sigma_prior", "concentration_prior")

    def __init__(
        self,
        target: str | None = None,
        features: Names = None,
        groups: Names = None,
        *,
        formula: str | None = None,
        exposure: str | None = None,
        trials: str | None = None,
        weights: str | None = None,
        censored: str | None = None,
        categorical: Names = None,
        reference: Mapping[str, Any] | None = None,
        columns: Names = None,
        likelihood: str | Callable[..., Any] | None = None,
        priors: Mapping[str, Any] | str | None = None,
        intercept_prior: float | None = None,
        coef_prior: float | None = None,
        group_sd_prior: float | None = None,
        sigma_prior: float | None = None,
        concentration_prior: float | None = None,
    ) -> None:
        super().__init__(
            **{
                k: v if v is None else _plain(k, v)
                for k, v in locals().items()
                if k not in ("self", "__class__")
            }
        )
        self.observed = target if isinstance(target, str) else None
        if formula is not None:
            left = statements(formula)[0][0]
            self.observed = left.text if left.kind == "name" else str(left)
            if target not in (None, self.observed) or features is not None or groups is not None:
                raise InputError("model.formula names the target, features and groups; leave those keys out.")
        self.likelihood = choose_likelihood(self.arguments)

    def learn(self, table: Table) -> dict[str, Any]:
        learned, sample = learning.learn(table, self.arguments)
        self.adopt(learned)
        simple = self.likelihood.built_in and len(self.predictors) == 1 and not learned["censored"]
        if not (simple and self.likelihood.link == "identity"):  # there, the target's sd bounds every effect
            widening.widen(self, Dataset(sample, self))
        return learned

    def adopt(self, learned: dict[str, Any]) -> None:
        super().adopt(learned)
        asked, priors = self.arguments, Priors(self.arguments["priors"])
        self.observed = learned["target"]
        self.coders = {name: Coder(name, levels) for name, levels in self.levels.items()}
        chosen = choose_likelihood(asked | {"trials": learned["trials"]}, learned["two_words"])
        self.likelihood = resolve(chosen, learned["reads"])
        self.likelihood.adopt(learned["calibration"])
        classes = self.levels[learned["target"]][1:] if self.likelihood.classes else []
        scales = {name.removesuffix("_prior"): asked[name] for name in self.open_priors if asked[name]}
        self.predictors = {
            name: Predictor(
                prefix_of(name), stored, self.coders, [] if name else classes, {} if name else scales, priors
            )
            for name, stored in learned["predictors"].items()
        }
        self.replaced = {}
        for name, own in learned["latents"].items():
            given = priors.claim(name) if own["bounds"] and name not in self.predictors else None
            moved = Prior.of(own["moved"]) if own["moved"] and name not in scales else None
            if prior := given.within(name, *own["bounds"]) if given else moved:
                start = prior.start(own["start"], own["start"].abs() + (own["start"] == 0))
                self.replaced[name] = prior, None if start.dim() and (start != own["start"]).any() else start
        priors.check_all_claimed()
        if twice := [name for name in scales if priors.claim(name)]:
            raise InputError(
                f"model.priors and model.{twice[0]}_prior both set a prior of {twice[0]}; leave one out."
            )
        self.chosen_priors = {*scales, *(name for name in learned["latents"] if priors.claim(name))}

    @property
    def scouted(self) -> bool:
        """Log-concave likelihoods have one mode under priors that give way to the data."""
        concave = self.likelihood.built_in and self.likelihood.name != "student_t"
        return not concave or len(self.predictors) > 1 or bool(self.own_priors())

    def own_priors(self) -> set[str]:
        """The latents whose priors the user chose."""
        given = (
            key for each in self.predictors.values() for one in each.parameters.values() for key in one.given
        )
        correlations = (
            one.correlation for each in self.predictors.values() for one in each.effects if one.prior
        )
        of_likelihood = () if self.likelihood.built_in else self.learned["latents"]
        return {*self.chosen_priors, *given, *filter(None, correlations), *of_likelihood}


def _plain(name: str, value: Any) -> Any:
    """An argument as a checkpoint can hold it."""
    if name.endswith("_prior"):
        if isinstance(value, bool) or not (isinstance(value, Real) and 0 < float(value) < math.inf):
            raise InputError(f"model.{name} is a prior's scale and must be above 0, not {value!r}.")
        return float(value)
    if name in ("formula", "weights", "censored") and not isinstance(value, str):
        raise InputError(f"model.{name} must be text, a formula or a column's name; not {value!r:.60}.")
    if name == "reference":
        if not isinstance(value, Mapping):
            raise InputError(
                f"model.reference maps a column to its first level, as in {{sex: male}}; not {value!r}."
            )
        return {str(column): listed(levels) for column, levels in value.items()}
    if name == "priors":
        return written(value)
    return listed(value) if name in ("features", "groups", "categorical", "columns") else value
