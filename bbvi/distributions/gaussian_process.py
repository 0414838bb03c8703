"""Gaussian processes with a stationary kernel."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import MultivariateNormal, constraints
from torch.distributions.utils import lazy_property

from bbvi import memory
from bbvi.distributions.modified import floats
from bbvi.distributions.process import Process
from bbvi.errors import InputError

JITTER = 1e-6  # added to each correlation of 1, so that the matrix can be factorised
NEAREST = 1e-30  # added to squared distances, so that their roots have derivatives
MATRICES = 8  # alive at once, for one draw and its gradient

# Correlations, from the distance in length scales.
KERNELS: dict[str, Callable[[Tensor], Tensor]] = {
    "exponential": lambda r: (-r).exp(),
    "matern32": lambda r: (1 + math.sqrt(3) * r) * (-math.sqrt(3) * r).exp(),
    "matern52": lambda r: (1 + math.sqrt(5) * r + 5 / 3 * r * r) * (-math.sqrt(5) * r).exp(),
    "squared_exponential": lambda r: (-r * r / 2).exp(),
}


class GaussianProcess(Process, MultivariateNormal):
    """A random function's values: normal, with cov(f(a), f(b)) = scale²·k(|a − b| / length).

    It takes memory in n², and time in n³; `SineBasis` approximates it in linear time.

    Args:
        inputs: The n times or places: (n,), or (n, d).
        scale: The sd of each value. A vector of them gives several functions.
        length: The length scale: one number, or one for each of the d axes.
        kernel: k. "squared_exponential", "matern52", "matern32", "exponential", or a function of distance.
        mean: The mean of every value.
        noise: The sd of independent noise on each value, for a likelihood with the function summed out.

    >>> GaussianProcess([0.0, 1.0], 2.0, 1.0, kernel="exponential").covariance_matrix
    tensor([[4.0000, 1.4715],
            [1.4715, 4.0000]])
    """

    arg_constraints = {"scale": constraints.positive, "length": constraints.positive}  # noqa: RUF012

    def __init__(
        self,
        inputs: Any,
        scale: Any,
        length: Any,
        kernel: str | Callable[[Tensor], Tensor] = "squared_exponential",
        mean: Any = 0.0,
        noise: Any = 0.0,
    ) -> None:
        if not (callable(kernel) or kernel in KERNELS):
            raise InputError(f"The kernel must be a function of distance or one of {list(KERNELS)}.")
        self.kernel = kernel if callable(kernel) else KERNELS[kernel]
        self.scale, self.length, self.level, self.noise = map(floats, (scale, length, mean, noise))
        Process.__init__(self, inputs, self.scale.shape, self.level.shape, self.noise.shape)
        if self.inputs.dim() > 2 or self.length.shape not in ((), (1,), self.inputs.shape[1:]):
            raise InputError(
                f"A GaussianProcess needs inputs of shape (n,) or (n, d), and 1 or d lengths; they have the "
                f"shapes {tuple(self.inputs.shape)} and {tuple(self.length.shape)}."
            )

    @property
    def loc(self) -> Tensor:  # type: ignore[override]
        return self.level[..., None].expand(self._extended_shape())

    @lazy_property
    def _unbroadcasted_scale_tril(self) -> Tensor:
        return torch.linalg.cholesky(self._covariance(self.inputs))

    def _cross(self, first: Tensor, second: Tensor) -> Tensor:
        """The covariances of the function at two sets of inputs."""
        first, second = (inputs.reshape(len(inputs), -1) for inputs in (first, second))
        squares = (first[:, None] - second[None]).square()
        if self.length.numel() == 1:  # the distances are then the same for every draw
            distances = (squares.sum(-1) + NEAREST).sqrt() / self.length
        else:
            distances = (squares @ self.length**-2 + NEAREST).sqrt()
        return self.scale[..., None, None].square() * self.kernel(distances)

    def _covariance(self, inputs: Tensor) -> Tensor:
        _check_room(inputs)
        nugget = JITTER * self.scale.square() + self.noise.square()
        return self._cross(inputs, inputs) + nugget[..., None, None] * torch.eye(len(inputs))

    def _continued(self, inputs: Tensor, value: Tensor) -> Tensor:
        root = torch.linalg.cholesky(self._covariance(inputs))
        cross = torch.linalg.solve_triangular(root, self._cross(inputs, self.inputs), upper=False)
        white = torch.linalg.solve_triangular(root, (value - self.level[..., None])[..., None], upper=False)
        spread = torch.linalg.cholesky(self._covariance(self.inputs) - cross.mT @ cross)
        noise = torch.randn(*value.shape[:-1], len(self.inputs), 1)
        return self.level[..., None] + (cross.mT @ white + spread @ noise)[..., 0]


def _check_room(inputs: Tensor) -> None:
    needed = len(inputs) * (MATRICES * len(inputs) + inputs.numel()) * inputs.element_size()
    if needed > 2**27:  # less is always there, and asking takes time
        memory.require(needed, f"A GaussianProcess at {len(inputs):,} inputs", "Use a SineBasis.")
