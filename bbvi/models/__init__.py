"""The built-in models, written with the interface that users get."""

from bbvi.models.glm import GLM
from bbvi.models.gmm import GaussianMixture
from bbvi.models.lda import LDA
from bbvi.models.linear_regression import LinearRegression
from bbvi.models.vae import PPCA, VAE, DiscreteVAE

__all__ = ["GLM", "LDA", "PPCA", "VAE", "DiscreteVAE", "GaussianMixture", "LinearRegression"]
