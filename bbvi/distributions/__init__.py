"""Priors and likelihoods that torch lacks."""

from bbvi.core.distributions import Flat, Ordered
from bbvi.distributions.censored import Censored
from bbvi.distributions.half_student_t import HalfStudentT
from bbvi.distributions.truncated import Truncated
from bbvi.distributions.zero_inflated import ZeroInflated

__all__ = ["Censored", "Flat", "HalfStudentT", "Ordered", "Truncated", "ZeroInflated"]
