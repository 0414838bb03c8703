"""A fitted encoder, and what it can say of any rows."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Normal

from bbvi import objectives
from bbvi.core.approximation import Pool
from bbvi.core.generative import GenerativeModel
from bbvi.core.joint import Joint
from bbvi.core.latent import Values
from bbvi.core.sites import Site
from bbvi.core.supports import elementary
from bbvi.data.dataset import EXTREME, FILLED, SEEN, Batch, Dataset
from bbvi.errors import InputError
from bbvi.families.encoder import Autoencoder, Encoder, Inputs
from bbvi.families.guide import Guide
from bbvi.networks.modes import evaluating
from bbvi.networks.products import quick_products
from bbvi.objectives import ELBO, Terms
from bbvi.objectives.evaluator import Evaluator
from bbvi.objectives.gradients import surrogate
from bbvi.settings import Settings
from bbvi.torch_state import CPU, generator, scope

ENCODED_ROWS = 1024
CHUNK_CELLS = 2**19
GLOBAL_DRAWS = 4  # each row is scored under so many
DRAWS, DRAWS_OF_LARGE, LARGE_MODEL = 128, 16, 100_000  # a row's importance draws; parameters
POLISH_STEPS, POLISH_DRAWS, POLISH_RATE = 80, 8, 0.15


class Inferred(NamedTuple):
    """Some rows under q. Each part holds equally many draws of the locals, under one draw of the globals."""

    batch: Batch
    factors: Values
    parts: list[Terms]

    @property
    def log_ratios(self) -> Tensor:
        return torch.cat([part.log_ratios for part in self.parts]).nan_to_num(-math.inf, -math.inf, -math.inf)

    @property
    def log_likelihood(self) -> Tensor:
        return objectives.iwae(self.log_ratios)

    @property
    def runs(self) -> list[tuple[Any, Batch]]:
        """What the model returned for each part, and the copies of the rows that it was given."""
        return [(part.rows.output, part.rows.run.batch) for part in self.parts if part.rows]

    @property
    def weights(self) -> Tensor:
        """The importance weight of each value that the parts have for a row, as (values, rows)."""
        by_part = self.log_ratios.softmax(0).chunk(len(self.parts))
        conditionals = (part.rows and part.rows.conditional for part in self.parts)
        each = [(w if c is None else w * c).flatten() for w, c in zip(by_part, conditionals, strict=True)]
        return torch.cat(each).view(-1, self.batch.size)

    def expected(self, values: list[Tensor]) -> Tensor:
        """The importance-weighted mean of a value that each part has for each of its draws and rows."""
        weights = self.weights
        return torch.einsum(
            "sn,sn...->n...", weights, torch.cat(values).unflatten(0, weights.shape).to(weights)
        )

    def resampled(self, values: list[Tensor]) -> Tensor:
        """For each row, one of those values by its weight."""
        weights = self.weights
        chosen = torch.multinomial(weights.T, 1)[:, 0]
        return torch.cat(values).unflatten(0, weights.shape)[chosen, torch.arange(self.batch.size)]


class Encoded(Pool):
    """Draws of the globals (and of a small data set's locals), with a guide that gives any row's locals."""

    kind = "encoded"

    def __init__(
        self, draws: Values, count: int, model: GenerativeModel, guide: Guide, layout: dict[str, Any]
    ) -> None:
        """``layout`` has the model's sites, the names of those that are summed out or the user's, and
        whether the locals are ``plain``: Normal codes for a decoder."""
        super().__init__(draws, torch.full((count,), 1 / count, device=CPU))
        self.model, self.guide, self.layout = model, guide, layout
        self.sites = {
            name: Site(name, local, torch.Size(shape), options)
            for name, local, shape, options in layout["sites"]
        }
        self.autoencoder = model if isinstance(model, Autoencoder) else None

    @classmethod
    def of(cls, evaluator: Evaluator, draws: Values, count: int) -> Encoded:
        """With a copy of the encoder on the CPU, which later steps leave alone."""
        joint, live = evaluator.joint, evaluator.guide
        sites = [
            [s.name, s.local, list(s.shape), s.options if s.options is None else s.options.cpu()]
            for s in joint.sites.values()
        ]
        guide = Guide(Settings(guide=live.custom))
        guide.reached = live.reached
        guide.encoder = copy.deepcopy(live.encoder, {id(joint.model): joint.model})
        layout = {"sites": sites, "summable": sorted(evaluator.summed), "direct": sorted(joint.direct)}
        priors = (joint.trace.priors[name] for name, site in joint.sites.items() if site.local)
        plain = evaluator.decodes and all(type(elementary(prior)) is Normal for prior in priors)
        return cls(draws, count, joint.model, guide.to(CPU), layout | {"plain": plain})

    @property
    def default_draws(self) -> int:
        large = sum(parameter.numel() for parameter in self.model.parameters()) > LARGE_MODEL
        return DRAWS_OF_LARGE if large else DRAWS

    def known(self, index: int) -> Values:
        """One draw of the globals."""
        return {name: self.draws[name][index] for name, site in self.sites.items() if not site.local}

    def infer(
        self, data: Dataset, draws: int | None = None, *, summing: bool = True, seed: int | None = None
    ) -> Iterator[Inferred]:
        """Consecutive runs of the rows. Without a ``seed``, a row's result is the same in any file."""
        draws, data = draws or self.default_draws, data.on_cpu()
        groups = math.gcd(draws, GLOBAL_DRAWS) if self.known(0) else 1
        with self._running():
            evaluator = self._evaluator(data, summing or self.guide.encoder is None)
        draws = (
            draws if any(s.local and s.name not in evaluator.summed for s in self.sites.values()) else groups
        )
        cells = (evaluator.row_cells + 64) * draws * evaluator.combinations
        for batch in data.chunks(math.ceil(CHUNK_CELLS / cells), sharded=False):
            with self._running(), quick_products():
                factors, random = self.factors(batch, data), generator(0)
                shared: dict[str, Any] = {"factors": factors, "keys": _keys(batch, data)}
                chosen = list(range(groups))
                if seed is not None:
                    random, shared["keys"] = generator(seed, int(batch.numbers[0])), None
                    chosen = torch.randint(len(self.weights), (groups,), generator=random).tolist()
                parts = [
                    next(
                        evaluator.given_globals(
                            batch, draws // groups, random, known=self.known(group), **shared
                        )
                    )
                    for group in chosen
                ]
            yield Inferred(batch, factors, parts)

    def factors(self, batch: Batch, data: Dataset) -> Values:
        """The encoder's, but fitted afresh for rows with gaps that it has not learned to see past."""
        if (encoder := self.guide.encoder) is None:
            return {}
        factors = encoder.factors(batch)
        if SEEN in batch and (unfamiliar := _unfamiliar(batch[SEEN], self.model.gap_shares)).any():  # type: ignore[arg-type]
            own = {name: value[unfamiliar] for name, value in factors.items()}
            for name, value in self._polished(batch.take(unfamiliar), own, data).items():
                factors[name][unfamiliar] = value
        return factors

    def codes(self, data: Dataset) -> Iterator[Values]:
        """`means` for consecutive runs of the rows, without running the model where q alone gives them."""
        if not self._plain_codes:
            yield from map(self.means, self.infer(data, summing=False))
            return
        for batch in data.chunks(ENCODED_ROWS, sharded=False):
            with self._running(), quick_products():
                codes = self._codes(self.factors(batch, data))
            yield codes

    def means(self, inferred: Inferred) -> Values:
        """Each row's mean of each local. A discrete one has each option's probability, or of two, 1's."""
        means, parts = self._codes(inferred.factors), inferred.parts
        for name, site in self.sites.items():
            if site.local and not (name in means and (site.categories or self._plain_codes)):
                values = [part.rows.values[name] for part in parts]  # type: ignore[union-attr]
                if site.options is not None and site.options.dim() == 1 and site.categories > 2:
                    values = [value[..., None] == site.options for value in values]
                means[name] = inferred.expected(values)
        return means

    def local_draws(self, data: Dataset, batch: Batch, known: Values, count: int) -> Values:
        """One draw of each row's locals for each of ``count`` draws of the globals."""
        with self._running():
            evaluator, factors = self._evaluator(data, True), self.factors(batch, data)
            return evaluator.jointly(batch, count, generator(0), known=known, factors=factors).values

    @property
    def _plain_codes(self) -> bool:
        """Whether the encoder's own means are the locals'."""
        return bool(
            (self.autoencoder or self.layout["plain"])
            and self.guide.custom is None
            and self.guide.encoder
            and self.guide.encoder.head != "flow"
        )

    def _codes(self, factors: Values) -> Values:
        codes = {}
        for name, value in factors.items():
            categories = self.sites[name].categories
            codes[name] = value.softmax(-1) if categories else value[..., 0]
            codes[name] = codes[name][..., 1] if categories == 2 else codes[name]
        return codes

    @contextmanager
    def _running(self) -> Iterator[None]:
        with scope(self.model.dtype), evaluating(self.model), evaluating(self.guide), torch.no_grad():
            yield

    def _evaluator(self, data: Dataset, summing: bool) -> Evaluator:
        rows, encoder = data.on_cpu(np.arange(min(2, len(data)))), self.guide.encoder
        if encoder and (name := min(encoder.inputs.columns.keys() - rows.whole().keys(), default=None)):
            raise InputError(f"The encoder reads the column {name!r}, which these rows lack.")
        joint = Joint(self.model, rows, recentre=False)
        joint.direct = frozenset(self.layout["direct"])
        return Evaluator(
            joint, self.guide, frozenset(self.layout["summable"] if summing else ()), nested=True
        )

    def _polished(self, batch: Batch, factors: Values, data: Dataset) -> Values:
        """Adam works element by element, so each row climbs its own ELBO."""
        evaluator, random, known, keys = (
            self._evaluator(data, False),
            generator(1),
            self.known(0),
            _keys(batch, data),
        )
        with torch.enable_grad():
            free = {name: value.clone().requires_grad_() for name, value in factors.items()}
            optimizer = torch.optim.Adam(free.values(), betas=(0.8, 0.9), maximize=True)
            for step in range(POLISH_STEPS):
                optimizer.zero_grad()
                optimizer.param_groups[0]["lr"] = POLISH_RATE * (1 - step / POLISH_STEPS)
                (terms,) = evaluator.given_globals(
                    batch, POLISH_DRAWS, random, known=known, factors=free, keys=keys
                )
                (batch.size * surrogate(ELBO(), terms)).backward(inputs=list(free.values()))
                optimizer.step()
        return {
            name: torch.where(value.isfinite(), value.detach(), factors[name]) for name, value in free.items()
        }

    def snapshot(self) -> dict[str, Any]:
        encoder = self.guide.encoder
        described = encoder and {"columns": encoder.inputs.columns, "head": encoder.head}
        state = {
            "draws": self.draws,
            "count": len(self.weights),
            "encoder": described,
            "weights": self.guide.state_dict(),
        }
        return state | self.layout

    @classmethod
    def restore(cls, snapshot: dict[str, Any], model: GenerativeModel) -> Encoded:
        """The entry ``guide`` is a fresh `Guide` around the code that the user has passed again."""
        guide, layout = snapshot["guide"], {name: snapshot[name] for name in ("sites", "summable", "direct")}
        layout["plain"] = snapshot.get("plain", False)
        fitted = cls(snapshot["draws"], snapshot["count"], model.eval(), guide, layout)
        with scope(model.dtype):
            if described := snapshot["encoder"]:
                model.explicit_locals = True
                sites = [
                    site for site in fitted.sites.values() if site.local and site.name not in layout["direct"]
                ]
                inputs, width = (
                    Inputs(model, described["columns"], guide.network is not None),
                    len(snapshot["weights"]["encoder.centre"]),
                )
                guide.take_encoder(lambda own: Encoder(sites, inputs, width, described["head"], own))
            guide.load_state_dict(snapshot["weights"])
        return fitted


def _unfamiliar(seen: Tensor, shares: Tensor) -> Tensor:
    """Which rows lack a cell that no training row lacked, or far more cells than those did."""
    missing = ~seen.flatten(1)
    return (missing & (shares == 0)).any(1) | (missing.sum(1) > 2 * shares.sum() + 2)


def _keys(batch: Batch, data: Dataset) -> Tensor:
    """A hash of each row's cells, whatever fills its gaps."""
    columns = {k: v for k, v in batch.items() if k not in (*data.constants, SEEN, FILLED, EXTREME)}
    if SEEN in batch:
        name = str(data.encoding.observed)
        columns[name] = columns[name].where(batch[SEEN], 0.0)
    cells = [value.nan_to_num() for value in columns.values()]
    bits = torch.cat([value.reshape(batch.size, -1).float() for value in cells], 1).view(torch.int32)
    return (bits * torch.arange(1, bits.shape[1] + 1)).sum(1)
