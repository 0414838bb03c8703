"""Families with free parameters, which start from a fitted Gaussian and are measured in its units."""

from __future__ import annotations

import math
from typing import ClassVar

import torch
from torch import Tensor, nn

from bbvi.families.gaussian import Gaussian
from bbvi.settings import Settings


class Refinement(nn.Module):
    """A map from standard normal noise to points. Near the optimum its parameters have unit curvature."""

    name: ClassVar[str]  # as in family=NAME
    step_size = 0.05  # for Adam
    overfits = False  # whether it needs fresh draws at every step

    def __init__(self, frame: Gaussian, settings: Settings) -> None:
        super().__init__()
        self.frame, self.separates_rows = frame, frame.separates_rows

    def transport(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Points, and the log determinant of the map at each."""
        raise NotImplementedError

    def score(self, noise: Tensor) -> Tensor:
        """∇ log q at those points, which the score-function estimator needs."""
        raise NotImplementedError


class Adjusted(Refinement):
    """Any Gaussian of the frame's own structure."""

    name = "adjusted"

    def __init__(self, frame: Gaussian, settings: Settings) -> None:
        super().__init__(frame, settings)
        self.loc = nn.Parameter(torch.zeros_like(frame.loc))
        self.coupling = nn.Parameter(torch.zeros_like(frame.coupling))
        self.scales = nn.ParameterList(torch.zeros(scale.shape) for scale in [frame.scale, *frame.blocks])

    def gaussian(self) -> Gaussian:
        scale, *blocks = (
            raw.tril(-1) + (raw.diagonal(dim1=-2, dim2=-1) / math.sqrt(2)).exp().diag_embed()
            for raw in self.scales
        )
        return self.frame.after(Gaussian(self.loc, scale, self.coupling, blocks))

    def transport(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        return self.gaussian().transport(noise)

    def score(self, noise: Tensor) -> Tensor:
        return self.gaussian().score(noise)
