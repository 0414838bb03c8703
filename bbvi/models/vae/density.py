"""An autoencoder's density, and its way from a table to batches."""

from __future__ import annotations

import inspect
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Independent, Normal

from bbvi.core.latent import Latent
from bbvi.core.model import Model
from bbvi.data import extremes
from bbvi.data.dataset import EXTREME, FILLED, SEEN, Batch
from bbvi.data.table import Table
from bbvi.errors import InputError
from bbvi.families.encoder import Design
from bbvi.likelihoods import Likelihood, resolve
from bbvi.models import numeric_columns
from bbvi.models.arguments import check_choice, check_count
from bbvi.models.vae import cells, learning, mixed
from bbvi.networks.layers import Bypassed, channels_last, own_network, perceptron, tried, upward
from bbvi.networks.products import Dense
from bbvi.torch_state import scope

MOST_UNITS = 2**16


class Decoding(Model):
    name, observed, family, dtype = "vae", "x", "encoder", torch.float32
    robust = True  # extreme cells are left out of the fit
    likelihood: Likelihood
    origin: Tensor
    gain: Tensor

    def __init__(
        self,
        latent_dim: int | None = None,
        hidden: int | Sequence[int] | None = None,
        network: str | None = None,
        decoder: Any = None,
        likelihood: Any = None,
        columns: Sequence[str] | str | None = None,
    ) -> None:
        widths = hidden if isinstance(hidden, list | tuple) else [hidden]
        super().__init__(
            latent_dim=None if latent_dim is None else check_count("latent_dim", latent_dim, MOST_UNITS),
            hidden=None if hidden is None else [check_count("hidden", n, MOST_UNITS) for n in widths],
            network=None if network is None else check_choice("network", network, ("mlp", "conv")),
            decoder=decoder,
            likelihood=likelihood,
            columns=columns if columns is None or isinstance(columns, str) else [str(c) for c in columns],
        )
        self.likelihood = resolve("normal" if likelihood is None else likelihood)
        self.extras = self.likelihood.columns

    def forward(self, latent: Latent, batch: Batch) -> Any:
        code = self.code(latent)
        output = self.decoder(code).reshape(len(code), *self.origin.shape)
        return self.noise(latent, torch.addcmul(self.origin, self.gain, output), batch)

    def code(self, latent: Latent) -> Tensor:
        """Declares the local ``z``, and returns what the decoder takes."""
        size = self.learned["latent_dim"]
        return latent.local("z", Independent(Normal(torch.zeros(size), torch.ones(size)), 1))

    def noise(self, latent: Latent, predictor: Tensor, batch: Batch) -> Distribution:
        """A table's columns each have their own copy of the likelihood's latents; pixels share one."""
        if self.mixed:
            return self.mixed(latent, predictor, batch)
        return self.likelihood(latent, predictor, batch, self.likelihood.start.shape)

    # What the encoder is told

    @property
    def linear(self) -> bool:
        return not (self.learned["hidden"] or self.learned["image"] or self.arguments.get("decoder"))

    def encoder_design(self) -> Design:
        learned, gaps = self.learned, bool(self.learned["gaps"].any())
        hidden = [128, 128] if self.linear and gaps else learned["hidden"]  # gaps make q nonlinear in a row
        shape = (-1,) if self.likelihood.classes or self.mixed else learned["shape"]
        return Design(hidden, shape, learned["image"], gaps)

    def encoder_inputs(self, batch: Batch) -> Tensor:
        x, seen = batch["x"], batch.get(SEEN)
        if self.mixed:
            return self.mixed.inputs(x if seen is None else x.where(seen, torch.nan))
        if classes := self.likelihood.classes:
            x = (x[..., None] == torch.arange(classes)).to(x.dtype).flatten(1)
            seen = None if seen is None else seen.repeat_interleave(classes, 1)
        elif self.likelihood.roles:  # successes, as a share of the trials
            x = x / batch[self.extras[0]][:, None].clamp(min=1)
        elif self.likelihood.link == "log_scale":
            x = x.log()
        elif self.likelihood.link != "identity" and self.learned["counts"]:
            x = x.log1p()
        return x if seen is None else torch.where(seen, x, torch.nan)

    @property
    def gap_shares(self) -> Tensor:
        return self.learned["gaps"]

    # From a table to batches

    def learn(self, table: Table) -> dict[str, Any]:
        if not len(table):
            raise InputError("The data has no rows.")
        chooses, wanted = self.arguments.get("likelihood", "") is None, self.arguments["columns"]
        most_levels = cells.MOST_CLASSES if self.likelihood.link == "softmax" or (chooses and wanted) else 0
        most_levels = most_levels or (
            min(cells.MOST_LEVELS, len(table) // cells.ROWS_A_LEVEL) if chooses else 0
        )
        learned = cells.choose(table, wanted, self.extras, most_levels)
        return self._learn_cells(cells.select(table, learned, self.extras), learned, mixes=chooses)

    def _learn_cells(self, table: Table, learned: dict[str, Any], *, mixes: bool) -> dict[str, Any]:
        learned = learned | cells.survey(table, learned)
        sample = cells.sample(table, learned)
        natural = learned["whole"] and learned["least"].min().item() >= 0
        learned["counts"] = natural and learned["greatest"].max().item() > 1
        learned["bernoulli"] = (
            natural and not learned["counts"] and self.arguments.get("likelihood", "") is None
        )
        learned["latent_dim"] = self.arguments["latent_dim"] or self.default_latent_dim(len(learned["gaps"]))
        likelihood = resolve("bernoulli") if learned["bernoulli"] else self.likelihood
        learned |= learning.layers(likelihood, self.arguments, learned)
        kinds = mixed.kinds(sample, learned) if mixes and not learned["array"] else {}
        if kinds and list(kinds) not in (["normal"], ["bernoulli"]):
            learned["kinds"] = kinds
            return learned | mixed.units(sample, len(table), learned)
        learned |= learning.fences(likelihood, sample, len(table), learned) if self.robust else {}
        return learned | learning.units(likelihood, sample, learned)

    def adopt_format_1(self, table: Table) -> None:
        """It had one likelihood for all the columns, and kept every cell."""
        if self.learned.keys() & {"kinds", "fences"}:
            self.robust = False
            chosen = {k: v for k, v in self.learned.items() if k not in ("kinds", "fences")}
            self.adopt(self._learn_cells(table, chosen, mixes=False))

    def default_latent_dim(self, width: int) -> int:
        return max(1, min(20, width - 1, round(1.5 * math.sqrt(width))))

    def adopt(self, learned: dict[str, Any]) -> None:
        super().adopt(learned)
        self.dtype = torch.float64 if learned["float64"] else torch.float32
        self.likelihood = resolve("bernoulli") if learned["bernoulli"] else self.likelihood
        self.mixed = mixed.Mixed(learned) if "kinds" in learned else None
        if not self.mixed:
            self.likelihood.adopt(learned["calibration"])
        for name in ("origin", "gain"):
            self.register_buffer(name, learned[name], persistent=False)
        with scope(self.dtype):
            self.decoder = self._decoder().to(self.dtype)
        self.to(self.dtype)

    @property
    def code_width(self) -> int:
        return self.learned["latent_dim"]

    def _decoder(self) -> nn.Module:
        learned, outputs = self.learned, self.origin.numel()
        if self.arguments.get("decoder") is not None:
            given = _sized(self.arguments["decoder"], self.code_width, outputs)
            decoder = own_network(given, "decoder").to("cpu", self.dtype)
            if (found := tried(decoder, torch.zeros(2, self.code_width), "decoder").shape[1]) != outputs:
                raise InputError(f"The decoder gives {found:,} values a row, but the data needs {outputs:,}.")
            return decoder
        sizes = [self.code_width, *learned["hidden"][::-1]]
        if learned["image"]:
            network = upward(sizes, learned["image"], interleaved=channels_last(learned["shape"]))
        else:
            network = nn.Sequential(*perceptron(sizes), Dense(sizes[-1], outputs))
        return Bypassed(network, sizes[0], outputs) if learned["image"] or len(sizes) > 2 else network

    def select(self, table: Table, *, training: bool) -> Table:
        table = cells.select(table, self.learned, self.extras)
        for likelihood, own in mixed.parts(self.learned) if self.mixed else [(self.likelihood, self.learned)]:
            if not (self.mixed and likelihood.link == "softmax"):  # levels have been checked
                learning.check_support(likelihood, table, own)
        return replace(table, notes=table.notes + numeric_columns.notes(self.learned)) if training else table

    def usable(self, table: Table) -> np.ndarray:
        """A row needs one cell, and all that the likelihood reads."""
        x = cells.matrix(table, self.learned)
        empty = np.isnan(x).all(1) if cells.has_gaps(x) else np.zeros(len(table), bool)
        return ~np.any([empty, *(table.missing(name) for name in self.extras)], axis=0)

    def encode(self, table: Table) -> dict[str, Any]:
        x = cells.matrix(table, self.learned)
        batch = {name: np.asarray(table.columns[name], np.float64) for name in self.extras}
        if cells.has_gaps(x):
            batch[SEEN] = ~np.isnan(x)
            x = np.where(batch[SEEN], x, self.learned["fill"].numpy())
        if (extreme := extremes.beyond(x, self.learned.get("fences"))).any():
            batch[FILLED] = np.where(extreme, self.learned["fill"].numpy(), x)
            batch[EXTREME], batch[SEEN] = extreme, ~extreme & batch.get(SEEN, True)
        return batch | {"x": x.astype(np.float64 if self.learned["float64"] else np.float32, copy=False)}


def _sized(maker: Any, inputs: int, outputs: int) -> Any:
    """A decoder's class or function that needs two arguments gets the sizes of a code and of a row."""
    if isinstance(maker, nn.Module) or not callable(maker):
        return maker
    parameters = inspect.signature(maker).parameters.values()
    needed = [p for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    return partial(maker, inputs, outputs) if len(needed) == 2 else maker
