"""Exponential families, q(z) = exp(⟨λ, t(z)⟩ − A(λ)), in natural and mean parameters.

Densities are taken with respect to the logarithm of whatever is positive. Natural parameters are then
plain pseudo-counts, and every proper factor has a mode.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, distributions

LOG_2PI = math.log(2 * math.pi)
Tensors = tuple[Tensor, ...]


class Factor(ABC):
    """A batch of independent members of one family. Its statistics t(z) line up with `natural`."""

    @property
    @abstractmethod
    def natural(self) -> Tensors:
        """λ."""

    @classmethod
    @abstractmethod
    def from_natural(cls, *natural: Tensor) -> Self: ...

    @abstractmethod
    def expected(self) -> Any:
        """The mean parameters E[t(z)], which equal ∇A(λ)."""

    @abstractmethod
    def log_normalizer(self) -> Tensor:
        """A(λ), summed over the batch. It is not finite where λ is no distribution."""

    @abstractmethod
    def statistics(self, *values: Tensor) -> Any:
        """t(z), for values with any leading axes."""

    @abstractmethod
    def mode(self) -> Tensors: ...

    @abstractmethod
    def sample(self, count: int) -> Tensors: ...


def as_floats(*values: Any) -> list[Tensor]:
    return [torch.as_tensor(value, dtype=torch.get_default_dtype()) for value in values]


def log_gamma(concentration: Tensor) -> Tensor:
    """log Γ, but infinite for an argument that is not positive."""
    return concentration.clamp(min=0).lgamma()


class Normal(Factor):
    class Statistics(NamedTuple):
        value: Tensor
        square: Tensor

    def __init__(self, loc: Any, scale: Any) -> None:
        self.loc, self.scale = torch.broadcast_tensors(*as_floats(loc, scale))

    @property
    def natural(self) -> Tensors:
        return self.loc / self.scale**2, -0.5 / self.scale**2

    @classmethod
    def from_natural(cls, *natural: Tensor) -> Self:
        variance = -0.5 / natural[1]
        return cls(natural[0] * variance, variance.sqrt())

    def expected(self) -> Statistics:
        return self.Statistics(self.loc, self.loc**2 + self.scale**2)

    def log_normalizer(self) -> Tensor:
        return (0.5 * (self.loc / self.scale) ** 2 + self.scale.log() + LOG_2PI / 2).sum()

    def statistics(self, *values: Tensor) -> Statistics:
        return self.Statistics(values[0], values[0] ** 2)

    def mode(self) -> Tensors:
        return (self.loc,)

    def sample(self, count: int) -> Tensors:
        return (distributions.Normal(self.loc, self.scale).sample((count,)),)


class Gamma(Factor):
    class Statistics(NamedTuple):
        log: Tensor
        value: Tensor

    def __init__(self, concentration: Any, rate: Any) -> None:
        self.concentration, self.rate = torch.broadcast_tensors(*as_floats(concentration, rate))

    @property
    def natural(self) -> Tensors:
        return self.concentration, -self.rate

    @classmethod
    def from_natural(cls, *natural: Tensor) -> Self:
        return cls(natural[0], -natural[1])

    def expected(self) -> Statistics:
        return self.Statistics(self.concentration.digamma() - self.rate.log(), self.concentration / self.rate)

    def log_normalizer(self) -> Tensor:
        return (log_gamma(self.concentration) - self.concentration * self.rate.log()).sum()

    def statistics(self, *values: Tensor) -> Statistics:
        return self.Statistics(values[0].log(), values[0])

    def mode(self) -> Tensors:
        return (self.concentration / self.rate,)

    def sample(self, count: int) -> Tensors:
        return (distributions.Gamma(self.concentration, self.rate).sample((count,)),)


class Dirichlet(Factor):
    class Statistics(NamedTuple):
        log: Tensor

    def __init__(self, concentration: Any) -> None:
        (self.concentration,) = as_floats(concentration)

    @property
    def natural(self) -> Tensors:
        return (self.concentration,)

    @classmethod
    def from_natural(cls, *natural: Tensor) -> Self:
        return cls(*natural)

    def expected(self) -> Statistics:
        return self.Statistics(self.concentration.digamma() - self.concentration.sum(-1, True).digamma())

    def log_normalizer(self) -> Tensor:
        return log_gamma(self.concentration).sum() - self.concentration.sum(-1).lgamma().sum()

    def statistics(self, *values: Tensor) -> Statistics:
        return self.Statistics(values[0].log())

    def mode(self) -> Tensors:
        return (self.concentration / self.concentration.sum(-1, True),)

    def sample(self, count: int) -> Tensors:
        return (distributions.Dirichlet(self.concentration).sample((count,)),)


class Beta(Factor):
    class Statistics(NamedTuple):
        log: Tensor
        log_complement: Tensor

    def __init__(self, successes: Any, failures: Any) -> None:
        self.pair = Dirichlet(torch.stack(torch.broadcast_tensors(*as_floats(successes, failures)), -1))

    @property
    def natural(self) -> Tensors:
        return self.pair.concentration.unbind(-1)

    @classmethod
    def from_natural(cls, *natural: Tensor) -> Self:
        return cls(*natural)

    def expected(self) -> Statistics:
        return self.Statistics(*self.pair.expected().log.unbind(-1))

    def log_normalizer(self) -> Tensor:
        return self.pair.log_normalizer()

    def statistics(self, *values: Tensor) -> Statistics:
        return self.Statistics(values[0].log(), (-values[0]).log1p())

    def mode(self) -> Tensors:
        return (self.pair.mode()[0][..., 0],)

    def sample(self, count: int) -> Tensors:
        return (self.pair.sample(count)[0][..., 0],)


class Categorical(Factor):
    class Statistics(NamedTuple):
        one_hot: Tensor

    def __init__(self, logits: Any) -> None:
        (self.logits,) = as_floats(logits)

    @property
    def natural(self) -> Tensors:
        return (self.logits,)

    @classmethod
    def from_natural(cls, *natural: Tensor) -> Self:
        return cls(*natural)

    def expected(self) -> Statistics:
        return self.Statistics(self.logits.softmax(-1))

    def log_normalizer(self) -> Tensor:
        return self.logits.logsumexp(-1).sum()

    def statistics(self, *values: Tensor) -> Statistics:
        return self.Statistics(torch.nn.functional.one_hot(values[0], self.logits.shape[-1]).to(self.logits))

    def mode(self) -> Tensors:
        return (self.logits.argmax(-1),)

    def sample(self, count: int) -> Tensors:
        return (distributions.Categorical(logits=self.logits).sample((count,)),)
