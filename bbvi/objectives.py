"""The bounds on log p(x), each a reduction of the log ratios log p(x, z) − log q(z) over the draws."""

from __future__ import annotations

import math

from torch import Tensor


def elbo(log_ratios: Tensor) -> Tensor:
    """E_q[log p(x, z) − log q(z)], which is log p(x) − KL(q ‖ posterior)."""
    return log_ratios.mean(0)


def iwae(log_ratios: Tensor) -> Tensor:
    """The log of the mean ratio (Burda et al. 2016): the importance-sampling estimate of log p(x)."""
    return log_ratios.logsumexp(0) - math.log(len(log_ratios))
