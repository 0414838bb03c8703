"""Counts more spread out than Poisson ones."""

from __future__ import annotations

from torch import Tensor
from torch.distributions import Distribution, LogNormal, NegativeBinomial, constraints

from bbvi.core.latent import Latent
from bbvi.likelihoods.base import Lean, built_in, softplus


class LeanNegativeBinomial(Lean):
    support = constraints.nonnegative_integer

    def build(self) -> Distribution:
        (concentration,) = self.parameters
        return NegativeBinomial(concentration, logits=self.predictor - concentration.log())

    def log_prob(self, value: Tensor) -> Tensor:
        (concentration,) = self.parameters
        logits, total = self.predictor - concentration.log(), value + concentration
        ways = total.lgamma() - concentration.lgamma() - (value + 1).lgamma()
        return value * logits - total * softplus(logits) + ways


@built_in("log")
def negative_binomial(latent: Latent, predictor: Tensor, *, concentration_prior: float = 2.0) -> Distribution:
    """Mean μ = exp(predictor) and variance μ + μ²/k, with log k ~ N(0, ``concentration_prior``)."""
    concentration = latent("concentration", LogNormal(0.0, concentration_prior), init=1.0)
    return LeanNegativeBinomial(predictor, concentration)
