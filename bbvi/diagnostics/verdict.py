"""The best draws that a bounded effort gives, and whether they can be trusted."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import torch

from bbvi.approximation import Pool
from bbvi.core.target import Request, Target
from bbvi.diagnostics.chains import Chains, bridge, mixing
from bbvi.diagnostics.importance import PLAIN_MARGIN, Importance, columns, weigh, weighting_error
from bbvi.families.family import Family
from bbvi.torch_state import generator, scope

FIRST_DRAWS, MOST_DRAWS, FEWEST_DRAWS = 1024, 4096, 64
POOL_ELEMENTS = 2**23
# Budgets are in the nominal seconds of `Target.cost`.
WEIGHING_BUDGET = 1.0
REFILL_BUDGET = 10.0
POLISHING_BUDGET = 1.0  # chains that are already reliable go on for so long
CHAIN_BUDGET = 20.0
FEWEST_CHAINS, MOST_CHAINS = 16, 256
FEWEST_ITERATIONS = 12
MOST_EVALUATIONS = 2500
# Standard errors, in posterior sds.
PRECISE, TOLERABLE = 0.025, 0.08


@dataclass
class Diagnosis:
    pool: Pool
    importance: Importance
    log_evidence: float
    reliable: bool
    correction: str  # none, importance or chains
    problem: str = ""  # why it is not reliable
    metrics: dict[str, Any] = field(default_factory=dict)


class Examiner:
    """Weighs q's draws; if that is not enough and ``run_chains``, moves them to the posterior."""

    def __init__(self, target: Target, family: Family, seed: int, *, run_chains: bool) -> None:
        self.target, self.family, self.seed = target, family, seed
        self.run_chains = run_chains and not family.logits and target.layout.size > 0
        local = sum(site.size for site in target.joint.sites.values() if site.local and site.categories)
        self.room = max(FEWEST_DRAWS, POOL_ELEMENTS // (target.layout.size + local * len(target.data) + 1))

    def diagnose(self) -> Diagnosis:
        random = generator(self.seed, 1)
        for wanted in (FIRST_DRAWS, MOST_DRAWS):
            count = self.target.affordable(WEIGHING_BUDGET, FEWEST_DRAWS, min(wanted, self.room))
            importance = weigh(self.target, self.family, count, random)
            diagnosis, precise = self._judge(importance)
            hopeless = self.run_chains and importance.efficiency < 0.25
            if precise or hopeless or count < wanted:
                break
        if not precise and self.run_chains:
            moved = self._move(importance, random)
            return moved if moved is not None and (moved.reliable or not diagnosis.reliable) else diagnosis
        return diagnosis

    def _judge(self, importance: Importance) -> tuple[Diagnosis, bool]:
        """Also whether the weighted draws are so good that nothing more is worth trying.

        k̂ alone misleads both ways: it is high for weights that barely vary, and low for a q so narrow that it
        never sees what it misses. So the spread of the weights, and how far they move the moments, count too.
        """
        weights, khat, efficiency = importance.weights, importance.khat, importance.efficiency
        moved, error = 0.0, 0.0
        if importance.values:
            moved, error = weighting_error(columns(importance.values, self.target), weights)
        even = efficiency > 0.9 and error < TOLERABLE / 2 and moved < 0.1
        reliable = even or (khat < 0.7 and error < TOLERABLE and moved < 0.5 and efficiency > 0.05)
        precise = (even and (khat < 0.7 or error < PRECISE / 2)) or (
            reliable and khat < 0.6 and error < 1.5 * PRECISE and moved < 0.2
        )
        problem = (
            f"importance weights cannot correct it (k-hat {khat:.2f}, {importance.effective_draws:.0f} "
            f"effective draws of {len(weights)})"
        )
        metrics = {"effective_draws": importance.effective_draws}
        pool, correction = Pool(importance.values, weights, self._refill), "importance"
        if not reliable:
            pool, correction = Pool(importance.values, _even(len(weights)), self._unweighted), "none"
        elif even and len(weights) < min(FIRST_DRAWS, self.room):
            pool, correction = self._unweighted(MOST_DRAWS, self.seed), "none"
        problem = "" if reliable else problem
        return Diagnosis(
            pool, importance, importance.log_evidence, reliable, correction, problem, metrics
        ), precise

    def _move(self, importance: Importance, random: torch.Generator) -> Diagnosis | None:
        """None if even the shortest useful run is beyond the budget."""
        target = self.target
        count = target.affordable(2.5 * target.cost(2), FEWEST_CHAINS, MOST_CHAINS)
        count = min(count, len(importance.noise), max(FEWEST_CHAINS, self.room // 32))
        cost = target.cost(count)
        if cost * 6 * 2 * FEWEST_ITERATIONS > CHAIN_BUDGET:
            return None
        chains = Chains(target, self.family, importance.noise[:count], random)
        goal = FEWEST_ITERATIONS
        while True:
            while len(chains.history) < goal:
                chains.advance()
            ratios, values = chains.kept()
            found = mixing(columns(values, target, leading=2))
            # Among thousands of elements, some look bad by chance.
            chance = 1 + math.sqrt(math.log(1 + target.layout.size) / count)
            error = found.standard_error / chance
            settled = found.memory / chance**2 < 0.25 and found.drift < 0.05
            diverged = sum(chains.diverged[goal // 4 :]) / len(ratios)
            reliable = settled and error < TOLERABLE and diverged < 0.03
            spent = 1.5 * cost * chains.evaluations
            budget = POLISHING_BUDGET if reliable and error < 0.6 * TOLERABLE else CHAIN_BUDGET
            exhausted = chains.evaluations > MOST_EVALUATIONS or goal * count > max(2 * self.room, 1024)
            if (reliable and error < PRECISE) or spent > budget or exhausted:
                break
            goal = math.ceil(1.5 * goal)
        stride = math.ceil(ratios.numel() / max(count, min(2 * MOST_DRAWS, self.room)))
        draws = {name: value.flip(0)[::stride].flatten(0, 1) for name, value in values.items()}
        pool = Pool(draws, _even(ratios[::stride].numel()))
        problem = (
            f"{diverged:.0%} of the checking trajectories diverged, as they do in a funnel"
            if settled and error < TOLERABLE
            else f"the chains that check it did not settle (standard error {error:.2f} sd)"
        )
        metrics = {"effective_draws": min(ratios.numel(), found.standard_error**-2)}
        evidence = bridge(importance.log_ratios, ratios.flatten())
        return Diagnosis(pool, importance, evidence, reliable, "chains", "" if reliable else problem, metrics)

    def _refill(self, count: int, seed: int) -> Pool:
        with scope(self.target.joint.model.dtype, self.target.data.device):
            count = self.target.affordable(REFILL_BUDGET, FEWEST_DRAWS, min(count, 4 * self.room))
            importance = weigh(self.target.alone(), self.family, count, generator(self.seed, 2, seed))
            return Pool(importance.values, importance.weights)

    def _unweighted(self, count: int, seed: int) -> Pool:
        """q's own draws. The globals' values do not depend on the rows, so a few rows do."""
        target = self.target
        with scope(target.joint.model.dtype, target.data.device), torch.no_grad():
            if not (any(site.local for site in target.joint.sites.values()) or target.joint.coupled):
                target = Target(target.joint, target.data.subset(target.data.random_rows(3, 0)), [])
            random = generator(self.seed, 3, seed)
            draws = self.family.draw(self.family.noise(count, random, margin=PLAIN_MARGIN))
            found = target.alone()(draws.points, draws.labels, Request(record=random, isolate=True))
            usable = (found.prior + found.likelihood).isfinite()
            return Pool(
                {name: value[usable] for name, value in found.values.items()}, _even(int(usable.sum()))
            )


def _even(count: int) -> torch.Tensor:
    return torch.full((count,), 1 / count, dtype=torch.float64)
