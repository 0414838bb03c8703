"""A normalising flow between the noise and a fitted Gaussian."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from bbvi.families.gaussian import Gaussian
from bbvi.families.refinement import Refinement
from bbvi.settings import Settings

HIDDEN = 32
BINS = 8


class Flow(Refinement):
    """A spline on each coordinate for skew and tails, then two inverse autoregressive layers.

    Those are from Kingma et al. (2016). It starts as the identity, so it starts as good as the frame.
    """

    name, step_size, overfits = "flow", 0.005, True

    def __init__(self, frame: Gaussian, settings: Settings) -> None:
        super().__init__(frame, settings)
        # Importing zuko turns torch's argument checks off; the enclosing `scope` puts them back.
        from zuko.flows import ElementWiseTransform, MaskedAutoregressiveTransform
        from zuko.transforms import MonotonicRQSTransform

        size = len(frame.loc)
        spline = ElementWiseTransform(size, 0, MonotonicRQSTransform, [(BINS,), (BINS,), (BINS - 1,)])
        layers = [
            MaskedAutoregressiveTransform(
                size, order=order, hidden_features=[max(HIDDEN, 2 * size)], activation=nn.ELU
            )
            for order in (torch.arange(size), torch.arange(size).flip(0))
        ]
        self.layers = nn.ModuleList([spline, *layers])
        ends: list[Any] = [spline, *(getattr(layer, "hyper", [layer])[-1] for layer in layers)]
        for end in ends:
            for parameter in end.parameters():
                nn.init.zeros_(parameter)

    def transport(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        total = torch.zeros(())
        for layer in self.layers:
            noise, log_det = layer().call_and_ladj(noise)
            total = total + log_det
        points, log_det = self.frame.transport(noise)
        return points, total + log_det
