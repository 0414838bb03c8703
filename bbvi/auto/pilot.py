"""The automatic plan on some of the rows, in the service of an encoder or the user's guide.

Before training it tells an encoder where the latents lie. Afterwards q's draws are checked against it.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from bbvi import distributed
from bbvi.auto import encoders, plan
from bbvi.auto.descent import Descent
from bbvi.auto.methods import Loop
from bbvi.auto.outcome import outcome
from bbvi.auto.problem import Problem
from bbvi.auto.stage import Plan, Stage
from bbvi.core.approximation import Pool
from bbvi.core.bijections import bijection
from bbvi.core.latent import Values
from bbvi.core.layout import Layout
from bbvi.core.result import Result
from bbvi.core.target import Target
from bbvi.data.dataset import Batch, Dataset
from bbvi.errors import InputError
from bbvi.families.guide import REFINEMENTS, Guide
from bbvi.settings import Settings
from bbvi.torch_state import generator
from bbvi.updates.base import Curves, Update

SAMPLE_ROWS, MOST_LATENTS, STARTING_LATENTS = 1000, 20_000, 2000
STEPS, DRAWS = 400, 1000
STEP_BUDGET = 0.05  # nominal seconds for 64 draws, above which there is no check


def begin(problem: Problem) -> list[Stage]:
    """Put the guide at its start, and return the stages."""
    settings, evaluator = problem.settings, problem.evaluator
    refinement = (
        settings.family if settings.family in REFINEMENTS and not problem.guide.encoder else "adjusted"
    )
    rows = (
        problem.data.whole()
        if evaluator.layout.locals or not evaluator.exchangeable
        else sample(problem, SAMPLE_ROWS).whole()
    )
    encoders.start(evaluator, rows, settings.seed, refinement=refinement)
    limit = min(STEPS, settings.max_steps // plan.START_SHARE) if settings.max_steps else STEPS
    own = settings.optimizer or settings.scheduler or settings.guide or problem.loop.optimizes
    continuous = not all(site.categories for site in problem.joint.sites.values())
    small = evaluator.layout.size <= encoders.MOST_DENSE and not evaluator.autoencoder
    if limit and continuous and small and not (own or encoders.weight_count(problem.model)):
        return [Piloting(limit), Descent()]
    return [Descent(family=refinement)]


def sample(problem: Problem, most: int, latents: int = MOST_LATENTS) -> Dataset:
    """At most so many random rows, and no more than have so many ``latents``."""
    width, data = Layout(problem.joint.sites.values(), 0).width, problem.data
    rows = min(most, max(20, latents // max(1, width)) if not problem.evaluator.decodes else most)
    return data if rows >= len(data) else data.subset(data.random_rows(rows, problem.settings.seed))


class Pilot(Update):
    """Every process runs it alone, with the model's own parameters held still."""

    def __init__(self, outer: Problem, data: Dataset, family: str, start: Values | None = None) -> None:
        self.model, asked = outer.model, outer.settings
        settings = Settings(asked.seed, "blackbox", family, effort=asked.effort)
        with self._apart():
            self.problem = Problem(self.model, data, settings, Guide(settings), Loop())
            self.problem.start = start
            self.plan = Plan(self.problem, plan.begin(self.problem))

    def step(self, batch: Batch | None = None) -> Curves:
        with self._apart():
            curves = self.plan.step()
        self.converged = self.plan.finished
        return curves

    def draws(self) -> Values:
        with self._apart(), torch.no_grad():
            return self.problem.evaluator.jointly(
                self.problem.data.whole(), DRAWS, generator(self.problem.settings.seed)
            ).values

    def result(self) -> Result:
        while not self.converged and self.problem.steps < STEPS:
            self.step()
        with self._apart():
            result = outcome(self.problem, self.plan.converged, correct=self.converged)
        # Further draws would run the model, which by then is the encoder's again.
        return replace(result, approximation=Pool(*result.approximation.weighted()))

    def snapshot(self) -> dict[str, Any]:
        return {"guide": self.problem.guide.state_dict(), "plan": self.plan.snapshot()}

    def restore(self, snapshot: dict[str, Any]) -> None:
        with self._apart():
            self.problem.restore_guide(snapshot["guide"])
            self.plan = Plan.restore(self.problem, snapshot["plan"])

    @contextmanager
    def _apart(self) -> Iterator[None]:
        model = self.model
        weights, before = (
            [p for p in model.parameters() if p.requires_grad],
            (model.explicit_locals, model.family),
        )
        try:
            model.explicit_locals, model.family = False, "auto"
            for weight in weights:
                weight.requires_grad_(False)
            with distributed.among(1):
                yield
        finally:
            model.explicit_locals, model.family = before
            for weight in weights:
                weight.requires_grad_()


@dataclass(frozen=True)
class Piloting(Stage, kind="pilot"):
    def update(self, problem: Problem) -> Pilot:
        return Pilot(
            problem,
            sample(problem, min(SAMPLE_ROWS, problem.settings.batch_size or SAMPLE_ROWS), STARTING_LATENTS),
            "structured",
        )

    def step(self, problem: Problem, update: Pilot, batch: Batch | None) -> Curves:
        return {"search_elbo": update.step()["elbo"] * problem.total_rows / len(update.problem.data)}

    def after(self, problem: Problem, update: Pilot) -> list[Stage]:
        batch, sites = update.problem.data.whole(), problem.joint.sites
        priors = problem.joint.traced(batch, {}).priors
        free = {
            k: bijection(priors[k], sites[k].centre).inv(v)
            for k, v in update.draws().items()
            if not sites[k].categories
        }
        encoders.start(
            problem.evaluator,
            batch,
            problem.settings.seed,
            {k: v for k, v in free.items() if v.isfinite().all()},
        )
        return []

    def is_preliminary(self, problem: Problem) -> bool:
        return True


def reference(problem: Problem, start: Values) -> tuple[Result, Dataset] | None:
    """The automatic fit from this start, and the rows that it could afford; None if it would be slow."""
    joint, data = problem.joint, problem.data
    cost = Target(joint, data, joint.summable()).cost(64)
    if problem.evaluator.exchangeable and problem.by_row:
        data = sample(problem, int(len(data) * STEP_BUDGET / cost))
    if (
        problem.evaluator.decodes
        or len(data) < min(len(problem.data), SAMPLE_ROWS)
        or cost * len(data) > STEP_BUDGET * len(problem.data)
    ):
        return None
    try:
        return Pilot(problem, data, "auto", start).result(), data
    except (InputError, FloatingPointError):  # the automatic fit cannot do what the guide has done
        return None
