"""L-BFGS on fixed draws. It learns the curvature that the frame leaves out."""

from __future__ import annotations

import copy
import math
from typing import Any

import torch
from torch import Tensor

from bbvi.data.dataset import Batch
from bbvi.families.family import Family, Noise
from bbvi.families.refinement import Refinement
from bbvi.objectives.estimator import Estimate, Estimator
from bbvi.updates.base import FamilyUpdate
from bbvi.updates.stopping import stalled

ITERATIONS = 5  # in one step
MOST_DOUBLINGS = 40  # of a parameter's unit


class QuasiNewton(FamilyUpdate):
    """Each parameter is measured in a unit of its own, a power of two so that scaling by it is exact."""

    def __init__(self, estimator: Estimator, family: Family, noise: Noise, tolerance: float) -> None:
        assert isinstance(family.continuous, Refinement)
        self.estimator, self.family, self.tolerance, self.bounds = estimator, family, tolerance, []
        self.parameters = [*family.continuous.parameters(), *estimator.target.parameters]
        self.noise, self.doublings = noise, [0] * len(self.parameters)
        self.optimizer = torch.optim.LBFGS(
            self.parameters,
            max_iter=ITERATIONS,
            max_eval=25,
            tolerance_grad=0,
            history_size=20,
            line_search_fn="strong_wolfe",
        )

    def step(self, batch: Batch | None = None) -> Estimate:
        estimates: list[Estimate] = []
        safe = self._save()

        def loss() -> float:
            nonlocal safe
            self._rescale(1)
            if finite := (estimate := self._backward()).finite:
                if all(estimate.elbo > earlier.elbo for earlier in estimates):
                    safe = self._save()
                estimates.append(estimate)
            elif not estimates:
                raise FloatingPointError
            self._rescale(-1)
            for parameter, doublings in zip(self.parameters, self.doublings, strict=True):
                slope = parameter.grad if finite else None
                slope = torch.zeros_like(parameter) if slope is None else slope * 2.0**doublings
                parameter.grad = slope.contiguous()
            # A line search cannot interpolate through NaN or overflow: show it a steep rise instead.
            steep = 1 + abs(estimates[0].elbo) - estimates[0].elbo
            return min(-estimate.elbo, steep) if finite else steep

        self._rescale(-1)
        self.optimizer.step(loss)
        self._rescale(1)
        if not all(map(torch.equal, self.parameters, safe)):  # it went astray: go on afresh from the best
            self._load(safe)
            self.optimizer.state.clear()
        best = max(estimates, key=lambda estimate: estimate.elbo)
        self.bounds = [*(self.bounds or [estimates[0].elbo]), best.elbo]
        self.converged = stalled(self.bounds, self.tolerance, window=1) and not self._widen(best.elbo)
        return best

    def snapshot(self) -> dict[str, Any]:
        state = self.optimizer.state_dict()
        return {"optimizer": state, "bounds": list(self.bounds), "doublings": list(self.doublings)}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(copy.deepcopy(snapshot["optimizer"]))
        self.bounds, self.doublings = list(snapshot["bounds"]), list(snapshot["doublings"])

    def _backward(self) -> Estimate:
        """Leave the gradient of the loss, the negative ELBO, in every parameter."""
        self.optimizer.zero_grad()
        with torch.enable_grad():
            estimate = self.estimator(self.family, self.noise, parameters=True)
            (-estimate.surrogate(self.family)).backward()
        return estimate

    def _save(self) -> list[Tensor]:
        return [parameter.detach().clone() for parameter in self.parameters]

    def _load(self, saved: list[Tensor]) -> None:
        for parameter, value in zip(self.parameters, saved, strict=True):
            parameter.detach().copy_(value)

    def _rescale(self, sign: int) -> None:
        for parameter, doublings in zip(self.parameters, self.doublings, strict=True):
            if doublings:
                parameter.detach().mul_(2.0 ** (sign * doublings))

    def _widen(self, bound: float) -> bool:
        """Enlarge the unit of each of the model's parameters along which the ELBO is far flatter than that.

        L-BFGS can seem finished while such a parameter is still far off. Returns whether there was one.
        """
        own = range(len(self.parameters) - len(self.estimator.target.parameters), len(self.parameters))
        before, saved = list(self.doublings), self._save()
        if own:
            self._backward()
        for index in own:
            if (slope := self.parameters[index].grad) is None or not slope.any():
                continue
            unit = 2.0 ** self.doublings[index]
            self.parameters[index].detach().sub_(unit * slope / slope.norm())
            bend = abs(self.estimator(self.family, self.noise).elbo - bound - unit * slope.norm().item())
            self._load(saved)
            if bend < 0.05:
                wanted = self.doublings[index] + round(-math.log2(max(bend, 1e-9)) / 2)
                self.doublings[index] = min(wanted, MOST_DOUBLINGS)
        if widened := self.doublings != before:
            self.optimizer.state.clear()
        return widened
