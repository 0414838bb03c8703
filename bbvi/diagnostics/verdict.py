"""The best draws that a bounded effort gives, and whether they can be trusted."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bbvi.approximation import Pool
from bbvi.core.latent import Values
from bbvi.core.target import Request, Target
from bbvi.diagnostics.chains import Chains
from bbvi.diagnostics.importance import Importance, weigh
from bbvi.diagnostics.moments import bridge, columns, distance, heavy_tailed, mixing, ranked, weighting_error
from bbvi.families.family import Family
from bbvi.torch_state import generator, scope

FIRST_DRAWS, MOST_DRAWS, FEWEST_DRAWS = 1024, 4096, 64
POOL_ELEMENTS = 2**23
WATCHED = 64  # elements of each latent by which chains are judged
MOST_LABELS = 200  # chains change one label at a time
FEWEST_CHAINS, MOST_CHAINS, FEWEST_ITERATIONS = 16, 256, 12
# Budgets, in the nominal seconds of `Target.cost`. Chains that are already reliable only get to polish.
WEIGHING_BUDGET, REFILL_BUDGET, POLISHING_BUDGET, CHAIN_BUDGET = 1.0, 10.0, 1.0, 15.0
CHAIN_STEP_BUDGET = 0.003
HASTY_EVALUATIONS, MOST_EVALUATIONS = 900, 4000
PRECISE, TOLERABLE = 0.025, 0.08  # standard errors, in posterior sds


@dataclass(frozen=True)
class Diagnosis:
    importance: Importance
    pool: Pool
    correction: str  # none, importance or chains
    log_evidence: float
    effective_draws: float
    problem: str | None = None  # why it is not reliable
    only_moments: bool = False  # the draws are good, but their tails make some mean or sd meaningless

    @property
    def reliable(self) -> bool:
        return self.problem is None


class Examiner:
    """Weighs q's draws, and where that leaves doubt runs chains from them."""

    def __init__(self, target: Target, family: Family, seed: int, *, smooth: bool) -> None:
        self.target, self.family, self.seed, self.smooth = target, family, seed, smooth
        self.random = generator(seed, 1)
        labels = sum(site.size for site in target.joint.sites.values() if site.local and site.categories)
        self.room = max(FEWEST_DRAWS, POOL_ELEMENTS // (target.layout.size + labels * len(target.data) + 1))

    def diagnose(self, *, correct: bool, hasty: bool = False) -> Diagnosis:
        """Without ``correct`` the draws stay q's, and chains only check weights that look good enough."""
        labels = sum(logits[..., 0].numel() for logits in self.family.logits.values())
        can_move = labels <= MOST_LABELS and labels + self.target.layout.size > 0
        matched = 8 * self.family.frame.structure.widest  # draws from which noise has exact variances
        for wanted in sorted({max(FIRST_DRAWS, matched), max(MOST_DRAWS, matched)}):
            count = self.target.affordable(WEIGHING_BUDGET, FEWEST_DRAWS, min(wanted, self.room))
            importance = weigh(self.target, self.family, count, self.random)
            weighed, precise = self._judge(importance)
            precise &= not (labels and can_move)  # weights cannot see a label that q never draws
            hopeless = (
                correct and can_move and importance.efficiency < (0.85 if importance.khat > 0.7 else 0.4)
            )
            if precise or hopeless or count < wanted:
                break
        if precise or not can_move or not (correct or weighed.reliable):
            return weighed
        moved = self._move(importance, hasty, blend=correct)
        if moved is None or correct:
            return moved or weighed
        gap = self._gap(weighed.pool, moved.pool)
        if gap < 0.15 + 2 * min(moved.effective_draws**-0.5, TOLERABLE) * moved.reliable:
            return weighed
        return replace(weighed, problem=f"chains started from it move a mean or sd by {gap:.1f} sd")

    def _judge(self, importance: Importance) -> tuple[Diagnosis, bool]:
        """Also whether the weighted draws are so good that nothing more is worth trying.

        k̂ alone misleads both ways: it is high for weights that barely vary, and low for a q so narrow that
        it never sees what it misses. So the spread of the weights, and how far they move moments, count too.
        """
        values, weights = importance.values, importance.weights
        khat, efficiency = importance.khat, importance.efficiency
        judged = self._judged(values)
        moved, error = weighting_error(columns(judged), weights) if judged else (0.0, 0.0)
        even = efficiency > 0.9 and error < TOLERABLE / 2 and moved < 0.1
        reliable = even or (khat < 0.7 and error < TOLERABLE and moved < 0.5 and efficiency > 0.05)
        calm = (even and (khat < 0.7 or error < PRECISE / 2)) or (
            khat < 0.55 and efficiency > 0.4 and moved < 0.12
        )
        precise = calm and error < PRECISE * (1 if len(weights) > FIRST_DRAWS else 0.7)
        pool, correction, problem = Pool(values, weights, self._refill), "importance", None
        if not reliable:
            pool, correction = Pool(values, _even(len(weights)), self._unweighted), "none"
            problem = (
                f"importance weights cannot correct it (k-hat {khat:.2f}, "
                f"{importance.effective_draws:.0f} effective draws of {len(weights)})"
            )
        elif even and len(weights) < FIRST_DRAWS <= self.room and not self._needs_rows:
            pool, correction = self._unweighted(min(MOST_DRAWS, self.room), self.seed), "none"
        evidence, effective = importance.log_evidence, importance.effective_draws
        return Diagnosis(importance, pool, correction, evidence, effective, problem), precise

    def _move(self, importance: Importance, hasty: bool, blend: bool) -> Diagnosis | None:
        """None if even the shortest useful run is beyond the budget."""
        target = self.target
        count = target.affordable(CHAIN_STEP_BUDGET + 2 * target.cost(1), FEWEST_CHAINS, MOST_CHAINS)
        count = min(count, len(importance.noise), max(FEWEST_CHAINS, self.room // 32))
        if (cost := target.cost(count)) * 6 * FEWEST_ITERATIONS > CHAIN_BUDGET:
            return None
        chains, goal = (
            Chains(target, self.family, importance, count, self.random, self.smooth),
            FEWEST_ITERATIONS,
        )
        own = Pool(importance.values, _even(len(importance.weights)))
        while True:
            ratios, values, diverged = chains.run_until(goal)
            watched = {
                name: columns({name: value}, 2, WATCHED) for name, value in self._judged(values).items()
            }
            continuous = [name for name in watched if not target.joint.sites[name].categories]
            heavy = [name for name in continuous if heavy_tailed(watched[name].flatten(0, 1))]
            found = mixing(columns({k: ranked(v) if k in heavy else v for k, v in watched.items()}, 2))
            stride = math.ceil(ratios.numel() / max(count, min(2 * MOST_DRAWS, self.room)))
            draws = {name: value.flip(0)[::stride].flatten(0, 1) for name, value in values.items()}
            pool, error = Pool(draws, _even(ratios[::stride].numel())), found.error
            # Costly chains are few. If q is within their noise, a blend halves both its bias and that noise.
            if (
                blend
                and cost > 4 * CHAIN_STEP_BUDGET
                and error > TOLERABLE / 2
                and self._gap(own, pool) < 3 * error
            ):
                pool, error = pool.blended(own), error / 2
            settled = found.memory < 0.25 and found.drift < 0.05 + found.error and error < TOLERABLE
            reliable = settled and diverged < 0.015
            budget = POLISHING_BUDGET if reliable and error < 0.8 * TOLERABLE else CHAIN_BUDGET
            allowed = min(
                budget / cost, HASTY_EVALUATIONS if hasty and found.memory > 0.4 else MOST_EVALUATIONS
            )
            needed = chains.evaluations * max(1.5, found.memory / 0.25)  # at best, memory fades as 1 / length
            if needed > allowed or (reliable and error < PRECISE) or goal * count > max(2 * self.room, 1024):
                break
            goal = math.ceil(1.5 * goal)
        bridged = settled and not self.family.logits
        evidence = bridge(importance.log_ratios, ratios) if bridged else importance.log_evidence
        moved = Diagnosis(importance, pool, "chains", evidence, min(ratios.numel(), error**-2))
        if not settled:
            return replace(moved, problem="the chains that should correct it do not settle")
        if not reliable:
            return replace(
                moved, problem=f"{diverged:.0%} of the steps of the chains that correct it diverge"
            )
        if heavy:
            problem = f"the tails of {heavy[0]!r} are too heavy for its mean and sd to be measured"
            return replace(moved, problem=problem, only_moments=True)
        return moved

    def _judged(self, values: Values) -> Values:
        """The latents that q has to get right; summed-out ones are exact given them."""
        summed = {site.name for site in self.target.summed}
        return {name: value for name, value in values.items() if name not in summed}

    def _gap(self, first: Pool, second: Pool) -> float:
        return distance(*((columns(self._judged(p.draws), most=WATCHED), p.weights) for p in (first, second)))

    @property
    def _needs_rows(self) -> bool:
        """Whether the latents' values take the whole data to work out."""
        return any(site.local for site in self.target.joint.sites.values()) or self.target.joint.coupled

    def _refill(self, count: int, seed: int) -> Pool:
        with scope(self.target.joint.model.dtype, self.target.data.device):
            count = self.target.affordable(REFILL_BUDGET, FEWEST_DRAWS, min(count, 4 * self.room))
            importance = weigh(self.target.alone(), self.family, count, generator(self.seed, 2, seed))
            return Pool(importance.values, importance.weights)

    def _unweighted(self, count: int, seed: int) -> Pool:
        """q's own draws."""
        target = self.target
        with scope(target.joint.model.dtype, target.data.device), torch.no_grad():
            if not self._needs_rows:
                target = Target(target.joint, target.data.subset(target.data.random_rows(3, 0)), [])
            random = generator(self.seed, 3, seed)
            draws = self.family.draw(self.family.noise(count, random))
            found = target.alone()(draws.points, draws.labels, Request(record=random, isolate=True))
            usable = (found.prior + found.likelihood).isfinite()
            return Pool({name: v[usable] for name, v in found.values.items()}, _even(int(usable.sum())))


def _even(count: int) -> Tensor:
    return torch.full((count,), 1 / count, dtype=torch.float64)
