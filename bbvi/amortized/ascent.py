"""An optimiser's step that survives a wild gradient, without asking the device anything."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bbvi import distributed

BETAS = (0.9, 0.99)
CLIP, MEMORY = 2.0, 0.05  # a gradient is cut to CLIP times the running mean of its norm


class Ascent:
    """Fused Adam, with a peak step size for each group; or the user's optimiser, with its own."""

    def __init__(self, groups: Sequence[tuple[list[Tensor], float]], make: Callable[..., Any] | None) -> None:
        self.parameters = [parameter for parameters, _ in groups for parameter in parameters]
        self.fused = make is None and self.parameters[0].device.type in ("cpu", "cuda")
        own = [{"params": parameters, "lr": rate} for parameters, rate in groups if parameters]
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
