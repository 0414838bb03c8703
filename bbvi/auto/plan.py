"""The plan for a `Family` of all the latents: its stages, and what follows from how each one ends."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch

from bbvi.auto import sizing, structure
from bbvi.auto.descent import Descent
from bbvi.auto.modes import Search
from bbvi.auto.outcome import NARROWER, asked_family, check_proper, examiner
from bbvi.auto.problem import Ending, Problem
from bbvi.auto.recentring import recentre
from bbvi.auto.shares import Shares
from bbvi.auto.stage import Action, Stage
from bbvi.auto.starts import candidates
from bbvi.core.target import Request
from bbvi.data.dataset import Batch
from bbvi.families.family import Family, Noise
from bbvi.families.gaussian import Structure
from bbvi.families.guide import REFINEMENTS
from bbvi.families.refinement import Adjusted
from bbvi.objectives.estimator import estimator_for, log_ratios
from bbvi.torch_state import generator
from bbvi.updates.base import Curves, FamilyUpdate
from bbvi.updates.minibatch import MinibatchNatural
from bbvi.updates.natural import Natural
from bbvi.updates.nested import Nested
from bbvi.updates.quasi_newton import QuasiNewton
from bbvi.updates.race import Race

ROUGH, FINE = 0.3, 0.01  # tolerances, in nats
REPEATS = 12
RACE_STEPS, RACE_TOLERANCE, RACE_BUDGET = 25, 1.0, 10.0  # the budget is in nominal seconds
START_SHARE = 4  # finding a start for another kind of step takes at most one in so many of a capped run's
JUMP_DRAWS = 4096
SKETCH_STEPS, DENSE_SKETCH_STEPS = 12, 25  # with effects, which it fits badly, and without
NEARLY_GAUSSIAN = 0.3  # the sd of the log ratios, below which a full-rank fit needs no survey


def begin(problem: Problem) -> list[Stage]:
    """Put the guide at its start, and return the stages."""
    surveys, cap = _surveys(problem), problem.settings.max_steps
    shape = sizing.structure(problem.estimator, problem.choice, sketch=surveys)
    if problem.choice == "auto":
        problem.choice = "structured" if shape.blocks else "full_rank"
    plan = _sketch(problem, shape) if surveys else stages(problem, shape)
    rows, few = getattr(plan[0], "rows", 0), _draws(problem, shape)[0]
    estimator, settings = problem.on_subset(rows), problem.settings
    affordable = settings.effort * RACE_BUDGET / (RACE_STEPS * estimator.target.cost(few))
    problem.starts = candidates(estimator, shape, settings.seed, problem.start, alone=_searches(problem))
    problem.starts = problem.starts[: max(1, int(affordable))]
    problem.guide.family = problem.starts[0]
    problem.guide.hold_coordinates(problem.joint)
    other = problem.batched or problem.settings.objective != "elbo"
    limit = min(RACE_STEPS, cap // START_SHARE) if cap and other else RACE_STEPS
    if len(problem.starts) > 1 and limit and not problem.descends:
        plan.insert(0, Racing(limit, few, RACE_TOLERANCE, rows))
    return plan


def stages(problem: Problem, shape: Structure, *, sketched: bool = False) -> list[Stage]:
    """Rough fits on few draws and rows find the posterior; a fine one on many draws finishes the Gaussian."""
    settings = problem.settings
    target, (few, many) = problem.estimator.target, _draws(problem, shape)
    refinement = settings.family if settings.family in REFINEMENTS and target.layout.size else "adjusted"
    jumps = _jumps(problem)
    plan: list[Stage]
    if problem.descends:
        plan = [Descent(), *jumps] if jumps else []
        plan.append(Descent(family=refinement))
    elif problem.batched:
        plan = [Minibatches(draws=few), *jumps]
    elif settings.objective != "elbo":
        limit = (settings.max_steps or 0) // START_SHARE
        short: list[Stage] = [Naturally(min(limit, 100), few, ROUGH, rough=True)] if limit else []
        plan = [*(short if settings.max_steps else _rough(problem, few)), *jumps, Descent(family=refinement)]
    else:
        fine = Naturally(40 if shape.blocks else 200, many, FINE * _slack(problem), repeats=REPEATS)
        around = [_optimised(problem, few, ROUGH), fine, _optimised(problem, many)]
        plan = [
            *_rough(problem, few, sketched),
            *_search(problem, few),
            *(around if target.parameters else [fine]),
            *jumps,
        ]
        if refinement != "adjusted":
            last = Descent() if REFINEMENTS[refinement].overfits else _optimised(problem, many)
            plan.append(replace(last, family=refinement))
    if settings.family == "auto" and settings.early_stopping is not False and corrects(problem):
        plan.append(Diagnose())
    return plan


def corrects(problem: Problem) -> bool:
    """Whether the draws are held to the posterior. The user's objective may aim elsewhere."""
    return not (problem.guided or callable(problem.settings.objective) or problem.loop.total_rows)


def _searches(problem: Problem) -> bool:
    """Scouts follow exact gradients of one fixed density, from a mode that natural steps have found."""
    target = problem.estimator.target
    fixed = not (problem.estimator.noisy or target.parameters or problem.descends or problem.batched)
    return fixed and target.layout.size > 0 and problem.settings.objective == "elbo" and problem.model.scouted


def _search(problem: Problem, draws: int) -> list[Stage]:
    return [Searching(draws=draws, tolerance=ROUGH * _slack(problem))] if _searches(problem) else []


def _draws(problem: Problem, shape: Structure) -> tuple[int, int]:
    asked, estimator = problem.settings.draws, problem.estimator
    return asked or sizing.few_draws(estimator, shape), asked or sizing.many_draws(estimator, shape)


def _slack(problem: Problem) -> float:
    """Tolerances grow with the number of latents."""
    target = problem.estimator.target
    size = target.layout.size + len(target.data) * any(site.local for site in target.discrete)
    return max(1.0, size / 200) ** (1 if problem.estimator.noisy else 0.5)


def _surveys(problem: Problem) -> bool:
    """Whether q may be a `Conditional`, which takes smooth densities, all the rows, and draws of its own."""
    settings, estimator = problem.settings, problem.estimator
    free = settings.family == "auto" and settings.objective == "elbo" and settings.early_stopping is not False
    other = (
        problem.descends
        or problem.batched
        or settings.draws
        or estimator.noisy
        or estimator.target.parameters
    )
    return free and not other and structure.may_have(estimator.target)


def _sketch(problem: Problem, shape: Structure) -> list[Stage]:
    draws = _draws(problem, shape)[0]
    limit = SKETCH_STEPS if shape.blocks or problem.estimator.target.layout.recentred else DENSE_SKETCH_STEPS
    return [*_on_subsets(problem, draws), Sketch(limit, draws, ROUGH * _slack(problem))]


def _gaussian_after_all(problem: Problem) -> list[Stage]:
    """The stages that go on from a sketch."""
    shape = sizing.structure(problem.estimator, "auto")
    problem.choice = "structured" if shape.blocks else "full_rank"
    problem.guide.family = Family(problem.guide.family.frame.widened(shape), {})
    problem.guide.modes.hold({})
    return stages(problem, shape, sketched=True)


def _jumps(problem: Problem) -> list[Stage]:
    may_jump = problem.joint.trace.watch.may_jump and problem.estimator.target.layout.size
    return (
        [Jumps()]
        if may_jump and problem.settings.estimator == "auto" and not problem.estimator.scored
        else []
    )


def _on_subsets(problem: Problem, draws: int) -> list[Stage]:
    return [
        Naturally(100, draws, ROUGH, rows, rough=True) for rows in sizing.subsets(problem.estimator.target)
    ]


def _rough(problem: Problem, draws: int, sketched: bool = False) -> list[Stage]:
    trace, slack = problem.joint.trace, _slack(problem)
    plan = [] if sketched else _on_subsets(problem, draws)
    if trace.differentiable and any(site.recentred for site in trace.sites.values()):
        plan.append(Naturally(5, draws, 2 * ROUGH * slack, repeats=REPEATS, recentres=True))
    return [*plan, Naturally(100, draws, ROUGH * slack, repeats=REPEATS, rough=True)]


def _optimised(problem: Problem, draws: int, tolerance: float = FINE) -> Descent | QuasiNewtonian:
    """For parameters that have no natural step."""
    return Descent() if problem.estimator.noisy else QuasiNewtonian(400, draws, tolerance / 10)


@dataclass(frozen=True)
class OnFixedDraws(Stage):
    draws: int = 0
    tolerance: float = FINE
    rows: int = 0  # a random subset; 0 for all
    visit: int = 0  # tells one run's draws from another's

    def noise(self, problem: Problem) -> Noise:
        return problem.guide.family.fixed_noise(
            self.draws, generator(problem.settings.seed, self.draws, self.visit)
        )

    def step(self, problem: Problem, update: Any, batch: Batch | None) -> Curves:
        estimate = update.step(batch)
        problem.guide.family = update.family
        if problem.settings.family in NARROWER:  # the curve belongs to the family that was asked for
            with torch.no_grad():
                estimate = log_ratios(update.estimator.target, asked_family(problem), update.noise, Request())
        return estimate.terms(len(problem.data) / (self.rows or len(problem.data))) | {
            "learning_rate": update.rate
        }

    def epochs(self, problem: Problem, update: Any) -> float:
        return 0.0 if problem.batched else (self.rows or len(problem.data)) / len(problem.data)

    def after(self, problem: Problem, update: FamilyUpdate) -> list[Stage]:
        bounds = update.bounds
        problem.ending = Ending(bounds[-1], bounds[-1] - bounds[0], update.converged, update.stationary)
        problem.guide.settle()
        check_proper(problem.estimator.target.layout, problem.guide.family.frame)
        return []


@dataclass(frozen=True)
class Racing(OnFixedDraws, kind="race"):
    def update(self, problem: Problem) -> Race:
        return Race(
            problem.on_subset(self.rows),
            problem.starts or [problem.guide.family],
            self.noise(problem),
            self.tolerance,
        )

    def after(self, problem: Problem, update: FamilyUpdate) -> list[Stage]:
        problem.starts = []
        return []

    def is_preliminary(self, problem: Problem) -> bool:
        return problem.batched


@dataclass(frozen=True)
class Minibatches(OnFixedDraws, kind="minibatch"):
    def update(self, problem: Problem) -> MinibatchNatural:
        family, seed = problem.guide.family, problem.settings.seed
        return MinibatchNatural(problem.estimator, family, self.draws, problem.total_rows, seed)


@dataclass(frozen=True)
class QuasiNewtonian(OnFixedDraws, kind="quasi_newton"):
    family: str = "adjusted"

    def update(self, problem: Problem) -> QuasiNewton:
        if isinstance(refinement := problem.guide.refine(self.family), Adjusted):
            refinement.unit.fill_(1.0)  # its steps have no noise
        return QuasiNewton(problem.estimator, problem.guide.family, self.noise(problem), self.tolerance)

    def step(self, problem: Problem, update: Any, batch: Batch | None) -> Curves:
        return {**update.step().terms()}


@dataclass(frozen=True)
class Naturally(OnFixedDraws, kind="natural"):
    repeats: int = 0  # further runs that it may ask for
    rough: bool = False  # a later stage finishes its work
    recentres: bool = False  # after each run

    def update(self, problem: Problem) -> Natural:
        return Natural(
            problem.on_subset(self.rows), problem.guide.family, self.noise(problem), self.tolerance
        )

    def after(self, problem: Problem, update: FamilyUpdate) -> list[Stage]:
        before, retreat, problem.retreat = problem.ending, problem.retreat, None
        if retreat and update.bounds[-1] < before.bound - 1:  # the re-centring did harm
            problem.restore_guide(retreat)
            return [] if before.converged else self._again()
        super().after(problem, update)
        if not self.recentres:
            return self._further(problem)
        gain = problem.ending.bound - (before if retreat else Ending()).bound
        if not self.repeats or (update.converged and gain < 3 * self.tolerance):
            return []
        return [Recentre(visit=self.repeats), *self._again()]

    def _further(self, problem: Problem) -> list[Stage]:
        """What it leaves to do, and whether it has then really converged."""
        ending, noisy = problem.ending, problem.estimator.noisy
        if not ending.converged:  # curvature that the frame leaves out has slowed it down
            return [] if self.rough else [_optimised(problem, self.draws, self.tolerance)]
        # Steps that stall, or follow a noisy gradient, may have exploited their draws. Fresh ones will tell.
        little = (5 if noisy or self.rough else 100) * self.tolerance
        if ending.gain <= little or (ending.stationary and not noisy):
            return []
        problem.ending = replace(ending, converged=ending.gain < 100 * self.tolerance)
        return self._again(fresh_draws=True)

    def _again(self, fresh_draws: bool = False) -> list[Stage]:
        return (
            [replace(self, repeats=self.repeats - 1, visit=self.visit + fresh_draws)] if self.repeats else []
        )


@dataclass(frozen=True)
class Sketch(OnFixedDraws, kind="sketch"):
    """A few natural steps, which give the units in which to look for structure."""

    def update(self, problem: Problem) -> Natural:
        return Natural(
            problem.estimator, Family(problem.guide.family.frame, {}), self.noise(problem), self.tolerance
        )

    def after(self, problem: Problem, update: FamilyUpdate) -> list[Stage]:
        super().after(problem, update)
        frame, seed = update.family.frame, problem.settings.seed
        settled = update.converged and not frame.blocks and not problem.estimator.target.layout.recentred
        if not (settled and update.step().log_ratios.std() < NEARLY_GAUSSIAN):
            problem.nesting = structure.nested(problem.estimator, frame, seed)
        if problem.nesting:
            return [*_search(problem, self.draws), Commit()]
        return _gaussian_after_all(problem)[settled and update.stationary :]  # a rough fit needs no repeat


@dataclass(frozen=True)
class Commit(Action, kind="commit"):
    """To the conditional family, unless the search has found several modes, or one with no structure."""

    def act(self, problem: Problem, rest: list[Stage]) -> list[Stage]:
        frame, modes = problem.guide.family.frame, problem.guide.modes.values
        if modes and Shares.from_tensors(modes).frames:
            problem.nesting = None
        elif not torch.equal(frame.loc, problem.nesting.frame.loc):
            problem.nesting = structure.nested(problem.estimator, frame, problem.settings.seed)
        problem.choice = "conditional"
        return [Nesting()] if problem.nesting else _gaussian_after_all(problem)


@dataclass(frozen=True)
class Nesting(Stage, kind="nested"):
    def update(self, problem: Problem) -> Nested | None:
        made, problem.nesting = problem.nesting, None
        return made or structure.nested(problem.estimator, problem.guide.family.frame, problem.settings.seed)

    def step(self, problem: Problem, update: Any, batch: Batch | None) -> Curves:
        estimate = update.step()
        problem.guide.family = update.family
        return {**estimate.terms()}

    def epochs(self, problem: Problem, update: Any) -> float:
        return 1.0

    def after(self, problem: Problem, update: Nested) -> list[Stage]:
        if not (update.stationary and update.log_evidence > problem.ending.bound - 3 * _slack(problem)):
            return _gaussian_after_all(problem)
        problem.ending = Ending(update.bounds[-1], 0.0, converged=True, stationary=True)
        return [*_jumps(problem), Diagnose()]


@dataclass(frozen=True)
class Recentre(Action, kind="recentre"):
    visit: int = 0

    def act(self, problem: Problem, rest: list[Stage]) -> list[Stage]:
        guide, random = problem.guide, generator(problem.settings.seed, 0, self.visit)
        problem.retreat = dict(guide.state_dict())
        guide.family = recentre(problem.estimator.target, guide.family, random)
        guide.hold_coordinates(problem.joint)
        return rest


@dataclass(frozen=True)
class Searching(Action, kind="search"):
    """Moves q to the best mode that it finds, and leaves the others in the guide."""

    draws: int = 0
    tolerance: float = 0.0

    def act(self, problem: Problem, rest: list[Stage]) -> list[Stage]:
        guide, settings, estimator = problem.guide, problem.settings, problem.estimator
        noise = guide.family.fixed_noise(self.draws, generator(settings.seed, self.draws, 0))
        scouted = problem.on_subset(min(sizing.subsets(estimator.target), default=0)).target
        search = Search(estimator, scouted, noise, self.tolerance, settings.effort, settings.seed)
        modes = search.run(first := guide.family.frame)
        if modes and modes[0].frame is not first:
            guide.family = Family(modes[0].frame, {})
        several = modes if len(modes) > 1 else []
        copied = [name for name in problem.joint.sites if any(name in mode.copies for mode in modes)]
        shares = Shares([m.frame for m in several], [m.elbo for m in several], copied, search.complete)
        guide.modes.hold(shares.tensors())
        if (
            modes and modes[0] in search.found and not several and problem.joint.pulls
        ):  # they were measured at the old mode
            return [Recentre(), *_rough(problem, self.draws)[-2:], *rest]
        return rest


@dataclass(frozen=True)
class Jumps(Action, kind="jumps"):
    """Starts again, with the score function for each latent along which the density jumps."""

    def act(self, problem: Problem, rest: list[Stage]) -> list[Stage]:
        family, count = problem.guide.family, problem.estimator.target.affordable(1.0, 256, JUMP_DRAWS)
        if conditional := problem.choice == "conditional":
            family = Family(family.frame, {})
        noise = family.noise(count, generator(problem.settings.seed, 0, 0), matched=False)
        if not (scored := problem.estimator.jumps(family, noise)):
            return rest
        problem.use(estimator_for(problem.joint, problem.settings, scored))
        problem.descends |= problem.batched
        problem.guide.modes.hold({})
        return _gaussian_after_all(problem) if conditional else stages(problem, family.frame.structure)


@dataclass(frozen=True)
class Diagnose(Action, kind="diagnose"):
    """Checks and corrects the draws."""

    def act(self, problem: Problem, rest: list[Stage]) -> list[Stage]:
        problem.diagnosis = examiner(problem).diagnose(correct=True)
        return rest
