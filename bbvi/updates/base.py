"""What the updates share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from bbvi.data.dataset import Batch
from bbvi.families.family import Family
from bbvi.objectives.estimator import Estimate

Curves = dict[str, float | Tensor]


class Update(ABC):
    """Moves q a step at a time. A step depends on q and the snapshot alone, so a resumed run repeats itself.

    With several processes each one takes every step, and sums over its shard with `distributed.total`.
    """

    converged = False
    rate = 1.0  # the share of a full step that it takes

    @property
    def finished(self) -> bool:
        """Whether it has no step left to take, converged or not."""
        return self.converged

    @abstractmethod
    def step(self, batch: Batch | None = None) -> Any:
        """``batch`` is from the user's DataLoader."""

    @abstractmethod
    def snapshot(self) -> dict[str, Any]:
        """All but q, as tensors and plain values."""

    @abstractmethod
    def restore(self, snapshot: dict[str, Any]) -> None: ...


class FamilyUpdate(Update):
    """One that moves a `Family` by an `Estimator`'s gradients."""

    family: Family  # the best so far
    bounds: list[float]  # the ELBO as it went
    stationary = False  # converged because no gain is in sight, not because its steps stopped working

    @abstractmethod
    def step(self, batch: Batch | None = None) -> Estimate:
        """Improve ``family``, and return its latest estimate."""
