"""Natural-gradient steps on a DataLoader's batches.

A step at rate ρ is a full one toward p^ρ q^(1−ρ), with p from the batch. So q's natural parameters become a
running mean of the batches' own. ρ falls only when a step turns back on the one before (Kesten 1958).
"""

from __future__ import annotations

import copy
from typing import Any

import torch

from bbvi import distributed
from bbvi.data.dataset import Batch
from bbvi.families.family import Family
from bbvi.objectives.estimator import Estimate, Estimator
from bbvi.torch_state import generator
from bbvi.updates.base import FamilyUpdate
from bbvi.updates.natural import MOST_SHRINKS, Newton

MEMORY = 1.5  # above 1, early steps are forgotten faster than the noise averages out
FIRST_MARK = 16  # steps
SETTLED = 0.2  # q's own sds that its mean moves, in root mean square, while the steps so far double


class MinibatchNatural(FamilyUpdate):
    def __init__(self, estimator: Estimator, family: Family, draws: int, rows: float, seed: int) -> None:
        self.estimator, self.family, self.draws, self.rows, self.seed = estimator, family, draws, rows, seed
        self.steps, self.turns, self.seen, self.bounds = 0, 0, 0.0, []
        self.mark, self.shift = family.frame.loc, torch.zeros_like(family.frame.loc)

    def step(self, batch: Batch | None = None) -> Estimate:
        assert batch is not None
        noise = self.family.fixed_noise(self.draws, generator(self.seed, self.draws, self.steps))
        rows = batch.size * distributed.processes()
        minibatch, before = (batch, self.rows / rows), self.family
        estimate = self.estimator(before, noise, minibatch=minibatch)
        self.turns += bool(estimate.point_gradient.mean(0) @ self.shift < 0)
        size = rows * (self.steps + 1) / (self.seen + rows)  # so that a short batch's rows count as others do
        self.rate, blend = min(0.5, size * MEMORY / (2 * MEMORY + self.turns)), copy.copy(estimate)
        if not estimate.finite:
            self.family = Family(before.frame.narrowed(0.5), before.logits)
        for _ in range(MOST_SHRINKS if estimate.finite else 0):
            blend.point_gradient = before.frame.score(noise.normal).lerp(estimate.point_gradient, self.rate)
            proposal = Newton(before, noise.normal, blend).moved(1.0)
            trial = self.estimator(proposal, noise, minibatch=minibatch)
            if trial.finite and trial.elbo > estimate.elbo:
                self.family = proposal
                break
            self.rate /= 4
        self.steps, self.seen, self.bounds = self.steps + 1, self.seen + rows, [estimate.elbo]
        loc = self.family.frame.loc
        self.shift = loc - before.frame.loc
        if self.steps >= FIRST_MARK and self.steps.bit_count() == 1:
            moved = ((loc - self.mark) / estimate.draws.points.std(0)).square().mean().sqrt()
            self.converged, self.mark = bool(moved < SETTLED) and self.seen >= 2 * self.rows, loc
        return estimate

    def snapshot(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("steps", "turns", "seen", "mark", "shift")}

    def restore(self, snapshot: dict[str, Any]) -> None:
        vars(self).update({name: snapshot[name] for name in self.snapshot()})
