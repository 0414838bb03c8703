"""log p(x, z) over all rows, summed chunk by chunk and across processes, with its gradient."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from bbvi import distributed
from bbvi.core.centring import Pull
from bbvi.core.joint import Joint
from bbvi.core.latent import Values
from bbvi.core.layout import Layout
from bbvi.core.pieces import Assembly, Part, pieces
from bbvi.core.replay.replayer import Replayer, Results
from bbvi.core.replay.tape import gradients, taping
from bbvi.core.sites import Site
from bbvi.data.dataset import Batch, Dataset

CHUNK_ELEMENTS = {"cpu": 2**21, "other": 2**27}  # of intermediate results alive at once
FEWEST_DRAWS = 16  # in a chunk, where the rows can be split instead
# Nominal costs, for budgets that do not depend on the clock.
SECONDS_AN_ELEMENT = {"cpu": 2.5e-9, "other": 5e-11}
SECONDS_AN_OPERATION = {"run": 2e-5, "replayed": 3e-6}
SECONDS_A_CALL = 2e-4  # with the least that a caller does to make the draws and use the results
OPERATIONS_A_SITE, ELEMENTS_A_LATENT = 15, 24
RUNS_A_RECORDING = 12  # what making and checking one costs
ARITHMETIC_SAVED = 1 / 3  # the share of it that a replay's standing buffers and quicker kernels save

Tilt = Callable[[Tensor], tuple[Tensor, Tensor]]  # a term of the log density at points, and its gradient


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
    often: bool = False  # dozens of calls like this will follow, so record it at once
    padded: bool = False  # the number of draws varies from call to call: round it up to one of a few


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
        self._operations = joint.trace.watch.operations + OPERATIONS_A_SITE * (len(joint.sites) + 1)
        self._replayable, self._modules = self._kind == "cpu", list(joint.model.modules())
        self._replayer = Replayer()
        self._tilt: Tilt | None = None

    @property
    def exchangeable(self) -> bool:
        """Whether any rows can stand in for all: they are independent, and q has no part for each."""
        return not (self.layout.locals or any(site.local for site in self.discrete) or self.joint.coupled)

    def alone(self) -> Target:
        """The same target, worked out by this process without the others."""
        target = copy.copy(self)
        target.sharded = False
        return target

    def tilted(self, tilt: Tilt | None) -> Target:
        """The same target with one more term in its prior, in place of any that it had."""
        target = copy.copy(self)
        target._tilt = tilt
        return target

    def cost(self, draws: int) -> float:
        """Nominal seconds for one evaluation with its gradient."""
        looped = self.joint.vectorised is False
        runs = self.data.steps_per_epoch(self.batch_size) * (
            draws * self._combinations / 2 if looped else math.ceil(draws / self._draws)
        )
        way = "replayed" if self._replayable and self.data.in_memory and not looped else "run"
        overhead = runs * self._operations * SECONDS_AN_OPERATION[way]
        return SECONDS_A_CALL + overhead + draws * self.elements * SECONDS_AN_ELEMENT[self._kind]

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
        self._replayer.depend_on(self._context())
        count, assembly = len(points), Assembly(len(points), len(self.data))
        for batch, weight in chunks:
            evaluate = partial(self._piece, points, labels, request, batch, weight)
            for start in range(0, count, self._draws):
                block = slice(start, min(start + self._draws, count))
                for draws, piece in pieces(evaluate, block, request.isolate):
                    assembly.add(piece, draws, batch)
        result = self._evaluation(assembly.totals, points, request)
        if sharded:
            parts = [result.prior, result.likelihood, result.gradient, result.rows]
            for parameter in self.parameters if request.parameters else ():
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                parts.append(parameter.grad)
            present = [part for part in parts if part is not None]
            for part, total in zip(present, distributed.total(*present), strict=True):
                part.copy_(total)
        if self._tilt:
            term, gradient = self._tilt(points.detach())
            result.prior = result.prior + term
            if result.gradient is not None and request.nudges is None:
                result.gradient = result.gradient + gradient
        return result

    def _piece(
        self,
        points: Tensor,
        labels: Values,
        request: Request,
        batch: Batch,
        weight: float | None,
        draws: slice,
    ) -> Results:
        """Some draws on one batch: a chunk of the data, or a minibatch with its ``weight``."""
        count, joint = draws.stop - draws.start, self.joint
        replayed = self._replayable and (self.data.in_memory or weight is not None)
        padded = min(_round_up(count), self._draws) if request.padded and not request.parameters else count
        chosen = draws if padded == count else draws.start + torch.arange(padded) % count
        inputs: Results = {}
        for kind, vectors in (("points", points), ("nudges", request.nudges)):
            if vectors is not None and self.layout.locals:
                shared, local = self.layout.split(vectors[chosen])
                inputs[kind] = torch.cat([shared, local[:, batch.rows].flatten(1)], 1)
            elif vectors is not None:
                inputs[kind] = vectors[chosen]
        for name, value in labels.items():
            inputs["labels", name] = (
                value[chosen][:, batch.rows] if joint.sites[name].local else value[chosen]
            )
        for name, pull in joint.pulls.items():
            inputs["precision", name], inputs["shift", name] = pull.precision, pull.shift
            inputs |= {("link", name, parent): link for parent, link in pull.links.items()}
        if weight is not None:
            own = {k: v for k, v in batch.items() if v is not self.data.constants.get(k)}
            replayed = replayed and all(
                torch.is_tensor(v) and v.layout == torch.strided for v in own.values()
            )
            inputs |= {("column", name): value for name, value in own.items() if replayed}
        run = partial(self._run, request, batch, weight)
        if replayed and joint.vectorised:
            asked = request.gradient, request.parameters, request.rows, request.record is None
            key = asked, weight, batch.size, weight is None and batch.rows.start  # type: ignore[union-attr]
            patience = 1 if request.often else self._patience(padded)
            piece = self._replayer(run, inputs, request.record, key, patience)
        else:
            piece = self._replayer.run(run, inputs, request.record)
        return piece if padded == count else {part: value[:count] for part, value in piece.items()}

    def _run(
        self,
        request: Request,
        batch: Batch,
        weight: float | None,
        inputs: Results,
        random: torch.Generator | None,
    ) -> Results:
        """The model itself. All that differs from call to call comes in through ``inputs``."""
        layout, sites, batch = self.layout, self.joint.sites, copy.copy(batch)
        batch |= {name: inputs["column", name] for name in batch if ("column", name) in inputs}
        if weight is not None and taping():
            del batch.rows  # a model that asks which rows these are cannot be replayed on others
        weight = weight or 1.0
        share = weight * batch.size / len(self.data)  # of the terms that all chunks have in common
        leaf = inputs.get("nudges", inputs["points"]).requires_grad_(request.gradient)
        labels = {name: inputs["labels", name] for name in sites if ("labels", name) in inputs}

        def split(vectors: Tensor) -> tuple[Tensor, Tensor]:
            if not layout.locals:
                return vectors, vectors
            shared, local = vectors.split([layout.shared, batch.size * layout.width], 1)
            return shared, local.unflatten(1, (batch.size, layout.width))

        with self._pulled(inputs), torch.set_grad_enabled(request.gradient):
            nudges = layout.unpack(*split(leaf)) if "nudges" in inputs else {}
            latents = layout.unpack(*split(inputs["points"])) | labels
            # With all latents summed out, the empty points still tell how many draws there are.
            terms = self.joint(latents or {"": inputs["points"]}, batch, nudges=nudges, record=random)
            rows = terms.likelihood + terms.local_prior if layout.locals or labels else terms.likelihood
            prior, likelihood = share * terms.prior, share * terms.factors + weight * rows.sum(1)
            total = (prior + likelihood).sum()
        piece: Results = {Part("prior"): prior, Part("likelihood"): likelihood}
        if total.requires_grad:
            gradient, *others = gradients(total, [leaf, *(self.parameters if request.parameters else ())])
            piece[Part("gradient")], local = split(gradient)
            piece |= {Part("gradient", local=True): local} if layout.locals else {}
            piece |= {Part("parameters", index): value for index, value in enumerate(others)}
        if request.rows:
            piece[Part("rows", local=True)] = weight * rows
        for kind, values in (("values", terms.values), ("placed", terms.placed)):
            piece |= {Part(kind, name, sites[name].local): value for name, value in values.items()}
        return piece

    @contextmanager
    def _pulled(self, inputs: Results) -> Iterator[None]:
        """The joint takes its pulls from ``inputs``, so that a recording outlasts a re-centring."""
        pulls = self.joint.pulls
        self.joint.pulls = {
            k: Pull(inputs["precision", k], inputs["shift", k], {j: inputs["link", k, j] for j in pull.links})
            for k, pull in pulls.items()
        }
        try:
            yield
        finally:
            self.joint.pulls = pulls

    def _context(self) -> list[object]:
        """All else that the joint and the model hold: a recording lasts while these are the same objects."""
        held = [value for name, value in vars(self.joint).items() if name != "pulls"]
        held += self.joint.sites.values()
        for module in self._modules:
            held += [*vars(module).values(), *module._parameters.values(), *module._buffers.values()]
        return held

    def _patience(self, draws: int) -> float:
        """The calls after which replays would have saved what a recording costs."""
        overhead = self._operations * SECONDS_AN_OPERATION["run"]
        arithmetic = draws * self.elements * SECONDS_AN_ELEMENT["cpu"] * self.batch_size / len(self.data)
        return RUNS_A_RECORDING * (overhead + arithmetic) / (overhead + ARITHMETIC_SAVED * arithmetic)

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


def _round_up(count: int) -> int:
    """To 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on."""
    step = 1 << max(0, count.bit_length() - 2)
    return -(-count // step) * step
