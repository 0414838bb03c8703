"""Normal noise around the predictor."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.distributions import Distribution, HalfNormal, Normal
from torch.nn.functional import mse_loss

from bbvi.core.latent import Latent
from bbvi.likelihoods.base import Lean, built_in


class LeanNormal(Lean):
    def build(self) -> Distribution:
        (sigma,) = self.parameters
        return Normal(self.predictor, sigma)

    def log_prob(self, value: Tensor) -> Tensor:
        (sigma,) = self.parameters
        predictor, value = torch.broadcast_tensors(self.predictor, value)
        squares = mse_loss(predictor, value, reduction="none")  # subtracts and squares in one pass
        return squares * (-0.5 / (sigma * sigma)) - (sigma * math.sqrt(2 * math.pi)).log()


@built_in("identity")
def normal(
    latent: Latent, predictor: Tensor, *, unit: Tensor | float = 1.0, sigma_prior: float = 2.5
) -> Distribution:
    """y ~ N(predictor, σ), with σ half-normal of scale ``sigma_prior`` times the data's sd, ``unit``."""
    return LeanNormal(predictor, latent("sigma", HalfNormal(sigma_prior * unit), init=unit))
