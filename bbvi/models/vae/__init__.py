"""Autoencoders: a code for each row, and a decoder from it to the predictor of any likelihood."""

from bbvi.models.vae.model import VAE
from bbvi.models.vae.variants import PPCA, DiscreteVAE

__all__ = ["PPCA", "VAE", "DiscreteVAE"]
