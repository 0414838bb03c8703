"""Where the chains are, in q's own coordinates, and the Metropolis test that moves them."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from bbvi.core.latent import Values
from bbvi.core.target import Request, Target
from bbvi.families.family import Family, Noise

SECONDS_A_MOVE, SECONDS_A_MAP = 3e-4, 1e-3  # nominal; the second is for a q that states a cost for each draw
LARGEST_GRADIENT = 1e6


class State(NamedTuple):
    """For each chain. A point is q's map of its ``noise``."""

    noise: Tensor
    labels: Values
    log_ratios: Tensor  # log p(x, z) − log q of the continuous latents
    gradient: Tensor  # of that, with respect to the noise; zero unless it was asked for
    values: Values

    @property
    def log_density(self) -> Tensor:
        """Of the posterior of the noise and the labels, up to a constant."""
        return self.log_ratios - 0.5 * self.noise.square().sum(1)

    def where(self, chosen: Tensor, other: State) -> State:
        return tree_map(lambda own, its: own.where(chosen.view(-1, *[1] * (own.dim() - 1)), its), self, other)


class Pullback:
    """The target as a function of q's noise, which counts what its evaluations cost."""

    def __init__(self, target: Target, family: Family, random: torch.Generator) -> None:
        self.target, self.family, self.random = target, Family(family.continuous, {}), random
        self.differentiable = target.joint.trace.differentiable and target.layout.size > 0
        self.seconds, self.gradients = 0.0, 0

    def cost(self, chains: int) -> float:
        """Nominal seconds for a move with a gradient. One without takes half as long."""
        each = getattr(self.family.continuous, "seconds", 0)
        return SECONDS_A_MOVE + self.target.cost(chains) + (SECONDS_A_MAP + chains * each if each else 0)

    def __call__(self, noise: Tensor, labels: Values, *, gradient: bool, record: bool = True) -> State:
        """With ``record`` the state has the latents' values."""
        self.seconds += self.cost(len(noise)) / (1 if gradient else 2)
        self.gradients += gradient
        gradient = gradient and self.differentiable
        # One recording serves every call, unless the values have to be drawn.
        random = self.random if record or not self.target.summed else None
        noise, slope = noise.detach().requires_grad_(gradient), torch.zeros_like(noise)
        with torch.set_grad_enabled(gradient):
            draws = self.family.draw(Noise(noise, {}))
            found = self.target(
                draws.points, labels, Request(gradient, record=random, isolate=True, often=True)
            )
            if found.gradient is not None:
                (slope,) = torch.autograd.grad(
                    (draws.points * found.gradient).sum() - draws.log_q.sum(), noise
                )
                slope = slope.nan_to_num(0.0, 0.0, 0.0).clamp(-LARGEST_GRADIENT, LARGEST_GRADIENT)
        return State(noise.detach(), labels, found.log_ratios(draws.log_q), slope, found.values)

    @torch.no_grad()
    def rows(self, noise: Tensor, labels: Values) -> Tensor:
        """Each row's term of the log density."""
        self.seconds += self.cost(len(noise)) / 2
        points = self.family.continuous.transport(noise)[0]
        return self.target(points, labels, Request(rows=True, isolate=True, often=True)).rows  # type: ignore[return-value]


def metropolis(log_odds: Tensor, random: torch.Generator) -> tuple[Tensor, Tensor]:
    """Which proposals are accepted, and the chance that each had. One that cannot be computed has none."""
    chance = log_odds.nan_to_num(-math.inf, -math.inf, -math.inf).clamp(max=0.0).exp()
    return torch.rand(chance.shape, generator=random) < chance, chance
