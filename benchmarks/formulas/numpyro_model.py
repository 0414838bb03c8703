"""A formula's model in NumPyro, non-centred. Only its design matrices and prior scales come from bbvi."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import torch
from jax.nn import sigmoid
from jax.scipy.special import log_ndtr
from numpyro import deterministic, factor, sample

from bbvi.data.dataset import Dataset
from bbvi.models.glm.density import CENSORED, WEIGHTS
from bbvi.models.glm.predictor import CODES, Predictor
from bbvi.models.glm.priors import Prior
from bbvi.torch_state import scope
from benchmarks.formulas.jobs import Job, middles
from benchmarks.peers import with_numpyro
from benchmarks.references import Reference

DRAWS = 4000


def nuts(job: Job) -> Reference:
    model = job.model()
    with scope(torch.float64):
        batch = Dataset(model.prepare(model.read(job.table())), model).whole()
    data = {name: jnp.asarray(value.numpy()) for name, value in batch.items()}
    draws, seconds = with_numpyro.nuts(partial(_model, model), data, DRAWS, target_accept_prob=0.9)
    with scope(torch.float64):
        latents = {
            name: torch.tensor(np.asarray(value)) for name, value in draws.items() if "noise" not in name
        }
        return Reference(middles(model, model.report(latents)), seconds)


def _model(model: Any, data: dict[str, Any]) -> None:
    predictors = {name: _predictor(each, data) for name, each in model.predictors.items()}
    eta, y, own = predictors[""], data[model.observed], {}
    for name, kept in model.learned["latents"].items():
        if name in predictors:
            own[name] = (sigmoid if name == "zero_share" else jnp.exp)(predictors[name])
            continue
        kind, values, _ = Prior.of(kept["moved"] or kept["prior"])
        if name == "cutpoints":
            ordered = dist.ImproperUniform(dist.constraints.ordered_vector, (), kept["start"].shape)
            own[name] = sample(name, ordered)
            factor("their prior", dist.Normal(*values).log_prob(own[name]).sum())
        else:
            own[name] = sample(name, getattr(dist, kind)(*values))
    y = y.astype(int) if "cutpoints" in own else y
    cells = _noise(model.likelihood.name, eta, own, data, model.learned["trials"]).log_prob(y)
    if CENSORED in data:
        gap = jnp.log(y) - eta
        tail = -jnp.exp(own["shape"] * gap) if "shape" in own else log_ndtr(-gap / own["sigma"])
        cells = jnp.where(data[CENSORED] == 1, tail, cells)
    factor("y", (data.get(WEIGHTS, 1.0) * cells).sum())


def _predictor(predictor: Predictor, data: dict[str, Any]) -> Any:
    priors = {"group_sd": dist.HalfNormal, "smooth_sd": dist.HalfCauchy}
    values = {
        kind: sample(each.name, priors.get(kind, partial(dist.Normal, 0))(each.scale.numpy()))
        for kind, each in predictor.parameters.items()
    }
    total, prefix, done = values.get("intercept", 0.0), predictor.prefix, {}
    if "coef" in values:
        total += data[f"<{prefix}design>"][:, predictor.slopes] @ values["coef"]
    for index, name in enumerate(predictor.smooths):
        basis = data[f"<{prefix}{name}>"]
        noise = sample(f"{name} noise", dist.Normal().expand(basis.shape[1:]))
        total += basis @ deterministic(name, values["smooth_sd"][index] * noise)
    for each in predictor.effects:
        sds = values["group_sd"][np.array([predictor.axes["group"].index(label) for label in each.labels])]
        root = sample(each.correlation, dist.LKJCholesky(each.width)) if each.correlation else jnp.eye(1)
        own = (
            sample(f"{each.name} noise", dist.Normal().expand([each.levels, each.width]))
            @ (sds[:, None] * root).T
        )
        total += (own[data[CODES.format(each.group)]] * data.get(f"<{prefix}{each.name}>", 1.0)).sum(-1)
        inherited = done[each.parent[0]][each.parent[1].numpy()] if each.parent else 0.0
        done[each.name] = deterministic(each.name, own if each.correlation else own[:, 0] + inherited)
    return predictor.centre + predictor.unit * total + data.get(f"<{prefix}offset>", 0.0)


def _noise(name: str, eta: Any, own: dict[str, Any], data: dict[str, Any], trials: str) -> dist.Distribution:
    k, mean = own.get("concentration"), jnp.exp(eta)
    return {
        "normal": lambda: dist.Normal(eta, own["sigma"]),
        "lognormal": lambda: dist.LogNormal(eta, own["sigma"]),
        "bernoulli": lambda: dist.Bernoulli(logits=eta),
        "binomial": lambda: dist.Binomial(data[trials], logits=eta),
        "poisson": lambda: dist.Poisson(mean),
        "negative_binomial": lambda: dist.NegativeBinomial2(mean, k),
        "gamma": lambda: dist.Gamma(k, k / mean),
        "beta": lambda: dist.BetaProportion(sigmoid(eta), k),
        "weibull": lambda: dist.Weibull(mean, own["shape"]),
        "ordinal": lambda: dist.OrderedLogistic(eta, own["cutpoints"]),
        "zero_inflated_poisson": lambda: dist.ZeroInflatedPoisson(own["zero_share"], mean),
    }[name]()
