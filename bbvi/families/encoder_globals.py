"""q of the global latents that stand beside an encoder."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

MOST_DENSE = 300  # dimensions; beyond that, q is diagonal


class Globals(nn.Module):
    """A Gaussian u = origin + frame·(loc + diag(scale)(I + lower)ε), with ``lower`` only if ``dense``.

    The frame is a rough posterior's Cholesky factor, or its sds, so one step size suits all parameters.
    Correlations are measured in q's own sds, and so stay put while q narrows.
    """

    origin: Tensor
    frame: Tensor

    def __init__(self, size: int, dense: bool) -> None:
        super().__init__()
        self.register_buffer("origin", torch.zeros(size))
        self.register_buffer("frame", torch.eye(size) if dense else torch.ones(size))
        self.loc, self.log_scale = nn.Parameter(torch.zeros(size)), nn.Parameter(torch.zeros(size))
        self.lower = nn.Parameter(torch.zeros(size, size)) if dense else None

    def calibrate(self, origin: Tensor, frame: Tensor, width: float) -> None:
        self.origin, self.frame = origin, frame
        nn.init.constant_(self.log_scale, math.log(width))

    def forward(self, count: int, random: torch.Generator) -> tuple[Tensor, Tensor]:
        """Points in antithetic pairs, and log q at each, whose gradient is the path derivative."""
        noise = torch.randn((count + 1) // 2, len(self.loc), generator=random)
        noise, scale = torch.cat([noise, -noise])[:count], self.log_scale.exp()
        mixing = None if self.lower is None else torch.eye(len(scale)) + self.lower.tril(-1) / len(scale)
        whitened = self.loc + scale * (noise if mixing is None else noise @ mixing.T)
        noise = (whitened - self.loc.detach()) / scale.detach()
        if mixing is None:
            points, diagonal = self.frame * whitened, self.frame
        else:
            noise = torch.linalg.solve_triangular(mixing.detach().T, noise, upper=True, left=False)
            points, diagonal = whitened @ self.frame.T, self.frame.diagonal()
        log_det = self.log_scale.detach() + diagonal.log()
        return self.origin + points, -(0.5 * (noise.square() + math.log(2 * math.pi)) + log_det).sum(1)
