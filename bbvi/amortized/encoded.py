"""A fitted encoder, and what it can say of any rows."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bbvi import objectives
from bbvi.amortized.gradients import weighted_elbo
from bbvi.amortized.guide import Autoencoder, Guide
from bbvi.amortized.ratios import Ratios, RowTerms
from bbvi.core.approximation import Pool
from bbvi.core.generative import GenerativeModel
from bbvi.core.joint import Joint
from bbvi.core.latent import Values
from bbvi.core.sites import Site
from bbvi.data.dataset import Batch, Dataset
from bbvi.errors import InputError
from bbvi.families.encoder import draw
from bbvi.networks.products import quick_products
from bbvi.torch_state import CPU, generator, scope

CHUNK_CELLS = 2**19
GLOBAL_DRAWS = 4  # each row is scored under so many
DRAWS, DRAWS_OF_LARGE, LARGE_MODEL = 128, 16, 100_000  # a row's importance draws; parameters
POLISH_STEPS, POLISH_DRAWS, POLISH_RATE = 80, 8, 0.15


class Inferred(NamedTuple):
    """Some rows under q. Each part holds equally many draws of the locals, under one draw of the globals."""

    batch: Batch
    factors: Values
    parts: list[Ratios]

    @property
    def log_ratios(self) -> Tensor:
        return torch.cat([part.log_ratios for part in self.parts]).nan_to_num(-math.inf, -math.inf, -math.inf)

    @property
    def log_likelihood(self) -> Tensor:
        return objectives.iwae(self.log_ratios)

    def expected(self, values: list[Tensor]) -> Tensor:
        """The importance-weighted mean of a value that each part has for each of its draws and rows."""
        by_part = self.log_ratios.softmax(0).chunk(len(self.parts))
        weights = torch.cat(
            [(w * part.conditional).flatten() for w, part in zip(by_part, self.parts, strict=True)]
        )
        weights = weights.view(-1, self.batch.size)
        return torch.einsum(
            "sn,sn...->n...", weights, torch.cat(values).unflatten(0, weights.shape).to(weights)
        )


class Encoded(Pool):
    """Draws of the globals (and of a small data set's locals), with the encoder of any row's locals."""

    kind = "encoded"

    def __init__(self, draws: Values, count: int, guide: Guide, summable: list[str]) -> None:
        super().__init__(draws, torch.full((count,), 1 / count, device=CPU))
        self.guide, self.summable = guide, summable

    @property
    def default_draws(self) -> int:
        large = sum(parameter.numel() for parameter in self.guide.model.parameters()) > LARGE_MODEL
        return DRAWS_OF_LARGE if large else DRAWS

    def known(self, index: int) -> Values:
        """One draw of the globals."""
        return {name: value[index] for name, value in self.draws.items() if not self.guide.sites[name].local}

    def infer(self, data: Dataset, draws: int | None = None, *, summing: bool = True) -> Iterator[Inferred]:
        """Consecutive runs of the rows. A row's result is the same in any file."""
        draws, guide, data = draws or self.default_draws, self.guide, data.on_cpu()
        groups = math.gcd(draws, GLOBAL_DRAWS) if self.known(0) else 1
        with scope(guide.model.dtype):
            terms = self._terms(data, self.summable if summing else [])
        draws = draws if terms.drawn else groups
        cells = (len(guide.encoder.centre) + 64) * draws * terms.combinations
        for batch in data.chunks(math.ceil(CHUNK_CELLS / cells), sharded=False):
            with scope(guide.model.dtype), quick_products(), torch.no_grad():
                random, keys = generator(0), _keys(batch, data)
                factors = self.factors(batch, data)
                parts = [
                    terms(batch, factors, draws // groups, random, known=self.known(group), keys=keys)
                    for group in range(groups)
                ]
            yield Inferred(batch, factors, parts)

    def factors(self, batch: Batch, data: Dataset) -> Values:
        """The encoder's, but fitted afresh for rows with gaps that it has not learned to see past."""
        guide = self.guide
        for name in guide.columns.keys() - batch.keys():
            raise InputError(f"The encoder reads the column {name!r}, which these rows lack.")
        factors = guide.factors(batch)
        unfamiliar = guide.autoencoder.unfamiliar(batch) if guide.autoencoder else None
        if unfamiliar is not None and unfamiliar.any():
            columns = {k: v[unfamiliar] if k not in data.constants else v for k, v in batch.items()}
            rows = Batch(columns, batch.levels, slice(0, int(unfamiliar.sum())))
            polished = self._polished(
                rows, {name: value[unfamiliar] for name, value in factors.items()}, data
            )
            for name, value in polished.items():
                factors[name][unfamiliar] = value
        return factors

    def codes(self, factors: Values) -> Values:
        """q's unconstrained means, and its probabilities: of 1 if there are two options, else of each."""
        codes = {}
        for name, value in factors.items():
            categories = self.guide.sites[name].categories
            codes[name] = value.softmax(-1) if categories else value[..., 0]
            codes[name] = codes[name][..., 1] if categories == 2 else codes[name]
        return codes

    def local_means(self, inferred: Inferred) -> Values:
        """As `codes`, but continuous locals are on their own scale, and importance-weighted."""
        continuous = [site.name for site in self.guide.encoder.sites if not site.categories]
        means = {
            name: inferred.expected([part.values[name] for part in inferred.parts]) for name in continuous
        }
        return self.codes(inferred.factors) | means

    def local_draws(self, data: Dataset, batch: Batch, known: Values, count: int) -> Values:
        """One draw of each row's locals for each of ``count`` draws of the globals."""
        guide, random = self.guide, generator(0)
        joint = Joint(guide.model, data.on_cpu(np.arange(1)), recentre=False)
        with torch.no_grad():
            factors = self.factors(batch, data)
            drawn = [site for site in guide.encoder.sites if site.name not in self.summable]
            inputs = {site.name: draw(site, factors[site.name], count, random) for site in drawn}
            values = values_at(joint, inputs, batch, known, random)
        return {name: value.expand(count, *value.shape[1:]) for name, value in values.items()}

    def _terms(self, data: Dataset, summed: list[str]) -> RowTerms:
        return RowTerms(self.guide.model, self.guide.sites, summed, (), data.constants.keys())

    def _polished(self, batch: Batch, factors: Values, data: Dataset) -> Values:
        """Adam works element by element, so each row climbs its own ELBO."""
        terms, random, known = self._terms(data, []), generator(1), self.known(0)
        keys = _keys(batch, data)
        with torch.inference_mode(False), torch.enable_grad():
            free = {name: value.clone().requires_grad_() for name, value in factors.items()}
            optimizer = torch.optim.Adam(free.values(), betas=(0.8, 0.9), maximize=True)
            for step in range(POLISH_STEPS):
                optimizer.zero_grad()
                optimizer.param_groups[0]["lr"] = POLISH_RATE * (1 - step / POLISH_STEPS)
                ratios = terms(batch, free, POLISH_DRAWS, random, known=known, analytic=True, keys=keys)
                weighted_elbo(ratios, {})[1].sum().backward(inputs=list(free.values()))
                optimizer.step()
        return {
            name: torch.where(value.isfinite(), value.detach(), factors[name]) for name, value in free.items()
        }

    def snapshot(self) -> dict[str, Any]:
        guide = self.guide
        return {
            "draws": self.draws,
            "count": len(self.weights),
            "sites": [
                [site.name, site.local, list(site.shape), site.options] for site in guide.sites.values()
            ],
            "columns": guide.columns,
            "summable": self.summable,
            "weights": guide.encoder.state_dict(),
        }

    @classmethod
    def restore(cls, snapshot: dict[str, Any], model: GenerativeModel) -> Encoded:
        """The entry ``encoder`` is the user's network, if the run had one."""
        sites = {
            name: Site(name, local, torch.Size(shape), options)
            for name, local, shape, options in snapshot["sites"]
        }
        model.explicit_locals = True
        with scope(model.dtype):
            guide = Guide(model.eval(), sites, snapshot["columns"], snapshot.get("encoder"))
            guide.build(len(snapshot["weights"]["centre"]))
            guide.encoder.eval().load_state_dict(snapshot["weights"])
            return cls(snapshot["draws"], snapshot["count"], guide, snapshot["summable"])


def values_at(joint: Joint, inputs: Values, batch: Batch, known: Values, random: torch.Generator) -> Values:
    """The latents on their own scales, for many draws of their inputs."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        return joint(inputs, batch, known=known, record=random).values


def _keys(batch: Batch, data: Dataset) -> Tensor:
    """A hash of each row's cells, whatever fills its gaps."""
    cells = [value for name, value in batch.items() if name not in data.constants]
    if "seen" in batch and isinstance(data.encoding, Autoencoder):
        cells = [
            value * batch["seen"] + 0.0 if value is batch["x"] else value
            for value in cells
            if value is not batch["seen"]
        ]
    bits = torch.cat([value.reshape(batch.size, -1).float() for value in cells], 1).view(torch.int32)
    return (bits * torch.arange(1, bits.shape[1] + 1)).sum(1)
