"""A normalising flow between the noise and a fitted Gaussian."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from bbvi.families.gaussian import Gaussian
from bbvi.families.refinement import Refinement

HIDDEN = 32
BINS = 8


class Flow(Refinement):
    """A spline on each coordinate for skew and tails, then two inverse autoregressive layers (Kingma et al. 2016).

    It starts as the identity, so it starts as good as the frame.
    """

    def __init__(self, frame: Gaussian) -> None:
        super().__init__(frame)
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
        for layer in self.layers:
            for parameter in (layer.hyper[-1] if hasattr(layer, "hyper") else layer).parameters():
                nn.init.zeros_(parameter)

    def transport(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        total = torch.zeros(())
        for layer in self.layers:
            noise, log_det = layer().call_and_ladj(noise)
            total = total + log_det
        points, log_det = self.frame.transport(noise)
        return points, total + log_det
