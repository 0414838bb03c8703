"""The posteriors in NumPyro."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax
from numpyro import factor, sample
from numpyro.distributions import constraints

from benchmarks.posteriors.problems import Prior

Data = Mapping[str, np.ndarray]


def _distribution(prior: Prior) -> dist.Distribution:
    match prior:
        case ("Flat", _):
            return dist.ImproperUniform(constraints.real, (), ())
        case ("HalfFlat", _):
            return dist.ImproperUniform(constraints.positive, (), ())
        case ("HalfStudentT", (df, scale)):
            return dist.FoldedDistribution(dist.StudentT(df, 0.0, scale))
    return getattr(dist, prior.family)(*prior.parameters)


def regression(data: Data, priors: Mapping[str, Prior]) -> None:
    mean = data["x"] @ sample("beta", _distribution(priors["beta"]).expand(data["x"].shape[1:]))
    if "alpha" in priors:
        mean += sample("alpha", _distribution(priors["alpha"]))
    sample("y", dist.Normal(mean, sample("sigma", _distribution(priors["sigma"]))), obs=data["y"])


def linear_recurrence(inputs: jnp.ndarray, decay: jnp.ndarray) -> jnp.ndarray:
    """Solve xₜ = inputsₜ + decay · xₜ₋₁."""
    return lax.scan(lambda previous, new: (new + decay * previous,) * 2, 0.0, inputs)[1]


def arma(data: Data) -> None:
    mu = sample("mu", dist.Normal(0, 10))
    phi = sample("phi", dist.Normal(0, 2))
    theta = sample("theta", dist.Normal(0, 2))
    sigma = sample("sigma", dist.HalfCauchy(2.5))
    shocks = linear_recurrence(data["y"] - mu - phi * jnp.append(mu, data["y"][:-1]), -theta)
    factor("shocks", dist.Normal(0, sigma).log_prob(shocks).sum())


def eight_schools(data: Data) -> None:
    mu = sample("mu", dist.Normal(0, 5))
    tau = sample("tau", dist.HalfCauchy(5))
    offset = sample("offset", dist.Normal(0, 1).expand(data["y"].shape))
    sample("y", dist.Normal(mu + tau * offset, data["sigma"]), obs=data["y"])


def eight_schools_centred(data: Data) -> None:
    mu = sample("mu", dist.Normal(0, 5))
    tau = sample("tau", dist.HalfCauchy(5))
    theta = sample("theta", dist.Normal(mu, tau).expand(data["y"].shape))
    sample("y", dist.Normal(theta, data["sigma"]), obs=data["y"])


def mixture(data: Data) -> None:
    mu = sample("mu", dist.ImproperUniform(constraints.ordered_vector, (), (2,)))
    factor("mu_prior", dist.Normal(0, 2).log_prob(mu).sum())
    sigma = sample("sigma", dist.HalfNormal(2).expand([2]))
    theta = sample("theta", dist.Beta(5, 5))
    weights = dist.Categorical(jnp.stack([theta, 1 - theta]))
    sample("y", dist.MixtureSameFamily(weights, dist.Normal(mu, sigma)), obs=data["y"])


def gaussian_process(data: Data) -> None:
    rho = sample("rho", dist.Gamma(25, 4))
    alpha = sample("alpha", dist.HalfNormal(2))
    sigma = sample("sigma", dist.HalfNormal(1))
    x = data["x"]
    covariance = alpha**2 * jnp.exp(-0.5 * ((x[:, None] - x) / rho) ** 2) + sigma * jnp.eye(len(x))
    sample("y", dist.MultivariateNormal(jnp.zeros(len(x)), covariance), obs=data["y"])
