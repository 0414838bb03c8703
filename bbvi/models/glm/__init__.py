"""Regression on a table: `model` has the maths, `learning` reads the training rows, `results` predicts."""

from bbvi.models.glm.model import GLM

__all__ = ["GLM"]
