"""Whole fits with `bbvi.distributions` on planted data, at one length and at four times that."""

import time
from collections.abc import Callable

import numpy as np
import torch
from torch.distributions import Dirichlet, HalfNormal, LogNormal, Normal, Poisson, Uniform

import bbvi
from bbvi import distributions as bd

SCALE = 0.3  # planted in every job, as the latent "scale"
Job = tuple[Callable, dict]


def run(quick: bool) -> list[dict]:
    """``z`` is the planted scale's distance from the posterior's mean, in its sds."""
    return [_row(job, size) for job in JOBS for size in ((100, 400) if quick else (900, 3600))]


def _row(job: Callable[[int, np.random.Generator], Job], size: int) -> dict:
    torch.manual_seed(0)
    model, data = job(size, np.random.default_rng(0))
    start = time.perf_counter()
    posterior = bbvi.fit(model, data, observed="y")
    seconds, scale = time.perf_counter() - start, posterior.sample(2000, seed=0)["scale"]
    z = ((SCALE - scale.mean()) / scale.std()).item()
    name = f"{job.__name__}, {size:,}"
    return {"job": name, "tool": "bbvi", "seconds": seconds, "z": z, "reliable": posterior.reliable}


def walk(size: int, random: np.random.Generator) -> Job:
    def model(latent, batch):
        level = latent(
            "level", bd.RandomWalk(batch["t"], latent("scale", HalfNormal(1.0)), Normal(0.0, 10.0))
        )
        return Normal(level, latent("noise", HalfNormal(2.0)))

    return model, {"t": np.arange(size), "y": random.normal(random.normal(0, SCALE, size).cumsum())}


def smooth(size: int, random: np.random.Generator) -> Job:
    def model(latent, batch):
        wide = Normal(0.0, 10.0)
        return Normal(latent("f", bd.SmoothWalk(size, latent("scale", HalfNormal(1.0)), wide, wide)), 1.0)

    return model, {"y": random.normal(random.normal(0, SCALE, size).cumsum().cumsum())}


def volatility(size: int, random: np.random.Generator) -> Job:
    def model(latent, batch):
        lag, scale = latent("lag", Uniform(-1.0, 1.0)), latent("scale", HalfNormal(1.0))
        h = latent("h", bd.AutoRegressive(size, lag, scale, latent("mean", Normal(0.0, 3.0))))
        return Normal(0.0, h.exp())

    return model, {"y": random.normal(0, bd.AutoRegressive(size, 0.9, SCALE).sample().exp())}


def field(size: int, random: np.random.Generator) -> Job:
    """Two rectangles that do not touch."""
    cells = np.arange(size).reshape(2, round(size**0.5) // 2, -1)
    first = np.r_[cells[:, 1:].ravel(), cells[..., 1:].ravel()]
    graph = bd.Graph(first, np.r_[cells[:, :-1].ravel(), cells[..., :-1].ravel()], size)

    def model(latent, batch):
        effect = latent("effect", bd.ICAR(graph, latent("scale", HalfNormal(1.0))))
        return Poisson((latent("level", Normal(0.0, 5.0)) + effect).exp())

    return model, {"y": random.poisson((3 + bd.ICAR(graph, SCALE).sample()).exp())}


def sines(size: int, random: np.random.Generator) -> Job:
    basis, x = bd.SineBasis(-3.0, 23.0, 30), torch.tensor(random.uniform(0, 20, size))

    def model(latent, batch):
        prior = basis.prior(latent("scale", HalfNormal(1.0)), latent("length", LogNormal(0.3, 0.3)))
        return Normal(basis(batch["x"]) @ latent("weights", prior), 0.3)

    return model, {"x": x, "y": random.normal(basis(x) @ basis.prior(SCALE, 1.3).sample().double(), 0.3)}


def regimes(size: int, random: np.random.Generator) -> Job:
    def model(latent, batch):
        chain = bd.MarkovChain(size, [0.5, 0.5], latent("transition", Dirichlet(torch.ones(2, 2))))
        means = latent("means", bd.Ordered(Normal(torch.zeros(2), 2.0)))
        return bd.HiddenMarkov(chain, Normal(means, latent("scale", HalfNormal(1.0))))

    return model, {"y": random.normal((random.random(size) < 0.1).cumsum() % 2, SCALE)}


JOBS = (walk, smooth, volatility, field, sines, regimes)
