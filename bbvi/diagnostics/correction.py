"""How many chains run, and for how long."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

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
LEAST_GROWTH, MOST_GROWTH = 1.25, 3.0  # of the draws, from one look at them to the next
LONGER, LONGEST = 1.4, 6.0  # trajectories grow so after each failure to mix, up to this length


@dataclass(frozen=True)
class Correction:
    """The chains' draws at some point of their run."""

    pool: Pool
    log_ratios: Tensor
    chains: int
    mixing: Mixing
    divergent: float

    @property
    def ess(self) -> float:
        return float(self.mixing.ess.min(initial=len(self.log_ratios)))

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
    cheap = (n for n in COUNTS if pullback.cost(n) <= 2 * pullback.cost(1) and n * FEWEST_ITERATIONS <= room)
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
    pullback, aim = chains.pullback, effort * limits.AIMED_ESS
    aim = min(aim, chains.capacity * chains.count / 3)

    def affordable(seconds: float) -> int:
        gradients = (effort * limits.MOST_GRADIENTS - pullback.gradients) / chains.steps
        return int(min((seconds - pullback.seconds) / chains.seconds, gradients))

    polishing = min(budget, effort * limits.POLISHING_BUDGET)
    planned = min(int(2 * aim / chains.count), affordable(polishing))
    chains.warm_up(max(WARM_UP, planned // 6))
    least = min(2 * limits.LEAST_ESS // chains.count, affordable(budget))
    chains.sample(max(FEWEST_ITERATIONS, least, min(planned, affordable(polishing))))
    while True:
        ratios, values = chains.draws()
        pool = Pool(values, torch.full((len(ratios),), 1 / len(ratios), dtype=torch.float64))
        found = Correction(
            pool, ratios, chains.count, mixing(judged(pool.draws), chains.count), chains.divergent
        )
        yield found
        r_hat = found.mixing.r_hat.max(initial=1)
        if found.reliable and found.ess >= aim and r_hat <= limits.AIMED_R_HAT:
            return
        left = affordable(polishing if found.reliable else budget)
        # Among few effective draws R̂ is high by chance, and more of them are all that is needed.
        mixed = found.sound and found.mixing.drift.max(initial=0) <= limits.MOST_DRIFT
        again = chains.sampled if mixed and r_hat <= limits.MOST_R_HAT + found.ess**-0.5 else 0
        if again or left < 2 * chains.sampled:
            wanted = (
                aim if found.reliable or left > chains.sampled * aim / found.ess else 1.3 * limits.LEAST_ESS
            )
            growth = min(max(1.1 * wanted / found.ess, LEAST_GROWTH), MOST_GROWTH)
            more = min(left, math.ceil(chains.sampled * (growth - 1)))
            if more < chains.sampled * (LEAST_GROWTH - 1):
                return
            chains.sample(more)
        else:
            total = min(left, 4 * chains.sampled)
            if chains.hamiltonian and found.sound:
                chains.hamiltonian.length = min(LONGEST, LONGER * chains.hamiltonian.length)
            chains.warm_up(total // 3)
            chains.sample(max(FEWEST_ITERATIONS, min(total - total // 3, affordable(budget))))
