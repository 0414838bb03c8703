"""An optimiser's step that survives a wild gradient, without asking the device anything."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from bbvi import distributed

BETAS = (0.9, 0.99)
FASTEST, REACH, OUTPUT_REACH = 0.024, 2.0, 8.0
CLIP, MEMORY = 2.0, 0.05  # a gradient is cut to CLIP times the running mean of its norm


def peak_rates(model: nn.Module, encoder: nn.Module) -> dict[Tensor, float]:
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
    for parameters in own + layers(encoder):
        inputs = max(parameter[0].numel() if parameter.dim() > 1 else 1 for parameter in parameters)
        reach = OUTPUT_REACH if own and parameters is own[-1] else REACH
        rates |= dict.fromkeys(parameters, min(FASTEST, reach / inputs))
    return rates


class Ascent:
    """Fused Adam, with a peak step size for each parameter; or the user's optimiser, with its own."""

    def __init__(self, rates: dict[Tensor, float], make: Callable[..., Any] | None) -> None:
        self.parameters = list(rates)
        self.fused = make is None and self.parameters[0].device.type in ("cpu", "cuda")
        own = [
            {"params": [p for p in rates if rates[p] == rate], "lr": rate}
            for rate in sorted({*rates.values()})
        ]
        self.optimizer = (
            make(self.parameters) if make else torch.optim.Adam(own, betas=BETAS, fused=self.fused)
        )
        self.peaks = [group["lr"] for group in self.optimizer.param_groups]
        self.typical, self.skipped = torch.full((), torch.inf), torch.zeros(())

    def step(self, loss: Tensor, rate: float, figures: list[Tensor]) -> list[Tensor]:
        """Descend on the sum of all processes' losses. ``figures`` are summed in the same message."""
        for parameter in self.parameters:
            parameter.grad = None
        loss.backward()
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters]
        totals = distributed.total(*gradients, *figures)
        gradients, figures = totals[: len(gradients)], totals[len(gradients) :]
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient
        for group, peak in zip(self.optimizer.param_groups, self.peaks, strict=True):
            group["lr"] = peak * rate
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        finite, excess = norm < torch.inf, (norm / (CLIP * self.typical)).nan_to_num(1.0).clamp(min=1.0)
        allowed = (norm / excess).clamp(min=1e-12)
        typical = torch.where(self.typical < torch.inf, self.typical.lerp(allowed, MEMORY), allowed)
        self.typical = torch.where(finite, typical, self.typical)
        self.skipped += ~finite
        if self.fused:  # the hooks by which mixed precision unscales a gradient and skips a step
            vars(self.optimizer).update(grad_scale=excess.float(), found_inf=(~finite).float())
        else:
            for gradient in gradients:
                gradient.copy_(torch.where(finite, gradient / excess, 0.0))
        self.optimizer.step()
        return figures

    def snapshot(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state_dict(), "typical": self.typical, "skipped": self.skipped}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(copy.deepcopy(snapshot["optimizer"]))
        self.typical.copy_(snapshot["typical"])
        self.skipped.copy_(snapshot["skipped"])
