"""The posteriors as bbvi models. Eight of the twelve are one linear regression with different priors."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.distributions import (
    Beta,
    Categorical,
    Distribution,
    Gamma,
    HalfCauchy,
    HalfNormal,
    MixtureSameFamily,
    MultivariateNormal,
    Normal,
    StudentT,
    constraints,
)
from torch.nn.functional import pad

import bbvi

if TYPE_CHECKING:
    from collections.abc import Mapping

    from benchmarks.posteriors.problems import Prior


class HalfStudentT(StudentT):
    """The absolute value of a centred Student's t, which torch lacks."""

    support = constraints.positive

    def __init__(self, df: float, scale: float) -> None:
        super().__init__(df, 0.0, scale)

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        return super().rsample(sample_shape).abs()

    def log_prob(self, value: Tensor) -> Tensor:
        return super().log_prob(value) + math.log(2)


def _distribution(prior: Prior, *shape: int) -> Distribution:
    if prior.family in ("Flat", "HalfFlat"):
        return bbvi.Flat(constraints.real if prior.family == "Flat" else constraints.positive, shape)
    family = HalfStudentT if prior.family == "HalfStudentT" else getattr(torch.distributions, prior.family)
    distribution = family(*prior.parameters)
    return distribution.expand(shape) if shape else distribution


def regression(latent: Any, batch: Mapping[str, Tensor], priors: Mapping[str, Prior]) -> Distribution:
    mean = batch["x"] @ latent("beta", _distribution(priors["beta"], batch["x"].shape[1]))
    if "alpha" in priors:
        mean = mean + latent("alpha", _distribution(priors["alpha"]))
    return Normal(mean, latent("sigma", _distribution(priors["sigma"])))


def linear_recurrence(inputs: Tensor, decay: Tensor) -> Tensor:
    """Solve xₜ = inputsₜ + decay · xₜ₋₁ exactly in log₂(T) steps, each doubling how far back xₜ sees."""
    lag = 1
    while lag < len(inputs):
        inputs = inputs + decay * pad(inputs[:-lag], (lag, 0))
        decay, lag = decay * decay, 2 * lag
    return inputs


def arma(latent: Any, batch: Mapping[str, Tensor]) -> None:
    mu = latent("mu", Normal(0.0, 10.0))
    phi = latent("phi", Normal(0.0, 2.0))
    theta = latent("theta", Normal(0.0, 2.0))
    sigma = latent("sigma", HalfCauchy(2.5))
    previous = torch.cat([mu[None], batch["y"][:-1]])
    shocks = linear_recurrence(batch["y"] - mu - phi * previous, -theta)
    latent.factor("shocks", Normal(0.0, sigma).log_prob(shocks).sum())


def eight_schools(latent: Any, batch: Mapping[str, Tensor]) -> Distribution:
    mu = latent("mu", Normal(0.0, 5.0))
    tau = latent("tau", HalfCauchy(5.0))
    return Normal(mu + tau * latent.local("offset", Normal(0.0, 1.0)), batch["sigma"])


def eight_schools_centred(latent: Any, batch: Mapping[str, Tensor]) -> Distribution:
    mu = latent("mu", Normal(0.0, 5.0))
    tau = latent("tau", HalfCauchy(5.0))
    return Normal(latent.local("theta", Normal(mu, tau)), batch["sigma"])


def mixture(latent: Any, batch: Mapping[str, Tensor]) -> Distribution:
    mu = latent("mu", bbvi.Ordered(Normal(torch.zeros(2), 2.0)))
    sigma = latent("sigma", HalfNormal(torch.full((2,), 2.0)))
    theta = latent("theta", Beta(5.0, 5.0))
    return MixtureSameFamily(Categorical(torch.stack([theta, 1 - theta])), Normal(mu, sigma))


def gaussian_process(latent: Any, batch: Mapping[str, Tensor]) -> None:
    rho = latent("rho", Gamma(25.0, 4.0))
    alpha = latent("alpha", HalfNormal(2.0))
    sigma = latent("sigma", HalfNormal(1.0))
    x, y = batch["x"], batch["y"]
    covariance = alpha**2 * torch.exp(-0.5 * ((x[:, None] - x) / rho) ** 2) + sigma * torch.eye(len(x))
    latent.factor("y", MultivariateNormal(torch.zeros_like(y), covariance).log_prob(y))
