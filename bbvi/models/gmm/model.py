"""The Bayesian Gaussian mixture."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Categorical

from bbvi.conjugate import Conjugate, Labels
from bbvi.conjugate.engine import Engine
from bbvi.conjugate.posterior import Factorised
from bbvi.conjugate.restarts import by_size, optima
from bbvi.core.approximation import Approximation
from bbvi.core.latent import Given, Latent, Values
from bbvi.core.model import Model
from bbvi.data.dataset import Batch, Dataset
from bbvi.data.table import Table
from bbvi.errors import InputError
from bbvi.figures import Figure
from bbvi.likelihoods import resolve
from bbvi.models import numeric_columns
from bbvi.models.arguments import check_choice, check_count, check_memory, check_positive
from bbvi.models.gmm import figures
from bbvi.models.gmm.components import DiagonalComponents, FullComponents
from bbvi.models.gmm.distributions import Mixture
from bbvi.models.gmm.likelihood import LikelihoodComponents
from bbvi.models.gmm.weights import WEIGHTS

COVARIANCES = {  # the components, and whether they share a precision
    "full": (FullComponents, False),
    "tied": (FullComponents, True),
    "diagonal": (DiagonalComponents, False),
    "spherical": (DiagonalComponents, True),
}
PRIOR_VARIANCE = 0.02  # of a cluster, as a share of the column's
MOST_COMPONENTS = 1000
LABEL_DRAWS = 32


class GaussianMixture(Model):
    """weights ~ Dirichlet, (meanₖ, precisionₖ) ~ Normal-Wishart, xᵢ ~ Σₖ weightₖ N(meanₖ, precisionₖ⁻¹).

    Args:
        covariance: full, tied (one for all components), diagonal or spherical.
        columns: by default, the numeric ones that vary.
        prior: on the weights; under dirichlet_process, ``components`` is only an upper limit.
        concentration: of that prior.
        prior_variance: a cluster's expected variance, as a share of each column's.
        likelihood: a name or a callable, to take the Normal's place.
    """

    name, observed = "gmm", "x"

    def __init__(
        self,
        components: int = 3,
        covariance: str = "full",
        columns: Sequence[str] | None = None,
        prior: str = "dirichlet",
        concentration: float = 1.0,
        prior_variance: float | None = None,
        likelihood: Any = None,
    ) -> None:
        super().__init__(
            components=check_count("components", components, MOST_COMPONENTS),
            covariance=check_choice("covariance", covariance, COVARIANCES),
            columns=columns if columns is None or isinstance(columns, str) else [str(c) for c in columns],
            prior=check_choice("prior", prior, WEIGHTS),
            concentration=check_positive("concentration", concentration),
            prior_variance=check_positive("prior_variance", prior_variance),
            likelihood=likelihood,
        )
        self.size = self.arguments["components"]
        self.weights = WEIGHTS[prior if self.size > 1 else "dirichlet"](self.size, concentration)
        self.likelihood = None if likelihood in (None, "normal") else resolve(likelihood)
        self.extras = self.likelihood.columns if self.likelihood else []
        if self.likelihood and (covariance not in ("full", "diagonal") or prior_variance):
            raise InputError("covariance and prior_variance are for Normal components; leave them out.")

    def forward(self, latent: Latent, batch: Batch) -> Mixture:
        log_weights, components = self.weights(latent), self._components()(latent, batch)
        labels = latent.local("cluster", Categorical(logits=log_weights)) if self.explicit_locals else None
        return Mixture(log_weights, components, batch["x"].shape, self.learned["log_jacobian"], labels)

    def conjugate(self) -> Conjugate | None:
        if self.likelihood:
            return None
        components, log_jacobian = self._components(), self.learned["log_jacobian"]
        return Conjugate(
            {self.weights.name: self.weights.prior(), components.names: components.prior()},
            lambda w, normal: components.coefficients(self.weights.expected(w) + log_jacobian, normal),
            lambda batch: components.features(batch["x"]),
            exchangeable=self.weights.exchangeable,
            black_box="if_small" if self.weights.exchangeable else "on_request",
            central=lambda w, normal: [w.mode(), components.central(normal)],
            width=components.width,
        )

    def starts(self, data: Batch, generator: torch.Generator) -> Iterator[Values]:
        """A few distinct optima, each with its largest cluster first."""
        if (statement := self.conjugate()) is None:
            for sizes, values in self._components().starts(data, generator):
                sizes, order = sizes.sort(descending=True)
                yield self.weights.fitted(sizes) | {name: value[order] for name, value in values.items()}
            return
        engine = Engine(statement)
        features = engine.features(data)
        for optimum in optima(engine, features, generator):
            labels = Labels().memberships(engine.coefficients(optimum.natural), features)
            yield engine.mode(engine.assigned(by_size(labels), features))

    @property
    def log_labellings(self) -> float:
        """What the ELBO of one labelling lacks of the sum over all of them."""
        return math.lgamma(self.size + 1) if self.weights.exchangeable else 0.0

    def _components(self) -> Any:
        if self.likelihood:
            return LikelihoodComponents(self.likelihood, self.size, len(self.learned["columns"]))
        kind, shared = COVARIANCES[self.arguments["covariance"]]
        variances = self.learned["variances"]
        return kind(self.size, shared, variances.to(torch.get_default_device()), float(variances.min()) / 2)

    # From a table to batches

    def learn(self, table: Table) -> dict[str, Any]:
        learned = numeric_columns.survey(table, self.arguments["columns"], self.extras)
        sample = numeric_columns.spaced_rows(self._select(table, learned["columns"]))
        x = numeric_columns.matrix(sample, self.extras)
        if self.likelihood:  # it sees the data's own units
            own = {name: torch.tensor(sample.columns[name], dtype=x.dtype) for name in self.extras}
            learned["calibration"] = self.likelihood.calibrate(x, own)
            learned["centre"], learned["scale"] = torch.zeros_like(x[0]), torch.ones_like(x[0])
        elif self.arguments["covariance"] == "spherical":
            learned["scale"] = learned["scale"].square().mean().sqrt().repeat(x.shape[1])
        given, dim = self.arguments["prior_variance"], x.shape[1]
        if not self.likelihood and COVARIANCES[self.arguments["covariance"]][0] is FullComponents:
            check_memory(self.size * dim**2, "use covariance=diagonal, or fewer columns or components")
        variances = torch.full_like(x[0], given) if given else _cluster_variances(x / learned["scale"])
        return learned | {"variances": variances, "log_jacobian": -float(learned["scale"].log().sum())}

    def adopt(self, learned: dict[str, Any]) -> None:
        super().adopt(learned)
        if self.likelihood:
            self.likelihood.adopt(learned["calibration"])

    def select(self, table: Table, *, training: bool) -> Table:
        table = self._select(table, self.learned["columns"])
        if self.likelihood:
            self._components().check(map(self.encode, table.chunks()), self.learned["columns"])
        return replace(table, notes=table.notes + numeric_columns.notes(self.learned)) if training else table

    def _select(self, table: Table, columns: list[str]) -> Table:
        return numeric_columns.numeric(table, [*columns, *self.extras])

    def usable(self, table: Table) -> np.ndarray:
        return numeric_columns.complete(table)

    def encode(self, table: Table) -> dict[str, Any]:
        x = (
            numeric_columns.matrix(table, self.extras)
            .sub_(self.learned["centre"])
            .div_(self.learned["scale"])
        )
        return {name: torch.tensor(table.columns[name]).to(x) for name in self.extras} | {"x": x}

    # From draws to results

    def report(self, draws: Values) -> Values:
        own = self._components().report(draws, self.learned["centre"], self.learned["scale"])
        return {"weights": self.weights(Given(draws)).exp(), **own}

    def report_observed(self, values: Tensor, batch: Batch) -> tuple[Tensor, list[str]]:
        return self.learned["centre"] + self.learned["scale"] * values, self.learned["columns"]

    def dims(self) -> dict[str, list[str]]:
        cells = ["cluster", "column"]
        dims = {
            "weights": ["cluster"],
            "means": cells,
            "variances": cells,
            "covariances": [*cells, "column_2"],
        }
        return dims | self._components().dims(cells) if self.likelihood else dims

    def coords(self) -> dict[str, list[Any]]:
        columns = self.learned["columns"]
        coords = {"cluster": list(range(1, self.size + 1)), "column": columns, "column_2": columns}
        classes = self.likelihood and self.likelihood.classes
        return coords | {"class": list(range(classes))} if classes else coords

    def predict(self, approximation: Approximation, data: Dataset) -> Iterator[dict[str, Any]]:
        for probabilities in self._memberships(approximation, data):
            shares = {f"probability_{k + 1}": row for k, row in enumerate(probabilities.numpy())}
            yield {"cluster": probabilities.numpy().argmax(0) + 1, **shares}

    def figures(self, approximation: Approximation, sample: Dataset) -> list[Figure]:
        return figures.figures(self, approximation, sample)

    def describe(self, approximation: Approximation, data: Dataset) -> list[str]:
        mean = approximation.mean(self.report)
        centres = mean["locations" if self.likelihood else "means"]
        lines, columns = [], self.learned["columns"]
        for k, weight in enumerate(mean["weights"].tolist()):
            if weight * (len(data) + self.size) > 1.5:
                cells = zip(columns[:5], centres[k].tolist(), strict=False) if centres.dim() == 2 else ()
                where = ", ".join(f"{name} {value:.4g}" for name, value in cells)
                lines.append(f"Cluster {k + 1}: {weight:.0%} of rows" + (where and f", around {where}"))
        if len(lines) < self.size:
            lines.append(f"The other {self.size - len(lines)} of {self.size} components are empty.")
        if self.weights.exchangeable and self.size > 1:
            relabellings = f"log {self.size}! = {self.log_labellings:.2f}"
            lines.append(f"The ELBO covers one labelling; add {relabellings} to compare numbers of clusters.")
        return lines

    def _memberships(self, approximation: Approximation, data: Dataset) -> Iterator[Tensor]:
        """Each row's probability of each cluster, as (K, rows) on the CPU."""
        if isinstance(approximation, Factorised):
            yield from approximation.memberships(data)
            return
        draws = approximation.sample(LABEL_DRAWS, 0)
        given = [Given({name: value[i] for name, value in draws.items()}) for i in range(LABEL_DRAWS)]
        for batch in data.chunks(2**20 // (self.size * len(self.learned["columns"])) + 1, sharded=False):
            rows = Batch({k: v.cpu() for k, v in batch.items() if torch.is_tensor(v)}, {}, batch.rows)
            tables = (self._components()(draw, rows).table(rows["x"], self.weights(draw)) for draw in given)
            yield sum(table.softmax(0) for table in tables) / torch.tensor(LABEL_DRAWS)


def _cluster_variances(x: Tensor) -> Tensor:
    """The usual prior variance, or less in a column whose values crowd together, as tight clusters do."""
    gaps = x.quantile(torch.linspace(0, 1, min(len(x), 25)).to(x), dim=0, interpolation="nearest").diff(dim=0)
    typical = gaps.masked_fill(gaps == 0, math.nan).nanmedian(0).values.nan_to_num(1.0)
    return (2 * typical**2).clamp(1e-9, PRIOR_VARIANCE)
