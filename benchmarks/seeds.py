"""bbvi's row for one job, over several seeds."""

from collections.abc import Callable
from statistics import median
from typing import Any

from benchmarks.measure import timed


def over_seeds(job: str, fit: Callable[..., Any], score: Callable[[Any], float], quick: bool) -> dict:
    """The median time of `fit(seed=...)`, its worst score, and how many of the fits were called reliable.

    Even quick mode takes three seeds, so that the median leaves out what the first fit imports.
    """
    posteriors, seconds = zip(*(timed(fit, seed=seed) for seed in range(3 if quick else 5)), strict=True)
    return {
        "job": job,
        "tool": "bbvi",
        "seconds": median(seconds),
        "error": max(map(score, posteriors)),
        "reliable": f"{sum(bool(posterior.reliable) for posterior in posteriors)} of {len(posteriors)}",
    }
