"""Steps of a torch optimiser on fresh draws, for every free parameter of the guide and the model."""

from __future__ import annotations

import copy
import math
from dataclasses import asdict
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from bbvi import distributed
from bbvi.data.dataset import Batch
from bbvi.errors import InputError
from bbvi.families.guide import Guide
from bbvi.networks.modes import evaluating
from bbvi.objectives.loss import Loss
from bbvi.settings import Settings
from bbvi.updates.base import Curves, Update
from bbvi.updates.guard import Guard, adam
from bbvi.updates.schedule import CUT, PATIENCE, Schedule

CURVE_STEPS = 10
LEAST_CAUTION = 1e-4
LEG_STEPS = 10  # between moves of q's frame
LEGS, TRAVEL_TOLERANCES = 3, 100  # q has arrived when so many legs differ by less, or many more gain less


class Gradient(Update):
    """`step` is `forward`, backward, `guard`, the optimiser's step and `advance`, which a Trainer can call.

    Every ``check_steps`` it watches the objective on the same rows and noise, to set its pace and to stop.
    """

    def __init__(
        self,
        loss: Loss,
        model: nn.Module,
        guide: Guide,
        rates: dict[Tensor, float],
        schedule: Schedule,
        settings: Settings,
        *,
        fused: bool,
    ) -> None:
        if not rates:
            raise InputError(
                "There is nothing to train: neither the guide nor the model has a free parameter."
            )
        self.loss, self.guide, self.rates, self.schedule, self.settings = (
            loss,
            guide,
            rates,
            schedule,
            settings,
        )
        self.networks, self.fused = nn.ModuleDict({"model": model, "guide": guide}), fused
        self.steps = self.batches = 0
        self.best: dict[str, Tensor] = {}
        self.figures: dict[str, Tensor] = {}
        self.travelled = (
            None if schedule.gentle or not guide.refinement else list[float]()
        )  # a bound for each leg
        self._guard = Guard()

    @cached_property
    def optimizer(self) -> Optimizer:
        make = self.settings.optimizer
        made = make(list(self.rates)) if make else adam(self.rates, fused=self.fused)
        if not isinstance(made, Optimizer):
            raise InputError(f"optimizer must make a torch optimiser, not {made!r:.40}.")
        return made

    @cached_property
    def scheduler(self) -> LRScheduler:
        if self.settings.scheduler is None:
            return LambdaLR(self.optimizer, lambda _: self.schedule.rate(self.steps))
        made = self.settings.scheduler(self.optimizer)
        if not isinstance(made, LRScheduler):
            raise InputError(
                f"scheduler must take an optimiser and return a torch scheduler, not {made!r:.40}."
            )
        return made

    @property
    def waits_for_plateau(self) -> bool:
        """Whether the scheduler is stepped with the watched objective, and not at every step."""
        return isinstance(self.scheduler, ReduceLROnPlateau)

    @property
    def finished(self) -> bool:
        planned = getattr(vars(self).get("scheduler"), "total_steps", math.inf)  # as `OneCycleLR` has
        return self.steps >= min(self.schedule.end, planned)

    @property
    def skipped(self) -> int:
        return int(self._guard.skipped)

    def step(self, batch: Batch | None = None) -> Curves:
        optimizer, scheduler = self.optimizer, self.scheduler
        for parameter in self.rates:
            parameter.grad = None
        self.forward(batch).backward()
        self.guard(optimizer)
        optimizer.step()
        curves = self.advance(optimizer)
        if not self.waits_for_plateau:
            scheduler.step()
        return curves

    def forward(self, batch: Batch | None) -> Tensor:
        """The loss. Several batches' gradients may add up to one step."""
        due = self.steps < 2 * CURVE_STEPS or self.steps % CURVE_STEPS == 0
        with torch.enable_grad():
            loss, self.figures = self.loss(self.batches, self.steps, batch, figures=due)
        if not loss.requires_grad:
            raise InputError(
                "The objective does not depend on any parameter: it must keep its terms' gradients."
            )
        self.batches += 1
        return loss

    def guard(self, optimizer: Optimizer) -> None:
        """Sum the gradients and the figures over the processes, in one message, and make the step safe."""
        if isinstance(optimizer, torch.optim.LBFGS):
            raise InputError("The optimiser must be one that takes noisy gradients, not LBFGS.")
        held = (p for group in optimizer.param_groups for p in group["params"])
        moved = [p for p in held if p.requires_grad and (p.grad is not None or p in self.rates)]
        if not moved:
            raise InputError("The optimiser holds no free parameter of the guide or the model.")
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in moved]
        if self.loss.sharded:
            totals = distributed.total(*gradients, *self.figures.values())
            gradients, self.figures = (
                totals[: len(gradients)],
                dict(zip(self.figures, totals[len(gradients) :], strict=True)),
            )
        for parameter, gradient in zip(moved, gradients, strict=True):
            parameter.grad = gradient
        norm = self._guard(gradients, optimizer)
        if self.figures:
            self.figures["gradient_norm"] = norm

    def advance(self, optimizer: Optimizer) -> Curves:
        """After the optimiser's step."""
        curves: Curves = dict(self.figures)
        if curves:
            curves["learning_rate"] = max(group["lr"] for group in optimizer.param_groups)
        self.steps += 1
        if self.travelled is not None and self.steps % LEG_STEPS == 0:
            with torch.no_grad(), evaluating(self.networks):
                self._end_leg(optimizer, self.travelled)
        if self.steps % self.loss.check_steps == 0 or self.finished:
            with torch.no_grad(), evaluating(self.networks):
                curves |= self._check()
        self.converged = self.schedule.levelled and self.steps >= self.schedule.settled
        return curves

    def recall(self) -> None:
        """Go back to the best state that was watched."""
        for name, value in self.networks.state_dict().items():
            if name in self.best and value.dtype != torch.bool:
                value.copy_(self.best[name])

    def snapshot(self) -> dict[str, Any]:
        own = {
            name: vars(self)[name].state_dict() for name in ("optimizer", "scheduler") if name in vars(self)
        }
        if self.settings.scheduler is None:
            own.pop("scheduler", None)  # it follows from the schedule
        counts = {
            "steps": self.steps,
            "batches": self.batches,
            "best": self.best,
            "travelled": self.travelled,
        }
        return (
            own
            | counts
            | {
                "schedule": asdict(self.schedule),
                "guard": self._guard.snapshot(),
                "loss": self.loss.snapshot(),
            }
        )

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.schedule = Schedule(**{**snapshot["schedule"], "horizon": self.schedule.horizon})
        self.steps, self.batches, self.best = snapshot["steps"], snapshot["batches"], snapshot["best"]
        self.converged = self.schedule.levelled and self.steps >= self.schedule.settled
        self.travelled = snapshot["travelled"] and list(snapshot["travelled"])
        self._guard.restore(snapshot["guard"])
        self.loss.restore(snapshot["loss"])
        if "optimizer" not in snapshot:
            return
        scheduler, groups = self.scheduler, self.optimizer.state_dict()["param_groups"]
        if "scheduler" in snapshot:
            scheduler.load_state_dict(snapshot["scheduler"])
            groups = snapshot["optimizer"]["param_groups"]
        self.optimizer.load_state_dict(copy.deepcopy({**snapshot["optimizer"], "param_groups": groups}))

    def _end_leg(self, optimizer: Optimizer, bounds: list[float]) -> None:
        """Far from the posterior, q's units and the optimiser's memory of them soon go out of date."""
        bounds.append(self.loss.watch(pictures=False)[0])
        recent, least = bounds[-LEGS:], TRAVEL_TOLERANCES * self.loss.tolerance
        travelling = len(recent) < LEGS or not max(recent) - min(recent) < least
        noisy = len(bounds) > 4 * LEGS and max(bounds[-4 * LEGS :]) < max(bounds[: -4 * LEGS]) + least
        refinement = self.guide.refinement
        assert refinement
        for parameter in refinement.anchor(travelling and not noisy):
            optimizer.state.pop(parameter, None)
        self.guide.gaussian.hold(refinement.frame.tensors())
        self.best = {}
        if noisy or not travelling:
            self.travelled = None

    def _check(self) -> Curves:
        """Keep the best state, and see whether the objective has levelled off."""
        settings, schedule, checks = self.settings, self.schedule, self.steps // self.loss.check_steps
        objective, curves = self.loss.watch(pictures=checks.bit_count() == 1 or self.finished)
        if not math.isfinite(objective):
            schedule.caution /= CUT
            if schedule.caution < LEAST_CAUTION:
                raise FloatingPointError
            self.recall()
            return {}
        if isinstance(plateau := vars(self).get("scheduler"), ReduceLROnPlateau):
            plateau.step(objective if plateau.mode == "max" else -objective)
        patience = math.inf if settings.early_stopping is False else PATIENCE * self.loss.check_steps
        if self.steps >= settings.kl_warmup and schedule.observe(
            self.steps, objective, self.loss.tolerance, patience
        ):
            self.best = {name: value.clone() for name, value in self.networks.state_dict().items()}
        if schedule.cut == self.steps and self.loss.holds_out:
            self.recall()  # go on from before it began to overfit
        return curves
