"""A mixture's maths: its density for one draw, its closed forms, and where they start."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Categorical

from bbvi.conjugate import Conjugate, Labels
from bbvi.conjugate.engine import Engine
from bbvi.conjugate.restarts import by_size, optima
from bbvi.core.generative import GenerativeModel
from bbvi.core.latent import Latent, Values
from bbvi.data.dataset import Batch
from bbvi.likelihoods import Likelihood
from bbvi.models.gmm.components import DiagonalComponents, FullComponents
from bbvi.models.gmm.distributions import Mixture
from bbvi.models.gmm.likelihood import LikelihoodComponents
from bbvi.models.gmm.weights import DirichletWeights, StickWeights

COVARIANCES = {  # the components, and whether they share a precision
    "full": (FullComponents, False),
    "tied": (FullComponents, True),
    "diagonal": (DiagonalComponents, False),
    "spherical": (DiagonalComponents, True),
}
UNEVEN = 2.0  # the ratio of two columns' scales from which k-means may tell another story


class MixtureDensity(GenerativeModel):
    """The latents are on the scale of the batches, and the density is in the data's units."""

    name = "gmm"
    observed: str | None = "x"
    arguments: dict[str, Any]
    learned: dict[str, Any]
    size: int
    weights: DirichletWeights | StickWeights
    likelihood: Likelihood | None  # in the Normal's place
    extras: list[str]  # the columns that it reads

    def forward(self, latent: Latent, batch: Batch) -> Mixture:
        log_weights, components = self.weights(latent), self.components()(latent, batch)
        labels = latent.local("cluster", Categorical(logits=log_weights)) if self.explicit_locals else None
        return Mixture(log_weights, components, batch["x"].shape, self.learned["log_jacobian"], labels)

    def conjugate(self) -> Conjugate | None:
        if self.likelihood:
            return None
        components, log_jacobian = self.components(), self.learned["log_jacobian"]
        fenced = self.learned["fence"] is not None  # far rows make a needle, which no Gaussian q fits
        return Conjugate(
            {self.weights.name: self.weights.prior(), components.names: components.prior()},
            lambda w, normal: components.coefficients(self.weights.expected(w) + log_jacobian, normal),
            lambda batch: components.features(batch["x"]),
            exchangeable=self.weights.exchangeable,
            black_box="if_small" if self.weights.exchangeable and not fenced else "on_request",
            central=lambda w, normal: [w.mode(), components.central(normal)],
            width=components.width,
            outlying=self._outlying if fenced else None,
        )

    def starts(self, data: Batch, generator: torch.Generator) -> Iterator[Values]:
        """A few distinct optima, each with its largest cluster first."""
        if (statement := self.conjugate()) is None:
            for sizes, values in self.components().starts(data, generator):
                sizes, order = sizes.sort(descending=True)
                yield self.weights.fitted(sizes) | {name: value[order] for name, value in values.items()}
            return
        engine = Engine(statement)
        features, views = engine.features(data), self._views(data["x"])
        for optimum in optima(engine, features, generator, views):
            labels = Labels().memberships(engine.coefficients(optimum.natural), features)
            yield engine.mode(engine.assigned(by_size(labels), features))

    @property
    def log_labellings(self) -> float:
        """What the ELBO of one labelling lacks of the sum over all of them."""
        return math.lgamma(self.size + 1) if self.weights.exchangeable else 0.0

    @property
    def oblique(self) -> bool:
        """Whether Normal components can lie along other axes than the columns."""
        return COVARIANCES[self.arguments["covariance"]][0] is FullComponents

    def components(self) -> Any:
        learned, device = self.learned, torch.get_default_device()
        if self.likelihood:
            return LikelihoodComponents(self.likelihood, self.size, len(learned["columns"]))
        kind, shared = COVARIANCES[self.arguments["covariance"]]
        count = learned["count"] or float(learned["variances"].min()) / 2  # format 1 has none
        noise = None if learned["noise"] is None else learned["noise"].to(device)
        return kind(self.size, shared, learned["variances"].to(device), count, noise)

    def in_data_units(self, offsets: Tensor) -> Tensor:
        """Differences between rows of a batch, along the last axis, as differences between cells."""
        stretch = self.learned["stretch"]
        offsets = offsets if stretch is None else offsets @ stretch.inverse().to(offsets)
        return offsets * self.learned["scale"].to(offsets)

    def _views(self, x: Tensor) -> list[Tensor]:
        """The rows for k-means: in the columns' sds and, if they differ, the data's units and a cluster's."""
        scale, variances = self.learned["scale"].to(x), self.learned["variances"].to(x)
        if (noise := self.learned["noise"]) is not None:
            variances = variances.maximum((noise.diagonal() if self.oblique else noise).to(x))
        cells, sds = self.in_data_units(x), variances.sqrt()
        views = [cells / scale]
        if scale.max() > UNEVEN * scale.min():
            views.append(cells / scale.max())
        if self.learned["stretch"] is not None or sds.max() > UNEVEN * sds.min():
            views.append(x / sds)
        return views

    def _outlying(self, batch: Batch) -> Tensor:
        offsets = self.in_data_units(batch["x"])
        low, high = (self.learned["fence"] - self.learned["centre"]).to(offsets)
        return ((offsets < low) | (offsets > high)).any(1)
