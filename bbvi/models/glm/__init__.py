"""Regression on a table: `density` has the maths, `preprocessing` the data, and `results` what is shown."""

from bbvi.models.glm.model import GLM

__all__ = ["GLM"]
