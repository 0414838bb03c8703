"""Small models as users write them, with exact posteriors by quadrature or enumeration."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy import special, stats
from torch import distributions as dist

import bbvi
from benchmarks.verdicts.targets import DRAWS, Draws, Exact, on_grid


def _model(model: Callable, data: dict[str, np.ndarray], sample: Callable) -> Exact:
    return Exact(partial(bbvi.fit, model, data, observed="y"), sample)


def hierarchy(spread: float, groups: int) -> Exact:
    """Centred group means with unit noise. The less they truly ``spread``, the deeper the funnel."""
    y = np.random.default_rng(groups).normal(0, np.hypot(1, spread), groups)

    def model(latent: Any, batch: Any) -> dist.Distribution:
        mu, tau = latent("mu", dist.Normal(0.0, 5.0)), latent("tau", dist.HalfCauchy(1.0))
        return dist.Normal(latent.local("theta", dist.Normal(mu, tau)), 1.0)

    def sample(random: np.random.Generator) -> Draws:
        taus, mus = np.geomspace(1e-4, 100, 1500)[:, None], np.linspace(-6, 6, 1500)
        squares = groups * (y.var() + (y.mean() - mus) ** 2)
        likelihood = -0.5 * (squares / (1 + taus**2) + groups * np.log1p(taus**2))
        i, j = on_grid(random, likelihood - mus**2 / 50 + np.log(taus / (1 + taus**2)))
        tau, mu = taus[i], mus[j, None]
        share = tau**2 / (1 + tau**2)
        return {"mu": mu, "tau": tau, "theta": random.normal(mu + share * (y - mu), np.sqrt(share))}

    return _model(model, {"y": y}, sample)


def horseshoe(signal: float, rows: int) -> Exact:
    """A fifth of the means are at ``signal``. The local scales have no mean."""
    y = np.random.default_rng(rows).normal(size=rows) + signal * (np.arange(rows) < rows / 5)

    def model(latent: Any, batch: Any) -> dist.Distribution:
        scale = latent("tau", dist.HalfCauchy(1.0)) * latent.local("lam", dist.HalfCauchy(1.0))
        return dist.Normal(latent.local("theta", dist.Normal(0.0, scale)), 1.0)

    def sample(random: np.random.Generator) -> Draws:
        taus, lams = np.geomspace(1e-4, 30, 600), np.geomspace(1e-4, 1e6, 1200)
        sds = np.hypot(1, np.outer(taus, lams))
        tables = [stats.norm.pdf(each, 0, sds) * lams / (1 + lams**2) for each in y]
        (i,) = on_grid(random, sum(np.log(table.sum(1)) for table in tables) + np.log(taus / (1 + taus**2)))
        # Each line's running share, raised by its number, makes one increasing table to search.
        stairs = (table.cumsum(1) / table.sum(1, keepdims=True) + np.arange(600)[:, None] for table in tables)
        lam = np.column_stack(
            [lams[each.ravel().searchsorted(i + random.random(DRAWS)) % 1200] for each in stairs]
        )
        share = 1 - 1 / (1 + (taus[i, None] * lam) ** 2)
        return {"tau": taus[i], "lam": lam, "theta": random.normal(share * y, np.sqrt(share))}

    return _model(model, {"y": y}, sample)


def logistic(slope: float, rows: int) -> Exact:
    """A steep ``slope`` on few rows separates the classes, and leaves the prior to bound it."""
    random = np.random.default_rng(rows)
    x = random.normal(1, 1, rows)
    y = (random.random(rows) < special.expit(slope * (x - 1))).astype(float)

    def model(latent: Any, batch: Any) -> dist.Distribution:
        a, b = latent("a", dist.Normal(0.0, 10.0)), latent("b", dist.Normal(0.0, 10.0))
        return dist.Bernoulli(logits=a + b * batch["x"])

    def sample(random: np.random.Generator) -> Draws:
        grid = np.sinh(np.linspace(-4.5, 4.5, 900))
        a, b = grid[:, None], grid
        prior = sum(0.5 * np.log1p(each**2) - each**2 / 200 for each in (a, b))  # with the grid's spacing
        terms = (special.log_expit((2 * label - 1) * (a + b * at)) for at, label in zip(x, y, strict=True))
        i, j = on_grid(random, prior + sum(terms))
        return {"a": grid[i], "b": grid[j]}

    return _model(model, {"x": x, "y": y}, sample)


def unknown_count(rate: float, rows: int) -> Exact:
    """A binomial whose size and rate are known only through their product."""
    y = np.random.default_rng(rows).binomial(60, rate, rows)

    def model(latent: Any, batch: Any) -> dist.Distribution:
        return dist.Binomial(latent("n", dist.Categorical(torch.ones(201))), latent("p", dist.Beta(3.0, 4.0)))

    def sample(random: np.random.Generator) -> Draws:
        sizes = np.arange(y.max(), 201)
        hits, misses = 3 + y.sum(), 4 + rows * sizes - y.sum()
        (i,) = on_grid(random, np.log(special.comb(sizes[:, None], y)).sum(1) + special.betaln(hits, misses))
        return {"n": sizes[i], "p": random.beta(hits, misses[i])}

    return _model(model, {"y": y}, sample)


def spike_and_slab(correlation: float, columns: int) -> Exact:
    """Selection among predictors that share this ``correlation``, two of which matter."""
    random = np.random.default_rng(columns)
    x = random.normal(size=(40, columns)) * np.sqrt(1 - correlation)
    x += random.normal(size=(40, 1)) * np.sqrt(correlation)
    y = x[:, 0] - 0.5 * x[:, 3] + random.normal(size=40)

    def model(latent: Any, batch: Any) -> dist.Distribution:
        used = latent("used", dist.Bernoulli(torch.full((columns,), 0.5)))
        return dist.Normal(batch["x"] @ (used * latent("beta", dist.Normal(torch.zeros(columns), 1.0))), 1.0)

    def sample(random: np.random.Generator) -> Draws:
        subsets = np.array(list(itertools.product([0, 1], repeat=columns)))
        designs = subsets[:, None] * x
        covariances = np.linalg.inv(np.eye(columns) + designs.mT @ designs)
        means = np.einsum("sij,sj->si", covariances, y @ designs)
        (i,) = on_grid(random, 0.5 * (np.linalg.slogdet(covariances)[1] + (means * (y @ designs)).sum(1)))
        noise = np.einsum(
            "sij,sj->si", np.linalg.cholesky(covariances)[i], random.normal(size=(DRAWS, columns))
        )
        return {"used": subsets[i], "beta": means[i] + noise}

    return _model(model, {"x": x, "y": y}, sample)


def hidden_states(noise: float, rows: int) -> Exact:
    """A two-state chain with its states as locals, and an unknown chance of staying."""
    y = (np.arange(rows) // 4 % 2) + np.random.default_rng(rows).normal(0, noise, rows)

    def model(latent: Any, batch: Any) -> dist.Distribution:
        stay, state = (
            latent("stay", dist.Beta(4.0, 1.0)),
            latent.local("state", dist.Categorical(torch.ones(2))),
        )
        latent.factor("chain", torch.where(state[1:] == state[:-1], stay, 1 - stay).log().sum())
        return dist.Normal(1.0 * state, noise)

    def sample(random: np.random.Generator) -> Draws:
        paths = np.array(list(itertools.product([0, 1], repeat=rows)))
        changes = abs(np.diff(paths)).sum(1)
        stays, moves = 4 + rows - 1 - changes, 1 + changes
        (i,) = on_grid(random, special.betaln(stays, moves) - 0.5 * (((y - paths) / noise) ** 2).sum(1))
        return {"stay": random.beta(stays[i], moves[i]), "state": paths[i]}

    return _model(model, {"y": y}, sample)


# Each kind's cases go to the two halves in turn.
CASES = {
    hierarchy: [(2, 10), (3, 30), (0.2, 40), (0.5, 8)],
    horseshoe: [(5, 10), (4, 20)],
    logistic: [(1, 60), (0.5, 40), (8, 12), (6, 16)],
    unknown_count: [(0.5, 10), (0.3, 25)],
    spike_and_slab: [(0.5, 6), (0.8, 8)],
    hidden_states: [(0.5, 12), (0.8, 14)],
}
