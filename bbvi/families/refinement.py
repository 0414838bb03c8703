"""Families with free parameters, which start from a Gaussian frame and are measured in its units."""

from __future__ import annotations

import math
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor, nn

from bbvi.families.gaussian import Gaussian
from bbvi.settings import Settings

LONGER, SHORTER = 2.5, 0.3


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
        """∇ log q at those points, which the score function and the path derivative need."""
        raise NotImplementedError

    def anchor(self, travelling: bool) -> list[nn.Parameter]:
        """Move the frame to where q now is, leaving q as it is. Returns the parameters it may rescale."""
        return []


class Stride(nn.Module):
    """How far a mean moves for a unit of its parameter, so that steps of one size can both travel and settle.

    While q travels, each element's stride grows for as long as it keeps its direction, as in Rprop
    (Riedmiller and Braun 1993).
    """

    length: Tensor
    heading: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("length", torch.ones(size))
        self.register_buffer("heading", torch.zeros(size))

    def adapt(self, moved: Tensor, travelling: bool) -> None:
        factor = torch.where(moved * self.heading > 0, LONGER, SHORTER) if travelling else 0.0
        self.length, self.heading = (self.length * factor).clamp(min=1.0), moved.sign()


class Adjusted(Refinement):
    """Any Gaussian of the frame's own structure: the frame's map of stride·loc + diag(scale)(I + lower)ε.

    Correlations are measured in q's own sds, and so stay put while q narrows.
    """

    name = "adjusted"
    unit: Tensor

    def __init__(self, frame: Gaussian, settings: Settings) -> None:
        super().__init__(frame, settings)
        self.loc, self.log_scale = (nn.Parameter(torch.zeros_like(frame.loc)) for _ in range(2))
        self.stride = Stride(len(frame.loc))
        triangles = enumerate([frame.scale, *frame.blocks])
        self.lower = nn.ParameterDict({str(k): torch.zeros_like(t) for k, t in triangles if t.shape[-1] > 1})
        self.coupling = nn.Parameter(torch.zeros_like(frame.coupling)) if frame.coupling.numel() else None
        # Noisy steps shake all of a row's correlations at once, so each one takes a smaller unit.
        self.register_buffer("unit", torch.tensor(1 / math.sqrt(max(1, frame.structure.widest))))

    def gaussian(self) -> Gaussian:
        return self.frame.after(self._inner())

    def transport(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        if self.lower or self.coupling is not None:
            whitened = (inner := self._inner()).loc + inner.times(noise)
        else:
            whitened = torch.addcmul(self.stride.length * self.loc, self.log_scale.exp(), noise)
        return self.frame.loc + self.frame.times(whitened), self._frame_log_det + self.log_scale.sum()

    def score(self, noise: Tensor) -> Tensor:
        diagonal = not self.lower and self.coupling is None
        return self.frame.score(noise / self.log_scale.exp() if diagonal else -self._inner().score(noise))

    @torch.no_grad()
    def anchor(self, travelling: bool) -> list[nn.Parameter]:
        self.frame = self.gaussian()
        self.stride.adapt(self.loc, travelling)
        vars(self).pop("_frame_log_det", None)
        return [parameter.zero_() for parameter in self.parameters()]  # type: ignore[misc]

    @cached_property
    def _frame_log_det(self) -> Tensor:
        return self.frame.log_det()

    def _inner(self) -> Gaussian:
        sds = self.log_scale.exp()
        head, runs = self.frame.structure.split(sds)
        scale, *blocks = (self._triangle(str(k), part) for k, part in enumerate([head, *runs]))
        coupling = self.frame.coupling
        if self.coupling is not None:
            coupling = self.unit * sds[len(head) :, None] * self.coupling
        return Gaussian(self.stride.length * self.loc, scale, coupling, blocks)

    def _triangle(self, key: str, sds: Tensor) -> Tensor:
        mixing = torch.eye(sds.shape[-1])
        return sds[..., None] * (
            mixing + self.unit * self.lower[key].tril(-1) if key in self.lower else mixing
        )
