"""Many short chains that carry q's draws to the posterior when weighting cannot.

They start from draws of q, some of them stretched, so that chains which cannot reach the posterior's edges
disagree. Their moves adapt only during a warm-up, whose draws are not kept.
"""

from __future__ import annotations

import torch
from torch import Tensor

from bbvi.core.latent import Values
from bbvi.diagnostics.hamiltonian import Hamiltonian
from bbvi.diagnostics.importance import Importance
from bbvi.diagnostics.mixing import superchains
from bbvi.diagnostics.relabelling import Relabelling
from bbvi.diagnostics.state import Pullback, State
from bbvi.families.family import Family, Noise

POOREST = 0.1  # the share of q's draws that start no chain: it could be stuck where the density is steep
WIDE_EVERY = 4  # one superchain in so many starts wide
STRETCHES = (3.0, 2.0, 1.4)  # the first that leaves its density within reach
MOST_FALL = 50.0  # nats below the least log ratio of q's own starts
MOST_STRETCHED = (
    32  # coordinates. The first are the globals; thousands at once would leave no start in reach.
)
WIDE_ITERATIONS = 6  # for which the wide chains are left out of what is learned
LEAST_RATE = 0.02  # at which the moves learn


class Chains:
    """At most ``capacity`` iterations are kept, evenly spaced. A trajectory has at most ``most_steps``."""

    def __init__(
        self,
        pullback: Pullback,
        family: Family,
        start: Importance,
        count: int,
        *,
        capacity: int,
        most_steps: int,
        smooth: bool,
    ) -> None:
        self.pullback, self.logits, self.count, self.capacity = pullback, family.logits, count, capacity
        superchain = torch.arange(count) % superchains(count)
        self.wide = superchain % WIDE_EVERY == 0
        self.state = self._starts(family, start, superchain)
        spread = (start.log_ratios.quantile(1 - POOREST) - start.log_ratios.quantile(POOREST)).item() / 2
        moves = pullback.target.layout.size > 0
        self.hamiltonian = Hamiltonian(pullback, self.state, spread, most_steps, smooth) if moves else None
        self.relabelling = Relabelling(pullback, self.state) if self.state.labels else None
        self.warmed = self.sampled = 0  # iterations
        self._kept: list[tuple[Tensor, Values]] = []
        self._stride, self._divergent = 1, 0.0

    def warm_up(self, iterations: int) -> None:
        """Adapt the moves. Any draws kept so far are dropped."""
        self._kept, self.sampled, self._stride, self._divergent = [], 0, 1, 0.0
        for _ in range(iterations):
            self._iterate(warming=True)
            self.warmed += 1
            typical = ~self.wide | (self.warmed > WIDE_ITERATIONS)
            rate = max(LEAST_RATE, 3 / (self.warmed + 5))
            if self.hamiltonian:
                self.hamiltonian.adapt(self.state, typical, rate)
            if self.relabelling:
                self.relabelling.adapt(self.state, typical, rate)

    def sample(self, iterations: int) -> None:
        for _ in range(iterations):
            self._iterate(warming=False)
            self.sampled += 1
            self._divergent += self.hamiltonian.divergent.mean().item() if self.hamiltonian else 0.0
            if self.sampled % self._stride == 0:
                self._kept.append((self.state.log_ratios - self._label_log_q(), self.state.values))
            if len(self._kept) > self.capacity:
                self._kept, self._stride = self._kept[1::2], 2 * self._stride

    @property
    def divergent(self) -> float:
        """The share of the trajectories since warm-up."""
        return self._divergent / self.sampled

    @property
    def steps(self) -> int:
        """Gradients in an iteration."""
        return (self.hamiltonian.num_steps if self.hamiltonian else 0) + bool(self.relabelling)

    @property
    def seconds(self) -> float:
        """The nominal cost of an iteration."""
        relabellings = self.relabelling.num_moves if self.relabelling else 0
        return self.pullback.cost(self.count) * (self.steps + relabellings / 2)

    def draws(self) -> tuple[Tensor, Values]:
        """The kept log ratios and values, iteration after iteration."""
        ratios, values = zip(*self._kept, strict=True)
        return torch.cat(ratios), {name: torch.cat([each[name] for each in values]) for name in values[0]}

    def _iterate(self, *, warming: bool) -> None:
        if self.relabelling:
            self.state = self.relabelling.sweep(self.state)
        if self.hamiltonian:
            self.state = self.hamiltonian.move(self.state, warming=warming)

    def _label_log_q(self) -> Tensor | int:
        logs = (
            logits.log_softmax(-1)[None].take_along_dim(self.state.labels[name][..., None], -1)
            for name, logits in self.logits.items()
        )
        return sum(each.reshape(self.count, -1).sum(1) for each in logs)

    def _starts(self, family: Family, start: Importance, superchain: Tensor) -> State:
        ordinary = (start.log_ratios >= start.log_ratios.quantile(POOREST)).nonzero()[:, 0]
        rows = ordinary[superchain % len(ordinary)]
        noise, labels = start.noise[rows], {name: value[rows] for name, value in start.labels.items()}
        state, waiting = self.pullback(noise, labels, gradient=True), self.wide
        least = state.log_ratios.min() - MOST_FALL
        uniforms = family.independent_noise(superchains(self.count), self.pullback.random).uniforms
        for stretch in STRETCHES:
            flatter = Family(
                family.continuous, {name: logits / stretch for name, logits in self.logits.items()}
            )
            with torch.no_grad():
                drawn = (
                    flatter.draw(Noise(noise, {k: v[superchain] for k, v in uniforms.items()}))
                    if labels
                    else None
                )
            factors = torch.where(torch.arange(noise.shape[1]) < MOST_STRETCHED, stretch, 1.0)
            offered = self.pullback(noise * factors, drawn.labels if drawn else {}, gradient=True)
            placed = waiting & offered.log_ratios.isfinite() & (offered.log_ratios > least)
            state, waiting = offered.where(placed, state), waiting & ~placed
            if not waiting.any():
                break
        return state
