"""How many chains run, and for how long."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bbvi.core.approximation import Pool
from bbvi.core.latent import Values
from bbvi.diagnostics import limits
from bbvi.diagnostics.chains import Chains
from bbvi.diagnostics.importance import Importance
from bbvi.diagnostics.mixing import Mixing, mixing
from bbvi.diagnostics.state import Pullback
from bbvi.families.family import Family

COUNTS = (256, 128, 64, 32, 16)  # of chains
WARM_UP, FEWEST_ITERATIONS = 8, 12
FEWEST_STEPS = 2  # in a trajectory, for chains to be worth starting
DRAWS_AN_ESS, MARGIN = 2.0, 1.2  # what is first assumed, and allowed for in later forecasts
LEAST_GROWTH, MOST_GROWTH = 1.25, 3.0  # of the draws, from one look at them to the next
RESTART_GROWTH, WARM_SHARE = 3, 1 / 3  # of a run that starts again


@dataclass(frozen=True)
class Correction:
    """The chains' draws at some point of their run."""

    pool: Pool
    log_ratios: Tensor
    mixing: Mixing
    divergent: float

    @property
    def ess(self) -> float:
        return float(self.mixing.ess.min(initial=len(self.log_ratios)))

    @property
    def median_ess(self) -> float:
        return float(np.median(self.mixing.ess)) if len(self.mixing.ess) else self.ess

    @property
    def sound(self) -> bool:
        return self.divergent <= limits.MOST_DIVERGENT

    @property
    def reliable(self) -> bool:
        return self.sound and bool(self.mixing.reliable.all())


def started(
    pullback: Pullback, family: Family, start: Importance, room: int, budget: float, smooth: bool
) -> Chains | None:
    """As many chains as cost little more than a few; none if the shortest run is beyond the ``budget``.

    ``room`` is how many draws fit in memory.
    """
    cheap = (n for n in COUNTS if pullback.cost(n) <= 3 * pullback.cost(1) and n * FEWEST_ITERATIONS <= room)
    count = next(cheap, COUNTS[-1])
    most_steps = int(budget / (WARM_UP + FEWEST_ITERATIONS) / pullback.cost(count))
    if most_steps < FEWEST_STEPS:
        return None
    capacity = max(2 * FEWEST_ITERATIONS, 3 * room // 2 // count)
    chains = Chains(pullback, family, start, count, capacity=capacity, most_steps=most_steps, smooth=smooth)
    sweep = chains.relabelling.num_moves * pullback.cost(count) / 2 if chains.relabelling else 0
    return chains if (WARM_UP + FEWEST_ITERATIONS) * sweep < budget else None


def rounds(
    chains: Chains, judged: Callable[[Values], Values], effort: float, budget: float
) -> Iterator[Correction]:
    """The draws after each stretch of the run, until they meet the aims or more is not worth its cost.

    Chains that have mixed go on as they are. Otherwise their draws are dropped, and they warm up for longer.
    """
    pullback = chains.pullback
    most = chains.capacity * chains.count / 3  # that the draws kept can be expected to give
    typical = min(most, effort * limits.AIMED_ESS)
    worst = min(most, max(typical / 2, effort * limits.AIMED_ESS_A_CHAIN * chains.count))
    polishing = min(budget, effort * limits.POLISHING_BUDGET)

    def affordable(seconds: float) -> int:
        """Iterations."""
        gradients = (effort * limits.MOST_GRADIENTS - pullback.gradients) / chains.steps
        return int(min((seconds - pullback.seconds) / chains.seconds, gradients))

    planned = min(int(DRAWS_AN_ESS * max(typical, worst) / chains.count), affordable(polishing))
    chains.warm_up(max(WARM_UP, int(WARM_SHARE * planned / 2)))
    least = min(int(DRAWS_AN_ESS * limits.LEAST_ESS / chains.count), affordable(budget))
    chains.sample(max(FEWEST_ITERATIONS, least, min(planned, affordable(polishing))))
    while True:
        yield (found := _so_far(chains, judged))
        short = max(typical / found.median_ess, worst / found.ess)
        if found.reliable and short <= 1:
            return
        left = affordable(polishing if found.reliable else budget)
        if left >= (2 if found.sound else 1) * chains.sampled and not _warm_enough(chains, found):
            total = min(left, RESTART_GROWTH * chains.sampled)
            if chains.hamiltonian:
                chains.hamiltonian.retune(diverged=not found.sound)
            chains.warm_up(int(WARM_SHARE * total))
            chains.sample(max(FEWEST_ITERATIONS, min(int((1 - WARM_SHARE) * total), affordable(budget))))
            continue
        short = short if found.reliable else found.mixing.least_ess / found.ess
        growth = min(max(MARGIN * short, LEAST_GROWTH), MOST_GROWTH)
        more = math.ceil(chains.sampled * (growth - 1))
        if found.sound and not found.reliable:  # chains that are on course may finish past their budget
            overtime = affordable(limits.OVERTIME * budget)
            left = overtime if chains.sampled * (short - 1) <= overtime else left
        if min(more, left) < chains.sampled * (LEAST_GROWTH - 1):
            return
        chains.sample(min(more, left))


def _warm_enough(chains: Chains, found: Correction) -> bool:
    """Whether more draws are all that is needed. Among few effective draws R̂ is high by chance."""
    agree = found.mixing.r_hat.max(initial=1) <= limits.MOST_R_HAT + found.ess**-0.5
    forgotten = chains.warmed >= chains.sampled * chains.count / found.ess  # an autocorrelation time
    return found.sound and agree and forgotten and found.mixing.drift.max(initial=0) <= limits.MOST_DRIFT


def _so_far(chains: Chains, judged: Callable[[Values], Values]) -> Correction:
    ratios, values = chains.draws()
    pool = Pool(values, torch.full((len(ratios),), 1 / len(ratios), dtype=torch.float64))
    return Correction(pool, ratios, mixing(judged(pool.draws), chains.count), chains.divergent)
