"""Updates by a torch optimiser, for the family's free parameters and the model's own."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bbvi.data.dataset import Batch
from bbvi.estimators import Estimate, Estimator
from bbvi.families.family import Family, Noise
from bbvi.families.refinement import Refinement
from bbvi.updates.base import Update, is_finite
from bbvi.updates.stopping import levelled

WINDOW = 60  # noisy steps between decisions on the step size
HALVINGS = 6
MOST_FAILURES = 30


class Descent(Update):
    optimizer: torch.optim.Optimizer

    def __init__(self, estimator: Estimator, family: Family, tolerance: float) -> None:
        assert isinstance(family.continuous, Refinement)
        self.step_size = family.continuous.step_size
        self.estimator, self.tolerance, self.bounds = estimator, tolerance, []
        self.family = Family(
            family.continuous, {k: v.clone().requires_grad_() for k, v in family.logits.items()}
        )
        self.parameters = [
            *family.continuous.parameters(),
            *self.family.logits.values(),
            *estimator.target.parameters,
        ]

    def _backward(self, noise: Noise, minibatch: tuple[Batch, float] | None = None) -> Estimate:
        """Leave the gradient of the loss, the negative ELBO, in every parameter."""
        self.optimizer.zero_grad()
        with torch.enable_grad():
            estimate = self.estimator(self.family, noise, parameters=True, minibatch=minibatch)
            estimate.surrogate(self.family).backward()
        for parameter in self.parameters:
            if parameter.grad is not None:
                parameter.grad = -parameter.grad
        return estimate

    def _save(self) -> list[Tensor]:
        return [parameter.detach().clone() for parameter in self.parameters]

    def _load(self, saved: list[Tensor]) -> None:
        for parameter, value in zip(self.parameters, saved, strict=True):
            parameter.detach().copy_(value)

    def snapshot(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state_dict(), "bounds": list(self.bounds)}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(copy.deepcopy(snapshot["optimizer"]))
        self.bounds = list(snapshot["bounds"])


class Stochastic(Descent):
    """Any optimiser on fresh draws. Its step size halves whenever the ELBO levels off, six times over."""

    def __init__(
        self,
        estimator: Estimator,
        family: Family,
        sample: Callable[[int, Batch | None], tuple[Noise, tuple[Batch, float] | None]],
        tolerance: float,
        optimizer: Callable[[list[Tensor]], torch.optim.Optimizer] | None,
    ) -> None:
        super().__init__(estimator, family, tolerance)
        adam = partial(torch.optim.Adam, lr=self.step_size, betas=(0.9, 0.99))
        self.sample, self.optimizer = sample, (optimizer or adam)(self.parameters)
        self.progress: dict[str, Any] = {"steps": 0, "halvings": 0, "failures": 0, "safe": self._save()}

    def step(self, batch: Batch | None = None) -> Estimate:
        progress = self.progress
        while not is_finite(estimate := self._backward(*self.sample(progress["steps"], batch))):
            progress["steps"] += 1
            progress["failures"] += 1
            if progress["failures"] > MOST_FAILURES:
                raise FloatingPointError
            self._load(progress["safe"])
            self._scale_step(1 / math.sqrt(2))
        progress.update(steps=progress["steps"] + 1, failures=0, safe=self._save())
        self.optimizer.step()
        self.bounds.append(estimate.elbo)
        if len(self.bounds) == 2 * WINDOW:
            if levelled(self.bounds, self.tolerance):
                progress["halvings"] += 1
                self._scale_step(0.5)
            self.bounds = self.bounds[WINDOW:]
            self.converged = progress["halvings"] > HALVINGS
        return estimate

    def _scale_step(self, factor: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] *= factor

    def snapshot(self) -> dict[str, Any]:
        return {**super().snapshot(), "progress": dict(self.progress)}

    def restore(self, snapshot: dict[str, Any]) -> None:
        super().restore(snapshot)
        self.progress = dict(snapshot["progress"])
