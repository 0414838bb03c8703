"""The posteriors in PyMC."""

from collections.abc import Mapping

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

from benchmarks.posteriors.problems import Prior

Data = Mapping[str, np.ndarray]

_KEYWORDS = {
    "Flat": (),
    "HalfFlat": (),
    "Normal": ("mu", "sigma"),
    "HalfNormal": ("sigma",),
    "HalfCauchy": ("beta",),
    "StudentT": ("nu", "mu", "sigma"),
    "HalfStudentT": ("nu", "sigma"),
}


def _variable(name: str, prior: Prior, *shape: int) -> pt.TensorVariable:
    parameters = dict(zip(_KEYWORDS[prior.family], prior.parameters, strict=True))
    return getattr(pm, prior.family)(name, **parameters, shape=shape)


def regression(data: Data, priors: Mapping[str, Prior]) -> None:
    mean = pt.dot(data["x"], _variable("beta", priors["beta"], data["x"].shape[1]))
    if "alpha" in priors:
        mean += _variable("alpha", priors["alpha"])
    pm.Normal("y", mean, _variable("sigma", priors["sigma"]), observed=data["y"])


def arma(data: Data) -> None:
    mu = pm.Normal("mu", 0, 10)
    phi = pm.Normal("phi", 0, 2)
    theta = pm.Normal("theta", 0, 2)
    sigma = pm.HalfCauchy("sigma", 2.5)
    shocks = pytensor.scan(
        lambda residual, previous, theta: residual - theta * previous,
        sequences=data["y"] - mu - phi * pt.concatenate([mu[None], data["y"][:-1]]),
        outputs_info=pt.zeros(()),
        non_sequences=theta,
        return_updates=False,
    )
    pm.Potential("shocks", pm.logp(pm.Normal.dist(0, sigma), shocks))


def eight_schools(data: Data) -> None:
    mu = pm.Normal("mu", 0, 5)
    tau = pm.HalfCauchy("tau", 5)
    offset = pm.Normal("offset", 0, 1, shape=data["y"].shape)
    pm.Normal("y", mu + tau * offset, data["sigma"], observed=data["y"])


def mixture(data: Data) -> None:
    mu = pm.Normal("mu", 0, 2, shape=2, transform=pm.distributions.transforms.ordered, initval=[-1.0, 1.0])
    sigma = pm.HalfNormal("sigma", 2, shape=2)
    theta = pm.Beta("theta", 5, 5)
    pm.NormalMixture("y", pt.stack([theta, 1 - theta]), mu, sigma, observed=data["y"])


def gaussian_process(data: Data) -> None:
    rho = pm.Gamma("rho", 25, 4)
    alpha = pm.HalfNormal("alpha", 2)
    sigma = pm.HalfNormal("sigma", 1)
    x = data["x"]
    covariance = alpha**2 * pt.exp(-0.5 * ((x[:, None] - x) / rho) ** 2) + sigma * np.eye(len(x))
    pm.MvNormal("y", np.zeros(len(x)), covariance, observed=data["y"])
