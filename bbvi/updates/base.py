"""What the black-box updates share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from bbvi.data.dataset import Batch
from bbvi.estimators import Estimate
from bbvi.families.family import Family


class Update(ABC):
    family: Family  # the best so far
    bounds: list[float]  # the ELBO as it went
    converged = False
    stationary = False  # converged because no gain is in sight, not because its steps stopped working

    @abstractmethod
    def step(self, batch: Batch | None = None) -> Estimate:
        """Improve ``family``, and return its latest estimate."""

    @abstractmethod
    def snapshot(self) -> dict[str, Any]:
        """All but the family."""

    @abstractmethod
    def restore(self, snapshot: dict[str, Any]) -> None: ...


def is_finite(estimate: Estimate) -> bool:
    return bool((estimate.log_ratios.sum() + estimate.point_gradient.sum()).isfinite())
