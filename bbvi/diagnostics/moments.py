"""How well a set of draws pins down each mean and sd.

Distances are in posterior sds for a mean and on the log scale for an sd, and the worst element counts.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from bbvi.core.latent import Values


class Mixing(NamedTuple):
    error: float  # the standard error
    memory: float  # the share of the variance that lies between chains; 1 if they never moved
    drift: float  # from the first half of the draws to the second, beyond what noise explains


def columns(values: Values, leading: int = 1, most: int | None = None) -> Tensor:
    """The latents' elements side by side after the ``leading`` axes, evenly thinned to ``most`` of each."""
    parts = [value.reshape(*value.shape[:leading], -1) for value in values.values()]
    return torch.cat(
        [part[..., :: math.ceil(part.shape[-1] / (most or math.inf)) or 1].double() for part in parts], -1
    )


def distance(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> float:
    """Between two sets of draws, each with its weights."""
    (mean, sd), (other_mean, other_sd) = _moments(*first), _moments(*second)
    gaps = torch.maximum((mean - other_mean).abs() / other_sd, (sd / other_sd).log().abs())
    return gaps.where(second[0].amax(0) > second[0].amin(0), 0.0).nan_to_num(math.inf).max().item()


def weighting_error(draws: Tensor, weights: Tensor) -> tuple[float, float]:
    """How far weighting moves the draws, and the standard error of what it gives."""
    even = torch.full_like(weights, 1 / len(weights))
    mean, sd = _moments(draws, weights)
    squares = ((draws - mean) / sd).square().where(draws.amax(0) > draws.amin(0), 1.0)
    # Matched noise leaves no error under equal weights, so only their unevenness counts.
    uneven = (weights - even).square()
    variance = torch.maximum(uneven @ squares, uneven @ (squares - 1).square() / 4)
    return distance((draws, even), (draws, weights)), variance.max().sqrt().item()


def mixing(draws: Tensor) -> Mixing:
    """From independent chains' draws, with axes (iterations, chains, elements)."""
    chains, elements = draws.shape[1:]
    varies = draws.amax((0, 1)) > draws.amin((0, 1))
    draws = draws - draws.mean((0, 1))
    draws = (draws / draws.square().mean((0, 1)).sqrt())[..., varies]
    error = memory = drift = torch.zeros(()) if varies.any() else torch.ones(())
    for moment in (draws, draws.square() / 2) if varies.any() else ():  # half the variance moves as log sd
        first, second = (half.mean(0) for half in moment.tensor_split(2))
        between, change = moment.mean(0).var(0), second - first
        error = error.maximum((between.max() / chains).sqrt())
        memory = memory.maximum((between / moment.var((0, 1)).clamp(min=1e-12)).max())
        allowance = (2.5 + math.log10(elements) / 2) / math.sqrt(chains)
        drift = drift.maximum((change.mean(0).abs() - allowance * change.std(0)).max())
    chance = 1 + math.sqrt(math.log(elements) / chains)  # the worst of many looks worse than it is
    return Mixing(error.item() / chance, memory.item() / chance**2, drift.item())


def tail_share(draws: Tensor) -> float:
    """The most of any element's variance that one draw in a hundred carries. If much, more is unseen."""
    if len(draws) < 1000:
        return 0.0
    squares = (draws - draws.mean(0)).square()
    return (
        (squares.topk(len(draws) // 100, dim=0).values.sum(0) / squares.sum(0)).nan_to_num(0.0).max().item()
    )


def ranked(draws: Tensor) -> Tensor:
    """Each element's draws, over iterations and chains, replaced by normal scores of the same ranks."""
    ranks = draws.flatten(0, 1).argsort(0).argsort(0).view_as(draws)
    return torch.special.ndtri((ranks + 0.5) / (ranks.shape[0] * ranks.shape[1]))


def bridge(from_q: Tensor, from_posterior: Tensor) -> float:
    """log p(x) from the log ratios of draws from both (Meng and Wong 1996)."""
    from_posterior = from_posterior.flatten()
    odds = math.log(len(from_posterior) / len(from_q))
    estimate = (from_q.median() + from_posterior.median()) / 2
    for _ in range(25):
        up = logsigmoid(from_q - estimate + odds).logsumexp(0)
        estimate = estimate + (up - logsigmoid(estimate - from_posterior - odds).logsumexp(0)) / 2
    return estimate.item()


def _moments(draws: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    mean = weights @ draws
    return mean, (weights @ (draws - mean).square()).sqrt()
