"""Pareto-smoothed importance sampling (Vehtari, Simpson, Gelman, Yao and Gabry, 2024)."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from bbvi.diagnostics.limits import MOST_KHAT

FLAT = 1e-6  # log ratios that differ by less are rounding, as after an exact fit
TINY = 1e-100  # stands in for a weight that underflows


def khat_limit(draws: int) -> float:
    """The largest k̂ at which so many weighted draws give a usable estimate."""
    return min(1 - 1 / math.log10(draws), MOST_KHAT)


def smoothed_weights(log_ratios: Tensor) -> tuple[Tensor, float]:
    """Normalised weights whose largest are replaced by a fitted Pareto tail's quantiles, and its shape k̂.

    Weights that are equal, or whose largest are a few repeated values, have no tail, and k̂ is 0.
    """
    logs = log_ratios.double() - log_ratios.max()
    weights, khat = logs.exp(), 0.0
    length = math.ceil(min(len(logs) / 5, 3 * math.sqrt(len(logs))))
    tail, where = (part.flip(0) for part in logs.topk(length + 1))
    if tail[0] < -FLAT and tail[1 + length // 4] > tail[0]:
        floor = tail[0].exp()
        khat, scale = _pareto_fit((tail[1:].exp() - floor).clamp(min=TINY))
        levels = (torch.arange(length).to(weights) + 0.5) / length
        quantiles = scale * torch.expm1(-khat * torch.log1p(-levels)) / khat
        if khat < 1:  # beyond that the fitted tail has no mean, and would only hide how few draws count
            weights[where[1:]] = (floor + quantiles).clamp(max=1.0)
    return (weights / weights.sum()).to(log_ratios.dtype), khat


def _pareto_fit(excess: Tensor) -> tuple[float, float]:
    """Shape and scale from sorted excesses, by Zhang and Stephens (2009), shrunk a little toward k = 0.5."""
    count = len(excess)
    grid = 30 + math.isqrt(count)
    spacing = 1 - (grid / (torch.arange(grid).to(excess) + 0.5)).sqrt()
    rates = 1 / excess[-1] + spacing / (3 * excess[int(count / 4 + 0.5) - 1])
    shapes = torch.log1p(-rates[:, None] * excess).mean(1)
    profile = count * ((-rates / shapes).log() - shapes - 1)
    rate = rates @ profile.nan_to_num(-math.inf).softmax(0)
    shape = torch.log1p(-rate * excess).mean()
    return (count * shape.item() + 5) / (count + 10), (-shape / rate).item()
