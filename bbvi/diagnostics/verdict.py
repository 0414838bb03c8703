"""The best draws that a bounded effort gives, and whether they can be trusted."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from bbvi.core.approximation import Pool
from bbvi.core.target import Request, Target
from bbvi.diagnostics.chains import Chains
from bbvi.diagnostics.correction import PRECISE, TOLERABLE, chain_count, corrected, evenly, gap, judged
from bbvi.diagnostics.importance import Importance, unseen_variance, weigh
from bbvi.diagnostics.moments import bridge, columns, weighting_error
from bbvi.families.family import Family
from bbvi.torch_state import generator, scope

FIRST_DRAWS, MOST_DRAWS, FEWEST_DRAWS = 1024, 4096, 64
POOL_ELEMENTS = 2**23
MOST_UNSEEN = 0.06  # of the variance, in tails that q does not reach
MOST_LABELS = 200  # chains change one label at a time
WEIGHING_BUDGET, REFILL_BUDGET = 1.0, 10.0  # in the nominal seconds of `Target.cost`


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
        if precise and self.target.layout.size and not labels:
            precise = unseen_variance(self.target, self.family, importance, self.random) < MOST_UNSEEN
        if precise or not can_move or not (correct or weighed.reliable):
            return weighed
        moved = self._move(importance, hasty, blend=correct)
        if moved is None or correct:
            return moved or weighed
        apart = gap(weighed.pool, moved.pool, self.target)
        if apart < 0.15 + 2 * min(moved.effective_draws**-0.5, TOLERABLE) * moved.reliable:
            return weighed
        return replace(weighed, problem=f"chains started from it move a mean or sd by {apart:.1f} sd")

    def _judge(self, importance: Importance) -> tuple[Diagnosis, bool]:
        """Also whether the weighted draws are so good that nothing more is worth trying.

        k̂ alone misleads both ways: it is high for weights that barely vary, and low for a q so narrow that
        it never sees what it misses. So the spread of the weights, and how far they move moments, count too.
        """
        values, weights = importance.values, importance.weights
        khat, efficiency = importance.khat, importance.efficiency
        watched = judged(values, self.target)
        moved, error = weighting_error(columns(watched), weights) if watched else (0.0, 0.0)
        even = efficiency > 0.9 and error < TOLERABLE / 2 and moved < 0.1
        reliable = even or (khat < 0.7 and error < TOLERABLE and moved < 0.5 and efficiency > 0.05)
        calm = (even and (khat < 0.7 or error < PRECISE / 2)) or (
            khat < 0.55 and efficiency > 0.4 and moved < 0.12
        )
        precise = calm and error < PRECISE * (1 if len(weights) > FIRST_DRAWS else 0.7)
        pool, correction, problem = Pool(values, weights, self._refill), "importance", None
        if not reliable:
            pool, correction = (
                Pool(values, torch.full_like(weights, 1 / len(weights)), self._unweighted),
                "none",
            )
            problem = (
                f"importance weights cannot correct it (k-hat {khat:.2f}, "
                f"{importance.effective_draws:.0f} effective draws of {len(weights)})"
            )
        elif even and len(weights) < FIRST_DRAWS <= self.room and not self._needs_rows:
            pool, correction = self._unweighted(min(MOST_DRAWS, self.room), self.seed), "none"
        evidence, effective = importance.log_evidence, importance.effective_draws
        return Diagnosis(importance, pool, correction, evidence, effective, problem), precise

    def _move(self, importance: Importance, hasty: bool, blend: bool) -> Diagnosis | None:
        if not (count := min(chain_count(self.target, self.room), len(importance.noise))):
            return None
        chains = Chains(self.target, self.family, importance, count, self.random, self.smooth)
        own = evenly(importance.values, len(importance.weights)) if blend else None
        found, evidence = corrected(chains, self.room, own, hasty), importance.log_evidence
        if found.settled and not self.family.logits:
            evidence = bridge(importance.log_ratios, found.log_ratios)
        effective = min(found.log_ratios.numel(), max(found.error, 1e-9) ** -2)
        only_moments = found.sound and found.problem is not None
        return Diagnosis(importance, found.pool, "chains", evidence, effective, found.problem, only_moments)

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
            return evenly({name: value[usable] for name, value in found.values.items()}, int(usable.sum()))
