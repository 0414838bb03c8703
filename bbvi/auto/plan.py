"""The stages of black-box inference, and what follows from how each one ends."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from bbvi.auto import sizing
from bbvi.estimators import Estimator
from bbvi.families.choice import REFINEMENTS
from bbvi.families.gaussian import Structure
from bbvi.settings import Settings

ROUGH, FINE = 0.3, 0.01  # tolerances, in nats
REPEATS = 12


@dataclass(frozen=True)
class Stage:
    """A run of one update (natural, quasi_newton, stochastic) or one action (recentre, jumps, diagnose)."""

    kind: str
    draws: int = 0
    tolerance: float = FINE
    limit: int = 200  # steps
    rows: int = 0  # a random subset; 0 for all
    repeats: int = 0  # further runs that it may ask for
    rough: bool = False  # a later stage finishes its work
    recentres: bool = False  # after each run
    family: str = "adjusted"  # whose parameters an optimiser fits
    visit: int = 0  # tells one run's draws from another's

    def again(self, fresh_draws: bool = False) -> list[Stage]:
        return [replace(self, repeats=self.repeats - 1, visit=self.visit + fresh_draws)] * (self.repeats > 0)


@dataclass(frozen=True)
class Ending:
    bound: float = -math.inf
    gain: float = 0.0
    converged: bool = False
    stationary: bool = False


def stages(estimator: Estimator, shape: Structure, settings: Settings) -> list[Stage]:
    """Rough fits on few draws and rows find the posterior; a fine one on many draws finishes the Gaussian."""
    target, trace = estimator.target, estimator.target.joint.trace
    few = sizing.few_draws(estimator, shape)
    many = max(settings.draws, few) if settings.draws else sizing.many_draws(estimator, shape)
    size = target.layout.size + len(target.data) * any(site.local for site in target.discrete)
    slack = max(1.0, size / 200) ** (1 if estimator.noisy else 0.5)
    plan = [Stage("natural", few, ROUGH, 100, rows, rough=True) for rows in sizing.subsets(target)]
    if trace.differentiable and any(site.recentred for site in trace.sites.values()):
        plan.append(Stage("natural", few, 2 * ROUGH * slack, 5, repeats=REPEATS, recentres=True))
    plan.append(Stage("natural", few, ROUGH * slack, 100, repeats=REPEATS, rough=True))
    fine = Stage("natural", many, FINE * slack, 40 if shape.blocks else 200, repeats=REPEATS)
    if settings.optimizer:
        plan.append(_stochastic(estimator, settings.draws))
    elif target.parameters:
        plan += [_descent(estimator, few, ROUGH), fine, _descent(estimator, many)]
    else:
        plan.append(fine)
    if settings.estimator == "auto" and trace.watch.may_jump and not estimator.scored and target.layout.size:
        plan.append(Stage("jumps"))
    if settings.family in REFINEMENTS and target.layout.size:
        fresh = settings.optimizer or REFINEMENTS[settings.family].overfits
        last = _stochastic(estimator, settings.draws) if fresh else _descent(estimator, many)
        plan.append(replace(last, family=settings.family))
    if settings.family == "auto" and settings.early_stopping is not False:
        plan.append(Stage("diagnose"))
    return plan


def moving_up(estimator: Estimator, shape: Structure, family: str) -> list[Stage]:
    if family in REFINEMENTS:
        return [
            replace(_stochastic(estimator, 64), tolerance=ROUGH, limit=1500, family=family),
            Stage("diagnose"),
        ]
    return [Stage("natural", sizing.many_draws(estimator, shape)), Stage("diagnose")]


def further_recentring(stage: Stage, ending: Ending, before: Ending) -> list[Stage]:
    """Re-centre and fit in turn, until that gains little."""
    if not stage.repeats or (ending.converged and ending.bound - before.bound < 3 * stage.tolerance):
        return []
    return [Stage("recentre", visit=stage.repeats), *stage.again()]


def further_fitting(estimator: Estimator, stage: Stage, ending: Ending) -> tuple[list[Stage], Ending]:
    """What a natural stage leaves to do, and whether it has then really converged."""
    if stage.kind != "natural" or (stage.rough and not ending.converged):
        return [], ending
    if not ending.converged:  # curvature that the frame leaves out has slowed it down
        return [_descent(estimator, stage.draws, stage.tolerance)], ending
    # Steps that stall, or follow a noisy gradient, may have exploited their draws. Fresh ones will tell.
    little = (5 if estimator.noisy or stage.rough else 100) * stage.tolerance
    if ending.gain > little and (estimator.noisy or not ending.stationary):
        return stage.again(fresh_draws=True), replace(ending, converged=ending.gain < 100 * stage.tolerance)
    return [], ending


def _descent(estimator: Estimator, draws: int, tolerance: float = FINE) -> Stage:
    """For parameters that have no natural step."""
    return (
        _stochastic(estimator, None) if estimator.noisy else Stage("quasi_newton", draws, tolerance / 10, 400)
    )


def _stochastic(estimator: Estimator, draws: int | None) -> Stage:
    return Stage("stochastic", max(2, draws or estimator.target.affordable(0.01, 8, 256)), FINE, 50_000)
