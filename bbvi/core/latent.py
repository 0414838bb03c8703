"""The handle through which a model declares its latents."""

from __future__ import annotations

from typing import Any, Protocol

from torch import Tensor
from torch.distributions import Distribution

from bbvi.core.densities import sample

Values = dict[str, Tensor]


class Latent(Protocol):
    def __call__(self, name: str, prior: Distribution, init: Any = None) -> Tensor:
        """A global latent, shared by all rows."""

    def local(self, name: str, prior: Distribution, init: Any = None) -> Tensor:
        """A latent for each row, of shape (rows, *event_shape)."""

    def factor(self, name: str, value: Tensor) -> None:
        """Add one log weight, never rescaled."""

    def local_factor(self, name: str, values: Tensor) -> None:
        """Add one log weight for each row."""


class Given:
    """A `Latent` that answers with known values, and draws the others from their priors.

    ``model(Given(draw), batch)`` is the distribution of the observations under one draw.
    """

    def __init__(self, values: Values, rows: int = 1) -> None:
        self.values, self.rows = dict(values), rows

    def __call__(self, name: str, prior: Distribution, init: Any = None) -> Tensor:
        if name not in self.values:
            self.values[name] = sample(prior)
        return self.values[name]

    def local(self, name: str, prior: Distribution, init: Any = None) -> Tensor:
        return self.values[name] if name in self.values else self(name, prior.expand((self.rows,)))

    def factor(self, name: str, value: Tensor) -> None:
        pass

    def local_factor(self, name: str, values: Tensor) -> None:
        pass
