"""The objective of an encoder and the globals beside it: on a minibatch, and over many rows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bbvi import distributed, objectives
from bbvi.amortized import gradients
from bbvi.amortized.guide import Guide
from bbvi.amortized.ratios import Ratios, RowTerms
from bbvi.core.latent import Values
from bbvi.core.layout import Layout
from bbvi.data.dataset import Batch, Dataset
from bbvi.families.encoder_globals import Globals
from bbvi.settings import Settings

WATCHED_ROWS, OUTLYING = 1000, 0.02
CHUNK_CELLS = {"cpu": 2**18, "other": 2**24}


class Terms(NamedTuple):
    ratios: Ratios
    shared: Any  # log p − log q of the globals, and the factors


@dataclass
class Bound:
    guide: Guide
    shared: Globals
    terms: RowTerms
    settings: Settings
    rows: int  # of the training data
    draws: int  # of each row's locals, in a step

    def __post_init__(self) -> None:
        self.layout = Layout((site for site in self.guide.sites.values() if not site.local), 0)
        self.importance_weighted = self.settings.objective == "iwae"

    def globals(self, count: int, random: torch.Generator) -> tuple[Values, Any]:
        """Unconstrained draws, and log q at each."""
        if not self.layout.size:
            return {}, [0.0]
        points, log_q = self.shared(count, random)
        return self.layout.unpack(points, points), log_q

    def __call__(
        self, batch: Batch, draws: int, random: torch.Generator, *, analytic: bool, shared: Any = None
    ) -> Terms:
        """At a fresh draw of the globals, or at the ``shared`` one that `globals` gave."""
        return next(self._each(batch, draws, random, analytic, shared or self.globals(1, random)))

    def loss(self, batch: Batch, weight: float, step: int, random: torch.Generator) -> tuple[Tensor, Terms]:
        """This process's part of minus the objective, in nats a row; ``weight`` scales its rows to all.

        An antithetic pair of globals cancels the minibatch's noise from the gradient of their spread. A
        decoder is too costly to run twice for the few latents of its likelihood.
        """
        count, totals = 2 if self.layout.size and not self.guide.autoencoder else 1, []
        for terms in self._each(
            batch, self.draws, random, not self.importance_weighted, self.globals(count, random)
        ):
            ratios, shared = terms
            if self.importance_weighted:
                surrogate = gradients.importance_weighted(ratios)[1]
            else:
                surrogate = gradients.weighted_elbo(ratios, self._kl_weights(ratios, weight, step))[1]
            total = (surrogate + ratios.imitation if self.terms.summed else surrogate).sum()
            totals.append(total + shared * (batch.size / self.rows) if torch.is_tensor(shared) else total)
        return sum(totals[1:], totals[0]) * (-weight / self.rows / count), terms

    def _each(
        self, batch: Batch, draws: int, random: torch.Generator, analytic: bool, shared: Any
    ) -> Iterator[Terms]:
        """The terms under each draw of the globals, with the same noise for the locals."""
        (points, log_qs), factors = shared, self.guide.factors(batch)
        state = random.get_state() if len(log_qs) > 1 else None
        for index, log_q in enumerate(log_qs):
            if state is not None:
                random.set_state(state)
            inputs = {name: value[index] for name, value in points.items()}
            ratios = self.terms(batch, factors, draws, random, inputs=inputs, analytic=analytic)
            yield Terms(ratios, ratios.shared - log_q)

    def watched(self, data: Dataset, random: torch.Generator) -> list[float]:
        """Over these rows, the means of the objective (without the globals' term) and of the ELBO.

        The objective's lowest rows are raised to the next, or one outlier would decide when to stop.
        """
        draws = self.draws if self.importance_weighted else min(16, math.ceil(WATCHED_ROWS / len(data)))
        found, weights = torch.zeros(2, len(data)), dict.fromkeys(self.guide.sites, self.settings.kl_weight)
        for batch in data.chunks(self.chunk_rows(data, draws)):
            ratios = self(batch, draws, random, analytic=not self.importance_weighted).ratios
            found[1, batch.rows] = objectives.elbo(ratios.log_ratios)
            for name, term in ratios.divergences.items() if self.settings.free_bits else ():
                ratios.divergences[name] = term + (self._least(name, term) - term.mean((0, 1))).clamp(min=0)
            bounds = (
                gradients.importance_weighted(ratios)
                if self.importance_weighted
                else gradients.weighted_elbo(ratios, weights)
            )
            found[0, batch.rows] = bounds[0]
        objective, elbo = distributed.total(found)[0].nan_to_num(-math.inf, -math.inf, -math.inf)
        floor = objective.quantile(OUTLYING, interpolation="higher")
        return torch.stack([objective.clamp(min=floor).mean(), elbo.mean()]).tolist()

    def elbo(self, data: Dataset, passes: int, alike: torch.Generator, own: torch.Generator) -> Tensor:
        """Independent estimates for all the rows. ``alike`` is the same stream in every process."""
        totals = []
        for _ in range(passes):
            shared, total = self.globals(1, alike), torch.zeros((), dtype=torch.float64)
            for batch in data.chunks(self.chunk_rows(data, 1)):
                ratios, common = self(batch, 1, own, analytic=True, shared=shared)
                total += objectives.elbo(ratios.log_ratios).sum() + common * (batch.size / len(data))
            totals.append(total)
        return distributed.total(torch.stack(totals))[0]

    def variance(self, batch: Batch, random: torch.Generator) -> float:
        """Of one `elbo` estimate, as far as these rows tell; each global adds about a half."""
        log_ratios = self(batch, 2, random, analytic=True).ratios.log_ratios
        return self.rows * log_ratios.var(0).mean().item() + self.layout.size / 2

    def chunk_rows(self, data: Dataset, draws: int) -> int:
        cells = len(self.guide.encoder.centre) * draws * self.terms.combinations + 64
        return math.ceil(CHUNK_CELLS["cpu" if data.device.type == "cpu" else "other"] / cells)

    def _least(self, name: str, divergence: Tensor) -> float:
        """The free nats of each entry of a local's divergence."""
        return self.settings.free_bits * self.guide.sites[name].size / divergence.shape[2]

    def _kl_weights(self, ratios: Ratios, weight: float, step: int) -> dict[str, Any]:
        beta = self.settings.kl_weight * min(1.0, (step + 1) / (self.settings.kl_warmup or 1))
        if not self.settings.free_bits:
            return {} if beta == 1 else dict.fromkeys(ratios.divergences, beta)
        parts = (term.detach().mean(0).sum(0) * (weight / self.rows) for term in ratios.divergences.values())
        means = zip(ratios.divergences.items(), distributed.total(*parts), strict=True)
        return {name: beta * (mean > self._least(name, term)) for (name, term), mean in means}
