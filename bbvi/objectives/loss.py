"""What an optimiser descends: minus the objective in nats a row, on a step's rows and fresh draws."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from bbvi import distributed
from bbvi.data.dataset import Batch, Dataset
from bbvi.families.guide import Guide
from bbvi.networks.products import quick_products
from bbvi.objectives.bounds import ELBO, Bound, Renyi, elbo
from bbvi.objectives.estimator import Estimator
from bbvi.objectives.evaluator import Evaluator
from bbvi.objectives.gradients import Objective, evaluated, surrogate
from bbvi.objectives.terms import Terms, total
from bbvi.torch_state import generator, seeded

Figures = dict[str, Tensor]
CHECK_STEPS = 40, 500  # the objective is watched once an epoch, within these limits
WATCHED_ROWS, WATCHED_DRAWS, OUTLYING = 1000, 64, 0.02
ROW_TOLERANCE, TOLERANCE = 0.002, 0.01  # nats a row under an encoder, and otherwise nats in all
MOST_ROUNDING = 5e-5  # nats a cell that bfloat16 may cost
CHUNK_CELLS = {"cpu": 2**18, "other": 2**24}
PICTURE_ROWS = 16
STEP, CHECK = 10, 11  # random streams


@dataclass
class Loss(ABC):
    data: Dataset
    total_rows: float  # more than the data has, if it is a sample of a long DataLoader
    batch_size: int
    draws: int
    seed: int

    sharded = False  # whether each process has only its own rows' part of the gradient
    holds_out = False

    @property
    def check_steps(self) -> int:
        return max(CHECK_STEPS[0], min(self.data.steps_per_epoch(self.batch_size), CHECK_STEPS[1]))

    @property
    def tolerance(self) -> float:
        """A gain in the watched objective that is too small to matter."""
        return TOLERANCE / self.total_rows

    @abstractmethod
    def __call__(
        self, index: int, step: int, given: Batch | None, *, figures: bool
    ) -> tuple[Tensor, Figures]:
        """For the batch with this ``index``, or the one ``given`` by a DataLoader; with curves if asked."""

    @abstractmethod
    def watch(self, *, pictures: bool) -> tuple[float, dict[str, Any]]:
        """The objective on the same rows and noise every time, and further curves."""

    def snapshot(self) -> dict[str, Any]:
        return {}

    def restore(self, snapshot: dict[str, Any]) -> None:  # noqa: B027
        pass

    def _minibatch(self, index: int, given: Batch | None) -> tuple[Batch, float]:
        """This process's rows, and the weight that scales the processes' sum to all rows."""
        if given is None:
            return self.data.minibatch(index, self.batch_size, self.seed)
        return given, self.total_rows / (given.size * distributed.processes())


@dataclass
class FamilyLoss(Loss):
    """The plain ELBO of a `Family`. It needs no term for each row, so it adds them up chunk by chunk."""

    estimator: Estimator
    guide: Guide

    def __call__(
        self, index: int, step: int, given: Batch | None, *, figures: bool
    ) -> tuple[Tensor, Figures]:
        family, whole = self.guide.family, given is None and self.batch_size >= len(self.data)
        noise = family.noise(self.draws, generator(self.seed, STEP, index), matched=False).first(self.draws)
        minibatch = None if whole else self._minibatch(index, given)
        estimate = self.estimator(family, noise, parameters=True, minibatch=minibatch)
        slope = estimate.surrogate(family)
        curves = {name: torch.tensor(value) for name, value in estimate.terms().items()} if figures else {}
        return (slope.detach() - slope - estimate.elbo) / self.total_rows, curves

    def watch(self, *, pictures: bool) -> tuple[float, dict[str, Any]]:
        family, target = self.guide.family, self.estimator.target
        count = target.affordable(0.1, self.draws, max(self.draws, 4 * WATCHED_DRAWS))
        terms = self.estimator(family, family.noise(count, generator(self.seed, CHECK)))
        return terms.terms(self.total_rows / len(self.data))["elbo"] / self.total_rows, {}


@dataclass
class BatchLoss(Loss):
    """Any objective of any guide, from a batch's `Terms`."""

    evaluator: Evaluator
    objective: Objective
    held_out: Dataset | None
    reduced: bool = False  # multiply large layers in bfloat16
    insists: bool = False  # even if that changes the objective
    autocast: bool = False  # every layer, as a Trainer's precision asks

    def __post_init__(self) -> None:
        self.nested, self.holds_out = self.evaluator.nested, self.held_out is not None
        self.sharded = self.nested or (self.evaluator.exchangeable and not isinstance(self.objective, Renyi))
        self.watched = self.held_out or self.data
        if self.held_out is None and self.nested:
            self.watched = self.data.subset(self.data.random_rows(WATCHED_ROWS, self.seed))
        self.unit = 1.0  # of the objective, in nats a row

    @property
    def check_steps(self) -> int:
        return max(super().check_steps, len(self.watched) // self.batch_size if self.nested else 0)

    @property
    def tolerance(self) -> float:
        return self.unit * (ROW_TOLERANCE if self.nested else super().tolerance)

    def __call__(
        self, index: int, step: int, given: Batch | None, *, figures: bool
    ) -> tuple[Tensor, Figures]:
        if self.sharded or given is not None:
            batch, weight = self._minibatch(index, given)
        else:
            with distributed.among(1):
                batch, weight = self._minibatch(index, None)
        share = weight * batch.size / self.total_rows
        batch = batch if batch.size else self.data.batch(slice(0, 1))  # to keep in step with the others
        random = generator(self.seed, STEP, index, distributed.rank() if self.sharded else 0)
        values = []
        with self._precision(self.reduced):
            for terms, extra in self._terms(batch, random):
                terms.step, terms.share = step, share
                value = surrogate(
                    self.objective, terms, independent_rows=self.evaluator.joint.rows_independent
                )
                values.append(value if extra is None else value + extra)
        loss = total(values) * (-share / len(values))
        if not figures:
            return loss, {}
        with torch.no_grad():
            bound = share * (self.total_rows * row_elbos(terms).mean() + elbo(terms.global_log_ratios))
            likelihood = share * self.total_rows * terms.log_likelihood.mean()
        return loss, {"elbo": bound, "log_likelihood": likelihood, "kl": likelihood - bound}

    def watch(self, *, pictures: bool) -> tuple[float, dict[str, Any]]:
        objective, bound = self._watch(reduced=False)
        if self.reduced and not self.insists:
            rounding = abs(self._watch(reduced=True)[0] - objective)
            self.reduced = rounding < MOST_ROUNDING * self.evaluator.row_cells
        curves = self._pictures() if pictures else {}
        return objective, curves | ({"held_out_elbo": bound} if self.holds_out else {})

    def snapshot(self) -> dict[str, Any]:
        return {"reduced": self.reduced}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.reduced &= snapshot["reduced"]

    def _terms(self, batch: Batch, random: torch.Generator) -> Iterator[tuple[Terms, Tensor | None]]:
        """With what the encoder learns beside the objective.

        An antithetic pair of globals cancels the minibatch's noise from the gradient of their spread. A
        decoder is too costly to run twice for the few latents of its likelihood.
        """
        evaluator, encoder = self.evaluator, self.evaluator.guide.encoder
        if not self.nested:
            yield evaluator.jointly(batch, self.draws, random), None
            return
        paired = evaluator.layout.size and not evaluator.decodes and type(self.objective) is ELBO
        factors = encoder.factors(batch) if encoder else {}
        for terms in evaluator.given_globals(
            batch, self.draws, random, count=2 if paired else 1, factors=factors
        ):
            yield terms, evaluator.imitation(terms, factors) if encoder and evaluator.summed else None

    def _precision(self, reduced: bool) -> Any:
        if not self.nested:
            return nullcontext()
        return (
            torch.autocast(self.data.device.type, torch.bfloat16)
            if self.autocast
            else quick_products(reduced=reduced)
        )

    def _watch(self, reduced: bool) -> list[float]:
        """The means of the objective and of the rows' ELBO."""
        evaluator, objective, data = self.evaluator, self.objective, self.watched
        random = generator(self.seed, CHECK, distributed.rank() if self.nested else 0)
        with quick_products(reduced=reduced) if self.nested else nullcontext():
            if self.nested and isinstance(objective, Bound):
                return self._watch_rows(objective, random)
            with distributed.among(1):
                repeats = max(1, WATCHED_DRAWS // self.draws) if not self.nested else 1
                batches = list(
                    itertools.islice(
                        data.chunks(self.batch_size), max(1, 8 * WATCHED_ROWS // self.batch_size)
                    )
                )
                found: list[Tensor] = []
                for batch in batches * repeats:
                    terms = evaluator(batch, self.draws, generator(self.seed, CHECK, len(found)))
                    found.append(torch.stack([value := evaluated(objective, terms), row_elbos(terms).mean()]))
                if not isinstance(objective, Bound):
                    raised = evaluated(objective, replace(terms, log_likelihood=terms.log_likelihood + 1))
                    self.unit = abs(float(raised - value)) or 1.0
        return torch.stack(found).mean(0).tolist()

    def _watch_rows(self, objective: Bound, random: torch.Generator) -> list[float]:
        """The objective's lowest rows are raised to the next, or one outlier would decide when to stop."""
        evaluator, data = self.evaluator, self.watched
        draws = min(16, math.ceil(WATCHED_ROWS / len(data))) if type(objective) is ELBO else self.draws
        found = torch.zeros(2, len(data))
        for batch in data.chunks(chunk_rows(evaluator, draws)):
            with distributed.among(1):
                terms = evaluator(batch, draws, random)
                found[0, batch.rows], found[1, batch.rows] = objective.by_row(terms), row_elbos(terms)
        by_row, bound = distributed.total(found)[0].nan_to_num(-math.inf, -math.inf, -math.inf)
        floor = by_row.quantile(OUTLYING, interpolation="higher")
        return torch.stack([by_row.clamp(min=floor).mean(), bound.mean()]).tolist()

    def _pictures(self) -> dict[str, Any]:
        if (autoencoder := self.evaluator.autoencoder) is None or not self.nested:
            return {}
        rows = self.watched.batch(self.watched.random_rows(PICTURE_ROWS, 0))
        drawing = (
            replace(self.evaluator, summed=frozenset()) if self.evaluator.guide.encoder else self.evaluator
        )
        values = drawing(rows, 1, generator(0)).values
        with seeded(0):
            return autoencoder.pictures(rows, {name: value[0] for name, value in values.items()})


def row_elbos(terms: Terms) -> Tensor:
    return ELBO().by_row(terms)


def chunk_rows(evaluator: Evaluator, draws: int) -> int:
    cells = evaluator.row_cells * draws * evaluator.combinations + 64
    return math.ceil(CHUNK_CELLS["cpu" if evaluator.joint.data.device.type == "cpu" else "other"] / cells)
