"""A latent Gaussian process and two recursive models on simulated series, with references from NUTS."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Beta, Gamma, HalfNormal, Normal, Poisson
from torch.nn.functional import pad

import bbvi
from benchmarks import references
from benchmarks.accuracy import Moments, moments
from benchmarks.posteriors.models import linear_recurrence

JITTER = 1e-6


class Series(NamedTuple):
    """A bbvi model that adds its likelihood as a factor; `numpyro_models` has its namesake."""

    model: Callable
    data: dict[str, np.ndarray]

    @property
    def reference(self) -> dict[str, Moments]:
        return references.cached(self.model.__name__, self._long_nuts).moments

    def fit(self, **settings: Any) -> "bbvi.Posterior":
        return bbvi.fit(self.model, self.data, **settings)

    def _long_nuts(self) -> references.Reference:
        from benchmarks.peers import with_numpyro
        from benchmarks.verdicts import numpyro_models

        model = getattr(numpyro_models, self.model.__name__)
        draws, seconds = with_numpyro.nuts(model, self.data, draws=30_000, target_accept_prob=0.98)
        return references.Reference(moments(draws), seconds)


def latent_gp(latent: Any, batch: Mapping[str, Tensor]) -> None:
    """Counts whose log rate is a Gaussian process, in its non-centred form."""
    x = batch["x"]
    rho = latent("rho", Gamma(25.0, 4.0))
    alpha = latent("alpha", HalfNormal(2.0))
    white = latent("white", Normal(torch.zeros_like(x), 1.0))
    correlation = torch.exp(-0.5 * ((x[:, None] - x) / rho) ** 2) + JITTER * torch.eye(len(x))
    log_rate = alpha * torch.linalg.cholesky(correlation) @ white
    latent.factor("y", Poisson(log_rate.exp()).log_prob(batch["y"]).sum())


def stochastic_volatility(latent: Any, batch: Mapping[str, Tensor]) -> None:
    """Returns whose log variance is an AR(1) chain with one latent shock a step."""
    mu = latent("mu", Normal(0.0, 2.0))
    phi = latent("phi", Beta(20.0, 2.0))
    sigma = latent("sigma", HalfNormal(0.5))
    shocks = latent("shocks", Normal(torch.zeros_like(batch["y"]), 1.0))
    log_variance = mu + sigma * linear_recurrence(shocks, phi)
    latent.factor("y", Normal(0.0, torch.exp(log_variance / 2)).log_prob(batch["y"]).sum())


def garch(latent: Any, batch: Mapping[str, Tensor]) -> None:
    """GARCH(1, 1), stationary because its two weights split a persistence below one."""
    omega = latent("omega", HalfNormal(1.0))
    persistence = latent("persistence", Beta(2.0, 2.0))
    share = latent("share", Beta(2.0, 2.0))
    news = omega + persistence * share * pad(batch["y"][:-1] ** 2, (1, 0))
    variance = linear_recurrence(news, persistence * (1 - share))
    latent.factor("y", Normal(0.0, variance.sqrt()).log_prob(batch["y"]).sum())


def _counts(length: int) -> dict[str, np.ndarray]:
    x = np.linspace(-10, 10, length)
    return {"x": x, "y": np.random.default_rng(0).poisson(np.exp(3 + 1.3 * np.sin(x / 3))).astype(float)}


def _returns(length: int) -> dict[str, np.ndarray]:
    """Calm and wild spells in turn."""
    return {"y": np.random.default_rng(0).normal(0, np.exp(0.7 * np.sin(np.arange(length) / 8)))}


MODELS = {
    "latent_gp": Series(latent_gp, _counts(11)),
    "stochastic_volatility": Series(stochastic_volatility, _returns(100)),
    "garch": Series(garch, _returns(200)),
}
