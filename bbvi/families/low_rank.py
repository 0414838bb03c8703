"""Diagonal plus low-rank Gaussians; mean-field is rank zero."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from bbvi.families.family import Family
from bbvi.families.gaussian import Gaussian
from bbvi.families.refinement import Refinement, Stride
from bbvi.settings import Settings
from bbvi.torch_state import generator

POWER_ITERATIONS = 6


class LowRank(Refinement):
    """u = m + S(I + WWᵀ)ε with S diagonal, so the covariance is S(I + VVᵀ)S for a V of W's rank.

    The mean moves in the frame's whitened coordinates, so correlations do not slow it down. S starts at the
    frame's conditional sds, the mean-field optimum for a Gaussian, and W at the frame's widest directions.
    """

    name, default_rank = "low_rank", 5

    def __init__(self, frame: Gaussian, settings: Settings) -> None:
        super().__init__(frame, settings)
        rank = settings.rank or self.default_rank
        noise = Family(frame, {}).fixed_noise(32, generator(settings.seed)).normal
        self.separates_rows = rank == 0
        sd = frame.score(noise).square().mean(0).rsqrt()
        directions = torch.randn(min(rank, len(sd)), len(sd))
        for _ in range(POWER_ITERATIONS if rank else 0):
            directions = torch.linalg.qr((frame.times(frame.whiten(directions / sd)) / sd).T).Q.T
        stretch = frame.whiten(directions / sd).norm(dim=1)
        self.shift, self.stride = nn.Parameter(torch.zeros_like(sd)), Stride(len(sd))
        self.log_sd = nn.Parameter(sd.log() * math.sqrt(2))
        self.factor = nn.Parameter((directions.T * (stretch - 1).clamp(min=0.01).sqrt()).contiguous())

    def transport(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        log_sd = self.log_sd / math.sqrt(2)
        points = self._loc() + log_sd.exp() * (noise + noise @ self.factor @ self.factor.T)
        return points, log_sd.sum() + self._capacitance().logdet()

    def score(self, noise: Tensor) -> Tensor:
        solved = noise - noise @ self.factor @ torch.linalg.solve(self._capacitance(), self.factor.T)
        return -solved / (self.log_sd / math.sqrt(2)).exp()

    @torch.no_grad()
    def anchor(self, travelling: bool) -> list[nn.Parameter]:
        self.frame = Gaussian.diagonal(self._loc(), (self.log_sd / math.sqrt(2)).exp(), self.frame.structure)
        self.stride.adapt(self.shift, travelling)
        self.shift.zero_()
        return [self.shift, self.log_sd, self.factor]

    def _loc(self) -> Tensor:
        return self.frame.loc + self.frame.times((self.stride.length * self.shift)[None])[0]

    def _capacitance(self) -> Tensor:
        return torch.eye(self.factor.shape[1]) + self.factor.T @ self.factor


class MeanField(LowRank):
    name, default_rank = "mean_field", 0
