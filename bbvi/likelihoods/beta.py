"""Proportions strictly between 0 and 1."""

from __future__ import annotations

from torch import Tensor
from torch.distributions import Beta, Distribution, LogNormal

from bbvi.core.latent import Latent
from bbvi.likelihoods.base import Lean, built_in
from bbvi.likelihoods.support import Inside


class LeanBeta(Lean):
    support = Inside(0.0, 1.0)

    def build(self) -> Distribution:
        return Beta(*self._shapes())

    def log_prob(self, value: Tensor) -> Tensor:
        (concentration,), (a, b) = self.parameters, self._shapes()
        return (
            (a - 1) * value.log()
            + (b - 1) * (-value).log1p()
            + concentration.lgamma()
            - a.lgamma()
            - b.lgamma()
        )

    def _shapes(self) -> tuple[Tensor, Tensor]:
        (concentration,) = self.parameters
        return concentration * self.predictor.sigmoid(), concentration * (-self.predictor).sigmoid()


@built_in("logit")
def beta(latent: Latent, predictor: Tensor, *, concentration_prior: float = 2.0) -> Distribution:
    """Mean μ = sigmoid(predictor), variance μ(1 − μ)/(1 + k), and log k ~ N(0, ``concentration_prior``)."""
    return LeanBeta(predictor, latent("concentration", LogNormal(0.0, concentration_prior), init=2.0))
