"""The series models in NumPyro, which makes their references."""

import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro import sample

from benchmarks.posteriors.numpyro_models import Data, linear_recurrence
from benchmarks.verdicts.models import JITTER


def latent_gp(data: Data) -> None:
    x = data["x"]
    rho = sample("rho", dist.Gamma(25, 4))
    alpha = sample("alpha", dist.HalfNormal(2))
    white = sample("white", dist.Normal(0, 1).expand(x.shape))
    correlation = jnp.exp(-0.5 * ((x[:, None] - x) / rho) ** 2) + JITTER * jnp.eye(len(x))
    sample("y", dist.Poisson(jnp.exp(alpha * jnp.linalg.cholesky(correlation) @ white)), obs=data["y"])


def stochastic_volatility(data: Data) -> None:
    mu = sample("mu", dist.Normal(0, 2))
    phi = sample("phi", dist.Beta(20, 2))
    sigma = sample("sigma", dist.HalfNormal(0.5))
    shocks = sample("shocks", dist.Normal(0, 1).expand(data["y"].shape))
    log_variance = mu + sigma * linear_recurrence(shocks, phi)
    sample("y", dist.Normal(0, jnp.exp(log_variance / 2)), obs=data["y"])


def garch(data: Data) -> None:
    omega = sample("omega", dist.HalfNormal(1))
    persistence = sample("persistence", dist.Beta(2, 2))
    share = sample("share", dist.Beta(2, 2))
    news = omega + persistence * share * jnp.pad(data["y"][:-1] ** 2, (1, 0))
    variance = linear_recurrence(news, persistence * (1 - share))
    sample("y", dist.Normal(0, jnp.sqrt(variance)), obs=data["y"])
