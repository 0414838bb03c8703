"""Black-box inference: works through a plan of stages, each of which improves q or re-plans."""

from __future__ import annotations

from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

from bbvi.core.centring import Pull
from bbvi.core.checks import check_data, failure
from bbvi.core.joint import Joint
from bbvi.core.model import Model
from bbvi.core.target import Target
from bbvi.data.dataset import Batch, Dataset
from bbvi.diagnostics.verdict import Diagnosis, Examiner
from bbvi.errors import InputError
from bbvi.estimators import Estimate, Estimator, estimator_for
from bbvi.families.family import Family, Noise
from bbvi.families.flow import Flow
from bbvi.families.gaussian import Gaussian
from bbvi.families.low_rank import LowRank
from bbvi.families.refinement import Adjusted, Refinement
from bbvi.inference import plan
from bbvi.inference.base import Curves, Inference, Result
from bbvi.inference.outcome import check_proper, held_out_rows, outcome
from bbvi.inference.plan import Stage
from bbvi.inference.recentring import recentre
from bbvi.inference.starts import first_family
from bbvi.settings import Settings
from bbvi.torch_state import generator, seeded
from bbvi.updates.base import Update
from bbvi.updates.gradient import QuasiNewton, Stochastic
from bbvi.updates.natural import Natural

DEFAULT_RANK = 5
JUMP_DRAWS = 4096


class BlackBox(Inference):
    accepts = frozenset(
        {
            "family",
            "estimator",
            "batch_size",
            "draws",
            "rank",
            "optimizer",
            "max_epochs",
            "early_stopping",
            "validation",
        }
    )

    def __init__(self, model: Model, data: Dataset, settings: Settings) -> None:
        super().__init__(model, data, settings)
        _check(settings)
        self.data, self.held_out = held_out_rows(model, data, settings)
        self.joint = Joint(model, self.data)
        check_data(self.joint)
        self.estimator = estimator_for(self.joint, settings)
        self.choice = settings.family  # what q is, or is on its way to being
        self.stages: list[Stage] = []
        self.update: Update | None = None
        self.progress: dict[str, Any] = {"steps": 0, "epochs": 0.0, "converged": False, "bound": None}
        self.retreat: dict[str, Any] | None = None  # q before a re-centring that has yet to prove itself
        self.diagnosis: Diagnosis | None = None

    @property
    def smooth(self) -> bool:
        """Whether the gradient can be trusted to show all that the density does."""
        trace = self.joint.trace
        return trace.differentiable and not (self.estimator.scored and trace.watch.may_jump)

    def title(self) -> str:
        return "black-box inference"

    def begin(self) -> None:
        shape = plan.structure(self.estimator, self.choice)
        if self.choice == "auto":
            self.choice = "structured" if shape.blocks else "full_rank"
        rows = next(iter(plan.subsets(self.estimator.target)), 0)
        draws = plan.few_draws(self.estimator, shape)
        self.family = first_family(self._estimator(rows), shape, draws, self.settings.seed)
        self._plan()

    def step(self, index: int, batch: Batch | None = None) -> Curves:
        stage, progress, self.diagnosis = self.stages[0], self.progress, None
        try:
            self.update = update = self.update or self._update(stage)
            estimate = update.step(batch)
            self.family = update.family
            progress["steps"] += 1
            progress["epochs"] += self._minibatch_rows(stage) / len(self.data)
            if update.converged or progress["steps"] >= stage.limit:
                self._leave(update)
                while self.stages and not self.stages[0].draws:
                    self._act(self.stages.pop(0))
        except FloatingPointError:
            raise self._failure() from None
        if not self.stages and self.settings.early_stopping is False:
            self.stages = [replace(stage, visit=stage.visit + 1)]
        self.finished = (
            not self.stages or progress["epochs"] >= (self.settings.max_epochs or torch.inf) - 1e-9
        )
        return _curves(estimate, len(self.data) / (stage.rows or len(self.data)))

    def conclude(self) -> Result:
        converged = not self.stages and self.progress["converged"]
        try:
            if self.diagnosis is None and not self.stages and self.settings.family == "auto":  # just resumed
                self.diagnosis = self._examiner().diagnose(correct=True)
            diagnosis = self.diagnosis or self._examiner().diagnose(correct=False)
        except FloatingPointError:
            raise self._failure() from None
        return outcome(self.estimator, diagnosis, self.settings, self.choice, converged, self.held_out)

    def _plan(self) -> None:
        estimator, settings, shape = self.estimator, self.settings, self.family.frame.structure
        self.stages = plan.gaussian_stages(estimator, shape, settings.draws, bool(settings.optimizer))
        if settings.estimator == "auto" and self.joint.trace.watch.may_jump and not estimator.scored:
            self.stages.append(Stage("jumps"))
        if self.choice in plan.REFINED:
            draws = settings.draws or plan.many_draws(estimator, shape)
            stochastic = self.choice == "flow" or bool(settings.optimizer)
            last = plan.free_stage(estimator, draws, stochastic=stochastic)
            self.stages.append(replace(last, family=self.choice))
        if settings.family == "auto" and settings.early_stopping is not False:
            self.stages.append(Stage("diagnose"))

    def _estimator(self, rows: int) -> Estimator:
        if not rows:
            return self.estimator
        subset = self.data.subset(self.data.random_rows(rows, self.settings.seed))
        target = Target(self.joint, subset, self.estimator.target.summed, self.settings.batch_size)
        return replace(self.estimator, target=target)

    def _update(self, stage: Stage) -> Update:
        estimator, family = self._estimator(stage.rows), self.family
        if stage.kind != "natural" and isinstance(family.continuous, Gaussian):
            family = replace(family, continuous=self._refinement(stage.family))
        if stage.kind == "stochastic":
            rate = 0.005 if isinstance(family.continuous, Flow) else 0.05
            optimizer = self.settings.optimizer or partial(torch.optim.Adam, lr=rate, betas=(0.9, 0.99))
            return Stochastic(estimator, family, partial(self._sample, stage), stage.tolerance, optimizer)
        noise = family.noise(stage.draws, generator(self.settings.seed, stage.draws, stage.visit))
        return (Natural if stage.kind == "natural" else QuasiNewton)(
            estimator, family, noise, stage.tolerance
        )

    def _refinement(self, name: str) -> Refinement:
        frame, seed = self.family.frame, self.settings.seed
        with seeded(seed):
            if name == "flow":
                return Flow(frame)
            if name not in plan.REFINED:
                return Adjusted(frame)
            noise = self.family.noise(2 * frame.structure.least_pairs + 32, generator(seed))
            return LowRank(
                frame, noise.normal, self.settings.rank or DEFAULT_RANK if name == "low_rank" else 0
            )

    def _minibatch_rows(self, stage: Stage) -> int:
        """Only a stochastic step takes part of the rows as they come; locals need all theirs."""
        target = self.estimator.target
        if (
            stage.kind == "stochastic"
            and self.settings.batch_size
            and not (target.layout.locals or target.discrete)
        ):
            return target.batch_size
        return stage.rows or len(self.data)

    def _sample(
        self, stage: Stage, step: int, batch: Batch | None
    ) -> tuple[Noise, tuple[Batch, float] | None]:
        seed, rows = self.settings.seed, self._minibatch_rows(stage)
        noise = self.family.noise(
            stage.draws, generator(seed, stage.draws, stage.visit, step), margin=torch.inf
        )
        return noise, self.data.minibatch(step, rows, seed) if rows < len(self.data) else None

    def _leave(self, update: Update) -> None:
        """End the current stage."""
        stage, bound = self.stages.pop(0), update.bounds[-1]
        converged, gain = update.converged, bound - update.bounds[0]
        if isinstance(self.family.continuous, Adjusted):
            with torch.no_grad():
                logits = {name: value.detach() for name, value in self.family.logits.items()}
                self.family = Family(self.family.continuous.gaussian(), logits)
        if self.retreat and bound < self.progress["bound"] - 1:
            self._set(self.retreat)
            bound = self.progress["bound"]
        elif stage.recentres:
            again = not (converged and self.retreat and bound - self.progress["bound"] < 3 * stage.tolerance)
            if again and stage.repeats:
                self.stages[:0] = [
                    Stage("recentre", visit=stage.repeats),
                    replace(stage, repeats=stage.repeats - 1),
                ]
        elif stage.kind == "natural":
            # Steps may have exploited these particular draws, which only fresh ones can show.
            enough = (5 if self.estimator.noisy or stage.rough else 100) * stage.tolerance
            if gain > enough and (self.estimator.noisy or not update.stationary) and converged:
                converged = gain < 100 * stage.tolerance
                if stage.repeats:
                    self.stages.insert(0, replace(stage, repeats=stage.repeats - 1, visit=stage.visit + 1))
            elif not (stage.rough or converged):
                self.stages.insert(0, plan.free_stage(self.estimator, stage.draws, stage.tolerance))
        check_proper(self.estimator.target.layout, self.family.frame)
        self.update = self.retreat = None
        self.progress.update(steps=0, converged=converged, bound=bound)

    def _act(self, stage: Stage) -> None:
        target, random = self.estimator.target, generator(self.settings.seed, 0, stage.visit)
        if stage.kind == "recentre":
            self.retreat = self._get()
            self.family = recentre(target, self.family, random)
        elif stage.kind == "jumps":
            noise = self.family.noise(target.affordable(1.0, 256, JUMP_DRAWS), random, margin=torch.inf)
            with torch.no_grad():
                scored = self.estimator.jumps(self.family, noise)
            if scored:
                self.estimator = estimator_for(self.joint, self.settings, scored)
                self._plan()
        else:
            richer = plan.richer(self.estimator, self.choice)
            self.diagnosis = self._examiner().diagnose(correct=True, hasty=bool(richer))
            if richer and not (self.diagnosis.reliable or self.diagnosis.only_moments):
                self.choice, self.diagnosis = richer, None
                self.family = replace(self.family, continuous=self.family.frame.full_rank())
                draws = plan.many_draws(self.estimator, self.family.frame.structure)
                next_up = replace(
                    plan.stochastic_stage(self.estimator, None), tolerance=plan.ROUGH, family=richer
                )
                self.stages = [next_up if richer == "flow" else Stage("natural", draws), Stage("diagnose")]

    def _examiner(self) -> Examiner:
        """With the discrete locals summed out, however they were fitted, so that ELBOs compare."""
        target = Target(self.joint, self.data, self.joint.summable(), self.settings.batch_size)
        family = replace(
            self.family, logits={site.name: self.family.logits[site.name] for site in target.discrete}
        )
        return Examiner(target, family, self.settings.seed, smooth=self.smooth)

    def _failure(self) -> InputError:
        target = self.estimator.target
        inputs = {
            k: v[0]
            for k, v in target.layout.unpack(*target.layout.split(self.family.frame.loc[None])).items()
        }
        labels = {name: logits.argmax(-1) for name, logits in self.family.logits.items()}
        return failure(self.joint, self.data, inputs | labels, target.batch_size)

    def _get(self) -> dict[str, Any]:
        continuous = self.family.continuous
        return {
            "frame": self.family.frame.snapshot(),
            "refinement": None if isinstance(continuous, Gaussian) else continuous.state_dict(),
            "adjusted": isinstance(continuous, Adjusted),
            "logits": {name: value.detach() for name, value in self.family.logits.items()},
            "pulls": {name: list(pull) for name, pull in self.joint.pulls.items()},
        }

    def _set(self, state: dict[str, Any]) -> None:
        self.family = Family(Gaussian(**state["frame"]), state["logits"])
        self.joint.pulls = {name: Pull(*pull) for name, pull in state["pulls"].items()}
        if state["refinement"] is not None:
            refinement = self._refinement("" if state["adjusted"] else self.choice)
            refinement.load_state_dict(state["refinement"])
            self.family = Family(refinement, state["logits"])

    def snapshot(self) -> dict[str, Any]:
        return {
            "family": self._get(),
            "choice": self.choice,
            "scored": sorted(self.estimator.scored),
            "vectorised": self.joint.vectorised,
            "stages": [asdict(stage) for stage in self.stages],
            "update": self.update and self.update.snapshot(),
            "progress": dict(self.progress),
            "retreat": self.retreat,
            "finished": not self.stages,
        }

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.choice, self.retreat, self.finished = (
            snapshot["choice"],
            snapshot["retreat"],
            snapshot["finished"],
        )
        self.joint.vectorised, self.progress = snapshot["vectorised"], dict(snapshot["progress"])
        self.estimator = replace(self.estimator, scored=frozenset(snapshot["scored"]))
        self.stages = [Stage(**stage) for stage in snapshot["stages"]]
        self._set(snapshot["family"])
        if snapshot["update"]:
            self.update = self._update(self.stages[0])
            self.update.restore(snapshot["update"])
            self.family = self.update.family


def _check(settings: Settings) -> None:
    if settings.rank and settings.family != "low_rank":
        raise InputError("The setting rank belongs to family=low_rank.")
    if settings.early_stopping is False and not (settings.max_steps or settings.max_epochs):
        raise InputError("With early_stopping off, the run needs max_steps or max_epochs.")


def _curves(estimate: Estimate, weight: float) -> Curves:
    """The ELBO and its terms for all rows; ``weight`` scales up from a subset."""
    found = estimate.evaluation
    terms = (
        torch.stack([weight * found.likelihood, found.prior, -estimate.draws.log_q.detach()]).mean(1).tolist()
    )
    return {"elbo": sum(terms), **dict(zip(("log_likelihood", "log_prior", "entropy"), terms, strict=True))}
