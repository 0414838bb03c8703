"""Many short Hamiltonian chains that carry q's draws to the posterior when weighting cannot.

They run on q's noise ε, where the posterior is N(0, I) times the ratio p/q. The Gaussian part is integrated
exactly (Shahbaba et al. 2014), so the closer q is, the longer the steps. The chains are independent, and the
spread between them measures both the Monte Carlo error and whether each has forgotten its start.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from bbvi.core.latent import Values
from bbvi.core.target import Request, Target
from bbvi.estimators import log_ratios
from bbvi.families.family import Family, Noise

ACCEPTANCE = 0.85
MOST_LEAPS = 32
DIVERGENCE = 50.0  # nats of energy error


class State(NamedTuple):
    noise: Tensor
    log_ratios: Tensor
    force: Tensor
    values: Values


@dataclass
class Mixing:
    """The worst over the latents' elements, in units of the error (see `weighting_error`)."""

    standard_error: float
    memory: float  # the share of the variance that lies between chains; 1 if they never moved
    drift: float  # from the first half of the kept draws to the second, beyond what noise explains


class Chains:
    def __init__(self, target: Target, family: Family, starts: Tensor, random: torch.Generator) -> None:
        self.target, self.family, self.random = target, family, random
        self.state = self._at(starts, record=True)
        self.step, self.length = min(0.7, 1.2 * starts.shape[1] ** -0.25), 1.6
        self.history: list[tuple[Tensor, Values]] = []
        self.diverged: list[float] = []
        self.evaluations = 1

    def advance(self) -> None:
        """One trajectory for each chain, then one adaptation of the step that they share."""
        start = state = self.state
        leaps = min(MOST_LEAPS, math.ceil(self.length / self.step))
        # Steps vary from chain to chain, and a few are short enough to enter a funnel's neck.
        jitter = torch.rand(len(start.noise), 1, generator=self.random)
        step = self.step * 1.4 * jitter.sqrt()
        cos, sin = step.cos(), step.sin()
        velocity = torch.randn(start.noise.shape, generator=self.random)
        before = _energy(start, velocity)
        for leap in range(leaps):
            velocity = velocity + step / 2 * state.force
            noise, velocity = cos * state.noise + sin * velocity, cos * velocity - sin * state.noise
            state = self._at(noise, record=leap == leaps - 1)
            velocity = velocity + step / 2 * state.force
        error = (_energy(state, velocity) - before).nan_to_num(math.inf, math.inf, math.inf)
        chance = (-error).exp().clamp(max=1.0)
        accept = torch.rand(len(chance), generator=self.random) < chance

        def pick(new: Tensor, old: Tensor) -> Tensor:
            return torch.where(accept.view(-1, *[1] * (old.dim() - 1)), new, old)

        values = {name: pick(state.values.get(name, old), old) for name, old in start.values.items()}
        self.state = State(*map(pick, state[:3], start[:3]), values)  # type: ignore[call-arg, arg-type]
        self.history.append((self.state.log_ratios, values))
        self.diverged.append((error > DIVERGENCE).double().mean().item())
        self.evaluations += leaps
        gain = 2 / math.sqrt(len(self.history))
        self.step = min(1.0, self.step * math.exp(gain * (chance.mean().item() - ACCEPTANCE)))
        self.length += 0.3 * (1.6 * max(1.0, _widest(self.state.noise)) - self.length)

    def kept(self) -> tuple[Tensor, Values]:
        """Log ratios and values after the first quarter, with axes (iterations, chains, ...)."""
        ratios, values = zip(*self.history[len(self.history) // 4 :], strict=True)
        return torch.stack(ratios), {name: torch.stack([each[name] for each in values]) for name in values[0]}

    def _at(self, noise: Tensor, record: bool) -> State:
        noise = noise.detach().clamp(-1e3, 1e3).requires_grad_()
        pathwise = self.target.joint.trace.differentiable
        request = Request(gradient=pathwise, record=self.random if record else None, isolate=True)
        force = torch.zeros_like(noise)
        with torch.enable_grad():
            estimate = log_ratios(self.target, self.family, Noise(noise, {}), request)
            if (gradient := estimate.evaluation.gradient) is not None:
                total = (estimate.draws.points * gradient).sum() - estimate.draws.log_q.sum()
                force = torch.autograd.grad(total, noise)[0].nan_to_num(0.0, 0.0, 0.0)
        return State(noise.detach(), estimate.log_ratios, force, estimate.evaluation.values)


def mixing(draws: Tensor) -> Mixing:
    """From draws with axes (iterations, chains, elements)."""
    chains = draws.shape[1]
    draws = draws - draws.mean((0, 1))
    sd = draws.square().mean((0, 1)).sqrt()
    draws = (draws / sd)[..., sd > 0]
    if not draws.numel():
        return Mixing(math.inf, 1.0, 0.0)
    moments = torch.cat([draws, draws.square() / 2], -1)  # half the variance moves as the log sd does
    between = moments.mean(0).var(0)
    first, second = moments.tensor_split(2)
    change = second.mean(0) - first.mean(0)
    drift = change.mean(0).abs() - 3 * change.std(0) / math.sqrt(chains)
    memory = between / moments.var((0, 1)).clamp(min=1e-12)
    return Mixing(math.sqrt(between.max().item() / chains), memory.max().item(), drift.max().item())


def bridge(from_q: Tensor, from_posterior: Tensor) -> float:
    """log p(x) from the log ratios of draws from both (Meng and Wong 1996)."""
    odds = math.log(len(from_posterior) / len(from_q))
    estimate = (from_q.median() + from_posterior.median()) / 2
    for _ in range(30):
        up = torch.nn.functional.logsigmoid(from_q - estimate + odds).logsumexp(0)
        down = torch.nn.functional.logsigmoid(estimate - from_posterior - odds).logsumexp(0)
        estimate = estimate + (up - down) / 2
    return estimate.item()


def _energy(state: State, velocity: Tensor) -> Tensor:
    return 0.5 * (state.noise.square() + velocity.square()).sum(1) - state.log_ratios


def _widest(noise: Tensor) -> float:
    """The largest sd of any coordinate across the chains, less what chance gives among so many."""
    chains, size = noise.shape
    return noise.std(0).max().item() / (1 + math.sqrt(math.log(size) / chains))
