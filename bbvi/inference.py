"""What every kind of inference offers to the LightningModule, and what it hands back."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor

from bbvi.core.approximation import Approximation
from bbvi.core.model import Model
from bbvi.data.dataset import Batch, Dataset
from bbvi.errors import InputError
from bbvi.settings import Settings

FIGURES = ("elbo", "elbo_se", "log_evidence", "khat", "converged", "reliable")  # of a Result
Curves = dict[str, float | Tensor]


@dataclass
class Result:
    """The end of a fit. A figure that does not apply is None."""

    approximation: Approximation
    elbo: float
    converged: bool
    elbo_se: float | None = None
    log_evidence: float | None = None
    khat: float | None = None
    reliable: bool | None = None
    advice: list[str] = field(default_factory=list)  # plain sentences: what is wrong, what to try next
    metrics: dict[str, Any] = field(default_factory=dict)  # what auto chose, batch_size, other figures


class Inference(ABC):
    """Holds q and improves it a step at a time. Every method runs inside `torch_state.scope`.

    A step depends on the snapshot and its index alone, so that a resumed run repeats itself. With several
    processes each one takes every step, and sums over its shard's rows with `distributed.total`.
    """

    accepts: ClassVar[frozenset[str]]  # the settings that it heeds, beyond those that all do

    def __init__(self, model: Model, data: Dataset, settings: Settings) -> None:
        for name in settings.given().keys() - self.accepts - {"seed", "inference", "max_steps"}:
            remedy = ", or use family=encoder" * (
                name in ("objective", "kl_weight", "kl_warmup", "free_bits")
            )
            raise InputError(f"The setting {name} has no effect on {self.title()}; leave it out{remedy}.")
        self.model, self.data, self.settings = model, data, settings
        self.finished = False  # no step is left to take

    @abstractmethod
    def title(self) -> str:
        """Its name in a sentence."""

    @abstractmethod
    def begin(self) -> None:
        """Give q its starting values; a resumed run calls `restore` instead."""

    @abstractmethod
    def step(self, index: int, batch: Batch | None = None) -> Curves:
        """One update, and the curves to log, if any are due. ``batch`` is from the user's DataLoader."""

    @abstractmethod
    def conclude(self) -> Result:
        """Diagnose q as it stands, finished or stopped by a cap."""

    @abstractmethod
    def snapshot(self) -> dict[str, Any]:
        """Tensors and plain values only; the model's parameters are saved apart."""

    @abstractmethod
    def restore(self, snapshot: dict[str, Any]) -> None: ...
