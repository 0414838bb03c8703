"""`bbvi.models.GLM` on public tables, and centred eight schools, beside NumPyro's NUTS."""

from benchmarks.regressions.suite import run
from benchmarks.regressions.tables import NAMES, Regression, load

__all__ = ["NAMES", "Regression", "load", "run"]
