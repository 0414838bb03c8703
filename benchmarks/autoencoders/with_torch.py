"""The VAE as a bare torch loop, and under Pyro's SVI. Each returns its seconds and its test ELBO a row."""

import numpy as np
import torch
from torch import nn

from benchmarks.autoencoders.recipe import HIDDEN, LATENTS, PIXELS, Recipe
from benchmarks.measure import timed


class Networks(nn.Module):
    def __init__(self, recipe: Recipe, x: np.ndarray) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.encoder = nn.Sequential(nn.Linear(PIXELS, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 2 * LATENTS))
        self.decoder = nn.Sequential(nn.Linear(LATENTS, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, PIXELS))
        centre, logits = map(torch.from_numpy, recipe.offsets(x))
        self.centre = centre if recipe.tuned else None
        self.decoder[2].bias.data += logits

    def encode(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.encoder(x if self.centre is None else x - self.centre).chunk(2, 1)

    def elbo(self, x: torch.Tensor) -> torch.Tensor:
        loc, log_scale = self.encode(x)
        logits = self.decoder(loc + log_scale.exp() * torch.randn_like(loc))
        kl = (0.5 * ((2 * log_scale).exp() + loc.square() - 1) - log_scale).sum()
        return -(nn.functional.binary_cross_entropy_with_logits(logits, x, reduction="sum") + kl) / len(x)


def bare(recipe: Recipe, x: np.ndarray, test: np.ndarray) -> tuple[float, float]:
    networks = Networks(recipe, x)
    optimizer = torch.optim.Adam(networks.parameters(), betas=recipe.betas)

    def step(rows: torch.Tensor, rate: float) -> None:
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        (-networks.elbo(rows)).backward()
        optimizer.step()

    return _train(step, networks, recipe, x, test)


def under_pyro(recipe: Recipe, x: np.ndarray, test: np.ndarray) -> tuple[float, float]:
    import pyro
    from pyro import distributions

    networks = Networks(recipe, x)

    def model(rows: torch.Tensor) -> None:
        pyro.module("decoder", networks.decoder)
        with pyro.plate("rows", len(rows)):
            z = pyro.sample("z", distributions.Normal(torch.zeros(LATENTS), 1.0).to_event(1))
            pyro.sample("x", distributions.Bernoulli(logits=networks.decoder(z)).to_event(1), obs=rows)

    def guide(rows: torch.Tensor) -> None:
        pyro.module("encoder", networks.encoder)
        with pyro.plate("rows", len(rows)):
            loc, log_scale = networks.encode(rows)
            pyro.sample("z", distributions.Normal(loc, log_scale.exp()).to_event(1))

    pyro.clear_param_store()
    pyro.enable_validation(False)
    optimizer = pyro.optim.Adam({"lr": recipe.rates(len(x))[0], "betas": recipe.betas})
    svi = pyro.infer.SVI(model, guide, optimizer, pyro.infer.TraceMeanField_ELBO())

    def step(rows: torch.Tensor, rate: float) -> None:
        for one in optimizer.optim_objs.values():
            one.param_groups[0]["lr"] = rate
        svi.step(rows)

    return _train(step, networks, recipe, x, test)


def _train(step, networks: Networks, recipe: Recipe, x: np.ndarray, test: np.ndarray) -> tuple[float, float]:
    images, plan = torch.tensor(x).float(), zip(recipe.batches(len(x)), recipe.rates(len(x)), strict=True)
    seconds = timed(list, (step(images[rows], rate) for rows, rate in plan))[1]
    with torch.no_grad():
        return seconds, networks.elbo(torch.tensor(test).float()).item()
