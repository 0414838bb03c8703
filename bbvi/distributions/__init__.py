"""Priors and likelihoods that torch lacks."""

from bbvi.distributions.autoregressive import AutoRegressive
from bbvi.distributions.censored import Censored
from bbvi.distributions.flat import Flat
from bbvi.distributions.gaussian_process import GaussianProcess
from bbvi.distributions.half_student_t import HalfStudentT
from bbvi.distributions.hidden_markov import HiddenMarkov, MarkovChain
from bbvi.distributions.icar import ICAR, Graph
from bbvi.distributions.ordered import Ordered
from bbvi.distributions.random_walk import RandomWalk, SmoothWalk
from bbvi.distributions.sine_basis import SineBasis
from bbvi.distributions.truncated import Truncated
from bbvi.distributions.zero_inflated import ZeroInflated

__all__ = [
    "ICAR",
    "AutoRegressive",
    "Censored",
    "Flat",
    "GaussianProcess",
    "Graph",
    "HalfStudentT",
    "HiddenMarkov",
    "MarkovChain",
    "Ordered",
    "RandomWalk",
    "SineBasis",
    "SmoothWalk",
    "Truncated",
    "ZeroInflated",
]
