"""Pareto-smoothed importance sampling (Vehtari, Simpson, Gelman, Yao and Gabry, 2024)."""

from __future__ import annotations

import math

import torch
from torch import Tensor

FLAT = 1e-6  # log ratios that differ by less are rounding, as after an exact fit


def smoothed_weights(log_ratios: Tensor) -> tuple[Tensor, float]:
    """Normalised weights whose largest are replaced by a fitted Pareto tail's quantiles, and its shape k̂."""
    weights = (log_ratios - log_ratios.max()).exp()
    length = math.ceil(min(len(weights) / 5, 3 * math.sqrt(len(weights))))
    tail, where = (part.flip(0) for part in weights.topk(length + 1))
    excess, khat = tail[1:] - tail[0], 0.0
    if excess[-1] > FLAT and excess[length // 4] > 0:  # a tail of a few repeated values has no shape
        khat, scale = _pareto_fit(excess.clamp(min=1e-100))
        levels = (torch.arange(length).to(weights) + 0.5) / length
        quantiles = scale * torch.expm1(-khat * torch.log1p(-levels)) / khat
        weights[where[1:]] = (tail[0] + quantiles).clamp(max=1.0)
    return weights / weights.sum(), khat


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
