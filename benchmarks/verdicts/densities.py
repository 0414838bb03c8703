"""Log densities whose moments are known in closed form, from nearly Gaussian to far from it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from scipy.special import digamma, polygamma
from torch import Tensor

import bbvi
from benchmarks.accuracy import Moments


class Density(NamedTuple):
    log_density: Callable[[Tensor], Tensor]
    marginals: list[Moments]

    @property
    def reference(self) -> dict[str, Moments]:
        return {f"z[{index}]": moments for index, moments in enumerate(self.marginals, start=1)}

    def fit(self, **settings: Any) -> "bbvi.Posterior":
        return bbvi.fit_density(self.log_density, len(self.marginals), **settings)


def gaussian(correlation: float, dim: int) -> Density:
    """A stationary AR(1) chain: the control, which should be exact and reliable."""

    def log_density(z: Tensor) -> Tensor:
        return -0.5 * (z[0] ** 2 + (z[1:] - correlation * z[:-1]).square().sum() / (1 - correlation**2))

    return Density(log_density, [Moments(0.0, 1.0)] * dim)


def funnel(scale: float, dim: int) -> Density:
    """Neal's funnel: v ~ N(0, scale), and the other coordinates have variance exp(v)."""

    def log_density(z: Tensor) -> Tensor:
        return -0.5 * ((z[0] / scale) ** 2 + (z[1:].square() * torch.exp(-z[0]) + z[0]).sum())

    return Density(log_density, [Moments(0.0, scale)] + [Moments(0.0, math.exp(scale**2 / 4))] * (dim - 1))


def banana(bend: float, dim: int) -> Density:
    """Independent pairs x ~ N(0, 1), y ~ N(bend · (x² − 1), 1)."""

    def log_density(z: Tensor) -> Tensor:
        x, y = z[0::2], z[1::2]
        return -0.5 * (x**2 + (y - bend * (x**2 - 1)) ** 2).sum()

    return Density(log_density, [Moments(0.0, 1.0), Moments(0.0, math.sqrt(1 + 2 * bend**2))] * (dim // 2))


def student_t(df: float, dim: int) -> Density:
    """The multivariate t: one heavy-tailed scale shared by all coordinates."""

    def log_density(z: Tensor) -> Tensor:
        return -0.5 * (df + dim) * torch.log1p(z.square().sum() / df)

    return Density(log_density, [Moments(0.0, math.sqrt(df / (df - 2)))] * dim)


def laplace(scale: float, dim: int) -> Density:
    """Exponential tails, and a kink at the mode."""
    return Density(lambda z: -z.abs().sum() / scale, [Moments(0.0, scale * math.sqrt(2))] * dim)


def log_gamma(shape: float, dim: int) -> Density:
    """Logs of gamma variables: a long left tail, longer the smaller the shape."""
    moments = Moments(float(digamma(shape)), math.sqrt(polygamma(1, shape)))
    return Density(lambda z: (shape * z - z.exp()).sum(), [moments] * dim)


def skew_normal(slant: float, dim: int) -> Density:
    """Tends to the half-normal, with a wall at zero, as the slant grows."""
    mean = slant * math.sqrt(2 / math.pi / (1 + slant**2))
    moments = Moments(mean, math.sqrt(1 - mean**2))
    return Density(lambda z: (torch.special.log_ndtr(slant * z) - 0.5 * z**2).sum(), [moments] * dim)


_STRENGTHS = {
    gaussian: (0.99,),
    funnel: (0.3, 1, 2, 3),
    banana: (0.1, 0.5, 2),
    student_t: (30, 8, 4, 2.5),
    laplace: (1,),
    log_gamma: (5, 1, 0.2),
    skew_normal: (2, 20),
}

DENSITIES = {
    f"{family.__name__}({strength}, dim={dim})": family(strength, dim)
    for family, strengths in _STRENGTHS.items()
    for strength in strengths
    for dim in (2, 10)
}
