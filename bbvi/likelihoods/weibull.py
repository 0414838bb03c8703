"""Times to an event whose hazard is a power of time."""

from __future__ import annotations

from torch import Tensor
from torch.distributions import Distribution, LogNormal, Weibull

from bbvi.core.latent import Latent
from bbvi.likelihoods.base import Lean, built_in


class LeanWeibull(Lean):
    def build(self) -> Distribution:
        (shape,) = self.parameters
        return Weibull(self.predictor.exp(), shape)

    def log_prob(self, value: Tensor) -> Tensor:
        (shape,) = self.parameters
        log_hazard = shape * (value.log() - self.predictor)  # cumulative
        return log_hazard - log_hazard.exp() + shape.log() - value.log()


@built_in("log_scale")
def weibull(latent: Latent, predictor: Tensor) -> Distribution:
    """P(y > t) = exp(−(t / exp(predictor))^shape), with log shape ~ N(0, 2)."""
    return LeanWeibull(predictor, latent("shape", LogNormal(0.0, 2.0), init=1.0))
