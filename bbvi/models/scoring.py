"""A model's log density at values on the latents' own scales, term by term."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, MultivariateNormal, Normal

from bbvi.core.bijections import bijection, elementary
from bbvi.core.latent import Given, Values
from bbvi.core.observations import observe
from bbvi.data.dataset import Batch
from bbvi.networks.modes import evaluating
from bbvi.torch_state import generator, seeded

UNLIKE_DRAWS = 64  # among which to find two that differ in every latent


class Scoring(Given):
    """Keeps each prior, the sum of the factors, and each row's log likelihood.

    A latent with no value gets one at random, about ``spread`` from zero on the unconstrained scale.
    """

    def __init__(self, values: Values, rows: int, spread: float = 0.1) -> None:
        super().__init__(values, rows)
        self.spread = spread
        self.priors: dict[str, Distribution] = {}
        self.locals: list[str] = []
        self.factors, self.likelihood = torch.zeros(()), torch.zeros(rows)

    def __call__(self, name: str, prior: Distribution, init: Any = None) -> Tensor:
        self.priors[name] = prior
        if name not in self.values:
            self.values[name] = self._scattered(prior)
        return self.values[name]

    def local(self, name: str, prior: Distribution, init: Any = None) -> Tensor:
        self.locals.append(name)
        return self(name, prior if prior.batch_shape else prior.expand((self.rows,)))

    def factor(self, name: str, value: Tensor) -> None:
        self.factors = self.factors + torch.as_tensor(value).sum()

    def local_factor(self, name: str, values: Tensor) -> None:
        self.likelihood = self.likelihood + torch.as_tensor(values).reshape(self.rows, -1).sum(1)

    def run(self, model: Callable[..., Any], batch: Batch, observed: str | None) -> Any:
        """What the model returns. A distribution over all rows jointly counts as a factor."""
        output = model(self, batch)
        if output is not None:
            term = observe(output, batch, observed)
            (self.local_factor if term.dim() else self.factor)("observed", term)
        return output

    def _scattered(self, prior: Distribution) -> Tensor:
        try:
            transform = bijection(prior)
        except NotImplementedError:  # a discrete latent
            return prior.sample()
        shape = transform.inverse_shape(prior.batch_shape + prior.event_shape)
        return transform(self.spread * torch.randn(shape, generator=generator(len(self.values))))


def unlike_draws(draws: Values) -> tuple[Values, Values]:
    """The first draw, and for each latent the value that differs from it in the most elements."""
    furthest = {k: v[(v != v[0]).reshape(len(v), -1).sum(1).argmax()] for k, v in draws.items()}
    return {name: value[0] for name, value in draws.items()}, furthest


def by_row(joint: Any, values: Tensor | None) -> Any:
    """A distribution over all rows as that of each row given the others' ``values``; None if it has none."""
    joint = elementary(joint)
    if getattr(joint, "batch_shape", ()):
        return joint
    if values is not None and isinstance(joint, MultivariateNormal):
        precision = torch.cholesky_inverse(joint.scale_tril)
        own = precision.diagonal()
        return Normal(values - precision @ (values - joint.loc) / own, own.rsqrt())
    return (
        joint.each_given_others(values)
        if values is not None and hasattr(joint, "each_given_others")
        else None
    )


@contextmanager
def inspecting(network: nn.Module) -> Iterator[None]:
    """Without dropout, warnings or gradients; running statistics and random streams stay as they are."""
    with torch.no_grad(), seeded(0), evaluating(network), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def agree(first: Tensor, second: Tensor, dtype: torch.dtype) -> bool:
    """Equal, but for the rounding that another order of sums, or another machine, brings."""
    tolerance = torch.finfo(dtype).eps ** 0.4
    first, second = first.cpu().double(), second.cpu().double()
    return first.shape == second.shape and first.allclose(second, tolerance, tolerance, equal_nan=True)
