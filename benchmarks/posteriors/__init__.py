"""Twelve posteriordb posteriors, fitted by bbvi and its peers and scored against long MCMC runs."""

from benchmarks.posteriors.problems import NAMES, Problem, load
from benchmarks.posteriors.suite import run

__all__ = ["NAMES", "Problem", "load", "run"]
