"""Generalised linear and additive mixed models."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import torch

from bbvi.core.approximation import Approximation
from bbvi.core.latent import Values
from bbvi.core.model import Model
from bbvi.data.dataset import Batch, Dataset
from bbvi.data.table import Table
from bbvi.errors import InputError
from bbvi.figures import Figure
from bbvi.models.glm import figures, learning, widening
from bbvi.models.glm.columns import listed
from bbvi.models.glm.formula.terms import statements
from bbvi.models.glm.preprocessing import SCALES
from bbvi.models.glm.priors import written
from bbvi.models.glm.response import choose_likelihood
from bbvi.models.glm.results import RegressionPresenter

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
    open_priors = SCALES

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
        widening.widen(self, sample)
        return learned

    def starts(self, data: Batch, generator: torch.Generator) -> Iterator[Values]:
        """A slope within groups that differs from that between them makes a second mode."""
        if "rival" in self.learned and not self.own_priors():
            yield from ({}, self.learned["rival"])

    @property
    def scouted(self) -> bool:
        """Log-concave likelihoods have one mode under priors that give way to the data."""
        concave = self.likelihood.built_in and self.likelihood.name != "student_t"
        return not concave or len(self.predictors) > 1 or bool(self.own_priors())

    def figures(self, approximation: Approximation, sample: Dataset) -> list[Figure]:
        return figures.figures(self, approximation, sample)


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
