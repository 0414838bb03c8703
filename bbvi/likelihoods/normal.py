"""Normal noise around the predictor."""

from __future__ import annotations

from torch import Tensor
from torch.distributions import Distribution, HalfNormal, Normal

from bbvi.core.densities import normal_log_prob
from bbvi.core.latent import Latent
from bbvi.likelihoods.base import Lean, built_in


class LeanNormal(Lean):
    def build(self) -> Distribution:
        (sigma,) = self.parameters
        return Normal(self.predictor, sigma)

    def log_prob(self, value: Tensor) -> Tensor:
        (sigma,) = self.parameters
        return normal_log_prob(self.predictor, sigma, value)


@built_in("identity")
def normal(
    latent: Latent, predictor: Tensor, *, unit: Tensor | float = 1.0, sigma_prior: float = 2.5
) -> Distribution:
    """y ~ N(predictor, σ), with σ half-normal of scale ``sigma_prior`` times the data's sd, ``unit``."""
    return LeanNormal(predictor, latent("sigma", HalfNormal(sigma_prior * unit), init=unit))
