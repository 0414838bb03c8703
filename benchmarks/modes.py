"""Posteriors with several modes, or with a lesser mode at the start, against masses that are known.

`error` is the worst seed's gap between the draws' share in one region and its true mass, which is exact or
comes from a grid. `right` counts the seeds on which that gap is under 0.05.
"""

import math
import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import HalfNormal, LogNormal, Normal, StudentT, Uniform

import bbvi
from benchmarks.accuracy import DRAWS
from benchmarks.measure import timed

RIGHT = 0.05


class Job(NamedTuple):
    fit: Callable[..., "bbvi.Posterior"]
    region: Callable[[dict[str, Tensor]], Tensor]
    mass: float


def blobs(size: int, gap: float, sds: tuple[float, float], weight: float, df: float = 1000.0) -> Job:
    """Two modes, `gap` apart along the diagonal; the second has this weight."""
    centres = torch.tensor([[-0.3], [0.7]], dtype=torch.float64) * gap / size**0.5
    parts = StudentT(df, centres, torch.tensor(sds, dtype=torch.float64)[:, None])
    logs = torch.tensor([1 - weight, weight], dtype=torch.float64).log()
    fit = partial(bbvi.fit_density, lambda z: (parts.log_prob(z).sum(-1) + logs).logsumexp(0), size)
    return Job(fit, lambda draws: (parts.log_prob(draws["z"][:, None]).sum(-1) + logs).argmax(1), weight)


def frequency(highest: float) -> Job:
    random = np.random.default_rng(0)
    t = random.uniform(0, 30, 80)
    y = 1.5 * np.sin(0.62 * highest * t + 0.5) + random.normal(0, 0.7, 80)

    def model(latent, batch):
        angle, size = (
            latent("w", Uniform(0.0, highest)) * batch["t"],
            latent("a", Normal(torch.zeros(2), 2.0)),
        )
        return Normal(size[0] * angle.sin() + size[1] * angle.cos(), latent("s", HalfNormal(2.0)))

    fit = partial(bbvi.fit, model, {"t": t, "y": y}, observed="y")
    return Job(fit, lambda draws: (draws["w"] - 0.62 * highest).abs() < 0.1, 1.0)


def lines() -> Job:
    """Three lines of a spectrum, each with its own height and place."""
    x, places = np.linspace(0, 100, 200), np.array([12.0, 35.0, 88.0])
    y = np.exp(-(((x[:, None] - places) / 2) ** 2)) @ [3.0, 5.0, 2.0] + np.random.default_rng(0).normal(
        0, 0.3, 200
    )

    def model(latent, batch):
        offsets = batch["x"][:, None] - latent("centre", Uniform(torch.zeros(3), 100.0))
        shapes = (-((offsets / latent("width", LogNormal(1.0, 0.5))) ** 2)).exp()
        return Normal(
            shapes @ latent("height", HalfNormal(torch.full((3,), 5.0))), latent("s", HalfNormal(1.0))
        )

    def found(draws: dict[str, Tensor]) -> Tensor:
        return ((draws["centre"].sort(1).values - torch.tensor(places)).abs() < 1).all(1)

    return Job(partial(bbvi.fit, model, {"x": x, "y": y}, observed="y"), found, 1.0)


def flip_flop() -> Job:
    """A drug's absorption and elimination rates can trade places, if its volume changes to suit."""
    t = torch.tensor([0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12], dtype=torch.float64)
    priors = LogNormal(torch.tensor([-0.2, -1.0, -0.8], dtype=torch.float64), 0.8)

    def level(p: Tensor, t: Tensor) -> Tensor:
        into, out, volume = p[..., None].unbind(-2)
        return (into / (volume * (into - out)) * ((-out * t).exp() - (-into * t).exp())).log()

    y = level(t.new_tensor([1.5, 0.25, 1.0]), t) + torch.tensor(np.random.default_rng(0).normal(0, 0.1, 10))
    grid = torch.cartesian_prod(
        *(torch.linspace(-2.6 + k / 99, 1.2, 170, dtype=torch.float64) for k in (0, 1, 2))
    )
    logs = [-((level(p.exp(), t) - y) / 0.1).square().sum(1) / 2 for p in grid.split(2**16)]
    mass = (torch.cat(logs) + priors.base_dist.log_prob(grid).sum(1)).nan_to_num(-np.inf).softmax(0)

    def model(latent, batch):
        return Normal(level(latent("p", priors), batch["t"]), 0.1)

    fit = partial(bbvi.fit, model, {"t": t, "y": y}, observed="y")
    return Job(
        fit, lambda draws: draws["p"][:, 0] > draws["p"][:, 1], mass[grid[:, 0] > grid[:, 1]].sum().item()
    )


def mirrored_source() -> Job:
    """Distances from two sensors place a source on either side of the line between them."""
    sensors = torch.tensor([[-2.0, -1.0], [2.0, 1.0]], dtype=torch.float64).repeat(4, 1)
    y = (sensors - torch.tensor([0.0, 3.0])).norm(dim=1) + torch.tensor(
        np.random.default_rng(0).normal(0, 0.1, 8)
    )

    def model(latent, batch):
        return Normal((batch["at"] - latent("p", Normal(torch.zeros(2), 5.0))).norm(dim=1), 0.1)

    fit = partial(bbvi.fit, model, {"at": sensors, "y": y}, observed="y")
    return Job(fit, lambda draws: 2 * draws["p"][:, 1] > draws["p"][:, 0], 0.5)


def in_a_hierarchy(groups: int) -> Job:
    """A slope that enters as a square, beside group effects. Its prior alone sets the odds of its sign."""
    random, group = np.random.default_rng(0), np.arange(8 * groups) % groups
    x = random.normal(size=len(group))
    y = 5 + random.normal(size=groups)[group] + 4 * x + random.normal(0, 0.5, len(group))

    def model(latent, batch):
        prior = Normal(latent("mean", Normal(0.0, 10.0)), latent("sd", HalfNormal(5.0))).expand([groups])
        slope = latent("root", Normal(0.3, 1.0)) ** 2
        return Normal(
            latent("a", prior)[batch["g"].long()] + slope * batch["x"], latent("s", HalfNormal(2.0))
        )

    fit = partial(bbvi.fit, model, {"g": group, "x": x, "y": y}, observed="y")
    return Job(fit, lambda draws: draws["root"] > 0, 1 / (1 + math.exp(-2 * 0.3 * 2)))


JOBS = {
    "2 dimensions, far apart": partial(blobs, 2, 200, (1, 1), 0.7),
    "2 dimensions, one narrow": partial(blobs, 2, 20, (2, 0.3), 0.4),
    "2 dimensions, heavy tails": partial(blobs, 2, 20, (1, 1), 0.25, 3.0),
    "10 dimensions": partial(blobs, 10, 20, (1, 1), 0.6),
    "10 dimensions, one wide": partial(blobs, 10, 30, (0.5, 2), 0.5),
    "50 dimensions": partial(blobs, 50, 20, (1, 1), 0.8),
    "frequency, 25 peaks": partial(frequency, 6.0),
    "frequency, 150 peaks": partial(frequency, 35.0),
    "three lines": lines,
    "among 10 groups": partial(in_a_hierarchy, 10),
    "among 200 groups": partial(in_a_hierarchy, 200),
    "flip-flop": flip_flop,
    "mirrored source": mirrored_source,
}


def run(quick: bool) -> list[dict]:
    return [_row(name, job(), range(1 if quick else 5)) for name, job in JOBS.items()]


def _row(name: str, job: Job, seeds: range) -> dict:
    fits, seconds = zip(*(timed(job.fit, seed=seed) for seed in seeds), strict=True)
    errors = [abs(job.region(fit.sample(DRAWS)).double().mean().item() - job.mass) for fit in fits]
    return {
        "job": name,
        "tool": "bbvi",
        "seconds": statistics.median(seconds),
        "mass": job.mass,
        "error": max(errors),
        "right": sum(error < RIGHT for error in errors),
        "reliable": sum(fit.reliable for fit in fits),
        "wrong but reliable": sum(fit.reliable and e >= RIGHT for fit, e in zip(fits, errors, strict=True)),
    }
