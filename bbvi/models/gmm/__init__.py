"""Mixtures of Gaussians, or of any likelihood."""

from bbvi.models.gmm.model import GaussianMixture

__all__ = ["GaussianMixture"]
