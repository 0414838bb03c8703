"""Counts whose variance equals their mean."""

from __future__ import annotations

from torch import Tensor
from torch.distributions import Distribution, Poisson, constraints

from bbvi.core.latent import Latent
from bbvi.likelihoods.base import Lean, built_in


class LeanPoisson(Lean):
    support = constraints.nonnegative_integer

    def build(self) -> Distribution:
        return Poisson(self.predictor.exp())

    def log_prob(self, value: Tensor) -> Tensor:
        return value * self.predictor - self.predictor.exp() - (value + 1).lgamma()


@built_in("log")
def poisson(latent: Latent, predictor: Tensor) -> Distribution:
    """y ~ Poisson(exp(predictor))."""
    return LeanPoisson(predictor)
