"""The `Latent`s that a likelihood is called with."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from bbvi.core.bijections import bijection
from bbvi.core.latent import Given, Latent, Values
from bbvi.torch_state import seeded


class Repeated:
    """Gives each global latent the leading axes ``repeat``, and a start where it names none.

    ``shapes`` holds the batch shape of each prior that is not a scalar when nothing is repeated.
    """

    def __init__(
        self, latent: Latent, repeat: Sequence[int], shapes: Mapping[str, Sequence[int]], starts: Values
    ) -> None:
        self.latent, self.repeat, self.shapes, self.starts = latent, repeat, shapes, starts
        self.local, self.local_factor, self.factor = latent.local, latent.local_factor, latent.factor

    def __call__(self, name: str, prior: Distribution, init: Any = None) -> Tensor:
        init = self.starts.get(name) if init is None else init
        if self.repeat:
            prior = prior.expand(torch.Size((*self.repeat, *self.shapes.get(name, ()))))
            if init is not None:
                init = torch.as_tensor(init).expand(prior.batch_shape + prior.event_shape)
        return self.latent(name, prior, init=init)


class Typical(Given):
    """Answers with the given values, else the start that is named, else a central value of the prior."""

    def __init__(self, values: Values | None = None, rows: int = 1) -> None:
        super().__init__(values or {}, rows)
        self.priors: dict[str, Distribution] = {}
        self.started: set[str] = set()  # the latents that name a start

    def __call__(self, name: str, prior: Distribution, init: Any = None) -> Tensor:
        self.priors[name] = prior
        if init is not None:
            self.started.add(name)
        if name not in self.values:
            start = (
                _central(prior) if init is None else torch.as_tensor(init, dtype=torch.get_default_dtype())
            )
            self.values[name] = start.expand(prior.batch_shape + prior.event_shape)
        return self.values[name]

    def local(self, name: str, prior: Distribution, init: Any = None) -> Tensor:
        return _central(prior.expand(torch.Size((self.rows,))))


def _central(prior: Distribution) -> Tensor:
    """What 0 maps to on a continuous support; a fixed draw on any other."""
    try:
        transform = bijection(prior)
    except NotImplementedError:
        with seeded(0):
            return prior.sample()
    return transform(torch.zeros(transform.inverse_shape(prior.batch_shape + prior.event_shape)))
