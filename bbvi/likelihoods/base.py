"""What the built-in likelihoods are made of."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from torch.distributions import Distribution

# "log" is the link of a count; "log_scale" is the same link on a measurement, which has units.
Link = Literal["identity", "log", "log_scale", "logit", "softmax", "cumulative", "unknown"]
Function = TypeVar("Function", bound=Callable[..., Any])


def built_in(link: Link, columns: tuple[str, ...] = ()) -> Callable[[Function], Function]:
    """State a likelihood's link, which spares working it out, and the entries of ``batch`` that it reads."""

    def mark(function: Function) -> Function:
        function.__dict__.update(link=link, roles=columns)
        return function

    return mark


class Lean(Distribution):
    """One of torch's distributions with a cheaper, exact `log_prob`, written in terms of the predictor.

    torch broadcasts parameters to draws × rows first, and then takes their logs. Here they stay as small
    as they came, and torch's own distribution is built only for sampling and moments.
    """

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012

    def __init__(self, predictor: Tensor, *parameters: Tensor) -> None:
        self.predictor, self.parameters = predictor, parameters
        shape = predictor.shape
        for parameter in parameters:
            if parameter.dim():
                shape = torch.broadcast_shapes(shape, parameter.shape)
        super().__init__(shape, validate_args=False)

    def build(self) -> Distribution:
        raise NotImplementedError

    @cached_property
    def full(self) -> Distribution:
        return self.build()

    @property
    def support(self) -> Any:
        return self.full.support

    @property
    def mean(self) -> Tensor:
        return self.full.mean

    @property
    def variance(self) -> Tensor:
        return self.full.variance

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.full.sample(sample_shape)

    def cdf(self, value: Tensor) -> Tensor:
        return self.full.cdf(value)

    def icdf(self, value: Tensor) -> Tensor:
        return self.full.icdf(value)

    def expand(self, batch_shape: Any, _instance: Any = None) -> Lean:
        return type(self)(self.predictor.expand(batch_shape), *self.parameters)


def softplus(logits: Tensor) -> Tensor:
    """log(1 + eˣ), exact to rounding: torch's default switches to x too early for float64."""
    return torch.nn.functional.softplus(logits, threshold=37.0)
