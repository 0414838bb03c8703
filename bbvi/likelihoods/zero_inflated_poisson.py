"""Poisson counts with extra zeros."""

from __future__ import annotations

from torch import Tensor
from torch.distributions import Beta, Distribution

from bbvi.core.latent import Latent
from bbvi.distributions import ZeroInflated
from bbvi.likelihoods.base import built_in
from bbvi.likelihoods.poisson import poisson


def inflated(latent: Latent, counts: Distribution) -> Distribution:
    return ZeroInflated(counts, latent("zero_share", Beta(1.0, 1.0), init=0.2))


@built_in("log")
def zero_inflated_poisson(latent: Latent, predictor: Tensor) -> Distribution:
    """0 with the chance zero_share, which is uniform a priori, and else Poisson(exp(predictor))."""
    return inflated(latent, poisson(latent, predictor))
