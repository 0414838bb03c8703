"""The two priors on a mixture's weights, each stated for one draw and in expectation."""

from __future__ import annotations

import torch
from torch import Tensor, distributions
from torch.nn.functional import pad

from bbvi.conjugate import Beta, Dirichlet
from bbvi.core.latent import Latent, Values


class DirichletWeights:
    name, exchangeable = "weights", True

    def __init__(self, components: int, concentration: float) -> None:
        self.components, self.concentration = components, float(concentration)

    def __call__(self, latent: Latent) -> Tensor:
        """The log weights."""
        return latent(self.name, distributions.Dirichlet(self.prior().concentration)).log()

    def statement(self) -> str:
        return f"weights ~ Dirichlet({self.concentration:g})"

    def prior(self) -> Dirichlet:
        return Dirichlet(torch.full((self.components,), self.concentration))

    def expected(self, weights: Dirichlet.Statistics) -> Tensor:
        return weights.log

    def fitted(self, sizes: Tensor) -> Values:
        return {self.name: Dirichlet(sizes + self.concentration).mode()[0]}


class StickWeights:
    """A truncated Dirichlet process: each component takes a share of what the earlier ones left."""

    name, exchangeable = "sticks", False

    def __init__(self, components: int, concentration: float) -> None:
        self.ones, self.concentration = (components - 1,), float(concentration)

    def __call__(self, latent: Latent) -> Tensor:
        sticks = latent(self.name, distributions.Beta(torch.ones(self.ones), self.concentration))
        return self.expected(self.prior().statistics(sticks))

    def statement(self) -> str:
        return f"weights[k] = a share, from Beta(1, {self.concentration:g}), of what the earlier ones leave"

    def prior(self) -> Beta:
        return Beta(torch.ones(self.ones), self.concentration)

    def expected(self, sticks: Beta.Statistics) -> Tensor:
        return pad(sticks.log, (0, 1)) + pad(sticks.log_complement.cumsum(-1), (1, 0))

    def fitted(self, sizes: Tensor) -> Values:
        later = sizes.sum() - sizes.cumsum(0)
        return {self.name: Beta(1 + sizes[:-1], self.concentration + later[:-1]).mode()[0]}


WEIGHTS: dict[str, type[DirichletWeights | StickWeights]] = {
    "dirichlet": DirichletWeights,
    "dirichlet_process": StickWeights,
}
