"""A Gaussian process as a weighted sum of sines, for many rows."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Normal

from bbvi.distributions.modified import floats
from bbvi.errors import InputError

SMOOTHNESS = {"exponential": 0.5, "matern32": 1.5, "matern52": 2.5, "squared_exponential": math.inf}
FAINTEST = 1e-8  # a weight's least sd, as a share of the flat spectrum's, which keeps its density finite


class SineBasis:
    """f(x) = Σⱼ wⱼ·φⱼ(x), with sines φ on a box and wⱼ ~ N(0, S(ωⱼ)) for the kernel's spectral density S.

    That tends to the `GaussianProcess` as the box and the number of sines grow (Solin and Särkkä, 2020).
    The cost is linear in the rows, and they stay independent given the weights.

    Args:
        low: The box's lower end: a number, or one for each axis. The function is zero at the ends, so leave
            two length scales between them and any input.
        high: Its upper end.
        size: The number of sines along each axis: about the box's width in length scales for the squared
            exponential, and several times that for a Matérn kernel.

    >>> basis = SineBasis(-5.0, 5.0, size=20)
    >>> (basis(torch.linspace(-1, 1, 100)) @ basis.prior(1.0, 1.0).sample()).shape
    torch.Size([100])
    """

    def __init__(self, low: Any, high: Any, size: Any) -> None:
        bounds = (torch.as_tensor(bound, dtype=torch.float64) for bound in (low, high, size))
        self.low, self.high, sizes = torch.atleast_1d(*torch.broadcast_tensors(*bounds))
        if not ((self.low < self.high) & (sizes >= 1)).all():
            raise InputError("A SineBasis needs low below high, and at least one sine along each axis.")
        orders = torch.cartesian_prod(*(torch.arange(1, int(count) + 1) for count in sizes))
        self.frequencies = math.pi / (self.high - self.low) * orders.reshape(-1, len(sizes))

    def __call__(self, inputs: Tensor) -> Tensor:
        """The (n, sines) values at (n,) or (n, d) inputs."""
        inputs = floats(inputs).reshape(len(inputs), -1)
        low, high, frequencies = (part.to(inputs) for part in (self.low, self.high, self.frequencies))
        if inputs.shape[1] != len(low) or ((inputs <= low) | (inputs >= high)).any():
            raise InputError(
                f"The inputs must lie inside the SineBasis, from {low.tolist()} to {high.tolist()}."
            )
        return ((inputs - low)[:, None] * frequencies).sin().prod(-1) * (2 / (high - low)).prod().sqrt()

    def prior(self, scale: Any, length: Any, kernel: str = "squared_exponential") -> Normal:
        """The weights' prior. The arguments are those of `GaussianProcess`."""
        if kernel not in SMOOTHNESS:
            raise InputError(f"The kernel must be one of {list(SMOOTHNESS)}.")
        nu, axes = SMOOTHNESS[kernel], len(self.low)
        scale, length = floats(scale), floats(length).expand(axes)
        squares = (self.frequencies.to(length) * length).square().sum(-1)
        if nu == math.inf:
            shape = -squares / 2
        else:
            height = math.lgamma(nu + axes / 2) - math.lgamma(nu) - axes / 2 * math.log(nu)
            shape = height - (nu + axes / 2) * (squares / (2 * nu)).log1p()
        flat = (math.sqrt(2 * math.pi) * length).prod().sqrt()
        return Normal(0.0, scale[..., None] * flat * ((shape / 2).exp() + FAINTEST))
