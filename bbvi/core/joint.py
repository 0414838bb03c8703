"""log p(x, z) for many draws at once, from a model written for one."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from bbvi.core.angles import centres
from bbvi.core.centring import Pull
from bbvi.core.generative import GenerativeModel
from bbvi.core.latent import Values
from bbvi.core.mutation import mutable
from bbvi.core.observations import observe
from bbvi.core.run import VARYING, Enough, PartialRun, Run
from bbvi.core.singular import detour
from bbvi.core.sites import Site, Trace, trace
from bbvi.data.dataset import Batch, Dataset
from bbvi.errors import InputError
from bbvi.torch_state import generator, seeded

PROBE_CELLS = 2**21  # the model is first run on at most so much of the data
MOST_COMBINATIONS = 64  # of a row's discrete locals, for them to be summed out


class LogJoint(NamedTuple):
    """log p(x, z) = prior + factors + Σ rows (local_prior + likelihood), with draws on the first axis."""

    prior: Tensor
    factors: Tensor
    local_prior: Tensor
    likelihood: Tensor  # with summed-out locals, the whole of a row's term
    values: Values  # the latents, if recorded
    placed: Values  # each re-centred latent's u and log du/de on a last axis, if recorded


class RowJoint(NamedTuple):
    """The same under one draw of the globals, for (draws, rows) of the locals, with all that the run made.

    ``values``, ``priors`` and ``output`` have the combinations of summed-out labels, the draws and the rows
    on one axis.
    """

    shared: Tensor  # the globals' prior, and the factors
    likelihood: Tensor  # with summed-out locals, its mean under their conditional
    local_prior: Tensor  # all the rest of a row's term
    local_priors: Values
    conditional: Tensor | None  # of the summed-out locals, as (combinations, draws, rows)
    run: Run
    output: Any

    @property
    def values(self) -> Values:
        return self.run.values

    def by_draw(self) -> Values:
        """The globals, and the locals under the first combination, with the draws on the first axis."""
        shape, sites = self.likelihood.shape, self.run.sites
        return {
            name: value[: shape.numel()].unflatten(0, shape) if sites[name].local else value[None]
            for name, value in (self.run.known | self.values).items()
        }


class Joint:
    """A model's latents, and its log density as a function of their inputs (see `Site`)."""

    def __init__(self, model: GenerativeModel, data: Dataset, *, recentre: bool = True):
        self.model, self.data, self.recentre = model, data, recentre
        self.pulls: dict[str, Pull] = {}
        self.direct = frozenset[str]()  # as in `Run`
        self.vectorised: bool | None = None  # whether the model runs under vmap, once that is known
        cells = sum(value.numel() for value in data.batch(slice(0, 1)).values() if torch.is_tensor(value))
        if (rows := max(64, PROBE_CELLS // max(1, cells))) < len(data):
            try:
                self._survey(data.batch(data.random_rows(rows, 0)))
                if not self.coupled:
                    return
            except (RuntimeError, IndexError, ValueError):  # it may need all its rows
                if not data.in_memory:
                    raise
        self._survey(data.whole())

    def _survey(self, probe: Batch) -> None:
        self.centres: Values = {}
        self.probe, self.trace = probe, self.traced(probe, {})
        with seeded(0):
            self.centres = centres(self.model, probe, self.trace)
        if self.centres:
            self.trace = self.traced(probe, {})
        self.sites = self.trace.sites
        vars(self).pop("rows_independent", None)

    def traced(self, batch: Batch, given: Values) -> Trace:
        with seeded(0), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*requires_grad=True to a scalar")
            observed = self.model.observed
            return trace(self.model, observed, batch, given, recentre=self.recentre, centres=self.centres)

    @property
    def coupled(self) -> bool:
        """Whether the rows must stay together and in order."""
        return self.trace.has_factor or not self.rows_independent

    @cached_property
    def rows_independent(self) -> bool:
        """Whether some rows, shuffled and on their own, have the terms that they have among all."""
        random, inputs = generator(0), {}
        for name, start in self.trace.start.items():
            if categories := self.sites[name].categories:
                inputs[name] = torch.randint(categories, start.shape, generator=random)
            else:
                inputs[name] = start + 0.1 * torch.randn(start.shape, generator=random)
        numbers = self.probe.numbers
        order = np.random.default_rng(0).permutation(self.probe.size)
        tolerance = torch.finfo(self.model.dtype).eps ** 0.4
        same = partial(torch.testing.assert_close, rtol=tolerance, atol=tolerance, equal_nan=True)
        try:
            with torch.no_grad(), seeded(0):
                whole = self._terms(inputs, self.probe, {}, {}, False)
                # A rule such as "some row has label 1" shows only when all rows share their label.
                for site in [site for site in self.sites.values() if site.local and site.categories]:
                    for label in (0, site.categories - 1):
                        alike = inputs | {site.name: torch.full_like(inputs[site.name], label)}
                        same(self._terms(alike, self.probe, {}, {}, False)[:2], whole[:2])
                for rows in (order[: max(2, len(order) // 2)], order[-3:]):
                    own = {k: v[rows] if self.sites[k].local else v for k, v in inputs.items()}
                    part = self._terms(own, self.data.batch(numbers[rows]), {}, {}, False)
                    expected = whole.prior, whole.factors, whole.local_prior[rows], whole.likelihood[rows]
                    same(part[:4], expected)
        except (AssertionError, RuntimeError, IndexError, ValueError):
            return False
        return True

    def summable(self) -> list[Site]:
        """The discrete locals that can be summed out exactly."""
        sites = [site for site in self.sites.values() if site.local and site.categories]
        small = sum(site.size * math.log(site.categories) for site in sites) <= math.log(
            MOST_COMBINATIONS + 0.5
        )
        return sites if sites and small and self.rows_independent else []

    def __call__(
        self,
        inputs: Values,
        batch: Batch,
        *,
        nudges: Values | None = None,
        known: Values | None = None,
        record: torch.Generator | None = None,
    ) -> LogJoint:
        """The terms for each draw. Discrete locals with no inputs are summed out.

        ``known`` holds global latents at given values. With ``record`` the latents' values come back
        too, those summed out being drawn from their exact conditional.
        """
        nudges, known = nudges or {}, known or {}
        absent = [site for site in self.sites.values() if site.local and site.name not in inputs]
        combinations = {
            k: v.expand(-1, batch.size, *v.shape[2:]) for k, v in label_combinations(absent).items()
        }

        def one(inputs: Values, nudges: Values, known: Values, zero: Tensor) -> LogJoint:
            def at(labels: Values) -> LogJoint:
                return self._terms({**inputs, **labels}, batch, nudges, known, record is not None)

            with mutable(zero) if self.trace.watch.mutates else nullcontext():
                return self._map(at, combinations) if absent else at({})

        count = next((len(value) for value in (*inputs.values(), *known.values())), 1)
        terms = self._adaptively(lambda: self._map(one, inputs, nudges, known, torch.zeros(count)), count)
        return self._sum_out(terms, record) if absent else terms

    def declared(self, inputs: Values, batch: Batch, names: list[str]) -> Values:
        """The values of these latents for each draw."""

        def one(inputs: Values, zero: Tensor) -> LogJoint:
            run = PartialRun(
                self.sites, inputs, batch, self.pulls, {}, {}, self.direct, wanted=frozenset(names)
            )
            with mutable(zero) if self.trace.watch.mutates else nullcontext(), suppress(Enough):
                self.model(run, batch)
            return LogJoint(zero, zero, zero, zero, {name: run.values[name] for name in names}, {})

        if not names:
            return {}
        count, vectorised = len(inputs[names[0]]), self.vectorised
        values = self._adaptively(lambda: self._map(one, inputs, torch.zeros(count)), count).values
        self.vectorised = vectorised  # the rest of the model has not been tried
        return values

    def as_rows(self, inputs: Values, batch: Batch, draws: int, labels: Values, known: Values) -> RowJoint:
        """For independent rows, whose further draws and `label_combinations` can be run as further rows."""
        shape = (max(map(len, labels.values()), default=1), draws, batch.size)
        folded = {
            name: value.expand(*shape, *value.shape[2:]).flatten(0, 2) if self.sites[name].local else value[0]
            for name, value in inputs.items()
        }
        folded |= {k: v[:, None].expand(*shape, *v.shape[2:]).flatten(0, 2) for k, v in labels.items()}
        rows = batch.repeated(shape[0] * draws)
        run, output = self._scored(folded, rows, {}, known)
        shared = _total([*run.priors.values(), *run.factors], ())[None]
        likelihood, prior = (
            _total(terms, (rows.size,)) for terms in (run.local_factors, run.local_priors.values())
        )
        if not labels:
            each = {name: term.view(shape[1:]) for name, term in run.local_priors.items()}
            return RowJoint(
                shared, likelihood.view(shape[1:]), prior.view(shape[1:]), each, None, run, output
            )
        both = (likelihood + prior).view(shape)
        conditional = both.detach().softmax(0)
        likelihood = torch.where(conditional > 0, conditional * likelihood.view(shape), 0.0).sum(0)
        return RowJoint(shared, likelihood, both.logsumexp(0) - likelihood, {}, conditional, run, output)

    def run(self, inputs: Values, batch: Batch, nudges: Values, known: Values) -> tuple[Run, Any]:
        """One draw's run, and what the model returned."""
        run = Run(self.sites, inputs, batch, self.pulls, nudges, known, self.direct)
        output = self.model(run, batch)
        if name := min(self.sites.keys() - run.values.keys() - known.keys(), default=None):
            raise InputError(VARYING.format(name))
        return run, output

    def _scored(self, inputs: Values, batch: Batch, nudges: Values, known: Values) -> tuple[Run, Any]:
        """With the likelihood among its factors."""
        with detour(self.trace.watch.singular):
            run, output = self.run(inputs, batch, nudges, known)
            if output is not None:
                likelihood = observe(output, batch, self.model.observed, enforce=self.trace.moving_support)
                (run.local_factors if likelihood.dim() else run.factors).append(likelihood)
        return run, output

    def _terms(self, inputs: Values, batch: Batch, nudges: Values, known: Values, record: bool) -> LogJoint:
        run = self._scored(inputs, batch, nudges, known)[0]
        return LogJoint(
            _total(run.priors.values(), ()),
            _total(run.factors, ()),
            _total(run.local_priors.values(), (batch.size,)),
            _total(run.local_factors, (batch.size,)),
            run.values if record else {},
            {name: torch.stack(pair, -1) for name, pair in run.placed.items()} if record else {},
        )

    def _map(self, function: Callable[..., LogJoint], *arguments: Any) -> LogJoint:
        count = len(tree_leaves(arguments)[0])
        if self.vectorised is not False and count > 1:
            return torch.func.vmap(function)(*arguments)
        results = [function(*tree_map(lambda value, i=i: value[i], arguments)) for i in range(count)]
        return tree_map(lambda *parts: torch.stack(parts) if count > 1 else parts[0][None], *results)

    def _adaptively(self, evaluate: Callable[[], LogJoint], count: int) -> LogJoint:
        """Evaluate under vmap, or draw by draw from the first time that only a loop succeeds."""
        if self.vectorised is not None:
            return evaluate()
        try:
            terms = evaluate()
            self.vectorised = True if count > 1 else None
        except (RuntimeError, TypeError, ValueError):
            self.vectorised = False
            try:
                terms = evaluate()
            except Exception:
                self.vectorised = None
                raise
        return terms

    def _sum_out(self, terms: LogJoint, random: torch.Generator | None) -> LogJoint:
        """Reduce the second axis, that of the combinations."""
        rows = terms.local_prior + terms.likelihood
        marginal = rows.logsumexp(1)
        if random is not None:
            race = torch.empty_like(rows).exponential_(generator=random).log()
            winner = (rows.detach() - race).argmax(1)
            draws, numbers = torch.arange(len(rows))[:, None], torch.arange(rows.shape[2])

        def chosen(values: Values) -> Values:
            return {
                k: v[draws, winner, numbers] if self.sites[k].local else v[:, 0] for k, v in values.items()
            }

        nothing = marginal.new_zeros(()).expand_as(marginal)
        return LogJoint(terms.prior[:, 0], terms.factors[:, 0], nothing, marginal, *map(chosen, terms[4:]))


def _total(terms: Iterable[Tensor], shape: tuple[int, ...]) -> Tensor:
    first, *others = list(terms) or [torch.zeros(()).expand(shape)]
    return sum(others, first)


def label_combinations(sites: list[Site]) -> Values:
    """Every joint setting of these locals' labels, with the axes (combinations, one row, ...)."""
    if not sites:
        return {}
    table = list(itertools.product(*(range(site.categories) for site in sites for _ in range(site.size))))
    parts = torch.tensor(table).split([site.size for site in sites], dim=1)
    return {site.name: part.reshape(-1, 1, *site.shape) for site, part in zip(sites, parts, strict=True)}
