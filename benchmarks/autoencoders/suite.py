"""The jobs of the suite."""

import gzip
import os
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
from torch import nn
from torch.distributions import Bernoulli, Independent, Normal

import bbvi
from bbvi.models import VAE
from benchmarks.autoencoders.recipe import HIDDEN, LATENTS, PIXELS, Recipe
from benchmarks.autoencoders.with_torch import bare, under_pyro
from benchmarks.clock import StepClock
from benchmarks.measure import installed, timed

DEBIAN = "/usr/share/datasets/fashion-mnist"
PEER_EPOCHS, MOST_EPOCHS = 10, 4
QUICK_ROWS = 5000


class HandWritten(nn.Module):
    """The built-in VAE's decoder, as a model of one's own."""

    def __init__(self) -> None:
        super().__init__()
        self.decoder = nn.Sequential(nn.Linear(LATENTS, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, PIXELS))

    def forward(self, latent, batch):
        code = latent.local("z", Independent(Normal(torch.zeros(LATENTS), 1.0), 1))
        return Bernoulli(logits=self.decoder(code))


def run(quick: bool) -> list[dict]:
    x, test = (
        images("train")[: QUICK_ROWS if quick else None],
        images("t10k")[: QUICK_ROWS if quick else None],
    )
    peers = {"torch": bare} | ({"Pyro": under_pyro} if installed("pyro") else {})
    if installed("numpyro"):
        from benchmarks.autoencoders.with_numpyro import under_numpyro

        peers["NumPyro"] = under_numpyro
    job = "time to the target"
    theirs = [_row(job, tool, PEER_EPOCHS, *fit(Recipe(PEER_EPOCHS), x, test)) for tool, fit in peers.items()]
    _ours(x[:256], test[:1], 1)  # the first fit's imports
    for epochs in range(1, MOST_EPOCHS + 1):
        ours = _row(job, "bbvi", epochs, *_ours(x, test, epochs))
        if ours["test ELBO"] > theirs[0]["test ELBO"]:
            break
    else:
        ours["job"] = "target not reached"
    plain = _row(job, "bbvi, float32", epochs, *_ours(x, test, epochs, precision="float32"))
    own = _row(
        job,
        "bbvi, written by hand",
        epochs,
        *_ours(x, test, epochs, HandWritten(), observed="x", family="encoder"),
    )
    job, recipe = "bbvi's schedule", Recipe(MOST_EPOCHS, tuned=True)
    scheduled = [_row(job, "bbvi", MOST_EPOCHS, *_ours(x, test, MOST_EPOCHS))]
    scheduled += [
        _row(job, f"{tool}, tuned", MOST_EPOCHS, *fit(recipe, x, test)) for tool, fit in peers.items()
    ]
    return [ours, plain, own, *theirs, *scheduled, *_overhead(x, 50 if quick else 300)]


def images(part: str) -> np.ndarray:
    packed = (Path(os.environ.get("FASHION_MNIST", DEBIAN)) / f"{part}-images-idx3-ubyte.gz").read_bytes()
    return np.uint8(np.frombuffer(gzip.decompress(packed), np.uint8, offset=16).reshape(-1, PIXELS) > 127)


def _ours(x: np.ndarray, test: np.ndarray, epochs: int, model=None, **settings) -> tuple[float, float]:
    posterior, seconds = timed(bbvi.fit, model or VAE(LATENTS, HIDDEN), x, max_epochs=epochs, **settings)
    return seconds, posterior.score(test, draws=1).mean().item()  # with one draw, the score is the ELBO


def _row(job: str, tool: str, epochs: int, seconds: float, elbo: float) -> dict:
    figures = {"seconds": seconds, "epochs": epochs, "an epoch": seconds / epochs, "test ELBO": elbo}
    return {"job": job, "tool": tool, **figures}


def _through_lightning(x: np.ndarray, steps: int, callbacks: list) -> float:
    trainer = {"logger": (clock := StepClock()), "callbacks": callbacks}
    bbvi.fit(VAE(LATENTS, HIDDEN), x, max_steps=steps, trainer=trainer)
    return clock.seconds_a_step(steps)


def _in_a_loop(x: np.ndarray, steps: int) -> float:
    session = bbvi.ELBOModule(VAE(LATENTS, HIDDEN), x, max_steps=2 * steps).session
    update = session.update()
    with session.maths():
        session.step()
        return timed(list, (update.step() for _ in range(1, steps)))[1] / (steps - 1)


def _overhead(x: np.ndarray, steps: int) -> list[dict]:
    """With a user's callback, Lightning goes through its whole loop for every step."""
    ways = {
        "bbvi": lambda: _through_lightning(x, steps, []),
        "bbvi, with a callback": lambda: _through_lightning(x, steps, [pl.Callback()]),
        "the same steps in a loop": lambda: _in_a_loop(x, steps),
    }
    times = np.min([[way() for way in ways.values()] for _ in range(3)], 0)
    return [
        {"job": "one step", "tool": tool, "seconds": t} for tool, t in zip(ways, times.tolist(), strict=True)
    ]
