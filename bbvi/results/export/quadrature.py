"""Integrals along a line, many at once, on grids that find each integrand's mass."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

NODES, FEWEST_LIVE, MOST_PASSES = 28, 16, 16
FIRST_REACH = 6.0
LIVE = 11.0  # nats below the peak at which a node still counts
AGREEMENT = 0.05  # nats, between the even and the odd nodes; all of them together are far more exact


def log_integrals(log_density: Callable[[Tensor], Tensor], start: Tensor) -> Tensor | None:
    """log ∫ exp(log_density) near each element of ``start``; None if some integrand is too rough or wide.

    ``log_density`` takes and returns (nodes, *start.shape). The trapezoid rule converges exponentially on
    a smooth integrand that vanishes at both ends.
    """
    low, high = start - FIRST_REACH, start + FIRST_REACH
    numbers = torch.arange(NODES).reshape(-1, *[1] * start.dim())
    for _ in range(MOST_PASSES):
        spacing = (high - low) / (NODES - 1)
        values = log_density(low + numbers * spacing).nan_to_num(-math.inf, -math.inf, -math.inf)
        live = values >= values.amax(0) - LIVE
        first, last = torch.where(live, numbers, NODES).amin(0), torch.where(live, numbers, -1).amax(0)
        unsettled = live[0] | live[-1] | (last - first + 1 < FEWEST_LIVE)
        if not unsettled.any():
            even, odd = values[::2].logsumexp(0), values[1::2].logsumexp(0)
            return even.logaddexp(odd) + spacing.log() if (even - odd).abs().max() < AGREEMENT else None
        outwards = 2 * (high - low)
        below = torch.where(live[0], low - outwards, low + (first - 1) * spacing)
        above = torch.where(live[-1], high + outwards, low + (last + 1) * spacing)
        low, high = torch.where(unsettled, below, low), torch.where(unsettled, above, high)
    return None
