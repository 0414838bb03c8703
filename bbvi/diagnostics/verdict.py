"""The best draws that a bounded effort gives, and whether they can be trusted."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass, replace

import numpy as np
import torch

from bbvi.core.approximation import Pool
from bbvi.core.latent import Values
from bbvi.core.presenter import Presenter
from bbvi.core.result import Part
from bbvi.core.summary import labels
from bbvi.core.target import Request, Target
from bbvi.diagnostics import causes, limits
from bbvi.diagnostics.chains import Chains
from bbvi.diagnostics.correction import rounds, started
from bbvi.diagnostics.importance import Importance, bridge, unseen_variance, weigh
from bbvi.diagnostics.parameters import centres_and_widths, errors, heavy_tails
from bbvi.diagnostics.state import Pullback
from bbvi.families.family import Family
from bbvi.torch_state import generator, scope

FEWEST_DRAWS, ENOUGH_DRAWS, FIRST_DRAWS, MOST_DRAWS = 64, 2 * limits.LEAST_ESS, 1024, 4096
POOL_ELEMENTS, MOST_POOL_ELEMENTS = 2**23, 2**25  # the second only to make room for a reliable few draws
REFILL_BUDGET = 10.0  # in the nominal seconds of `Target.cost`
NOISE_ERRORS = 2.0  # that a shift is allowed beyond its limit
CLEAR_ERRORS = 4.0  # standard errors from its limit at which a difference from the chains needs no more draws


@dataclass(frozen=True)
class Diagnosis:
    importance: Importance
    pool: Pool
    correction: str  # none, importance or chains
    log_evidence: float
    effective_draws: float
    parts: list[Part]
    problem: str | None = None  # why it is not reliable
    remark: str | None = None  # on means and sds that the draws do not measure

    @property
    def reliable(self) -> bool:
        return self.problem is None


class Examiner:
    """Weighs q's draws, and where that leaves doubt runs chains from them.

    Unless the density is ``smooth`` it may jump. ``effort`` multiplies the draws and the budgets.
    """

    def __init__(
        self, target: Target, family: Family, seed: int, *, smooth: bool, effort: float = 1.0
    ) -> None:
        self.target, self.family, self.seed, self.smooth, self.effort = target, family, seed, smooth, effort
        self.random, model = generator(seed, 1), target.joint.model
        self.presenter = model if isinstance(model, Presenter) else Presenter()
        in_rows = sum(site.size for site in target.joint.sites.values() if site.local and site.categories)
        size = self._size = target.layout.size + in_rows * len(target.data) + 1
        fits = max(POOL_ELEMENTS // size, min(MOST_POOL_ELEMENTS // size, ENOUGH_DRAWS))
        self.room = max(FEWEST_DRAWS, int(max(1.0, effort) * min(fits, MOST_DRAWS * 2)))

    def diagnose(self, *, correct: bool) -> Diagnosis:
        """Without ``correct`` the draws stay q's, weighted if they can be, and chains only check them."""
        importance = self._weigh()
        weighed, size = self._weighed(importance), self.target.layout.size
        elements = size + sum(logits[..., 0].numel() for logits in self.family.logits.values())
        hopeless = not importance.usable and importance.log_ratios.var() > limits.HOPELESS_VARIANCE * elements
        if not (elements and importance.resolved) or self._suffices(importance) or (hopeless and not correct):
            return weighed
        budget = self.effort * (limits.BUDGET if correct or weighed.reliable else limits.CHECKING_BUDGET)
        pullback = Pullback(self.target, self.family, self.random)
        if not (chains := started(pullback, self.family, importance, self.room, budget, self.smooth)):
            return weighed
        return (
            self._corrected(importance, chains, budget) if correct else self._checked(weighed, chains, budget)
        )

    def _weigh(self) -> Importance:
        """A first set of draws tells only how many are needed, if that is more."""
        target, least = self.target, FEWEST_DRAWS
        matched = 8 * self.family.frame.structure.widest  # draws from which noise has exact variances
        if self._needs_rows:  # no more can be had cheaply, however even their weights
            least = target.affordable(self.effort * limits.BUDGET, least, min(ENOUGH_DRAWS, self.room))

        def count(wanted: int, seconds: float) -> int:
            most = min(max(math.ceil(self.effort * wanted), matched, ENOUGH_DRAWS), self.room)
            return target.affordable(self.effort * seconds, least, most)

        few, more = count(FIRST_DRAWS, limits.WEIGHING_BUDGET), count(MOST_DRAWS, limits.POLISHING_BUDGET)
        first = weigh(target, self.family, few, self.random)
        if first.even or first.efficiency < limits.SAFE_EFFICIENCY or more < 2 * few:
            return first
        return weigh(target, self.family, more, self.random)

    def _suffices(self, importance: Importance) -> bool:
        """Whether chains would add nothing. Weights cannot see a label that q never draws."""
        if self.family.logits or not importance.safe:
            return False
        if not importance.even:
            values, weights = importance.values, importance.weights
            shifts = errors(
                *(self._measured(Pool(values, each)) for each in (torch.ones_like(weights), weights))
            )
            if (shifts > limits.SAFE_SHIFT + NOISE_ERRORS / math.sqrt(importance.effective_draws)).any():
                return False
        return unseen_variance(self.target, self.family, importance, self.random) < limits.MOST_UNSEEN

    def _weighed(self, importance: Importance) -> Diagnosis:
        values, weights, problem = importance.values, importance.weights, None
        pool, correction = Pool(values, weights, self._refill), "importance"
        if importance.even and len(weights) < FIRST_DRAWS <= self.room and not self._needs_rows:
            pool, correction = self._unweighted(min(MOST_DRAWS, self.room), self.seed), "none"
        elif not importance.usable:
            pool = Pool(values, torch.full_like(weights, 1 / len(weights)), self._unweighted)
            correction, problem = "none", causes.of_weights(importance)
        parts = [(len(pool.weights), 0, not problem)]
        evidence, effective = importance.log_evidence, importance.effective_draws
        return Diagnosis(importance, pool, correction, evidence, effective, parts, problem)

    def _corrected(self, importance: Importance, chains: Chains, budget: float) -> Diagnosis:
        """The verdict is that of the run's end, whatever it would have been before."""
        (found,) = deque(rounds(chains, self._judged, self.effort, budget), maxlen=1)
        pool, judged = found.pool, self._judged(found.pool.draws)
        heavy = heavy_tails(judged, pool.weights)
        names = self._names(judged) if heavy.any() or not found.reliable else []
        return Diagnosis(
            importance,
            pool,
            "chains",
            bridge(importance.log_ratios, found.log_ratios) if found.reliable else importance.log_evidence,
            found.ess,
            [(len(pool.weights), found.mixing.chains, found.sound)],
            None if found.reliable else causes.of_chains(found, names, self._discrete(judged)),
            causes.of_tails(names, heavy) if found.reliable and heavy.any() else None,
        )

    def _checked(self, weighed: Diagnosis, chains: Chains, budget: float) -> Diagnosis:
        """q's draws are reliable if chains are, and agree with them."""
        judged = self._judged(weighed.pool.draws)
        own = self._measured(weighed.pool)
        for found in rounds(chains, self._judged, self.effort, budget):
            gaps = errors(own, self._measured(found.pool))
            margins = CLEAR_ERRORS / np.sqrt(found.mixing.ess)
            clearly_right = found.reliable and (gaps + margins < limits.MOST_ERROR).all()
            if clearly_right or (gaps - margins > limits.MOST_ERROR).any():
                break
        problem = None
        if gaps.max(initial=0) > limits.MOST_ERROR:
            problem = causes.of_gaps(self._names(judged), gaps)
        elif not found.reliable:
            problem = causes.of_chains(found, self._names(judged), self._discrete(judged))
        return replace(weighed, parts=[(len(weighed.pool.weights), 0, not problem)], problem=problem)

    def _judged(self, draws: Values) -> Values:
        """As the summary has them. Summed-out latents are exact given the others."""
        summed = {site.name for site in self.target.summed}
        return {name: value for name, value in self.presenter.report(draws).items() if name not in summed}

    def _measured(self, pool: Pool) -> tuple[np.ndarray, np.ndarray]:
        each = (centres_and_widths(value, pool.weights) for value in self._judged(pool.draws).values())
        centres, widths = zip(*each, strict=True)
        return np.concatenate(centres), np.concatenate(widths)

    def _names(self, judged: Values) -> list[str]:
        return labels(judged, self.presenter.dims(), self.presenter.coords())

    def _discrete(self, judged: Values) -> np.ndarray:
        return np.repeat(
            [name in self.family.logits for name in judged], [v[0].numel() for v in judged.values()]
        )

    @property
    def _needs_rows(self) -> bool:
        """Whether the latents' values take the whole data to work out."""
        return any(site.local for site in self.target.joint.sites.values()) or self.target.joint.coupled

    def _refill(self, count: int, seed: int) -> Pool:
        with scope(self.target.joint.model.dtype, self.target.data.device):
            room = max(self.room, MOST_POOL_ELEMENTS // self._size)
            count = self.target.affordable(REFILL_BUDGET, FEWEST_DRAWS, min(count, room))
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
            weights = torch.ones(int(usable.sum()), dtype=torch.float64) / usable.sum()
            return Pool({name: value[usable] for name, value in found.values.items()}, weights)
