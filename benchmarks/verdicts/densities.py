"""Log densities with exact samplers, from nearly Gaussian to far from it."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

import bbvi
from benchmarks.verdicts.targets import DRAWS, Exact


def _density(log_density: Callable[[Tensor], Tensor], dim: int, sample: Callable) -> Exact:
    """``sample`` takes a generator and a shape."""
    return Exact(partial(bbvi.fit_density, log_density, dim), lambda r: {"z": sample(r, (DRAWS, dim))})


def gaussian(correlation: float, dim: int) -> Exact:
    """A stationary AR(1) chain, which only a family without correlations gets wrong."""
    covariance = correlation ** abs(np.subtract.outer(range(dim), range(dim)))
    return _density(
        lambda z: -0.5 * (z[0] ** 2 + (z[1:] - correlation * z[:-1]).square().sum() / (1 - correlation**2)),
        dim,
        lambda r, shape: r.multivariate_normal(np.zeros(dim), covariance, shape[0]),
    )


def funnel(scale: float, dim: int) -> Exact:
    """Neal's funnel: v ~ N(0, scale), and the other coordinates have variance exp(v)."""

    def sample(random: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
        v, rest = np.split(random.normal(size=shape), [1], 1)
        return np.hstack([scale * v, rest * np.exp(scale * v / 2)])

    return _density(
        lambda z: -0.5 * ((z[0] / scale) ** 2 + (z[1:].square() * torch.exp(-z[0]) + z[0]).sum()), dim, sample
    )


def banana(bend: float, dim: int) -> Exact:
    """Independent pairs x ~ N(0, 1), y ~ N(bend · (x² − 1), 1)."""

    def sample(random: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
        z = random.normal(size=shape)
        z[:, 1::2] += bend * (z[:, ::2] ** 2 - 1)
        return z

    return _density(
        lambda z: -0.5 * (z[::2] ** 2 + (z[1::2] - bend * (z[::2] ** 2 - 1)) ** 2).sum(), dim, sample
    )


def student_t(df: float, dim: int) -> Exact:
    """The multivariate t: one heavy-tailed scale shared by all coordinates."""
    return _density(
        lambda z: -0.5 * (df + dim) * torch.log1p(z.square().sum() / df),
        dim,
        lambda r, shape: r.normal(size=shape) / np.sqrt(r.chisquare(df, (shape[0], 1)) / df),
    )


def log_gamma(concentration: float, dim: int) -> Exact:
    """Logs of gamma variables: a long left tail, longer the smaller the concentration."""
    return _density(
        lambda z: (concentration * z - z.exp()).sum(),
        dim,
        lambda r, shape: (
            np.log(r.gamma(concentration + 1, size=shape)) - r.exponential(size=shape) / concentration
        ),
    )


def skew_normal(slant: float, dim: int) -> Exact:
    """Tends to the half-normal, with a wall at zero, as the slant grows."""
    return _density(
        lambda z: (torch.special.log_ndtr(slant * z) - 0.5 * z**2).sum(),
        dim,
        lambda r, shape: (slant * abs(r.normal(size=shape)) + r.normal(size=shape)) / np.hypot(1, slant),
    )


def ring(radius: float, dim: int) -> Exact:
    """A shell of unit thickness, tilted towards the first axis so that one side holds most of the mass."""

    def sample(random: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
        z = random.normal(size=(20 * shape[0], dim))
        lengths = np.abs(random.normal(radius, 1, (len(z), 1)))
        z *= lengths / np.linalg.norm(z, axis=1, keepdims=True)
        odds = np.exp(2 * z[:, 0] / radius) * lengths[:, 0] ** (dim - 1)
        return z[random.choice(len(z), shape[0], p=odds / odds.sum())]

    return _density(
        lambda z: 2 * z[0] / radius - 0.5 * (z.square().sum().add(1e-12).sqrt() - radius) ** 2, dim, sample
    )


def two_scales(ratio: float, dim: int) -> Exact:
    """An even mixture of N(0, I) and a wider normal with the same centre: a fit sees one of them."""

    def log_density(z: Tensor) -> Tensor:
        half = 0.5 * z.square().sum()
        return torch.logaddexp(-half, -half / ratio**2 - dim * np.log(ratio))

    return _density(
        log_density, dim, lambda r, shape: r.normal(size=shape) * r.choice([1, ratio], (shape[0], 1))
    )


def two_modes(distance: float, dim: int) -> Exact:
    """Unit normals so far apart along the first axis, with 70% and 30% of the mass."""

    def log_density(z: Tensor) -> Tensor:
        first = torch.logaddexp(np.log(0.7) - 0.5 * z[0] ** 2, np.log(0.3) - 0.5 * (z[0] - distance) ** 2)
        return first - 0.5 * z[1:].square().sum()

    return _density(
        log_density,
        dim,
        lambda r, shape: r.normal(size=shape) + np.outer(r.random(shape[0]) < 0.3, distance * np.eye(dim)[0]),
    )


# Each kind's cases go to the two halves in turn.
CASES = {
    gaussian: [(0.3, 10), (0.2, 30), (0.9, 2), (0.7, 5), (0.99, 10), (0.95, 20)],
    funnel: [(0.3, 10), (0.5, 2), (1, 5), (1.5, 3), (2, 10), (2, 5), (3, 3), (3, 10)],
    banana: [(0.1, 10), (0.2, 2), (0.5, 2), (0.4, 10), (2, 6), (1.5, 2), (6, 2), (10, 2)],
    student_t: [(30, 10), (15, 2), (4, 2), (5, 20), (1, 5), (1.5, 10)],
    log_gamma: [(5, 2), (8, 30), (1, 20), (0.7, 2), (0.1, 2), (0.05, 5)],
    skew_normal: [(2, 10), (3, 2), (20, 2), (10, 10)],
    ring: [(3, 2), (4, 3), (20, 3), (12, 2)],
    two_scales: [(2, 2), (1.5, 5), (5, 5), (10, 2)],
    two_modes: [(2, 2), (3, 5), (8, 5), (6, 2)],
}
