"""The built-in models, written with the interface that users get."""

from bbvi.models.glm import GLM
from bbvi.models.gmm import GaussianMixture

__all__ = ["GLM", "GaussianMixture"]
