"""Hamiltonian moves on q's noise ε, where the posterior is N(0, I) times the ratio p/q.

The Gaussian part is integrated exactly (Shahbaba et al. 2014), so the closer q is, the longer the steps.
Warm-up learns a step size, and a mean and scale for each coordinate in which q is clearly off.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from bbvi.diagnostics.state import Pullback, State, metropolis

QUARTER_TURN = math.pi / 2  # the length of trajectory that makes a standard normal forget its start
DIVERGENCE_THRESHOLD = 50.0  # nats of energy error
ACCEPTANCE, MOST_STEPS = 0.8, 48
# Where the density jumps no step is short enough to be always accepted, so they stay long and few.
ROUGH_ACCEPTANCE, MOST_ROUGH_STEPS = 0.4, 3
DIVERGENCE_PENALTY, MOST_PENALTY = 20.0, 0.3  # on the acceptance rate, for the share that diverge
SHORT_SHARE, SHORTEST = (
    0.1,
    0.05,
)  # of the steps are shortened, by up to this factor, to enter a funnel's neck
PLAIN_DIMENSIONS = 20  # in many more, plain leapfrog steps are rarely accepted
STUCK, BACK_OFF = 0.01, 3.0  # in warm-up a chain with less chance of moving shortens its own step so much
LEAST_SCALE = 0.05
LONGER, LONGEST, STRICTER = 1.4, 6.0, 3.0  # how a failed run changes a trajectory's length, or that penalty


class Hamiltonian:
    """``spread`` is that of q's log ratios, and a trajectory takes at most ``most_steps``."""

    def __init__(
        self, pullback: Pullback, start: State, spread: float, most_steps: int, smooth: bool
    ) -> None:
        self.pullback, self.random, self.smooth = pullback, pullback.random, smooth
        self.most_steps = min(most_steps, MOST_STEPS if smooth else MOST_ROUGH_STEPS)
        self.step_size = 0.8 / math.sqrt(max(spread, 0.25) if smooth else 1)
        self.length, self.penalty, self.adaptations = QUARTER_TURN, DIVERGENCE_PENALTY, 0
        self.loc, self.scale = torch.zeros_like(start.noise[0]), torch.ones_like(start.noise[0])
        self.mean, self.deviation = self.loc, self.scale  # running estimates of those
        self.caution = self.chance = torch.ones_like(start.log_ratios)
        self.divergent = torch.zeros_like(self.chance)

    @property
    def num_steps(self) -> int:
        return min(self.most_steps, max(1, round(self.length / self.step_size)))

    def move(self, start: State, *, warming: bool) -> State:
        """One trajectory for each chain, from a state that has its gradient."""
        count, size = start.noise.shape
        jitter, short, shortening, plain = torch.rand(4, count, 1, generator=self.random)
        step = self.step_size * (0.7 + 0.6 * jitter)
        step = (
            step
            * SHORTEST ** (shortening * (short < SHORT_SHARE))
            * (self.caution[:, None] if warming else 1)
        )
        # Far out in a heavy tail the Gaussian is a poor guide, so some chains take plain leapfrog steps.
        turns = (plain >= min(0.5, PLAIN_DIMENSIONS / size)).to(step.dtype)
        cos, sin = 1 + turns * (step.cos() - 1), step.lerp(step.sin(), turns)

        def kick(state: State, position: Tensor) -> Tensor:
            pull = self.scale * (state.gradient - state.noise) if self.pullback.differentiable else -position
            return step / 2 * pull.addcmul(turns, position)

        state, position = start, (start.noise - self.loc) / self.scale
        momentum = torch.randn(position.shape, generator=self.random)
        before, push = start.log_density - 0.5 * momentum.square().sum(1), kick(start, position)
        for left in reversed(range(self.num_steps)):
            momentum = momentum + push
            position, momentum = cos * position + sin * momentum, cos * momentum - turns * sin * position
            state = self.pullback(
                self.loc + self.scale * position, start.labels, gradient=True, record=not left
            )
            momentum = momentum + (push := kick(state, position))
        log_odds = state.log_density - 0.5 * momentum.square().sum(1) - before
        accepted, self.chance = metropolis(log_odds, self.random)
        # An impossible point is a wall, not a divergence.
        self.divergent = (log_odds.nan_to_num(0.0, 0.0, 0.0) < -DIVERGENCE_THRESHOLD) * float(self.smooth)
        return state.where(accepted, start)

    def retune(self, *, diverged: bool) -> None:
        """After a failed run: shorter steps if it diverged, and else longer trajectories."""
        if diverged:
            self.penalty *= STRICTER
        else:
            self.length = min(LONGEST, LONGER * self.length)

    def adapt(self, state: State, typical: Tensor, rate: float) -> None:
        """Learn from the last move of the ``typical`` chains, and at this ``rate`` from where they are."""
        self.adaptations += 1
        self.caution = (self.caution * torch.where(self.chance < STUCK, 1 / BACK_OFF, BACK_OFF)).clamp(max=1)
        penalty = min(MOST_PENALTY, self.penalty * self.divergent[typical].mean().item())
        excess = (
            self.chance[typical].mean().item() - (ACCEPTANCE if self.smooth else ROUGH_ACCEPTANCE) - penalty
        )
        self.step_size = min(
            QUARTER_TURN, self.step_size * math.exp(2 * excess / math.sqrt(self.adaptations))
        )
        noise = state.noise[typical]
        self.mean = self.mean.lerp(noise.mean(0), rate)
        self.deviation = self.deviation.lerp((noise - self.mean).abs().mean(0) * math.sqrt(math.pi / 2), rate)
        # Noise in thousands of estimates would cost more than they gain, so each must stand out from it.
        chance = math.sqrt((4 + 2 * math.log(noise.shape[1])) * rate / len(noise))
        clear = (self.mean.abs() > chance * self.deviation) | (self.deviation.log().abs() > chance)
        self.loc, self.scale = self.mean * clear, self.deviation.clamp(min=LEAST_SCALE).where(clear, 1.0)
