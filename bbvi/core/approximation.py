"""A fitted q, free of the training data: what a `Posterior` draws from and a checkpoint keeps."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from bbvi.core.generative import GenerativeModel
from bbvi.core.latent import Values
from bbvi.torch_state import generator

SUMMARY_DRAWS = 2000


class Approximation(ABC):
    """Draws are on the CPU and on the model's own scale; `Model.report` takes them to the data's units."""

    kind: ClassVar[str]  # its name in a checkpoint

    @abstractmethod
    def sample(self, count: int, seed: int) -> Values:
        """Equally weighted draws, on the first axis."""

    def weighted(self) -> tuple[Values, Tensor]:
        """The draws behind summaries, and their weights, which sum to one."""
        return self.sample(SUMMARY_DRAWS, 0), torch.full((SUMMARY_DRAWS,), 1 / SUMMARY_DRAWS)

    def mean(self, report: Callable[[Values], Values]) -> Values:
        """Posterior means, in the units that ``report`` takes draws to."""
        draws, weights = self.weighted()
        return {k: torch.tensordot(weights, v.to(weights.dtype), 1) for k, v in report(draws).items()}

    @abstractmethod
    def snapshot(self) -> dict[str, Any]:
        """Tensors and plain values only."""

    @classmethod
    @abstractmethod
    def restore(cls, snapshot: dict[str, Any], model: GenerativeModel) -> Approximation: ...


class Pool(Approximation):
    """Weighted draws. ``refill(count, seed)`` makes a larger pool while the data is still at hand."""

    kind = "pool"

    def __init__(
        self, draws: Values, weights: Tensor, refill: Callable[[int, int], Pool] | None = None
    ) -> None:
        self.draws = {name: value.detach().cpu() for name, value in draws.items()}
        self.weights, self.refill = weights.cpu(), refill

    def sample(self, count: int, seed: int) -> Values:
        if self.refill and count > len(self.weights):
            return self.refill(count, seed).sample(count, seed)
        # Systematic resampling repeats a draw only as often as its weight demands.
        random = generator(seed)
        order = torch.randperm(len(self.weights), generator=random)
        points = (torch.arange(count) + torch.rand((), generator=random, dtype=torch.float64)) / count
        picks = torch.searchsorted(self.weights[order].double().cumsum(0), points).clamp(max=len(order) - 1)
        picks = order[picks][torch.randperm(count, generator=random)]
        return {name: value[picks] for name, value in self.draws.items()}

    def weighted(self) -> tuple[Values, Tensor]:
        return self.draws, self.weights

    def snapshot(self) -> dict[str, Any]:
        return {"draws": self.draws, "weights": self.weights}

    @classmethod
    def restore(cls, snapshot: dict[str, Any], model: GenerativeModel) -> Pool:
        return cls(snapshot["draws"], snapshot["weights"])

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "refill": None}
