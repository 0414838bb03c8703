"""Closed-form updates for conditionally conjugate models, and what a model needs to state itself."""

from bbvi.conjugate.factors import Beta, Categorical, Dirichlet, Factor, Gamma, Normal
from bbvi.conjugate.joint_factors import MultivariateNormalGamma, NormalGamma, NormalWishart
from bbvi.conjugate.statement import Conjugate, Labels

__all__ = [
    "Beta",
    "Categorical",
    "Conjugate",
    "Dirichlet",
    "Factor",
    "Gamma",
    "Labels",
    "MultivariateNormalGamma",
    "Normal",
    "NormalGamma",
    "NormalWishart",
]
