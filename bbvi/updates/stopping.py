"""When to stop. Gains are in nats, which neither units nor an added constant affect."""

from __future__ import annotations

from collections.abc import Sequence

WINDOW = 5


def stalled(bounds: Sequence[float], tolerance: float, window: int = WINDOW) -> bool:
    """For a bound without noise: whether the last ``window`` steps gained under 2·tolerance each."""
    return len(bounds) > window and bounds[-1] - bounds[-1 - window] < 2 * window * resolvable(
        tolerance, bounds[-1]
    )


def resolvable(tolerance: float, bound: float) -> float:
    """The tolerance, or as little as float64 can tell apart in a bound of this size."""
    return max(tolerance, 1e-14 * abs(bound))
