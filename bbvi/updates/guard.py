"""Step sizes for Adam, and gradients that an optimiser survives."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

BETAS = (0.9, 0.99)
REACH, OUTPUT_REACH = 2.0, 8.0
CLIP, MEMORY = 2.0, 0.05  # a gradient is cut to CLIP times the running mean of its norm


def peak_rates(model: nn.Module, guide: nn.Module, fastest: float) -> dict[Tensor, float]:
    """Each parameter's greatest step size.

    Adam moves all weights about equally, which moves a unit by its number of inputs times as much, so a wide
    layer takes smaller steps. The model's last layer solves a convex problem, and can take larger ones.
    """

    def layers(network: nn.Module) -> list[list[nn.Parameter]]:
        found = (
            [p for p in layer.parameters(recurse=False) if p.requires_grad] for layer in network.modules()
        )
        return [parameters for parameters in found if parameters]

    own, rates = layers(model), dict[Tensor, float]()
    for parameters in own + layers(guide):
        inputs = max(1, *(math.prod(parameter.shape[1:]) for parameter in parameters))
        reach = OUTPUT_REACH if own and parameters is own[-1] else REACH
        rates |= dict.fromkeys(parameters, min(fastest, reach / inputs))
    return rates


def adam(rates: dict[Tensor, float], *, fused: bool) -> torch.optim.Adam:
    groups = [
        {"params": [p for p in rates if rates[p] == rate], "lr": rate} for rate in sorted({*rates.values()})
    ]
    return torch.optim.Adam(
        groups, betas=BETAS, fused=fused and next(iter(rates)).device.type in ("cpu", "cuda")
    )


class Guard:
    """Cuts a wild gradient, and skips one that is not finite, without asking the device anything."""

    def __init__(self) -> None:
        self.typical, self.skipped = torch.full((), torch.inf), torch.zeros(())

    def __call__(self, gradients: list[Tensor], optimizer: torch.optim.Optimizer) -> Tensor:
        """Returns the gradient's length before that."""
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        finite, excess = norm < torch.inf, (norm / (CLIP * self.typical)).nan_to_num(1.0).clamp(min=1.0)
        allowed = (norm / excess).clamp(min=1e-12)
        typical = torch.where(
            self.typical < torch.inf, self.typical.lerp(allowed.to(self.typical), MEMORY), allowed
        )
        self.typical = torch.where(finite, typical, self.typical)
        self.skipped += ~finite
        if optimizer.defaults.get("fused"):  # the hooks by which mixed precision unscales, and skips a step
            vars(optimizer).update(grad_scale=excess.float(), found_inf=(~finite).float())
        else:
            for gradient in gradients:
                gradient.copy_(torch.where(finite, gradient / excess, 0.0))
        return norm

    def snapshot(self) -> dict[str, Any]:
        return {"typical": self.typical, "skipped": self.skipped}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.typical.copy_(snapshot["typical"])
        self.skipped.copy_(snapshot["skipped"])
