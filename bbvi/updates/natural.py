"""Whitened natural-gradient steps on fixed draws.

In the coordinates of q's own noise ε, with g the gradient of log p, H = −E[gεᵀ] is the expected negative
Hessian (Stein's identity). A full step moves the mean by H⁻¹E[g] and makes H the precision: it is exact for a
Gaussian posterior, whatever its scale or correlations. A step is kept only if these draws' ELBO rises.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bbvi.data.dataset import Batch
from bbvi.families.family import Family, Noise
from bbvi.families.gaussian import Gaussian
from bbvi.objectives.estimator import Estimate, Estimator
from bbvi.updates.base import FamilyUpdate
from bbvi.updates.stopping import resolvable, stalled

LEAST_CURVATURE = 0.01  # so q widens at most tenfold in a step
LONGEST_LOGIT_STEP = 2.0  # a category that is all but ruled out is never drawn again
LEAST_RATE = 1e-12
MOST_SHRINKS = 12


class Natural(FamilyUpdate):
    def __init__(self, estimator: Estimator, family: Family, noise: Noise, tolerance: float) -> None:
        self.estimator, self.family, self.noise, self.tolerance = estimator, family, noise, tolerance
        self.rate, self.growth, self.bounds = 1.0, 4.0, []
        self._current: tuple[Estimate, Newton] | None = None

    def step(self, batch: Batch | None = None) -> Estimate:
        estimate, newton = self._current or self._first()
        if not self.converged:
            proposal = newton.moved(self.rate)
            trial = self.estimator(proposal, self.noise)
            if trial.finite and trial.elbo > self.bounds[-1]:
                self.family, self.rate = proposal, min(1.0, self.growth * self.rate)
                self.growth = 4.0
                self.bounds.append(trial.elbo)
                return self._arrive(trial)[0]
            self.rate, self.growth = self.rate / 4, 2.0
            self.converged = self.rate < LEAST_RATE or self.rate * newton.gain < self._tolerance / 16
        return estimate

    @property
    def _tolerance(self) -> float:
        return resolvable(self.tolerance, self.bounds[-1])

    def _first(self) -> tuple[Estimate, Newton]:
        """Fresh draws may reach where the density fails; q then narrows until none does."""
        for _ in range(MOST_SHRINKS):
            if (estimate := self.estimator(self.family, self.noise)).finite:
                self.bounds = self.bounds or [estimate.elbo]
                return self._arrive(estimate)
            self.family = replace(self.family, continuous=self.family.frame.narrowed(0.5))
        raise FloatingPointError

    def _arrive(self, estimate: Estimate) -> tuple[Estimate, Newton]:
        newton = Newton(self.family, self.noise.normal, estimate)
        self.stationary = newton.gain < self._tolerance
        self.converged |= self.stationary or stalled(self.bounds, self.tolerance)
        self._current = estimate, newton
        return self._current

    def snapshot(self) -> dict[str, Any]:
        return {
            "rate": self.rate,
            "growth": self.growth,
            "bounds": list(self.bounds),
            "converged": self.converged,
        }

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.rate, self.growth, self.bounds = snapshot["rate"], snapshot["growth"], list(snapshot["bounds"])
        self.converged = snapshot["converged"]


class Curvature:
    """Symmetric matrices with their eigenvalues made positive, which turns saddles into hills."""

    def __init__(self, matrices: Tensor) -> None:
        if matrices.shape[-1] == 1:
            values, self.vectors = matrices[..., 0], torch.ones_like(matrices)
        else:
            values, self.vectors = torch.linalg.eigh((matrices + matrices.mT) / 2)
        self.values = values.abs().clamp(min=LEAST_CURVATURE)

    def matrix(self, values: Tensor) -> Tensor:
        if self.vectors.shape[-1] == 1:
            return values[..., None]
        return (self.vectors * values[..., None, :]) @ self.vectors.mT

    def inverse(self, rate: float) -> Tensor:
        return self.matrix(1 / (self.values + (1 - rate)))

    def gain(self) -> Tensor:
        """What rescaling q to this curvature adds to the ELBO."""
        return 0.5 * (self.values - 1 - self.values.log()).sum()


class Newton:
    """The step from one estimate, at any rate. Eliminating the blocks leaves a Schur complement."""

    def __init__(self, family: Family, noise: Tensor, estimate: Estimate) -> None:
        self.family, frame, count = family, family.frame, len(noise)
        gradient = frame.whiten(estimate.point_gradient)
        head_noise, run_noises = frame.structure.split(noise)
        size = head_noise.shape[1]
        self.blocks = [
            Curvature(-((run * noise).mean(0)[..., None] if run.shape[-1] == 1 else _outer(run, noise)))
            for run, noise in zip(frame.structure.split(gradient)[1], run_noises, strict=True)
        ]
        self.slope = gradient.mean(0)
        columns = -head_noise.T @ gradient / count  # H's first rows
        self.leaning = self._solve_blocks(columns, 1.0)  # how far the tail's mode moves with the head
        self.head = Curvature(columns[:, :size] - self.leaning @ columns[:, size:].T)
        gain = 0.5 * (self.slope @ self._shift(1.0) + (self.leaning * columns[:, size:]).sum())
        gain = gain + sum(curvature.gain() for curvature in [self.head, *self.blocks])
        self.logit_steps = {}
        for name, slope in estimate.logit_gradients.items():
            natural = slope / family.logits[name].softmax(-1).clamp(min=1 / count)
            self.logit_steps[name] = natural.clamp(-LONGEST_LOGIT_STEP, LONGEST_LOGIT_STEP)
            gain = gain + 0.5 * (slope * self.logit_steps[name]).sum()
        self.gain = float(gain)

    def moved(self, rate: float) -> Family:
        scale, *blocks = (part.matrix(part.values ** (-rate / 2)) for part in [self.head, *self.blocks])
        step = Gaussian(rate * self._shift(rate), scale, -rate * self.leaning.T @ scale, blocks)
        logits = {name: value + rate * self.logit_steps[name] for name, value in self.family.logits.items()}
        return Family(self.family.frame.after(step), logits)

    def _shift(self, rate: float) -> Tensor:
        head_slope, tail_slope = self.slope.tensor_split([len(self.leaning)])
        head = self.head.inverse(rate) @ (head_slope - self.leaning @ tail_slope)
        return torch.cat([head, self._solve_blocks(self.slope[None], rate)[0] - head @ self.leaning])

    def _solve_blocks(self, vectors: Tensor, rate: float) -> Tensor:
        inverse = replace(self.family.frame, blocks=[block.inverse(rate) for block in self.blocks])
        return inverse.tail_times(vectors)


def _outer(gradient: Tensor, noise: Tensor) -> Tensor:
    return torch.einsum("sni,snj->nij", gradient, noise) / len(noise)
