"""Likelihoods: callables ``(latent, predictor[, batch]) -> Distribution`` that apply their own link.

A built-in one is the function NAME in the module NAME of this package.
"""

from bbvi.likelihoods.likelihood import Likelihood, names, resolve

__all__ = ["Likelihood", "names", "resolve"]
