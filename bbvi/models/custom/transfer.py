"""Whether, and how, a fit of the user's model says anything of other rows than its own.

It does if each row's distribution, given the latents, is the same whatever rows stand beside it. That is
found out by running the model on parts of the data, with draws from the posterior.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bbvi.core.bijections import elementary
from bbvi.core.densities import log_prob
from bbvi.core.latent import Values
from bbvi.core.model import Model
from bbvi.core.observations import observations, observe
from bbvi.data.dataset import Batch, Dataset
from bbvi.errors import InputError
from bbvi.models.custom.anchored import Anchored, Reduction
from bbvi.models.custom.extension import Extending, inputs_of
from bbvi.models.predictive import each_draw
from bbvi.models.scoring import agree, unlike_draws

TRIAL_ROWS = 1024


@dataclass
class Transfer:
    """What new rows need to know of the training rows. The defaults suit a model that needs nothing."""

    separable: bool = True  # a row's distribution, given the latents, needs no other row
    joint: bool = False  # the model returns one distribution over all its rows
    statistics: dict[int, list[Tensor]] = field(default_factory=dict)  # these two as in `Anchored`
    growing: list[int] = field(default_factory=list)
    inputs: Values = field(default_factory=dict)  # these two as in `Extending`
    extensible: list[str] = field(default_factory=list)
    calls: int = 0  # of reductions, in one run
    wraps: bool = True  # the model indexes with negative numbers on the training rows too

    def anchored(self, model: Model, *, watched: bool = False) -> Anchored:
        return Anchored(model, self.statistics, self.growing, watched=watched)

    def extended(self, model: Model, draws: Values, batch: Batch) -> Values:
        """The draws of the globals, with all the elements that these rows need."""
        changing, anchored = [*self.inputs, *self.extensible], self.anchored(model)

        def one(draw: Values) -> Values:
            anchored(latent := Extending(draw, batch.size, self.inputs, self.extensible), batch)
            return {name: latent.values[name] for name in changing}

        return draws | each_draw(one, draws) if changing else draws

    def check(self, model: Model, draw: Values, batch: Batch) -> None:
        """Refuse rows on which the fitted model cannot be run, or on which it goes astray."""
        try:
            trial = _Trial(model, self, draw, batch)
        except InputError:
            raise
        except (RuntimeError, IndexError, ValueError) as error:
            raise InputError(
                f"The fitted model does not run on these rows ({error!s:.200}). They may have a group or a "
                "time for which the fit has no latent."
            ) from error
        if trial.wraps and not self.wraps:
            raise InputError(
                "These rows make an index negative: they lie before the first group or time of the fit."
            )
        if self.statistics and len(trial.reductions) != self.calls:
            raise InputError("The model takes other steps on these rows than it took on the training rows.")

    def holds_for(self, model: Model, draw: Values, data: Dataset) -> bool:
        """Whether these rows, too, are each unmoved by the others."""
        if not self.separable:
            return False
        rows = np.arange(min(len(data), TRIAL_ROWS))
        try:
            whole = _Trial(model, self, draw, data.batch(rows))
        except Exception:  # `check` names the cause
            return len(rows) == len(data)
        return False not in whole.agreements(data)


def survey(model: Model, draws: Values, data: Dataset) -> Transfer:
    """From the training rows, and some draws of the posterior."""
    first, unlike = unlike_draws(draws)
    batch, half = data.whole(), next(_parts(len(data)))
    whole = _Trial(model, transfer := Transfer(), first, batch)
    joint = whole.output is not None and not observe(whole.output, batch, model.observed).dim()
    transfer.joint, transfer.calls, transfer.wraps = joint, len(whole.reductions), whole.wraps
    try:
        if whole.reductions or whole.inputs:
            again = _Trial(model, transfer, unlike, batch)
            transfer.inputs = {k: v for k, v in whole.inputs.items() if v.equal(again.inputs[k])}
            whole = _Trial(model, transfer, first, batch) if transfer.inputs else whole
            transfer.statistics = _statistics(whole, again, whole.on(data.batch(half), half))
    except Exception:  # the user's code needs all its rows
        return Transfer(separable=False, joint=joint, inputs=transfer.inputs)
    agreements = list(whole.agreements(data))
    if not agreements[0] or False in agreements:
        return Transfer(separable=False, joint=joint, inputs=transfer.inputs)
    for number, (value, *_) in transfer.statistics.items():
        if whole.reductions[number].name in ("max", "amax") and not value.dim() and not whole.has_factor:
            _let_grow(transfer, number, whole, data.batch(half), half)
    return transfer


def _statistics(whole: _Trial, again: _Trial, part: _Trial) -> dict[int, list[Tensor]]:
    """The reductions over the rows that no latent moves."""

    def fixed(on_all: Reduction, redrawn: Reduction, on_some: Reduction) -> bool:
        results = zip(on_all.results, redrawn.results, on_some.results, strict=False)
        return on_all.shape != on_some.shape and all(a.equal(b) and a.shape == c.shape for a, b, c in results)

    calls = zip(whole.reductions, again.reductions, part.reductions, strict=False)
    return {number: each[0].results for number, each in enumerate(calls) if fixed(*each)}


def _let_grow(transfer: Transfer, number: int, whole: _Trial, batch: Batch, rows: np.ndarray) -> None:
    """A maximum may grow if all that a larger one does is to lengthen latents, whose new ends no row sees."""
    larger = transfer.statistics | {number: [transfer.statistics[number][0] + 1]}
    shared = [name for name in whole.shapes if name not in whole.latent.locals]
    with suppress(Exception):
        grown = whole.on(batch, rows, replace(transfer, statistics=larger, extensible=shared))
        longer = [name for name in shared if grown.shapes[name] != whole.shapes[name]]
        if longer and whole.agrees(grown, rows):
            transfer.growing.append(number)
            transfer.extensible += [k for k in longer if k not in (*transfer.inputs, *transfer.extensible)]


def _parts(rows: int) -> Iterator[np.ndarray]:
    """Half of the rows in order; all of them, or many, out of order; and a few on their own."""
    order = np.random.default_rng(0).permutation(rows)[:TRIAL_ROWS]
    yield np.sort(order[: max(1, len(order) // 2)])
    yield from (order, np.sort(order[-2:]), order[:1], np.array([rows - 1]))


class _Placed(Extending):
    """Gives a process a value that depends on the place alone, so that any rows can be compared exactly."""

    has_factor = False

    def moved(self, process: Any, inputs: Tensor, value: Tensor) -> Tensor:
        places = process.inputs.reshape(len(process.inputs), -1).to(value.dtype)
        return value.mean(-1, keepdim=True) + 0.1 * places.sum(1).sin()

    def factor(self, name: str, value: Tensor) -> None:
        self.has_factor = True
        super().factor(name, value)


class _Trial:
    """One run under one draw, and what it says of each row."""

    def __init__(self, model: Model, transfer: Transfer, draw: Values, batch: Batch) -> None:
        self.model, self.transfer, self.draw, self.batch = model, transfer, draw, batch
        self.latent = latent = _Placed(draw, batch.size, transfer.inputs, transfer.extensible)
        output = (anchored := transfer.anchored(model, watched=True))(latent, batch)
        self.reductions, self.wraps, self.has_factor = anchored.reductions, anchored.wraps, latent.has_factor
        self.shapes = {name: value.shape for name, value in latent.values.items()}
        self.inputs = {k: at for k, prior in latent.priors.items() if (at := inputs_of(prior)) is not None}
        self.terms = [
            latent.likelihood,
            *(log_prob(latent.priors[k], latent.values[k]) for k in latent.locals),
        ]
        self.output, self.event = output, getattr(elementary(output), "event_shape", ())
        if output is not None:
            self.terms += _description(elementary(output), batch, model.observed)

    def on(self, batch: Batch, rows: np.ndarray, transfer: Transfer | None = None) -> _Trial:
        """The same draw on some of the rows."""
        own = {name: self.latent.values[name][rows] for name in self.latent.locals}
        own |= {name: self.latent.values[name] for name in self.transfer.extensible}
        return _Trial(self.model, transfer or self.transfer, self.draw | own, batch)

    def agrees(self, part: _Trial, rows: np.ndarray, count: int | None = None) -> bool:
        """Whether ``part``, or its first ``count`` rows, has these rows' terms. A factor may tie locals."""
        pairs = [(mine[rows][:count], its[:count]) for mine, its in zip(self.terms, part.terms, strict=True)]
        pairs += [(self.latent.factors, part.latent.factors)] if self.latent.locals else []
        return self.event == part.event and all(agree(*pair, self.model.dtype) for pair in pairs)

    def agreements(self, data: Dataset) -> Iterator[bool | None]:
        """Whether each part of the rows agrees; None if the model refuses it, which is no wrong answer."""
        trials = [(data.batch(rows), rows, None) for rows in _parts(self.batch.size)]
        stranger = data.batch(twice := np.zeros(2, int))  # a lone row needs company that differs from it
        for name in data.table.columns.keys() & stranger.keys():
            stranger[name] = torch.stack([stranger[name][0], stranger[name][0] // 2])
        for batch, rows, count in [*trials, (stranger, twice, 1)]:
            try:
                yield self.agrees(self.on(batch, rows), rows, count)
            except Exception:
                yield None


def _description(output: Any, batch: Batch, observed: Any) -> list[Tensor]:
    """Each row's mean, variance and log density, as far as the distribution and the rows have them."""
    found = []
    for name in ("mean", "variance", "logits"):
        with suppress(NotImplementedError, AttributeError, RuntimeError):
            found.append(torch.as_tensor(getattr(output, name)))
    if observed in batch:
        found.append(log_prob(output, observations(batch, observed)))
    return [v if v.shape[:1] == (batch.size,) else v.expand(batch.size, *v.shape) for v in found]
