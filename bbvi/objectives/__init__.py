"""What is maximised, and its gradient. An objective takes `Terms` and returns a scalar."""

from bbvi.objectives.bounds import ELBO, Renyi, elbo, iwae, renyi
from bbvi.objectives.terms import Terms

__all__ = ["ELBO", "Renyi", "Terms", "elbo", "iwae", "renyi"]
