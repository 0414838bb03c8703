"""Two outcomes, with the predictor as the log odds of 1."""

from __future__ import annotations

from torch import Tensor
from torch.distributions import Bernoulli, Distribution

from bbvi.core.latent import Latent
from bbvi.likelihoods.base import Lean, built_in, softplus


class LeanBernoulli(Lean):
    def build(self) -> Distribution:
        return Bernoulli(logits=self.predictor)

    def log_prob(self, value: Tensor) -> Tensor:
        return value * self.predictor - softplus(self.predictor)


@built_in("logit")
def bernoulli(latent: Latent, predictor: Tensor) -> Distribution:
    """y ~ Bernoulli(sigmoid(predictor))."""
    return LeanBernoulli(predictor)
