"""log p(x, z) over all rows, summed chunk by chunk and across processes, with its gradient."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from bbvi import distributed
from bbvi.core.joint import Joint
from bbvi.core.latent import Values
from bbvi.core.layout import Layout
from bbvi.core.sites import Site
from bbvi.data.dataset import Batch, Dataset
from bbvi.errors import InputError

CHUNK_ELEMENTS = {"cpu": 2**21, "other": 2**27}  # of intermediate results alive at once
FEWEST_DRAWS = 16  # in a chunk, where the rows can be split instead
# Nominal costs, for budgets that do not depend on the clock.
SECONDS_AN_ELEMENT = {"cpu": 2.5e-9, "other": 5e-11}
SECONDS_AN_OPERATION = 2e-5
OPERATIONS_A_SITE, ELEMENTS_A_LATENT = 15, 24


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
        count = len(points)
        result = Evaluation(points.new_zeros(count), points.new_zeros(count))
        if request.gradient:
            result.gradient = torch.zeros_like(points)
        if request.rows:
            result.rows = points.new_zeros(count, len(self.data))
        has_locals = any(site.local for site in self.joint.sites.values())
        sharded = self.sharded and not (request.record and has_locals)
        chunks = ((batch, 1.0) for batch in self.data.chunks(self.batch_size, sharded=sharded))
        with warnings.catch_warnings(), torch.set_grad_enabled(request.gradient):
            warnings.filterwarnings("ignore", "There is a performance drop|.*requires_grad=True to a scalar")
            for batch, weight in chunks if minibatch is None else [minibatch]:
                add = partial(self._add, result, points, labels, request, batch, weight)
                for start in range(0, count if batch.size else 0, self._draws):
                    for failed in _failures(
                        add, slice(start, min(start + self._draws, count)), request.isolate
                    ):
                        result.likelihood[failed] = math.nan
        if sharded:
            parts = [result.prior, result.likelihood, result.gradient, result.rows]
            for parameter in self.parameters if request.parameters else ():
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                parts.append(parameter.grad)
            present = [part for part in parts if part is not None]
            for part, total in zip(present, distributed.total(*present), strict=True):
                part.copy_(total)
        return result

    def _add(
        self,
        result: Evaluation,
        points: Tensor,
        labels: Values,
        request: Request,
        batch: Batch,
        weight: float,
        draws: slice,
    ) -> None:
        layout, sites = self.layout, self.joint.sites
        own = self._parts(points[draws], batch)
        nudged = None if request.nudges is None else self._parts(request.nudges[draws], batch)
        leaves = [part.requires_grad_(request.gradient) for part in nudged or own]
        inputs = layout.unpack(*own)
        inputs |= {k: v[draws][:, batch.rows] if sites[k].local else v[draws] for k, v in labels.items()}
        terms = self.joint(
            inputs, batch, nudges=layout.unpack(*nudged) if nudged else {}, record=request.record
        )
        rows = terms.likelihood + terms.local_prior if layout.locals or labels else terms.likelihood
        share = weight * batch.size / len(self.data)  # of the terms that all chunks have in common
        prior, likelihood = share * terms.prior, share * terms.factors + weight * rows.sum(1)
        if result.gradient is not None and (total := (prior + likelihood).sum()).requires_grad:
            parameters = self.parameters if request.parameters else []
            shared, local, *others = torch.autograd.grad(total, leaves + parameters, materialize_grads=True)
            into_shared, into_local = layout.split(result.gradient[draws])
            into_shared += shared
            if layout.locals:
                into_local[:, batch.rows] = local
            for parameter, gradient in zip(parameters, others, strict=True):
                parameter.grad = gradient / len(points) + (0 if parameter.grad is None else parameter.grad)
        result.prior[draws] += prior.detach()
        result.likelihood[draws] += likelihood.detach()
        if result.rows is not None:
            result.rows[draws, batch.rows] = weight * rows.detach()
        for store, found in ((result.values, terms.values), (result.placed, terms.placed)):
            for name, value in found.items():
                shape = (len(self.data), *value.shape[2:]) if sites[name].local else value.shape[1:]
                if name not in store:
                    store[name] = value.new_zeros((len(points), *shape))
                store[name][(draws, batch.rows) if sites[name].local else draws] = value.detach()

    def _parts(self, points: Tensor, batch: Batch) -> list[Tensor]:
        shared, local = self.layout.split(points.detach())
        return [shared, local[:, batch.rows] if self.layout.locals else local[:, :0]]


def _failures(add: Callable[[slice], None], draws: slice, isolate: bool) -> list[slice]:
    """Add these draws. Far from the posterior a model may raise, as a Cholesky factorisation does."""
    try:
        add(draws)
    except InputError:
        raise
    except (torch.linalg.LinAlgError, ValueError, ArithmeticError):
        middle = (draws.start + draws.stop) // 2
        if not isolate or middle == draws.start:
            return [draws]
        halves = slice(draws.start, middle), slice(middle, draws.stop)
        return [failed for half in halves for failed in _failures(add, half, isolate)]
    return []
