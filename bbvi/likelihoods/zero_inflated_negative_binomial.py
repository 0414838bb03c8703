"""Negative binomial counts with extra zeros."""

from __future__ import annotations

from torch import Tensor
from torch.distributions import Distribution

from bbvi.core.latent import Latent
from bbvi.likelihoods.base import built_in
from bbvi.likelihoods.negative_binomial import negative_binomial
from bbvi.likelihoods.zero_inflated_poisson import inflated


@built_in("log")
def zero_inflated_negative_binomial(
    latent: Latent, predictor: Tensor, *, concentration_prior: float = 2.0
) -> Distribution:
    """0 with the chance zero_share, which is uniform a priori, and else as under `negative_binomial`."""
    return inflated(latent, negative_binomial(latent, predictor, concentration_prior=concentration_prior))
