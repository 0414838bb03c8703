"""Whether `reliable` tells right fits from wrong ones, on targets that are hard for a Gaussian."""

from benchmarks.verdicts.suite import run

__all__ = ["run"]
