"""Fresh inference for the locals of new rows, given posterior draws of the globals."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from bbvi.core.joint import Joint
from bbvi.core.latent import Values
from bbvi.data.dataset import Batch

SWEEPS, SWEEPS_AN_ELEMENT = 60, 40


def conditional_locals(
    joint: Joint, known: Values, batch: Batch, count: int, random: torch.Generator
) -> Values:
    """One draw of each row's locals for each of ``count`` draws of the globals.

    Small discrete locals are drawn exactly. The rest take Metropolis steps, all rows at once, whose proposals
    are differences between draws (ter Braak 2006), so they find each row's scale and correlations untuned.
    """
    sites = [site for site in joint.sites.values() if site.local and site not in joint.summable()]
    start = joint.traced(batch, {}).start
    inputs = {site.name: start[site.name].expand(count, *start[site.name].shape) for site in sites}
    size = sum(site.size for site in sites)

    def terms(inputs: Values) -> Tensor:
        found = joint(inputs, batch, known=known)
        return (found.local_prior + found.likelihood).nan_to_num(-math.inf, -math.inf, -math.inf)

    def proposal(name: str, value: Tensor, reach: Tensor) -> Tensor:
        if categories := joint.sites[name].categories:
            change = torch.rand(value.shape, generator=random) < 1 / size
            return torch.where(change, torch.randint(categories, value.shape, generator=random), value)
        first, second = (value[torch.randperm(count, generator=random)] for _ in range(2))
        return value + _like(reach, value) * (first - second)

    with torch.no_grad():
        for site in sites:
            if not site.categories:
                inputs[site.name] = inputs[site.name] + torch.randn(inputs[site.name].shape, generator=random)
        current = terms(inputs)
        for _ in range(SWEEPS + SWEEPS_AN_ELEMENT * size if sites else 0):
            reach = 3 / math.sqrt(size) * torch.rand(count, batch.size, generator=random).square()
            moved = {name: proposal(name, value, reach) for name, value in inputs.items()}
            offered = terms(moved)
            accept = torch.rand(offered.shape, generator=random).log() < offered - current
            current = torch.where(accept, offered, current)
            inputs = {
                name: torch.where(_like(accept, value), moved[name], value) for name, value in inputs.items()
            }
        return joint(inputs, batch, known=known, record=random).values


def _like(by_row: Tensor, value: Tensor) -> Tensor:
    return by_row.view(*by_row.shape, *[1] * (value.dim() - 2))
