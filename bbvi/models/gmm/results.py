"""From a mixture's draws to its results."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from bbvi.conjugate.posterior import Factorised
from bbvi.core.approximation import Approximation
from bbvi.core.latent import Given, Values
from bbvi.core.presenter import Presenter
from bbvi.data.dataset import Batch, Dataset
from bbvi.figures import Figure
from bbvi.models import latent_figures
from bbvi.models.gmm import figures, gaps
from bbvi.models.gmm.density import MixtureDensity
from bbvi.models.gmm.likelihood import LOCATION_SD

LABEL_DRAWS = 32


class MixtureResults(MixtureDensity, Presenter):
    def report(self, draws: Values) -> Values:
        own = self.components().report(draws, self.learned["centre"], self.in_data_units)
        if places := self.learned["places"]:
            own["means"] = gaps.moved(own["means"], places, back=True)
        return {"weights": self.weights(Given(draws)).exp(), **own}

    def report_observed(self, values: Tensor, batch: Batch) -> tuple[Tensor, list[str]]:
        cells = self.learned["centre"] + self.in_data_units(values)
        return gaps.moved(cells, self.learned["places"], back=True), self.learned["columns"]

    def dims(self) -> dict[str, list[str]]:
        cells = ["cluster", "column"]
        dims = {
            "weights": ["cluster"],
            "means": cells,
            "variances": cells,
            "covariances": [*cells, "column_2"],
        }
        return dims | self.components().dims(cells) if self.likelihood else dims

    def coords(self) -> dict[str, list[Any]]:
        columns = self.learned["columns"]
        coords = {"cluster": list(range(1, self.size + 1)), "column": columns, "column_2": columns}
        classes = self.likelihood and self.likelihood.classes
        return coords | {"class": list(range(classes))} if classes else coords

    def predict(self, approximation: Approximation, data: Dataset) -> Iterator[dict[str, Any]]:
        for probabilities in self._memberships(approximation, data):
            shares = {f"probability_{k + 1}": row for k, row in enumerate(probabilities.numpy())}
            yield {"cluster": probabilities.numpy().argmax(0) + 1, **shares}

    def statement(self) -> list[str]:
        weights = self.weights.statement()
        if self.likelihood:
            return [
                f"row ~ Σₖ weights[k] · {self.likelihood.name}(locations[k]), its columns independent",
                weights,
                f"locations ~ Normal(the whole data's, {LOCATION_SD} of the likelihood's units)",
            ]
        components, variances = self.components(), self.learned["variances"]
        shares = f"{variances.min():.2g} to {variances.max():.2g}"
        law = (
            f"Wishart with {components.df:g} degrees of freedom"
            if self.oblique
            else f"Gamma with shape {components.concentration}"
        )
        return [
            f"row ~ Σₖ weights[k] · Normal(means[k], {self.arguments['covariance']} covariance)",
            weights,
            f"precision ~ {law}, for variances about {shares} of the columns'",
            f"means[k] ~ Normal(the columns' means, covariance / {components.count:.2g})",
        ]

    def figures(self, approximation: Approximation, sample: Dataset) -> list[Figure]:
        if isinstance(approximation, Factorised):  # drawing wide covariances too would take seconds
            draws, weights = approximation.weighted([self.weights.name])
        else:
            draws, weights = approximation.weighted()
        shares = self.weights(Given(draws)).exp()
        intervals = latent_figures.intervals(self, "weights", shares, weights, "Weights of the clusters")
        return [*figures.clusters(self, approximation, sample), intervals]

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
            tables = (self.components()(draw, rows).table(rows["x"], self.weights(draw)) for draw in given)
            yield sum(table.softmax(0) for table in tables) / torch.tensor(LABEL_DRAWS)
