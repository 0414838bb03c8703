"""Positive measurements whose logs are normal."""

from __future__ import annotations

from torch import Tensor
from torch.distributions import Distribution, HalfNormal, LogNormal

from bbvi.core.densities import normal_log_prob
from bbvi.core.latent import Latent
from bbvi.likelihoods.base import Lean, built_in


class LeanLogNormal(Lean):
    def build(self) -> Distribution:
        (sigma,) = self.parameters
        return LogNormal(self.predictor, sigma)

    def log_prob(self, value: Tensor) -> Tensor:
        (sigma,) = self.parameters
        return normal_log_prob(self.predictor, sigma, value.log()) - value.log()


@built_in("log_scale")
def lognormal(latent: Latent, predictor: Tensor, *, sigma_prior: float = 2.5) -> Distribution:
    """log y ~ N(predictor, σ), with σ half-normal of scale ``sigma_prior``."""
    return LeanLogNormal(predictor, latent("sigma", HalfNormal(sigma_prior), init=1.0))
