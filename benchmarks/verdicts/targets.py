"""A posterior that can be drawn from exactly, and the error of a fit to it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import bbvi

Draws = dict[str, np.ndarray]
DRAWS = 100_000  # of the reference, whose own error is then about 0.01


class Exact(NamedTuple):
    fit: Callable[..., "bbvi.Posterior"]  # takes the settings
    sample: Callable[[np.random.Generator], Draws]


def errors(posterior: "bbvi.Posterior", reference: Draws) -> np.ndarray:
    """max(|Δ median| / w, |log w ratio|) for each line of the summary; w is half the central 68% interval.

    Discrete latents have their mean and sd + 0.05 instead. This shares no code with the verdict.
    """
    draws, weights = posterior.approximation.weighted()
    found = []
    for name, value in draws.items():
        discrete = reference[name].dtype.kind != "f"
        centre, width = _measured(value.double().numpy(), weights.double().numpy(), discrete)
        true_centre, true_width = _measured(reference[name].astype(float), None, discrete)
        with np.errstate(divide="ignore"):
            found.append(np.maximum(abs(centre - true_centre) / true_width, abs(np.log(width / true_width))))
    return np.concatenate(found)


def on_grid(random: np.random.Generator, log_density: np.ndarray) -> tuple[np.ndarray, ...]:
    """The indices of draws from an unnormalised table."""
    mass = np.exp(log_density - log_density.max()).ravel()
    return np.unravel_index(random.choice(mass.size, DRAWS, p=mass / mass.sum()), log_density.shape)


def _measured(draws: np.ndarray, weights: np.ndarray | None, discrete: bool) -> tuple[np.ndarray, np.ndarray]:
    draws = draws.reshape(len(draws), -1)
    if discrete:
        mean = np.average(draws, 0, weights)
        return mean, np.sqrt(np.average((draws - mean) ** 2, 0, weights)) + 0.05
    low, middle, high = np.quantile(draws, [0.16, 0.5, 0.84], 0, weights=weights, method="inverted_cdf")
    return middle, (high - low) / 2
