"""What a conditionally conjugate model says about itself."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from torch import Tensor

from bbvi.conjugate.factors import Factor
from bbvi.conjugate.features import Features
from bbvi.data.dataset import Batch

LOG_2 = math.log(2)
FEWEST_BITS = -500.0  # a lower log probability could become a denormal number, which is slow


class Locals(Protocol):
    """A kind of local latent, whose best factors follow from the coefficients and the rows' features."""

    def solve(self, coefficients: Tensor, features: Any) -> tuple[Tensor, Tensor]:
        """The rows' part of the ELBO at those factors, and its gradient in the coefficients."""

    def memberships(self, coefficients: Tensor, features: Any) -> Tensor:
        """Each row's expected share in each component, (K, rows)."""

    def held_out(self, coefficients: Tensor, features: Any) -> tuple[Tensor, Tensor]:
        """The log probability of new observations, and their number."""


class Labels:
    """One categorical latent for each row, which picks a row of the coefficients."""

    def probabilities(self, coefficients: Tensor, features: Features) -> tuple[Tensor, Tensor]:
        """q(label), of shape (K, rows), and each row's log normaliser."""
        bits = features.scores(coefficients / LOG_2)  # torch's exp2 is three times as fast as its exp
        top = bits.amax(0)
        total = bits.sub_(top).clamp_(min=FEWEST_BITS).exp2_().sum(0)
        return bits.div_(total), total.log_().add_(top, alpha=LOG_2)

    def solve(self, coefficients: Tensor, features: Features) -> tuple[Tensor, Tensor]:
        probabilities, bounds = self.probabilities(coefficients, features)
        return bounds.sum(), features.totals(probabilities)

    def memberships(self, coefficients: Tensor, features: Features) -> Tensor:
        return self.probabilities(coefficients, features)[0]

    def held_out(self, coefficients: Tensor, features: Features) -> tuple[Tensor, Tensor]:
        densities = self.probabilities(coefficients, features)[1]
        return densities.sum(), densities.new_tensor(len(densities))


@dataclass(frozen=True)
class Conjugate:
    """The expected log joint of a row and its label k: E[log p(k, x | β)] = coefficients[k] · features(x).

    ``priors`` maps the name of each global latent, or the pair of names of a joint factor, to its prior.
    ``coefficients`` gets each factor's expected statistics in that order, is linear in each, and returns
    (K, features); a model without labels has K = 1. ``features`` maps a batch to (features, rows).
    """

    priors: dict[Any, Factor]
    coefficients: Callable[..., Tensor]
    features: Callable[[Batch], Any]
    local: Locals = field(default_factory=Labels)
    exchangeable: bool = True  # whether relabelling the components leaves the prior unchanged
    black_box: Literal["if_small", "on_request", "never"] = "if_small"  # when to use it instead
    tolerance: float = 0.0  # nats a row: stop once the next update would gain less
    slack: float = 1e-6  # nats a row: sweeps that keep gaining less are not worth their time
    central: Callable[..., Any] | None = None  # factors -> the values whose report is the exact mean
    width: int | None = None  # numbers held for each row of the features, if not one for each feature
    chunk_rows: int | None = None  # how many rows to take at once, if the width does not tell
    outlying: Callable[[Batch], Tensor] | None = None  # marks rows that the start's samples must not miss
    warming: Callable[[Batch], Any] | None = None  # features for the start, if others are better there
