"""Autoencoders with a discrete code, and with a linear decoder."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Bernoulli, Categorical, Distribution, Independent

from bbvi.core.approximation import Approximation
from bbvi.core.latent import Latent, Values
from bbvi.data.dataset import Batch, Dataset
from bbvi.data.table import Table
from bbvi.likelihoods.normal import LeanNormal
from bbvi.models.arguments import check_count
from bbvi.models.vae import cells
from bbvi.models.vae.model import VAE

MOST_CATEGORIES = 4096
MOST_EXACT = 2000  # cells a row, for the covariance's eigenvalues


class DiscreteVAE(VAE):
    """A code of ``latent_dim`` fair Bernoulli bits, or of so many uniform choices among ``categories``."""

    name = "discrete_vae"

    def __init__(
        self,
        latent_dim: int | None = None,
        categories: int = 2,
        hidden: int | Sequence[int] | None = None,
        network: str | None = None,
        decoder: Any = None,
        likelihood: Any = None,
        columns: Sequence[str] | str | None = None,
    ) -> None:
        super().__init__(latent_dim, hidden, network, decoder, likelihood, columns)
        self.arguments["categories"] = self.categories = check_count(
            "categories", categories, MOST_CATEGORIES
        )

    def code(self, latent: Latent) -> Tensor:
        """The decoder takes bits as −1 and 1, and choices one-hot."""
        size = self.learned["latent_dim"]
        if self.categories == 2:
            return 2 * latent.local("z", Independent(Bernoulli(logits=torch.zeros(size)), 1)) - 1
        choices = latent.local("z", Independent(Categorical(logits=torch.zeros(size, self.categories)), 1))
        return (choices[..., None] == torch.arange(self.categories)).flatten(1).to(self.dtype)

    @property
    def code_width(self) -> int:
        return self.learned["latent_dim"] * (1 if self.categories == 2 else self.categories)

    def default_latent_dim(self, width: int) -> int:
        return math.ceil(2 * super().default_latent_dim(width) / math.log2(max(2, self.categories)))


class _Loadings(nn.Linear):
    """W in units of the noise. It starts on a sample's principal axes, which gradients find slowly."""

    directions: Tensor
    sds: Tensor
    start: Tensor

    def __init__(self, directions: Tensor, sds: Tensor, size: int) -> None:
        super().__init__(size, len(directions))
        start = nn.functional.pad(
            directions * (sds.square() - 1).clamp(min=0.01).sqrt(), (0, size - len(sds))
        )
        for name, value in (("directions", directions), ("sds", sds), ("start", start)):
            self.register_buffer(name, value, persistent=False)
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.linear(input, self.start + self.weight, self.bias)


class PPCA(VAE):
    """Probabilistic PCA, xᵢ ~ N(Wzᵢ + μ, σ²I), with W, μ and σ point estimates.

    Its maximum likelihood is known (Tipping and Bishop 1999), so it shows how near the encoder gets.
    """

    name, robust = "ppca", False
    decoder: _Loadings

    def __init__(self, latent_dim: int | None = None, columns: Sequence[str] | str | None = None) -> None:
        super().__init__(latent_dim, columns=columns)
        self.arguments = {name: self.arguments[name] for name in ("latent_dim", "columns")}
        self.log_sigma = nn.Parameter(torch.zeros(()))

    def noise(self, latent: Latent, predictor: Tensor, batch: Batch) -> Distribution:
        return LeanNormal(predictor, self.sigma)

    @property
    def sigma(self) -> Tensor:
        return self.learned["noise"] * self.log_sigma.exp()

    @property
    def loadings(self) -> Tensor:
        """W in the data's units, (cells, latent_dim), with the leading direction first."""
        weights = self.gain * (self.decoder.start + self.decoder.weight.detach())
        return weights[:, weights.norm(dim=0).argsort(descending=True)]

    def learn(self, table: Table) -> dict[str, Any]:
        learned: dict[str, Any] = super().learn(table) | {"hidden": [], "image": None}
        x = torch.tensor(cells.matrix(cells.sample(cells.select(table, learned, ()), learned), learned))
        x, size = (x - learned["origin"]).nan_to_num() / math.sqrt(len(x)), learned["latent_dim"]
        _, sds, directions = torch.svd_lowrank(x, min(size + 10, *x.shape))
        explained = min(size, x.shape[1] - 1)
        rest = (x.square().sum() - sds[:explained].square().sum()) / (x.shape[1] - explained)
        learned["noise"] = max(rest.clamp(min=0).sqrt().item(), 1e-3 * learned["gain"].mean().item())
        axes = {"directions": directions[:, :size], "sds": sds[:size].clamp(min=learned["noise"])}
        return learned | axes | {"gain": torch.tensor(learned["noise"])}

    def _decoder(self) -> nn.Module:
        return _Loadings(
            self.learned["directions"], self.learned["sds"] / self.learned["noise"], self.code_width
        )

    def encoder_inputs(self, batch: Batch) -> Tensor:
        """Whole rows are whitened, or the weak directions would be lost beside the strong."""
        x = super().encoder_inputs(batch)
        if self.learned["gaps"].any():
            return x
        x, directions = (x - self.origin) / self.gain, self.decoder.directions
        return x + (x @ directions * (1 / self.decoder.sds - 1)) @ directions.T

    def point_estimates(self) -> Values:
        mean = self.origin + self.gain * self.decoder.bias
        return {"sigma": self.sigma.detach(), "mean": mean.detach(), "loadings": self.loadings}

    def summarised(self, approximation: Approximation) -> tuple[Values, Tensor]:
        return {name: value[None] for name, value in self.point_estimates().items()}, torch.ones(1)

    def dims(self) -> dict[str, list[str]]:
        return {"mean": ["column"], "loadings": ["column", "factor"]}

    def coords(self) -> dict[str, list[Any]]:
        return {"column": cells.names(self.learned), "factor": list(range(1, self.learned["latent_dim"] + 1))}

    def describe(self, approximation: Approximation, data: Dataset) -> list[str]:
        exact = self.exact_log_likelihood(data)
        known = (
            [] if exact is None else [f"The exact maximum log likelihood of all rows is {exact:,.2f} nats."]
        )
        return [*super().describe(approximation, data), *known]

    def exact_log_likelihood(self, data: Dataset) -> float | None:
        """The most that any W, μ and σ give these rows; None if they have gaps, or too many cells."""
        width, rows = len(self.origin), len(data)
        if self.learned["gaps"].any() or width > MOST_EXACT:
            return None
        sums, products = torch.zeros(width).double(), torch.zeros(width, width).double()
        for batch in data.chunks(4096, sharded=False):
            x = batch["x"].cpu().double() - self.learned["origin"]
            sums, products = sums + x.sum(0), products + x.T @ x
        variances = torch.linalg.eigvalsh(products / rows - sums.outer(sums) / rows**2)
        rest = max(1, width - self.learned["latent_dim"])
        variances[:rest] = variances[:rest].mean()
        exact = -rows / 2 * (variances.log().sum().item() + width * math.log(2 * math.pi * math.e))
        return exact if math.isfinite(exact) else None
