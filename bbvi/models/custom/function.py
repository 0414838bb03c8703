"""A user's callable as a density."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Bernoulli, Categorical

from bbvi.core.cells import SideBySide
from bbvi.core.latent import Latent, Values
from bbvi.core.model import Model
from bbvi.core.supports import elementary
from bbvi.data.dataset import Batch
from bbvi.errors import InputError
from bbvi.models.custom.naming import Named, checked_coords
from bbvi.models.custom.transfer import Transfer
from bbvi.models.scoring import by_row
from bbvi.networks.products import as_dense

MISMATCH = 1e4  # nats that a label costs if it is not the observed one


class Function(Model):
    name = "custom"

    def __init__(self, model: Callable[..., Any], observed: Any = None, coords: Any = None) -> None:
        super().__init__(model=model)
        self.function = model.to(self.dtype) if isinstance(model, nn.Module) else model
        self.several = list(map(str, observed)) if isinstance(observed, list | tuple) else []
        if len(set(self.several)) < len(self.several):
            raise InputError(f"observed={self.several} names a column twice.")
        self.observed = f"({', '.join(self.several)})" if self.several else observed or None
        self.shapes: dict[str, list[int]] = {}  # of a row of each observed column
        self.labels = {} if coords is None else checked_coords(coords)
        self.quickened: list[nn.Module] = []

    @property
    def targets(self) -> list[str]:
        return self.several if self.several and self.observed else super().targets

    def forward(self, latent: Latent, batch: Batch) -> Any:
        named = latent if isinstance(latent, Named) else Named(latent)
        with as_dense(self.quickened):
            output = self.function(named, batch)
        return self._side_by_side(output, named, batch.size) if self.several else output

    def _side_by_side(self, output: Any, named: Named, rows: int) -> SideBySide:
        """A discrete local named after an observed column takes the value of each cell that is there."""
        parts = {} if output is None else output
        if not isinstance(parts, dict) or parts.keys() - set(self.several):
            found = list(parts) if isinstance(parts, dict) else type(parts).__name__
            raise InputError(
                f"The model must return a dict with a distribution for each of {self.several}, not {found}."
            )
        parts = {name: parts[name] if name in parts else _pinned(name, named) for name in self.several}
        for name, part in parts.items():
            if not hasattr(part, "log_prob"):
                raise InputError(f"The model gives {name!r} a {type(part).__name__}, not a distribution.")
        return SideBySide(
            parts, self.shapes or {k: (v.batch_shape + v.event_shape)[1:] for k, v in parts.items()}, rows
        )

    def starts(self, data: Batch, generator: torch.Generator) -> Iterator[Values]:
        return iter(self.function.starts(data, generator) if hasattr(self.function, "starts") else ())

    def conjugate(self) -> Any:
        return self.function.conjugate() if hasattr(self.function, "conjugate") else None

    @property
    def transfer(self) -> Transfer:
        return Transfer(**self.learned.get("transfer", {}))

    def response(self, latent: Latent, batch: Batch) -> Any:
        output = self(latent, batch)
        return _AllRows(output, batch.get(self.observed or "")) if self.transfer.joint else output


def _pinned(name: str, named: Named) -> Categorical:
    """All but certain of the local's value; an infinite cost would leave the sums no gradient."""
    prior = elementary(named.local_priors[name]) if name in named.local_priors else None
    if not isinstance(prior, Categorical | Bernoulli):
        raise InputError(
            f"The model returns no distribution for the observed column {name!r}, and has no Categorical or "
            "Bernoulli local of that name."
        )
    classes = torch.arange(prior.param_shape[-1] if isinstance(prior, Categorical) else 2)
    return Categorical(logits=-MISMATCH * (named.values[name][..., None] != classes))


class _AllRows:
    """A distribution over all the rows. It is sampled whole, and a row's mean is that given the others."""

    def __init__(self, joint: Any, values: Tensor | None) -> None:
        self.joint, self.values = joint, values

    def sample(self) -> Tensor:
        return self.joint.sample()

    @property
    def mean(self) -> Tensor:
        return by_row(self.joint, self.values).mean
