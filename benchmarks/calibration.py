"""Simulation-based calibration (Talts et al. 2018): draw the truth from the prior, data from it, and fit.

A right posterior's 90% intervals then cover the truth in 90% of replications, whatever the model.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from statistics import mean, median
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Distribution, HalfNormal, LogNormal, Normal

import bbvi
from benchmarks.accuracy import DRAWS, scalars
from benchmarks.measure import spawned, timed

ROWS, FEATURES, GROUPS = 40, 3, 8


def logistic_regression(latent: Any, batch: Mapping[str, Tensor]) -> Distribution:
    intercept = latent("intercept", Normal(0.0, 1.0))
    slopes = latent("slopes", Normal(torch.zeros(FEATURES), 1.0))
    return Bernoulli(logits=intercept + batch["x"] @ slopes)


def hierarchy(latent: Any, batch: Mapping[str, Tensor]) -> Distribution:
    mu = latent("mu", Normal(0.0, 2.0))
    tau = latent("tau", HalfNormal(1.0))
    effects = latent("effects", Normal(mu, tau).expand([GROUPS]))
    return Normal(effects[batch["group"].long()], latent("sigma", LogNormal(0.0, 0.5)))


def run(quick: bool) -> list[dict]:
    replications = 40 if quick else 1000
    design = torch.randn(ROWS, FEATURES, generator=torch.Generator().manual_seed(0))
    jobs = {logistic_regression: {"x": design}, hierarchy: {"group": torch.arange(ROWS) % GROUPS}}
    with spawned(torch.get_num_threads(), torch.set_num_threads, 1) as pool:  # one fit on each core
        return [
            row
            for model, inputs in jobs.items()
            for row in coverage_rows(
                model, pool.map(partial(replicate, model, inputs), range(replications), chunksize=10)
            )
        ]


def coverage_rows(model: Callable, replications: Iterable[tuple[dict[str, bool], float]]) -> list[dict]:
    """One row for each scalar parameter, with the median time of a fit."""
    covered, times = zip(*replications, strict=True)
    row = {"tool": "bbvi", "seconds": median(times)}
    return [
        {"job": f"{model.__name__}: {name}"} | row | {"coverage": mean(each[name] for each in covered)}
        for name in covered[0]
    ]


def replicate(model: Callable, inputs: dict[str, Tensor], seed: int) -> tuple[dict[str, bool], float]:
    """Whether each interval covers the truth, and the time of the fit."""
    truth, y = simulate(model, inputs, seed)
    posterior, seconds = timed(bbvi.fit, model, inputs | {"y": y}, observed="y", seed=seed)
    draws = posterior.sample(DRAWS)
    below = scalars({name: draws[name] < value for name, value in truth.items()})
    return {name: bool(0.05 <= each.mean() <= 0.95) for name, each in below.items()}, seconds


def simulate(model: Callable, inputs: dict[str, Tensor], seed: int) -> tuple[dict[str, Tensor], Tensor]:
    """Run the model forward: the latents that it drew, and data given them."""
    torch.manual_seed(1_000_000 + seed)  # apart from the fits' seeds, so that no noise is shared with a fit
    truth: dict[str, Tensor] = {}
    y = model(lambda name, prior: truth.setdefault(name, prior.sample()), inputs).sample()
    return truth, y
