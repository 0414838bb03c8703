"""The plan for a conjugate model's factors, and the figures at its end."""

from __future__ import annotations

import math
from dataclasses import dataclass

from bbvi import objectives
from bbvi.auto.problem import Problem
from bbvi.auto.stage import Stage
from bbvi.conjugate.assessment import NARROWEST_RELIABLE, assess
from bbvi.conjugate.engine import Engine, Sweep
from bbvi.conjugate.passes import Pass, start
from bbvi.conjugate.posterior import Factorised
from bbvi.conjugate.statement import Labels
from bbvi.conjugate.updates import Coordinate, StochasticCoordinate
from bbvi.core.result import Result
from bbvi.data.dataset import Batch
from bbvi.diagnostics.psis import smoothed_weights
from bbvi.torch_state import derived_seed
from bbvi.updates.base import Curves

LEAST_WEIGHTS, EVEN_WEIGHTS = 100, 0.3  # a log evidence needs so many draws, or log ratios with this sd


@dataclass(frozen=True)
class Sweeps(Stage, kind="coordinate"):
    def update(self, problem: Problem) -> Coordinate:
        kind = StochasticCoordinate if problem.method == "svi" else Coordinate
        natural, weight = (
            problem.guide.factors.values["natural"].detach(),
            problem.total_rows / len(problem.data),
        )
        return kind(problem.engine, problem.data, problem.settings, natural, weight)

    def step(self, problem: Problem, update: Coordinate, batch: Batch | None) -> Curves:
        curves = update.step(batch)
        problem.guide.factors.hold({"natural": update.natural})
        return curves


def begin(problem: Problem) -> list[Stage]:
    """Each unit of effort is a whole search for a start."""
    engine, seed = Engine(problem.engine.statement), problem.settings.seed
    seeds = [seed, *(derived_seed(seed, k) for k in range(1, math.ceil(problem.settings.effort)))]
    starts = [start(engine, problem.model, problem.data, each) for each in seeds]
    if len(starts) > 1:
        rows = Pass(engine, problem.data).rows()
        starts.sort(key=lambda natural: -engine.sweep(engine.sweep(natural, rows).target, rows).bound)
    problem.guide.factors.hold({"natural": starts[0]})
    return [Sweeps()]


def outcome(problem: Problem, update: Coordinate, converged: bool) -> Result:
    sweep, engine = update.final(), problem.engine
    fitted, has_labels = (
        Factorised(problem.model, sweep.natural, engine.point),
        isinstance(engine.statement.local, Labels),
    )
    result = Result(fitted, sweep.bound, converged)
    result.metrics = {"inference": problem.method, "batch_size": getattr(update, "size", None)}
    if update.finished and not converged:
        result.advice.append("The bound was still rising at the last epoch; raise max_epochs.")
    if engine.point:
        result.metrics["log_likelihood"] = sweep.rows_term
        result.advice.append(
            "EM gives point estimates, without uncertainty. Its elbo is the log likelihood plus the log "
            "prior, which is no bound on the evidence; compare models with inference=cavi."
        )
    elif not has_labels:
        result.advice.append("Mean-field intervals are too narrow for this model; rely on the means.")
    elif not problem.loop.total_rows:
        _judge(problem, result, sweep)
    if problem.held_out is not None and (score := fitted.held_out(problem.held_out)) is not None:
        result.metrics["held_out_log_likelihood"] = score
        if not has_labels:
            result.metrics["perplexity"] = math.exp(-score)
    return result


def _judge(problem: Problem, result: Result, sweep: Sweep) -> None:
    found = assess(problem.engine, sweep, problem.data, problem.settings.seed)
    result.elbo, result.elbo_se = found.elbo, found.elbo_se
    result.reliable = result.converged and found.narrowing >= NARROWEST_RELIABLE
    ratios = found.log_ratios
    if ratios is not None and (len(ratios) >= LEAST_WEIGHTS or ratios.std() < EVEN_WEIGHTS):
        result.log_evidence = float(objectives.iwae(ratios))
        result.khat = smoothed_weights(ratios)[1] if len(ratios) >= LEAST_WEIGHTS else None
    if result.converged and not result.reliable:
        width = f"only {found.narrowing:.0%} of" if found.narrowing > 0.3 else "far below"
        result.advice.append(
            "Mean-field ignores how the latents depend on each other, as they do where clusters overlap, "
            f"so some intervals may be {width} their true width. inference=blackbox allows for it."
        )
    result.metrics["mean_field_elbo"] = sweep.bound
