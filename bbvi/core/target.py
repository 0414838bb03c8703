"""log p(x, z) over all rows, summed chunk by chunk and across processes, with its gradient."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bbvi import distributed
from bbvi.core.centring import Pull
from bbvi.core.joint import Joint
from bbvi.core.latent import Values
from bbvi.core.layout import Layout
from bbvi.core.replay.replayer import Replayer, Results
from bbvi.core.replay.tape import gradients
from bbvi.core.sites import Site
from bbvi.data.dataset import Batch, Dataset
from bbvi.errors import InputError

CHUNK_ELEMENTS = {"cpu": 2**21, "other": 2**27}  # of intermediate results alive at once
FEWEST_DRAWS = 16  # in a chunk, where the rows can be split instead
# Nominal costs, for budgets that do not depend on the clock.
SECONDS_AN_ELEMENT = {"cpu": 2.5e-9, "other": 5e-11}
SECONDS_AN_OPERATION = 2e-5
OPERATIONS_A_SITE, ELEMENTS_A_LATENT = 15, 24
PATIENCE = 6  # calls of one kind before it is recorded: a recording costs about as much as so many


@dataclass
class Evaluation:
    """For each draw. A draw at which the model cannot be computed has NaN."""

    prior: Tensor  # of the globals
    likelihood: Tensor  # all the rest
    gradient: Tensor | None = None  # of their sum, with respect to the points (or the nudges)
    rows: Tensor | None = None  # each row's term
    values: Values = field(default_factory=dict)
    placed: Values = field(default_factory=dict)

    def log_ratios(self, log_q: Tensor) -> Tensor:
        """log p(x, z) − log q(z)."""
        return self.prior + self.likelihood - log_q.detach()


@dataclass
class Request:
    """What to work out beside the log density."""

    gradient: bool = False
    parameters: bool = False  # also add the mean gradient to each of the model's parameters' `grad`
    rows: bool = False
    record: torch.Generator | None = None  # the latents' values
    nudges: Tensor | None = None
    isolate: bool = False  # find which draws fail, instead of failing all together


class Target:
    """The unnormalised posterior on the unconstrained vector and on the labels of discrete latents."""

    def __init__(
        self, joint: Joint, data: Dataset, summed: list[Site], batch_size: int | None = None
    ) -> None:
        self.joint, self.data, self.summed = joint, data, summed
        self.layout = Layout(joint.sites.values(), len(data))
        self.discrete = [site for site in joint.sites.values() if site.categories and site not in summed]
        self.parameters = [p for p in joint.model.parameters() if p.requires_grad]
        self._kind = "cpu" if data.device.type == "cpu" else "other"
        self._combinations = math.prod(site.categories**site.size for site in summed)
        row_elements = (
            joint.trace.watch.elements * self._combinations / joint.probe.size
            + ELEMENTS_A_LATENT * self.layout.width
        )
        self.elements = (
            int(row_elements * len(data)) + ELEMENTS_A_LATENT * self.layout.shared + 1
        )  # for one draw
        # Chunks stay long enough for the rows' work to outweigh the globals', which each one repeats.
        rows = int(CHUNK_ELEMENTS[self._kind] / FEWEST_DRAWS / (row_elements + 1))
        rows = min(batch_size or max(rows, 64 * self.layout.shared, 64), len(data))
        self.batch_size = rows if rows < len(data) and not joint.coupled else len(data)
        self.sharded = 1 < distributed.processes() <= len(data) and not joint.coupled
        chunk_elements = self.elements * self.batch_size // len(data) + 1
        self._draws = max(1, CHUNK_ELEMENTS[self._kind] // chunk_elements)
        self._has_locals = any(site.local for site in joint.sites.values())
        self._whole = data.whole() if data.in_memory and self.batch_size == len(data) else None
        self._recordable = data.in_memory and self._kind == "cpu"
        self._replayer = Replayer([*joint.model.parameters(), *joint.model.buffers()])

    @property
    def exchangeable(self) -> bool:
        """Whether any rows can stand in for all: they are independent, and q has no part for each."""
        return not (self.layout.locals or any(site.local for site in self.discrete) or self.joint.coupled)

    def alone(self) -> Target:
        """The same target, worked out by this process without the others."""
        target = copy.copy(self)
        target.sharded = False
        return target

    def cost(self, draws: int) -> float:
        """Nominal seconds for one evaluation with its gradient."""
        operations = self.joint.trace.watch.operations + OPERATIONS_A_SITE * (len(self.joint.sites) + 1)
        looped = self.joint.vectorised is False
        runs = self.data.steps_per_epoch(self.batch_size) * (
            draws * self._combinations / 2 if looped else math.ceil(draws / self._draws)
        )
        return (
            draws * self.elements * SECONDS_AN_ELEMENT[self._kind] + runs * operations * SECONDS_AN_OPERATION
        )

    def affordable(self, seconds: float, least: int, most: int) -> int:
        """The largest even number of draws in this range whose evaluation costs no more than ``seconds``."""
        draws = int(most * seconds / self.cost(most))
        return 2 * math.ceil(max(least, min(most, draws)) / 2)

    def __call__(
        self, points: Tensor, labels: Values, request: Request, minibatch: tuple[Batch, float] | None = None
    ) -> Evaluation:
        """Over all rows, or an unbiased estimate from this process's part of a weighted ``minibatch``."""
        sharded = self.sharded and not (request.record and self._has_locals)
        if minibatch is not None:
            chunks: Iterable[tuple[Batch, float | None]] = [minibatch] if minibatch[0].size else []
        elif self._whole is not None and not sharded:
            chunks = [(self._whole, None)]
        else:
            chunks = ((batch, None) for batch in self.data.chunks(self.batch_size, sharded=sharded))
        count, sums = len(points), _Sums(len(points), len(self.data))
        for batch, weight in chunks:
            evaluate = partial(self._evaluate, points, labels, request, batch, weight)
            for start in range(0, count, self._draws):
                block = slice(start, min(start + self._draws, count))
                for draws, found in _pieces(evaluate, block, request.isolate):
                    sums.add(found, draws, batch)
        result = self._evaluation(sums.totals, points, request)
        if sharded:
            parts = [result.prior, result.likelihood, result.gradient, result.rows]
            for parameter in self.parameters if request.parameters else ():
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                parts.append(parameter.grad)
            present = [part for part in parts if part is not None]
            for part, total in zip(present, distributed.total(*present), strict=True):
                part.copy_(total)
        return result

    def _evaluate(
        self,
        points: Tensor,
        labels: Values,
        request: Request,
        batch: Batch,
        weight: float | None,
        draws: slice,
    ) -> Results:
        """Some draws on one batch: a chunk of the data, or a minibatch with its ``weight``."""
        inputs: Results = {}
        for kind, vectors in (("points", points), ("nudges", request.nudges)):
            if vectors is not None and self.layout.locals:
                shared, local = self.layout.split(vectors[draws])
                inputs[kind] = torch.cat([shared, local[:, batch.rows].flatten(1)], 1)
            elif vectors is not None:
                inputs[kind] = vectors[draws]
        for name, value in labels.items():
            inputs["labels", name] = (
                value[draws, batch.rows] if self.joint.sites[name].local else value[draws]
            )
        for name, pull in self.joint.pulls.items():
            inputs["precision", name], inputs["shift", name] = pull.precision, pull.shift
            inputs |= {("link", name, parent): link for parent, link in pull.links.items()}
        run = partial(self._run, request, batch, weight or 1.0)
        if weight is not None or not (self._recordable and self.joint.vectorised):
            return self._replayer.run(run, inputs, request.record)
        assert isinstance(batch.rows, slice)
        asked = request.gradient, request.parameters, request.rows, request.record is None
        key = batch.rows.start, batch.size, asked, self.joint.model.training
        return self._replayer(run, inputs, request.record, key, PATIENCE)

    def _run(
        self, request: Request, batch: Batch, weight: float, inputs: Results, random: torch.Generator | None
    ) -> Results:
        """The model itself. All that differs from call to call comes in through ``inputs``."""
        layout, joint = self.layout, self.joint
        leaf = inputs.get("nudges", inputs["points"]).requires_grad_(request.gradient)
        labels = {name: inputs["labels", name] for name in joint.sites if ("labels", name) in inputs}
        pulls, joint.pulls = (
            joint.pulls,
            {
                name: Pull(
                    inputs["precision", name],
                    inputs["shift", name],
                    {k: inputs["link", name, k] for k in pull.links},
                )
                for name, pull in joint.pulls.items()
            },
        )

        def unpacked(vectors: Tensor) -> Values:
            if not layout.locals:
                return layout.unpack(vectors, vectors)
            shared, local = vectors.split([layout.shared, batch.size * layout.width], 1)
            return layout.unpack(shared, local.unflatten(1, (batch.size, layout.width)))

        try:
            with warnings.catch_warnings(), torch.set_grad_enabled(request.gradient):
                warnings.filterwarnings(
                    "ignore", "There is a performance drop|.*requires_grad=True to a scalar"
                )
                nudges = unpacked(leaf) if "nudges" in inputs else {}
                terms = joint(unpacked(inputs["points"]) | labels, batch, nudges=nudges, record=random)
                rows = terms.likelihood + terms.local_prior if layout.locals or labels else terms.likelihood
                share = weight * batch.size / len(self.data)  # of the terms that all chunks have in common
                prior = _times(share, terms.prior)
                likelihood = _times(share, terms.factors) + _times(weight, rows.sum(1))
                total = (prior + likelihood).sum()
        finally:
            joint.pulls = pulls
        found: Results = {Part("prior"): prior, Part("likelihood"): likelihood}
        if total.requires_grad:
            parameters = self.parameters if request.parameters else []
            gradient, *others = gradients(total, [leaf, *parameters])
            found[Part("gradient")] = gradient[:, : layout.shared]
            if layout.locals:
                found[Part("gradient", local=True)] = gradient[:, layout.shared :].unflatten(
                    1, (batch.size, -1)
                )
            found |= {Part("parameters", index): value for index, value in enumerate(others)}
        if request.rows:
            found[Part("rows", local=True)] = _times(weight, rows)
        for kind, values in (("values", terms.values), ("placed", terms.placed)):
            found |= {Part(kind, name, joint.sites[name].local): value for name, value in values.items()}
        return found

    def _evaluation(self, totals: Results, points: Tensor, request: Request) -> Evaluation:
        count, layout = len(points), self.layout

        def total(part: Part, *shape: int) -> Tensor:
            return totals[part] if part in totals else points.new_zeros(count, *shape)

        result = Evaluation(total(Part("prior")), total(Part("likelihood")))
        if request.gradient:
            result.gradient = total(Part("gradient"), layout.shared)
            if layout.locals:
                local = total(Part("gradient", local=True), layout.rows, layout.width)
                result.gradient = torch.cat([result.gradient, local.flatten(1)], 1)
        if request.rows:
            result.rows = total(Part("rows", local=True), len(self.data))
        for (kind, name, _), value in totals.items():
            if kind == "parameters":
                parameter = self.parameters[name]
                parameter.grad = value / count + (0 if parameter.grad is None else parameter.grad)
            elif kind in ("values", "placed"):
                getattr(result, kind)[name] = value
        return result


class Part(NamedTuple):
    """Names a result of one run of the model. A ``local`` one has the batch's rows on its second axis."""

    kind: str
    name: Any = None
    local: bool = False


class _Sums:
    """Puts together the results for blocks of draws on chunks of rows."""

    def __init__(self, draws: int, rows: int) -> None:
        self.draws, self.rows = draws, rows
        self.totals: Results = {}

    def add(self, found: Results, draws: slice, batch: Batch) -> None:
        if not self.totals and draws.stop - draws.start == self.draws and batch.size == self.rows:
            self.totals = found
            return
        for part, value in found.items():
            if part.kind == "parameters":
                self.totals[part] = value + self.totals.get(part, 0)
                continue
            if part not in self.totals:
                shape = (self.rows, *value.shape[2:]) if part.local else value.shape[1:]
                self.totals[part] = value.new_zeros((self.draws, *shape))
            if part.local:
                self.totals[part][draws, batch.rows] = value
            elif part.kind in ("values", "placed"):
                self.totals[part][draws] = value
            else:
                self.totals[part][draws] += value


def _times(weight: float, term: Tensor) -> Tensor:
    return term if weight == 1 else weight * term


def _pieces(
    evaluate: Callable[[slice], Results], draws: slice, isolate: bool
) -> Iterator[tuple[slice, Results]]:
    """Results for these draws. Far from the posterior a model may raise, as a Cholesky factorisation does."""
    try:
        found = evaluate(draws)
    except InputError:
        raise
    except (torch.linalg.LinAlgError, ValueError, ArithmeticError):
        middle = (draws.start + draws.stop) // 2
        if isolate and middle > draws.start:
            yield from _pieces(evaluate, slice(draws.start, middle), isolate)
            yield from _pieces(evaluate, slice(middle, draws.stop), isolate)
            return
        found = {Part("likelihood"): torch.full((draws.stop - draws.start,), math.nan)}
    yield draws, found
