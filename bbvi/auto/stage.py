"""A plan is a list of stages. Each runs one update, and may plan further ones when it ends."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

from bbvi.auto.problem import Ending, Problem
from bbvi.data.dataset import Batch
from bbvi.objectives.estimator import Estimator
from bbvi.updates.base import Curves, Update

KINDS: dict[str, type[Stage]] = {}


@dataclass(frozen=True)
class Stage:
    """Its fields are plain values, which a checkpoint keeps beside its ``kind``."""

    kind: ClassVar[str]
    limit: int = 10**9  # steps

    def __init_subclass__(cls, kind: str = "") -> None:
        if kind:
            cls.kind, KINDS[kind] = kind, cls

    def update(self, problem: Problem) -> Any:
        """The `Update` that goes on from the guide as it stands."""
        raise NotImplementedError

    def step(self, problem: Problem, update: Any, batch: Batch | None) -> Curves:
        """One step, which leaves its q in the guide."""
        return update.step(batch)

    def epochs(self, problem: Problem, update: Any) -> float:
        """The share of the rows that a step takes, as far as it counts toward max_epochs."""
        return 0.0

    def after(self, problem: Problem, update: Any) -> list[Stage] | None:
        """Once the update has converged or met the limit: the stages to put first, or None to keep it."""
        return None

    def is_preliminary(self, problem: Problem) -> bool:
        """Whether it only finds a start, on rows of its own, and so must not use up a Trainer's batches."""
        return False


@dataclass(frozen=True)
class Action(Stage):
    """One that takes no step."""

    def act(self, problem: Problem, rest: list[Stage]) -> list[Stage]:
        """Returns all the stages that are then left."""
        raise NotImplementedError


class Plan:
    """Works through the stages. Every method runs inside `torch_state.scope`."""

    def __init__(self, problem: Problem, stages: list[Stage]) -> None:
        self.problem, self.stages, self.epochs = problem, stages, 0.0

    @cached_property
    def update(self) -> Update:
        return self.stages[0].update(self.problem)

    @property
    def begun(self) -> Update | None:
        """The present stage's update, if it has been made."""
        return vars(self).get("update")

    @property
    def finished(self) -> bool:
        limit, update = self.problem.settings.max_epochs, self.begun
        return (
            not self.stages or bool(update and update.finished) or bool(limit and self.epochs > limit - 1e-6)
        )

    @property
    def converged(self) -> bool:
        if not self.stages:
            return self.problem.ending.converged
        if not self.problem.steps:  # q may have come from a state dict
            return bool(self.problem.guide.converged)
        return bool(self.begun and self.begun.converged)

    def step(self, batch: Batch | None = None) -> Curves:
        return self.taken(self.stages[0].step(self.problem, self.update, batch))

    def taken(self, curves: Curves) -> Curves:
        """Count a step of the present update, and move on if that was its last."""
        problem, stage, update = self.problem, self.stages[0], self.update
        problem.steps, problem.stage_steps, problem.diagnosis = (
            problem.steps + 1,
            problem.stage_steps + 1,
            None,
        )
        self.epochs += stage.epochs(problem, update)
        over = update.converged or problem.stage_steps >= stage.limit
        if over and (further := stage.after(problem, update)) is not None:
            self.stages[:1], problem.stage_steps = further, 0
            del self.update
            while self.stages and isinstance(action := self.stages[0], Action):
                self.stages = action.act(problem, self.stages[1:])
            if not self.stages and problem.settings.early_stopping is False:
                self.stages = [replace(stage, visit=stage.visit + 1)]  # type: ignore[attr-defined, call-arg]
        return curves

    def snapshot(self) -> dict[str, Any]:
        """All that the next step depends on, but for the guide's and the model's state."""
        problem = self.problem
        state: dict[str, Any] = {
            "stages": [[stage.kind, asdict(stage)] for stage in self.stages],
            "update": self.begun and self.begun.snapshot(),
            "counts": [problem.steps, problem.stage_steps, self.epochs],
            "choice": problem.choice,
            "ending": asdict(problem.ending),
            "retreat": problem.retreat,
        }
        if hasattr(problem, "estimator"):
            state |= {"scored": sorted(problem.estimator.scored), "vectorised": problem.joint.vectorised}
        return state

    @classmethod
    def restore(cls, problem: Problem, snapshot: dict[str, Any]) -> Plan:
        plan = cls(problem, [KINDS[kind](**fields) for kind, fields in snapshot["stages"]])
        problem.steps, problem.stage_steps, plan.epochs = snapshot["counts"]
        problem.choice, problem.retreat = snapshot["choice"], snapshot["retreat"]
        problem.ending = Ending(**snapshot["ending"])
        if "scored" in snapshot:
            problem.use(Estimator(problem.estimator.target, frozenset(snapshot["scored"])))
            problem.joint.vectorised = snapshot["vectorised"]
        if snapshot["update"]:
            plan.update.restore(snapshot["update"])
        return plan
