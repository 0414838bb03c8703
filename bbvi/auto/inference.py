"""Black-box inference: works through a plan of stages, each of which improves q or plans further ones."""

from __future__ import annotations

from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

from bbvi import distributed
from bbvi.auto import plan, sizing
from bbvi.auto.outcome import check_proper, held_out_rows, outcome
from bbvi.auto.plan import Ending, Stage
from bbvi.auto.recentring import recentre
from bbvi.auto.starts import first_family
from bbvi.core.centring import Pull
from bbvi.core.checks import check_data, failure
from bbvi.core.joint import Joint
from bbvi.core.model import Model
from bbvi.core.target import Target
from bbvi.data.dataset import Batch, Dataset
from bbvi.diagnostics.verdict import Diagnosis, Examiner
from bbvi.errors import InputError
from bbvi.estimators import Estimate, Estimator, estimator_for
from bbvi.families.choice import family_snapshot, refined, restored_family
from bbvi.families.family import Family, Noise
from bbvi.families.gaussian import Gaussian
from bbvi.families.refinement import Adjusted
from bbvi.inference import Curves, Inference, Result
from bbvi.settings import Settings
from bbvi.torch_state import generator
from bbvi.updates.base import Update
from bbvi.updates.gradient import Stochastic
from bbvi.updates.natural import Natural
from bbvi.updates.quasi_newton import QuasiNewton

JUMP_DRAWS = 4096


class BlackBox(Inference):
    accepts = frozenset(
        "family estimator batch_size draws rank optimizer max_epochs early_stopping validation".split()  # noqa: SIM905
    )

    def __init__(self, model: Model, data: Dataset, settings: Settings) -> None:
        super().__init__(model, data, settings)
        if settings.rank and settings.family != "low_rank":
            raise InputError("The setting rank belongs to family=low_rank.")
        settings.check_ending()
        self.data, self.held_out = held_out_rows(model, data, settings)
        self.joint = Joint(model, self.data)
        check_data(self.joint)
        self.estimator = estimator_for(self.joint, settings)
        self.choice = settings.family  # what q is, or is on its way to being
        self.stages: list[Stage] = []
        self.update: Update | None = None
        self.stage_steps, self.rows_seen = 0, 0
        self.ending = Ending()  # of the stage before
        self.retreat: dict[str, Any] | None = None  # q before a re-centring that has yet to prove itself
        self.diagnosis: Diagnosis | None = None

    def title(self) -> str:
        return "black-box inference"

    def begin(self) -> None:
        shape = sizing.structure(self.estimator, self.choice)
        if self.choice == "auto":
            self.choice = "structured" if shape.blocks else "full_rank"
        self.stages = plan.stages(self.estimator, shape, self.settings)
        first = self.stages[0]
        self.family = first_family(self._estimator(first.rows), shape, first.draws, self.settings.seed)

    def step(self, index: int, batch: Batch | None = None) -> Curves:
        stage, self.diagnosis = self.stages[0], None
        try:
            self.update = self.update or self._update(stage)
            estimate = self.update.step(batch)
            self.family = self.update.family
            self.stage_steps += 1
            self.rows_seen += self._rows_a_step(stage)
            if self.update.converged or self.stage_steps >= stage.limit:
                self._leave(self.update)
            while self.stages and not self.stages[0].draws:
                self._act(self.stages.pop(0))
        except FloatingPointError:
            raise self._failure() from None
        if not self.stages and self.settings.early_stopping is False:
            self.stages = [replace(stage, visit=stage.visit + 1)]
        self._note_if_finished()
        return _curves(estimate, len(self.data) / (stage.rows or len(self.data)))

    def conclude(self) -> Result:
        correct = not self.stages and self.settings.family == "auto"
        try:
            diagnosis = self.diagnosis or self._examiner().diagnose(correct=correct)
        except FloatingPointError:
            raise self._failure() from None
        converged = not self.stages and self.ending.converged
        return outcome(self.estimator, diagnosis, self.settings, self.choice, converged, self.held_out)

    def snapshot(self) -> dict[str, Any]:
        return {
            "q": self._q(),
            "choice": self.choice,
            "scored": sorted(self.estimator.scored),
            "vectorised": self.joint.vectorised,
            "stages": [asdict(stage) for stage in self.stages],
            "update": self.update and self.update.snapshot(),
            "counts": [self.stage_steps, self.rows_seen],
            "ending": asdict(self.ending),
            "retreat": self.retreat,
        }

    def restore(self, snapshot: dict[str, Any]) -> None:
        self._set_q(snapshot["q"])
        self.choice, self.retreat = snapshot["choice"], snapshot["retreat"]
        self.estimator = replace(self.estimator, scored=frozenset(snapshot["scored"]))
        self.joint.vectorised = snapshot["vectorised"]
        self.stages = [Stage(**stage) for stage in snapshot["stages"]]
        self.stage_steps, self.rows_seen = snapshot["counts"]
        self.ending = Ending(**snapshot["ending"])
        if snapshot["update"]:
            self.update = self._update(self.stages[0])
            self.update.restore(snapshot["update"])
            self.family = self.update.family
        self._note_if_finished()

    def _q(self) -> dict[str, Any]:
        pulls = {name: list(pull) for name, pull in self.joint.pulls.items()}
        return {"family": family_snapshot(self.family), "pulls": pulls}

    def _set_q(self, state: dict[str, Any]) -> None:
        self.family = restored_family(state["family"], self.settings)
        self.joint.pulls = {name: Pull(*pull) for name, pull in state["pulls"].items()}

    def _note_if_finished(self) -> None:
        self.finished = not self.stages or self.rows_seen >= len(self.data) * (
            self.settings.max_epochs or torch.inf
        )

    def _estimator(self, rows: int) -> Estimator:
        if not rows:
            return self.estimator
        subset = self.data.subset(self.data.random_rows(rows, self.settings.seed))
        target = Target(self.joint, subset, self.estimator.target.summed, self.settings.batch_size)
        return replace(self.estimator, target=target)

    def _update(self, stage: Stage) -> Update:
        estimator, family = self._estimator(stage.rows), self.family
        if stage.kind != "natural" and isinstance(family.continuous, Gaussian):
            family = refined(family, stage.family, self.settings)
        if stage.kind == "stochastic":
            sample = partial(self._sample, stage)
            return Stochastic(estimator, family, sample, stage.tolerance, self.settings.optimizer)
        noise = family.fixed_noise(stage.draws, generator(self.settings.seed, stage.draws, stage.visit))
        kind = Natural if stage.kind == "natural" else QuasiNewton
        return kind(estimator, family, noise, stage.tolerance)

    def _rows_a_step(self, stage: Stage) -> int:
        """Only a stochastic step takes a minibatch; the others add up their batches before they move."""
        if stage.kind == "stochastic" and self.settings.batch_size and self.estimator.target.exchangeable:
            return self.estimator.target.batch_size
        return stage.rows or len(self.data)

    def _sample(
        self, stage: Stage, step: int, batch: Batch | None
    ) -> tuple[Noise, tuple[Batch, float] | None]:
        seed, rows = self.settings.seed, self._rows_a_step(stage)
        noise = self.family.noise(stage.draws, generator(seed, stage.draws, stage.visit, step), matched=False)
        if batch is not None and self.estimator.target.exchangeable:
            return noise, (batch, len(self.data) / (batch.size * distributed.processes()))
        return noise, self.data.minibatch(step, rows, seed) if rows < len(self.data) else None

    def _leave(self, update: Update) -> None:
        stage, before, retreat = self.stages.pop(0), self.ending, self.retreat
        ending = Ending(
            update.bounds[-1], update.bounds[-1] - update.bounds[0], update.converged, update.stationary
        )
        if isinstance(self.family.continuous, Adjusted):
            with torch.no_grad():
                logits = {name: value.detach() for name, value in self.family.logits.items()}
                self.family = Family(self.family.continuous.gaussian(), logits)
        if retreat and ending.bound < before.bound - 1:
            self._set_q(retreat)
            further, ending = [] if before.converged else stage.again(), before
        elif stage.recentres:
            further = plan.further_recentring(stage, ending, before if retreat else Ending())
        else:
            further, ending = plan.further_fitting(self.estimator, stage, ending)
        check_proper(self.estimator.target.layout, self.family.frame)
        self.stages[:0] = further
        self.update, self.retreat, self.ending, self.stage_steps = None, None, ending, 0

    def _act(self, stage: Stage) -> None:
        target, random = self.estimator.target, generator(self.settings.seed, 0, stage.visit)
        if stage.kind == "recentre":
            self.retreat = self._q()
            self.family = recentre(target, self.family, random)
        elif stage.kind == "jumps":
            noise = self.family.noise(target.affordable(1.0, 256, JUMP_DRAWS), random, matched=False)
            if scored := self.estimator.jumps(self.family, noise):
                self.estimator = estimator_for(self.joint, self.settings, scored)
                self.stages = plan.stages(self.estimator, self.family.frame.structure, self.settings)
        else:
            richer = sizing.richer(self.estimator, self.choice)
            self.diagnosis = self._examiner().diagnose(correct=True, hasty=bool(richer))
            if richer and not (self.diagnosis.reliable or self.diagnosis.only_moments):
                self.choice, self.diagnosis = richer, None
                self.family = replace(self.family, continuous=self.family.frame.full_rank())
                self.stages = plan.moving_up(self.estimator, self.family.frame.structure, richer)

    def _examiner(self) -> Examiner:
        """With small discrete locals summed out, however they were fitted, so that ELBOs compare."""
        trace = self.joint.trace
        target = Target(self.joint, self.data, self.joint.summable(), self.settings.batch_size)
        logits = {site.name: self.family.logits[site.name] for site in target.discrete}
        smooth = trace.differentiable and not (self.estimator.scored and trace.watch.may_jump)
        return Examiner(target, replace(self.family, logits=logits), self.settings.seed, smooth=smooth)

    def _failure(self) -> InputError:
        target = self.estimator.target
        means = target.layout.unpack(*target.layout.split(self.family.frame.loc[None]))
        inputs = {name: value[0] for name, value in means.items()}
        labels = {name: logits.argmax(-1) for name, logits in self.family.logits.items()}
        return failure(self.joint, self.data, inputs | labels, target.batch_size)


def _curves(estimate: Estimate, weight: float) -> Curves:
    """The ELBO and its terms for all rows; ``weight`` scales up from a subset."""
    found = estimate.evaluation
    terms = (
        torch.stack([weight * found.likelihood, found.prior, -estimate.draws.log_q.detach()]).mean(1).tolist()
    )
    return {"elbo": sum(terms), **dict(zip(("log_likelihood", "log_prior", "entropy"), terms, strict=True))}
