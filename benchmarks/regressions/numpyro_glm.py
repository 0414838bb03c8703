"""`bbvi.models.GLM` with its default priors, in NumPyro, with non-centred group effects."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from numpyro import sample

from benchmarks.accuracy import moments
from benchmarks.peers import with_numpyro
from benchmarks.references import Reference
from benchmarks.regressions.tables import Regression


def glm(data: dict[str, Any], likelihood: str) -> None:
    coefficients = sample("coef", dist.Normal(0, 2.5).expand(data["x"].shape[1:]))
    predictor = sample("intercept", dist.Normal(0, 5)) + data["x"] @ coefficients + data["offset"]
    for group, (codes, levels) in data["groups"].items():
        effects = sample(f"effect[{group}]", dist.Normal(0, 1).expand([len(levels)]))
        predictor += (sample(f"group_sd[{group}]", dist.HalfNormal(2.5)) * effects)[codes]
    sample("y", _noise(likelihood, predictor), obs=data["y"])


def _noise(likelihood: str, predictor: jnp.ndarray) -> dist.Distribution:
    match likelihood:
        case "normal":
            return dist.Normal(predictor, sample("sigma", dist.HalfNormal(2.5)))
        case "bernoulli":
            return dist.Bernoulli(logits=predictor)
        case "poisson":
            return dist.Poisson(jnp.exp(predictor))
        case "negative_binomial":
            return dist.NegativeBinomial2(jnp.exp(predictor), sample("concentration", dist.LogNormal(0, 2)))
    raise ValueError(f"No NumPyro model has the likelihood {likelihood!r}.")


def nuts(regression: Regression) -> Reference:
    """Moments in the data's units, under the names of bbvi's summary, and the sampler's seconds."""
    table = pd.read_csv(regression.path)
    x, y = table[regression.features].to_numpy(float), table[regression.target]
    y = (y.isin(["yes", "Y"]) if regression.likelihood == "bernoulli" else y).to_numpy(float)
    centre, unit = (y.mean(), y.std()) if regression.likelihood == "normal" else (0.0, 1.0)
    data = {
        "x": (x - x.mean(axis=0)) / x.std(axis=0),
        "y": (y - centre) / unit,
        "offset": np.log(table[regression.exposure].to_numpy(float)) if regression.exposure else 0.0,
        "groups": {group: pd.factorize(table[group]) for group in regression.groups},
    }
    draws, seconds = with_numpyro.nuts(partial(glm, likelihood=regression.likelihood), data)

    found = {name: unit * np.asarray(value) for name, value in draws.items() if not name.startswith("effect")}
    slopes = found.pop("coef") / x.std(axis=0)
    found["intercept"] += centre - slopes @ x.mean(axis=0)
    found |= {f"coef[{name}]": slope for name, slope in zip(regression.features, slopes.T, strict=True)}
    return Reference(moments(found), seconds)
