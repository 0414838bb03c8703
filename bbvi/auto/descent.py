"""The stage in which a torch optimiser moves q, and how its draws, rows and step sizes are chosen."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from bbvi.auto import encoders, gap
from bbvi.auto.problem import Ending, Problem
from bbvi.auto.stage import Stage
from bbvi.errors import InputError
from bbvi.families.refinement import Refinement
from bbvi.objectives import Renyi
from bbvi.objectives.loss import BatchLoss, FamilyLoss, Loss
from bbvi.updates.gradient import Gradient
from bbvi.updates.guard import peak_rates
from bbvi.updates.schedule import Schedule

NETWORK_RATE, GLOBAL_RATE = 0.024, 0.04  # Adam's greatest step sizes under an encoder
BOUND_DRAWS, SCORE_DRAWS, GUIDE_DRAWS, SCORED_GUIDE_DRAWS = 8, 4, 8, 32
SETTLING_STEPS, SETTLING_EPOCHS = 300, 3


@dataclass(frozen=True)
class Descent(Stage, kind="descent"):
    family: str = "adjusted"  # the `Refinement` that gives a Gaussian its free parameters
    visit: int = 0
    horizon: int | None = None  # the steps that an earlier descent has left of a cap

    def update(self, problem: Problem) -> Gradient:
        guide, settings, loop = problem.guide, problem.settings, problem.loop
        if len(guide.family.frame.loc):
            guide.refine(self.family)
        guide.logits.requires_grad_()
        rates = peak_rates(problem.model, guide, NETWORK_RATE if problem.nested else Refinement.step_size)
        for part in guide.modules():
            if isinstance(part, Refinement):
                rates |= dict.fromkeys(part.parameters(), GLOBAL_RATE if problem.nested else part.step_size)
        rates |= dict.fromkeys(guide.logits.parameters(), Refinement.step_size)
        found = loss(problem)
        epoch = problem.data.steps_per_epoch(found.batch_size) / loop.accumulates
        caps = [settings.max_steps and settings.max_steps - problem.steps + problem.stage_steps]
        caps += [self.horizon]
        caps += [settings.max_epochs and math.ceil(settings.max_epochs * epoch)] if problem.guided else []
        # A `Family` keeps its own pace where it can, so that a capped run can go on as if it had not stopped.
        paced = problem.guided or loop.loader or loop.optimizes or settings.early_stopping is False
        schedule = Schedule(min(filter(None, caps), default=None) if paced else None, gentle=problem.nested)
        polishes = self.family == "flow" and not (problem.guided or problem.descends)
        if not (polishes or (problem.nested and problem.evaluator.decodes)):
            # A posterior mean is as precise as the rows that the last descent averages.
            schedule.shortest = max(SETTLING_STEPS, math.ceil(SETTLING_EPOCHS * epoch))
        return Gradient(
            found,
            problem.model,
            guide,
            rates,
            schedule,
            settings,
            fused=not (loop.optimizes or loop.autocast),
        )

    def epochs(self, problem: Problem, update: Gradient) -> float:
        return (
            0.0
            if problem.loop.loader
            else problem.loop.accumulates / problem.data.steps_per_epoch(update.loss.batch_size)
        )

    def after(self, problem: Problem, update: Gradient) -> list[Stage] | None:
        if problem.guided:
            return self._under_richer_head(problem, update)
        problem.guide.settle()
        problem.ending = Ending(converged=update.converged)
        return []

    def _under_richer_head(self, problem: Problem, update: Gradient) -> list[Stage] | None:
        left = update.schedule.horizon and update.schedule.horizon - update.steps
        if (left is not None and left < SETTLING_STEPS) or (head := gap.richer_head(problem)) is None:
            return None
        assert problem.guide.encoder
        problem.guide.encoder.take_head(head)
        return [replace(self, horizon=left)]


def loss(problem: Problem) -> Loss:
    settings, rows, count = problem.settings, batch_size(problem), draws(problem)
    common = problem.data, problem.total_rows, rows, count, settings.seed
    if not problem.guided and settings.objective == "elbo":
        return FamilyLoss(*common, problem.estimator, problem.guide)
    evaluator = problem.evaluator
    if (
        not problem.nested
        and isinstance(problem.objective, Renyi)
        and (rows < len(problem.data) or problem.batched)
    ):
        raise InputError(
            f"Without an encoder, objective={settings.objective} is no sum over the rows, so it cannot take "
            "minibatches. Leave out batch_size or the DataLoader, or use family=encoder."
        )
    if settings.batch_size and rows > settings.batch_size:
        raise InputError(
            "This guide or objective needs all the rows in each step, so it cannot take a batch_size."
        )
    encoders.refuse_if_too_large(problem.joint, rows, count * evaluator.combinations)
    if not problem.nested:
        return BatchLoss(*common, evaluator, problem.objective, None)
    reduced = encoders.reduced_precision(settings, problem.data.device, [problem.model, problem.guide])
    insists = settings.precision == "bfloat16"
    return BatchLoss(
        *common, evaluator, problem.objective, problem.held_out, reduced, insists, problem.loop.autocast
    )


def batch_size(problem: Problem) -> int:
    """The rows of a step."""
    rows, asked = len(problem.data), problem.settings.batch_size
    if problem.nested:
        return min(asked or encoders.batch_size(problem.joint, rows), rows)
    splits = problem.evaluator.exchangeable and problem.by_row
    return min(asked, rows) if asked and splits else rows


def draws(problem: Problem) -> int:
    settings = problem.settings
    scored = bool(problem.evaluator.scored) if problem.guided else problem.estimator.noisy
    if settings.draws == 1 and scored:
        raise InputError(
            "The score function takes its baseline from the other draws, so draws must be at least 2."
        )
    if settings.draws:
        return settings.draws
    if isinstance(problem.objective, Renyi):
        return BOUND_DRAWS if problem.nested or not scored else SCORED_GUIDE_DRAWS
    if problem.nested:
        return SCORE_DRAWS if scored else 1
    if problem.guided:
        return SCORED_GUIDE_DRAWS if scored else GUIDE_DRAWS
    return problem.estimator.target.affordable(0.01, 8, 256)
