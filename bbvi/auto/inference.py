"""A whole fit: its plan from the first step, the rows it has not seen, and its result."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from bbvi.auto import closed_forms, descent, guided, outcome, pilot, plan
from bbvi.auto.problem import Problem
from bbvi.auto.stage import Plan, Stage
from bbvi.conjugate.engine import Rows
from bbvi.conjugate.updates import StochasticCoordinate
from bbvi.core.latent import Values
from bbvi.core.result import Result
from bbvi.data.dataset import Batch
from bbvi.errors import InputError
from bbvi.networks.modes import evaluating
from bbvi.objectives.loss import WATCHED_DRAWS, WATCHED_ROWS, row_elbos
from bbvi.torch_state import generator
from bbvi.updates.gradient import Gradient

BROKEN = (
    "The ELBO is not finite. Check that the model's priors keep it valid on every row, wherever q can draw."
)
HELD_OUT = 12  # a random stream


def begin(problem: Problem, guide: Values | None = None) -> Plan:
    """The whole plan, from the model's own start or from this state of the guide."""
    stages: list[Stage]
    with explained(problem):
        if problem.method != "blackbox":
            stages = closed_forms.begin(problem) if guide is None else [closed_forms.Sweeps()]
        else:
            if problem.guided or problem.settings.objective != "elbo":
                descent.loss(problem)  # refuse what cannot work before any step
            stages = (pilot if problem.guided else plan).begin(problem)
        if guide is not None:
            problem.restore_guide(guide)
            stages = [stage for stage in stages if not isinstance(stage, plan.Racing | pilot.Piloting)]
        if guide is not None and (refinement := problem.guide.refinement) and not problem.guided:
            own = [stage for stage in stages if getattr(stage, "family", None) == refinement.name]
            stages = [
                *(own or [descent.Descent(family=refinement.name)]),
                *(s for s in stages if isinstance(s, plan.Diagnose)),
            ]
    return Plan(problem, stages)


@contextmanager
def explained(problem: Problem) -> Iterator[None]:
    """An update that finds no finite point gives up with a `FloatingPointError`; name the cause."""
    try:
        yield
    except FloatingPointError:
        raise (InputError(BROKEN) if problem.guided else outcome.cause_of_failure(problem)) from None


def steps_per_epoch(problem: Problem) -> int:
    rows = len(problem.data)
    if problem.method == "svi":
        rows = StochasticCoordinate.batch_size(rows, problem.settings)
    elif problem.method == "blackbox" and (problem.guided or problem.descends):
        rows = descent.batch_size(problem)
    return problem.data.steps_per_epoch(rows)


@torch.no_grad()
def elbo_of_rows(problem: Problem, batch: Batch) -> float:
    """The sum of new rows' ELBOs under q of the globals, a lower bound on their log likelihood."""
    if problem.method != "blackbox":
        engine = problem.engine
        expected = engine.expected(engine.factors(problem.guide.factors.values["natural"]))
        return float(engine.update(expected, Rows(engine.chunks(batch, engine.chunk_rows())))[0])
    evaluator, random = guided.summing(problem), generator(problem.settings.seed, HELD_OUT)
    if not (evaluator.exchangeable and problem.by_row):
        raise InputError(
            "New rows have an ELBO only if they are independent, and their locals are summed out or come "
            "from an encoder. Use family=encoder."
        )
    with evaluating(problem.model), evaluating(problem.guide):
        if not problem.nested:
            return float(row_elbos(evaluator(batch, WATCHED_DRAWS, random)).sum())
        repeats = min(16, -(-WATCHED_ROWS // batch.size)) if evaluator.row_cells < WATCHED_ROWS else 1
        return sum(float(row_elbos(evaluator(batch, 1, random)).sum()) for _ in range(repeats)) / repeats


def conclude(fit: Plan, *, check: bool = True) -> Result:
    """Diagnose q as it stands, finished or stopped by a cap. Without ``check`` there is no verdict."""
    problem = fit.problem
    with explained(problem):
        if problem.method != "blackbox":
            update = fit.update if fit.stages else closed_forms.Sweeps().update(problem)
            return closed_forms.outcome(problem, update, fit.converged)  # type: ignore[arg-type]
        if check and plan.corrects(problem):
            result = outcome.outcome(
                problem,
                fit.converged,
                correct=(fit.converged or not fit.stages) and problem.settings.family == "auto",
            )
        else:
            result = _as_it_is(fit, check)
    result.metrics = _method(problem) | result.metrics
    return result


def _as_it_is(fit: Plan, check: bool) -> Result:
    problem, update = fit.problem, fit.begun if isinstance(fit.begun, Gradient) else None
    loss = update.loss if update else descent.loss(problem)
    if update and update.finished and loss.holds_out and problem.settings.early_stopping is not False:
        update.recall()
    converged = fit.converged or bool(update and update.finished and update.schedule.levelled)
    effort = problem.stage_steps * loss.batch_size * loss.draws * problem.evaluator.combinations
    with evaluating(problem.model), evaluating(problem.guide):
        result = guided.outcome(problem, converged, effort, check=check and (fit.finished or converged))
    if not converged:
        result.advice.append(
            "The run ended while the ELBO might still rise. Raise or remove max_steps or max_epochs."
        )
    if update and update.skipped:
        result.advice.append(
            f"{update.skipped:,} of {update.steps:,} steps were skipped: their gradient was not finite."
        )
    reduced = getattr(loss, "reduced", False) or (problem.nested and problem.loop.autocast)
    precision = "bfloat16" if reduced and problem.model.dtype == torch.float32 else str(problem.model.dtype)
    result.metrics |= {
        "draws": loss.draws,
        "batch_size": loss.batch_size,
        "precision": precision.removeprefix("torch."),
    }
    return result


def _method(problem: Problem) -> dict[str, Any]:
    evaluator, guide, family = problem.evaluator, problem.guide, problem.choice
    if problem.guided and family in ("auto", "custom"):
        family = "encoder" if guide.custom is None else "custom"
    kinds = {
        name: "exact sum"
        if name in evaluator.summed
        else "score"
        if site.categories or name in evaluator.scored
        else "reparam"
        for name, site in problem.joint.sites.items()
    }
    found = {
        "inference": "blackbox",
        "family": family,
        "estimator": "score" if "score" in kinds.values() else "reparam",
    }
    return found | {"estimators": kinds} | ({"head": guide.encoder.head} if guide.encoder else {})
