"""Latent Dirichlet allocation."""

from bbvi.models.lda.model import LDA

__all__ = ["LDA"]
