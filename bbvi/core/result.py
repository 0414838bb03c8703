"""The end of a fit."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from bbvi.core.approximation import Approximation

FIGURES = ("elbo", "elbo_se", "log_evidence", "khat", "converged", "reliable")

# A run of the draws: how many, from how many chains (0 if they are independent), and whether it is free of
# the faults that spoil every parameter. There is one for each mode.
Part = tuple[int, int, bool]


@dataclass
class Result:
    """A figure that does not apply is None."""

    approximation: Approximation
    elbo: float
    converged: bool
    elbo_se: float | None = None
    log_evidence: float | None = None
    khat: float | None = None
    reliable: bool | None = None
    advice: list[str] = field(default_factory=list)  # plain sentences: what is wrong, what to try next
    metrics: dict[str, Any] = field(default_factory=dict)  # what auto chose, batch_size, other figures
    parts: list[Part] | None = field(default_factory=list)  # empty for q's own draws; None if not recorded
