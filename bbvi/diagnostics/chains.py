"""Many short Hamiltonian chains that carry q's draws to the posterior when weighting cannot.

They run on q's noise ε, where the posterior is N(0, I) times the ratio p/q. The Gaussian part is integrated
exactly (Shahbaba et al. 2014), so the closer q is, the longer the steps. The chains are independent, and the
spread between them measures both the Monte Carlo error and whether each has forgotten its start.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from bbvi.core.latent import Values
from bbvi.core.target import Request, Target
from bbvi.diagnostics.importance import Importance
from bbvi.families.family import Family, Noise

QUARTER_TURN = 1.6  # the length of trajectory that makes a standard normal forget its start
DIVERGENCE = 50.0  # nats of energy error
PLAIN_DIMENSIONS = 20  # in many more, plain steps are rarely accepted
MOST_RELABELLINGS = 12  # in an iteration


class State(NamedTuple):
    noise: Tensor
    labels: Values
    log_ratios: Tensor  # log p(x, z) − log q of the continuous latents
    force: Tensor
    values: Values


class Chains:
    """Unless the density is ``smooth``, no step is short enough to be always accepted, so they stay long."""

    def __init__(
        self,
        target: Target,
        family: Family,
        start: Importance,
        count: int,
        random: torch.Generator,
        smooth: bool,
    ) -> None:
        self.target, self.family, self.random, self.smooth = (
            target,
            Family(family.continuous, {}),
            random,
            smooth,
        )
        self.acceptance, self.most_leaps = (0.85, 48) if smooth else (0.4, 3)
        self.step, self.length = (
            min(0.7, start.log_ratios.std().item() ** -0.5 if smooth else 1),
            QUARTER_TURN,
        )
        self.history: list[tuple[Tensor, Values, float]] = []
        self.evaluations = 0
        labels = {name: value[:count] for name, value in start.labels.items()}
        self.state = self._at(start.noise[:count], labels, record=True)

    def run_until(self, iterations: int) -> tuple[Tensor, Values, float]:
        """Log ratios and values as (iterations, chains, ...) after a warm-up, and the share that diverged."""
        while len(self.history) < iterations:
            for _ in range(min(MOST_RELABELLINGS, 4 * sum(v[0].numel() for v in self.state.labels.values()))):
                self._relabel()
            diverged = self._fly() if self.target.layout.size else 0.0
            self.history.append((self.state.log_ratios, self.state.values, diverged))
        ratios, values, shares = zip(*self.history[iterations // 4 :], strict=True)
        stacked = {name: torch.stack([each[name] for each in values]) for name in values[0]}
        return torch.stack(ratios), stacked, sum(shares) / len(shares)

    def _fly(self) -> float:
        """One trajectory for each chain, then one adaptation of the step that they share."""
        state = self.state
        leaps = min(self.most_leaps, math.ceil(self.length / self.step))
        # Steps vary from chain to chain, and a few are short enough to enter a funnel's neck.
        step = self.step * 1.4 * torch.rand(len(state.noise), 1, generator=self.random).sqrt()
        # Far out in a heavy tail the Gaussian is a poor guide, so some chains take plain leapfrog steps.
        plain_share = min(0.5, PLAIN_DIMENSIONS / state.noise.shape[1])
        plain = (torch.rand(step.shape, generator=self.random) < plain_share).to(step.dtype)
        cos, sin = step.cos().lerp(torch.ones_like(step), plain), step.sin().lerp(step, plain)
        velocity = torch.randn(state.noise.shape, generator=self.random)
        before = _energy(state, velocity)
        for leap in range(leaps):
            velocity = velocity + step / 2 * (state.force - plain * state.noise)
            noise, velocity = (
                cos * state.noise + sin * velocity,
                cos * velocity - (1 - plain) * sin * state.noise,
            )
            state = self._at(noise, state.labels, record=leap == leaps - 1)
            velocity = velocity + step / 2 * (state.force - plain * state.noise)
        error = _energy(state, velocity) - before
        accepted = self._offer(state, error)
        # An impossible point is a wall, not a divergence.
        diverged = (error.nan_to_num(0.0, 0.0) > DIVERGENCE).double().mean().item() * self.smooth
        gain = 2 / math.sqrt(1 + len(self.history))
        self.step = min(
            1.0, self.step * math.exp(gain * (accepted - self.acceptance - min(0.3, 20 * diverged)))
        )
        self.length += 0.3 * (QUARTER_TURN * max(1.0, _widest(self.state.noise)) - self.length)
        return diverged

    def _relabel(self) -> None:
        """Offer each chain a new label for one element: a neighbouring one, or any other."""
        state, random, count = self.state, self.random, len(self.state.noise)
        sizes = [value[0].numel() for value in state.labels.values()]
        chosen = torch.randint(sum(sizes), (count, 1), generator=random) == torch.arange(sum(sizes))
        near = torch.rand(count, 1, generator=random) < 0.5
        nudge = 2 * torch.randint(2, (count, 1), generator=random) - 1
        labels = {}
        for (name, value), mask in zip(state.labels.items(), chosen.split(sizes, 1), strict=True):
            categories = self.target.joint.sites[name].categories
            shift = nudge.where(near, torch.randint(1, max(2, categories), (count, 1), generator=random))
            labels[name] = (value + (mask * shift).view_as(value)) % categories
        offered = self._at(state.noise, labels, record=True)
        self._offer(offered, state.log_ratios - offered.log_ratios)

    def _offer(self, offered: State, error: Tensor) -> float:
        """The Metropolis test. Returns the mean chance of acceptance."""
        chance = (-error.nan_to_num(math.inf, math.inf, math.inf)).exp().clamp(max=1.0)
        accept = torch.rand(len(chance), generator=self.random) < chance
        self.state = tree_map(
            lambda new, old: new.where(accept.view(-1, *[1] * (old.dim() - 1)), old),
            offered._replace(values=self.state.values | offered.values),
            self.state,
        )
        return chance.mean().item()

    def _at(self, noise: Tensor, labels: Values, record: bool) -> State:
        self.evaluations += 1
        noise = noise.detach().requires_grad_()
        pathwise = self.target.joint.trace.differentiable and self.target.layout.size > 0
        request = Request(gradient=pathwise, record=self.random if record else None, isolate=True)
        force = torch.zeros_like(noise)
        with torch.enable_grad():
            draws = self.family.draw(Noise(noise, {}))
            found = self.target(draws.points, labels, request)
            if found.gradient is not None:
                total = (draws.points * found.gradient).sum() - draws.log_q.sum()
                force = torch.autograd.grad(total, noise)[0].nan_to_num(0.0, 0.0, 0.0).clamp(-1e6, 1e6)
        return State(noise.detach(), labels, found.log_ratios(draws.log_q), force, found.values)


def _energy(state: State, velocity: Tensor) -> Tensor:
    return 0.5 * (state.noise.square() + velocity.square()).sum(1) - state.log_ratios


def _widest(noise: Tensor) -> float:
    """The largest sd of any coordinate across the chains, less what chance gives among so many."""
    chains, size = noise.shape
    return noise.std(0).max().item() / (1 + math.sqrt(math.log(size) / chains))
