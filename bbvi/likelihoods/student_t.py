"""Heavy-tailed noise around the predictor."""

from __future__ import annotations

import math

from torch import Tensor
from torch.distributions import Distribution, Gamma, HalfNormal, StudentT

from bbvi.core.latent import Latent
from bbvi.likelihoods.base import Lean, built_in


class LeanStudentT(Lean):
    def build(self) -> Distribution:
        df, sigma = self.parameters
        return StudentT(df, self.predictor, sigma)

    @property
    def mean(self) -> Tensor:
        """The centre of symmetry, which exists also where df <= 1."""
        return self.predictor.expand(self.batch_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        df, sigma = self.parameters
        power, spread, residual = (df + 1) / 2, df * sigma * sigma, self.predictor - value
        constant = power.lgamma() - (df / 2).lgamma() - (math.pi * spread).log() / 2
        return constant - power * (residual * residual / spread).log1p()


@built_in("identity")
def student_t(
    latent: Latent, predictor: Tensor, *, unit: Tensor | float = 1.0, sigma_prior: float = 2.5
) -> Distribution:
    """y ~ t(df, predictor, σ), with σ as under `normal` and df ~ Gamma(2, rate 0.1)."""
    sigma = latent("sigma", HalfNormal(sigma_prior * unit), init=unit)
    return LeanStudentT(predictor, latent("df", Gamma(2.0, 0.1), init=5.0), sigma)
