"""How long the chains run, and what is made of them."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from bbvi.core.approximation import Pool
from bbvi.core.latent import Values
from bbvi.core.target import Target
from bbvi.diagnostics.chains import Chains
from bbvi.diagnostics.moments import Mixing, columns, distance, mixing, ranked, tail_share

PRECISE, TOLERABLE = 0.025, 0.08  # standard errors, in posterior sds
WATCHED = 64  # elements of each latent by which chains are judged
LONG_TAIL, HEAVY_TAIL = 0.26, 0.36  # as `tail_share`; an exponential has 0.25
FEWEST_CHAINS, MOST_CHAINS, FEWEST_ITERATIONS, MOST_DRAWS = 16, 256, 12, 8192
# Budgets, in the nominal seconds of `Target.cost`. Chains that are clearly reliable only get to polish.
STEP_BUDGET, POLISHING_BUDGET, BUDGET = 0.003, 1.0, 15.0
HASTY_EVALUATIONS, MOST_EVALUATIONS = 900, 4000


@dataclass(frozen=True)
class Correction:
    pool: Pool
    log_ratios: Tensor
    mixing: Mixing
    error: float  # of the pool
    diverged: float
    tails: dict[str, float]

    @property
    def settled(self) -> bool:
        found = self.mixing
        return found.memory < 0.25 and found.drift < 0.05 + found.error and self.error < TOLERABLE

    @property
    def sound(self) -> bool:
        return self.settled and self.diverged < 0.015

    @property
    def problem(self) -> str | None:
        if not self.settled:
            return "the chains that should correct it do not settle"
        if not self.sound:
            return f"{self.diverged:.0%} of the steps of the chains that correct it diverge"
        heavy = [name for name, share in self.tails.items() if share > HEAVY_TAIL]
        return (
            f"the tails of {heavy[0]!r} are too heavy for its mean and sd to be measured" if heavy else None
        )


def chain_count(target: Target, room: int) -> int:
    """0 if even the shortest useful run is beyond the budget."""
    count = target.affordable(STEP_BUDGET + 2 * target.cost(1), FEWEST_CHAINS, MOST_CHAINS)
    count = min(count, max(FEWEST_CHAINS, room // 32))
    return count if 6 * FEWEST_ITERATIONS * target.cost(count) < BUDGET else 0


def corrected(chains: Chains, room: int, own: Pool | None, hasty: bool) -> Correction:
    """Run the chains ever longer, until they are precise or more is not worth its cost.

    ``room`` is how many draws fit in memory, and ``own`` has q's draws if the result may include them.
    """
    count, iterations, memory = len(chains.state.noise), FEWEST_ITERATIONS, 1.0
    cost = chains.target.cost(count)
    while True:
        found = _after(chains, iterations, room, own if cost > 4 * STEP_BUDGET else None)
        doubtful = any(LONG_TAIL < share <= HEAVY_TAIL for share in found.tails.values())
        clear = found.sound and found.error < 0.8 * TOLERABLE and found.diverged < 0.004 and not doubtful
        evaluations = HASTY_EVALUATIONS if hasty and found.mixing.memory > 0.4 else MOST_EVALUATIONS
        allowed = min((POLISHING_BUDGET if clear else BUDGET) / cost, evaluations)
        needed = chains.evaluations * max(
            1.5, found.mixing.memory / 0.25
        )  # memory fades as 1 / length at best
        stuck = chains.evaluations > HASTY_EVALUATIONS / 2 and found.mixing.memory > max(0.3, 0.97 * memory)
        full = iterations * count > max(2 * room, 1024)
        if (found.sound and found.error < PRECISE) or needed > allowed or stuck or full:
            return found
        iterations, memory = math.ceil(1.5 * iterations), found.mixing.memory


def judged(values: Values, target: Target) -> Values:
    """The latents that q has to get right; summed-out ones are exact given them."""
    summed = {site.name for site in target.summed}
    return {name: value for name, value in values.items() if name not in summed}


def gap(first: Pool, second: Pool, target: Target) -> float:
    return distance(*((columns(judged(p.draws, target), most=WATCHED), p.weights) for p in (first, second)))


def evenly(draws: Values, count: int) -> Pool:
    return Pool(draws, torch.full((count,), 1 / count, dtype=torch.float64))


def _after(chains: Chains, iterations: int, room: int, own: Pool | None) -> Correction:
    target = chains.target
    ratios, values, diverged = chains.run_until(iterations)
    watched = {name: columns({name: value}, 2, WATCHED) for name, value in judged(values, target).items()}
    tails = {
        k: tail_share(v.flatten(0, 1)) for k, v in watched.items() if not target.joint.sites[k].categories
    }
    found = mixing(
        columns({k: ranked(v) if tails.get(k, 0) > HEAVY_TAIL else v for k, v in watched.items()}, 2)
    )
    stride = math.ceil(ratios.numel() / max(ratios.shape[1], min(MOST_DRAWS, room)))
    pool = evenly({k: v.flip(0)[::stride].flatten(0, 1) for k, v in values.items()}, ratios[::stride].numel())
    # Costly chains are few. If q is within their noise, a blend halves both its bias and that noise.
    if own and found.error > TOLERABLE / 2 and gap(own, pool, target) < 3 * found.error:
        return Correction(pool.blended(own), ratios, found, found.error / 2, diverged, tails)
    return Correction(pool, ratios, found, found.error, diverged, tails)
