"""Successes out of a known number of trials."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor
from torch.distributions import Binomial, Distribution

from bbvi.core.latent import Latent
from bbvi.likelihoods.base import Lean, built_in, softplus


class LeanBinomial(Lean):
    def build(self) -> Distribution:
        (trials,) = self.parameters
        return Binomial(trials, logits=self.predictor)

    def log_prob(self, value: Tensor) -> Tensor:
        (trials,) = self.parameters
        ways = (trials + 1).lgamma() - (value + 1).lgamma() - (trials - value + 1).lgamma()
        return value * self.predictor - trials * softplus(self.predictor) + ways


@built_in("logit", columns=("trials",))
def binomial(latent: Latent, predictor: Tensor, batch: Mapping[str, Tensor]) -> Distribution:
    """y ~ Binomial(trials, sigmoid(predictor))."""
    return LeanBinomial(predictor, batch["trials"])
