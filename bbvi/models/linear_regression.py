"""Linear regression under its conjugate prior, where the closed forms give the exact posterior."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Gamma, Normal

from bbvi.conjugate import Conjugate, MultivariateNormalGamma
from bbvi.conjugate.factors import LOG_2PI
from bbvi.conjugate.features import Products
from bbvi.core.approximation import Approximation
from bbvi.core.latent import Latent, Values
from bbvi.core.model import Model
from bbvi.data.dataset import Batch, Dataset
from bbvi.data.table import Table
from bbvi.models import numeric_columns, predictive
from bbvi.models.arguments import check_memory, check_positive
from bbvi.models.least_squares import least_squares

NOISE_SHAPE, NOISE_RATE = 0.5, 5e-7  # one row's worth of belief, in noise far below the target's sd
PRIOR_SCALE = 100.0
RESOLUTION = 1e-7  # of the noise beside the coefficients: the sums of squares lose the rest to rounding


class LinearRegression(Model):
    """τ ~ Gamma, β ~ N(0, prior_scale² / τ) and y ~ N(β · (1, x), 1 / τ), with x and y standardised.

    By default ``prior_scale`` is 100, and both priors are widened where least squares shows that they would
    hold back the data. `GLM` has categorical features, groups and other likelihoods; this one is exact
    in a pass over the rows.
    """

    name, observed = "linear_regression", "y"
    open_priors = ("prior_scale",)

    def __init__(
        self, target: str = "y", features: Sequence[str] | None = None, prior_scale: float | None = None
    ):
        features = features if features is None or isinstance(features, str) else list(features)
        super().__init__(
            target=target, features=features, prior_scale=check_positive("prior_scale", prior_scale)
        )

    def forward(self, latent: Latent, batch: Batch) -> Normal:
        prior_scale, noise_rate = self._priors
        sigma = latent("precision", Gamma(NOISE_SHAPE, noise_rate), init=1.0).rsqrt()
        prior = Normal(torch.zeros(batch["x"].shape[1] + 1), prior_scale * sigma)
        weights, (centre, scale) = latent("weights", prior), self._target
        return Normal(centre + scale * (weights[0] + batch["x"] @ weights[1:]), scale * sigma)

    def conjugate(self) -> Conjugate:
        size, (centre, scale) = len(self.learned["columns"]) + 1, self._target
        prior_scale, noise_rate = self._priors
        counts, products = torch.eye(size) / prior_scale**2, Products(size, roundoff=0.0)

        def coefficients(q: MultivariateNormalGamma.Statistics) -> Tensor:
            """E[log N(y | β · (1, x), 1 / τ)] as a quadratic form in (1, x, y)."""
            upper = torch.cat([q.quadratic, -q.linear[:, None]], 1)
            form = torch.cat([upper, torch.cat([-q.linear, q.precision[None]])[None]]) / -2
            constant = form[0, 0] + (q.log_precision - LOG_2PI) / 2 - np.log(scale)
            return products.pack(constant[None], 2 * form[:1, 1:], form[None, 1:, 1:])

        def central(q: MultivariateNormalGamma) -> list[tuple[Tensor, Tensor]]:
            shape = q.precision.concentration
            return [(q.loc, (2 * (shape.lgamma() - (shape - 0.5).lgamma())).exp() / q.precision.rate)]

        return Conjugate(
            {
                ("weights", "precision"): MultivariateNormalGamma(
                    torch.zeros(size), counts, NOISE_SHAPE, noise_rate
                )
            },
            coefficients,
            lambda batch: products.features(torch.column_stack([batch["x"], (batch["y"] - centre) / scale])),
            black_box="on_request",
            central=central,
            width=products.cells,
        )

    @property
    def _priors(self) -> tuple[float, float]:
        given = self.arguments["prior_scale"]
        return self.learned["priors"] if given is None else (given, NOISE_RATE)

    @property
    def _target(self) -> tuple[float, float]:
        return self.learned["target_centre"], self.learned["target_scale"]

    def learn(self, table: Table) -> dict[str, Any]:
        target = numeric_columns.survey(table, [self.arguments["target"]])
        learned = numeric_columns.survey(table, self.arguments["features"], target["columns"])
        check_memory(len(learned["columns"]) ** 2, "name fewer features")
        used = numeric_columns.numeric(table, [*learned["columns"], *target["columns"]])
        centre, scale = (torch.cat([learned[name], target[name]]) for name in ("centre", "scale"))
        sample = (numeric_columns.matrix(numeric_columns.spaced_rows(used)) - centre) / scale
        return learned | {
            "target_centre": float(target["centre"]),
            "target_scale": float(target["scale"]),
            "priors": _default_priors(sample.numpy().T, len(table)),
        }

    def select(self, table: Table, *, training: bool) -> Table:
        target = [self.arguments["target"]] * training
        selected = numeric_columns.numeric(table, [*self.learned["columns"], *target])
        return (
            replace(selected, notes=selected.notes + numeric_columns.notes(self.learned))
            if training
            else selected
        )

    def select_observed(self, table: Table) -> Table:
        return self.select(table, training=True)

    def usable(self, table: Table) -> np.ndarray:
        return numeric_columns.complete(table)

    def encode(self, table: Table) -> dict[str, Any]:
        cells, size = numeric_columns.matrix(table), len(self.learned["columns"])
        batch = {"x": (cells[:, :size] - self.learned["centre"]) / self.learned["scale"]}
        return batch | {"y": cells[:, size]} if cells.shape[1] > size else batch

    def report(self, draws: Values) -> Values:
        weights, (centre, scale) = draws["weights"], self._target
        coef = scale * weights[:, 1:] / self.learned["scale"]
        intercept = centre + scale * weights[:, 0] - coef @ self.learned["centre"]
        return {"intercept": intercept, "coef": coef, "sigma": scale * draws["precision"].rsqrt()}

    def dims(self) -> dict[str, list[str]]:
        return {"coef": ["feature"]}

    def coords(self) -> dict[str, list[Any]]:
        return {"feature": self.learned["columns"]}

    def predict(self, approximation: Approximation, data: Dataset) -> Iterator[dict[str, Any]]:
        return predictive.predictions(self, approximation.sample(predictive.draws_for(len(data)), 0), data)


def _default_priors(sample: np.ndarray, rows: int) -> tuple[float, float]:
    """The scale and the noise's rate, from the standardised features and target as (columns, some rows).

    Each prior adds to the residual sum of squares, |β|² / scale² and 2 × rate. Neither may add over σ² / 9.
    """
    size, count = sample.shape
    if count <= size:
        return PRIOR_SCALE, NOISE_RATE
    fit = least_squares(np.vstack([np.ones(count), sample[:-1]]), sample[-1])
    length = float(np.linalg.norm(fit.coef))
    noise = max(fit.noise, RESOLUTION * length)
    scale = 3 * max(length / noise, float(fit.inflation.max()))
    if fit.tied.any():  # the prior alone keeps the precision invertible
        scale = min(scale, 1 / (RESOLUTION * rows**0.5))
    return max(PRIOR_SCALE, scale), min(NOISE_RATE, noise**2 / 18)
