"""The terms of log p(x, z) at given values of the latents, for checks that need no bijections or batching."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from bbvi.core.densities import log_prob
from bbvi.core.latent import Given, Values
from bbvi.core.observations import observe
from bbvi.data.dataset import Batch


@dataclass
class Scored(Given):
    """The `Latent` of one such run. It keeps each prior and factor as the model gave it."""

    values: Values
    rows: int
    priors: dict[str, Distribution] = field(default_factory=dict)
    factors: list[tuple[str, Tensor]] = field(default_factory=list)
    output: Any = None

    def __call__(self, name: str, prior: Distribution, *args: Any, **options: Any) -> Tensor:
        self.priors[name] = prior
        return super().__call__(name, prior)

    def local(self, name: str, prior: Distribution, *args: Any, **options: Any) -> Tensor:
        self.priors[name] = prior
        return super().local(name, prior)

    def factor(self, name: str, value: Tensor) -> None:
        self.factors.append((name, torch.as_tensor(value)))

    def local_factor(self, name: str, values: Tensor) -> None:
        self.factor(name, values)

    def log_density(self, batch: Batch, observed: str | None, without: Any = ()) -> Tensor:
        """log p(x, z), less the priors of the latents in ``without``."""
        terms = [log_prob(prior, self.values[k]) for k, prior in self.priors.items() if k not in without]
        terms += [value for _, value in self.factors]
        if self.output is not None:
            terms.append(observe(self.output, batch, observed, enforce=True))
        return sum((term.sum() for term in terms), torch.zeros(()))


def scored(model: Any, batch: Batch, values: Values) -> Scored:
    """Run the model once. Latents with no value are drawn from their priors."""
    run = Scored(dict(values), batch.size)
    run.output = model(run, batch)
    return run


def log_density_at(
    model: Any, batch: Batch, values: Values, name: str, value: Tensor, *, prior: bool
) -> Tensor:
    """log p(x, z) as a function of one latent's ``value``, with or without its own ``prior``."""
    run = scored(model, batch, values | {name: value})
    return run.log_density(batch, model.observed, without=() if prior else [name])
