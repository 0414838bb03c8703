"""A normalising flow between the noise and a Gaussian."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from bbvi.families.gaussian import Gaussian
from bbvi.families.refinement import Adjusted, Refinement
from bbvi.settings import Settings

HIDDEN = 32
BINS = 8


class Layers(nn.ModuleList):
    """A spline on each coordinate for skew and tails, then two inverse autoregressive layers.

    Those are from Kingma et al. (2016). It starts as the identity.
    """

    def __init__(self, size: int, context: int = 0) -> None:
        # Importing zuko turns torch's argument checks off; the enclosing `scope` puts them back.
        from zuko.flows import ElementWiseTransform, MaskedAutoregressiveTransform
        from zuko.transforms import MonotonicRQSTransform

        network: dict[str, Any] = {"hidden_features": [max(HIDDEN, 2 * size)], "activation": nn.ELU}
        knots = [(BINS,), (BINS,), (BINS - 1,)]
        spline = ElementWiseTransform(size, context, MonotonicRQSTransform, knots, **network)
        orders = torch.arange(size), torch.arange(size).flip(0)
        super().__init__(
            [spline, *(MaskedAutoregressiveTransform(size, context, order=o, **network) for o in orders)]
        )
        for layer in self:
            for parameter in getattr(layer, "hyper", [layer])[-1].parameters():
                nn.init.zeros_(parameter)

    def transport(self, noise: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        total = torch.zeros(())
        for layer in self:
            noise, log_det = layer(context).call_and_ladj(noise)
            total = total + log_det
        return noise, total


class Flow(Refinement):
    """`Layers`, then a Gaussian's map. It starts as good as the frame."""

    name, step_size, overfits = "flow", 0.005, True

    def __init__(self, frame: Gaussian, settings: Settings) -> None:
        super().__init__(frame, settings)
        self.layers, self.outer = Layers(len(frame.loc)), Adjusted(frame, settings)

    def transport(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        bent, inner = self.layers.transport(noise)
        points, outer = self.outer.transport(bent)
        return points, inner + outer

    def anchor(self, travelling: bool) -> list[nn.Parameter]:
        reset = self.outer.anchor(travelling)
        self.frame = self.outer.frame
        return [*reset, *self.layers.parameters()]
