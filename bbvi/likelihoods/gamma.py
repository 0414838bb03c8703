"""Positive measurements whose sd is in proportion to their mean."""

from __future__ import annotations

from torch import Tensor
from torch.distributions import Distribution, Gamma, LogNormal, constraints

from bbvi.core.latent import Latent
from bbvi.likelihoods.base import Lean, built_in


class LeanGamma(Lean):
    support = constraints.positive  # torch's admits 0, where the density is 0 or infinite

    def build(self) -> Distribution:
        (concentration,) = self.parameters
        return Gamma(concentration, concentration / self.predictor.exp())

    def log_prob(self, value: Tensor) -> Tensor:
        (concentration,) = self.parameters
        log_value = value.log()
        log_ratio = log_value - self.predictor
        constant = concentration * concentration.log() - concentration.lgamma()
        return concentration * (log_ratio - log_ratio.exp()) + constant - log_value


@built_in("log_scale")
def gamma(latent: Latent, predictor: Tensor, *, concentration_prior: float = 2.0) -> Distribution:
    """Mean μ = exp(predictor) and variance μ²/k, with log k ~ N(0, ``concentration_prior``)."""
    return LeanGamma(predictor, latent("concentration", LogNormal(0.0, concentration_prior), init=1.0))
