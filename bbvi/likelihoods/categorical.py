"""One of several classes."""

from __future__ import annotations

from torch import Tensor
from torch.distributions import Categorical, Distribution

from bbvi.core.latent import Latent
from bbvi.likelihoods.base import built_in


@built_in("softmax")
def categorical(latent: Latent, predictor: Tensor) -> Distribution:
    """y ~ Categorical(softmax(predictor)): the predictor has a further, last axis for the classes."""
    return Categorical(logits=predictor)
