"""The coordinate updates of every conjugate model, derived from its statement.

The ELBO is linear in a global factor's expected statistics, so the factor's best natural parameter is the
prior's plus the gradient of the rows' part. CAVI moves there, SVI moves part of the way to an estimate
of it, and EM does as CAVI with each factor collapsed to its mode.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from bbvi import distributed
from bbvi.conjugate.factors import Factor
from bbvi.conjugate.features import DenseFeatures
from bbvi.conjugate.statement import Conjugate
from bbvi.core.latent import Values
from bbvi.data.dataset import Batch
from bbvi.errors import InputError

CHUNK_CELLS = 2**19
LEAST_CHUNK_ROWS = 512


@dataclass(frozen=True)
class Sweep:
    """One pass over the rows, with the global factors at ``natural``."""

    natural: Tensor
    rows_term: float  # E[log p(x, z | β) − log q(z)]; under EM, the log likelihood
    prior_term: float  # −KL(q(β) ‖ p(β)); under EM, the log prior
    totals: Tensor  # the rows' features summed for each component
    target: Tensor  # the best global factors for these local ones
    gain: float  # what moving to the target would add to the bound, before the locals follow

    @property
    def bound(self) -> float:
        return self.rows_term + self.prior_term


class Engine:
    """The global factors are one flat vector of natural parameters. With ``point``, this is EM."""

    def __init__(self, statement: Conjugate, *, point: bool = False) -> None:
        self.statement, self.point = statement, point
        self.names = [(key,) if isinstance(key, str) else tuple(key) for key in statement.priors]
        self.priors = list(statement.priors.values())
        if not all(isinstance(prior, Factor) for prior in self.priors):
            raise InputError("The priors of a Conjugate must come from bbvi.conjugate, not from torch.")
        naturals = [prior.natural for prior in self.priors]
        self._shapes = [[part.shape for part in natural] for natural in naturals]
        self._sizes = [part.numel() for natural in naturals for part in natural]
        self.prior = flat(naturals)

    def factors(self, natural: Tensor) -> list[Factor]:
        parts = iter(natural.split(self._sizes))
        return [
            prior.from_natural(*(next(parts).view(shape) for shape in shapes))
            for prior, shapes in zip(self.priors, self._shapes, strict=True)
        ]

    def expected(self, factors: list[Factor]) -> list[Any]:
        return [factor.statistics(*factor.mode()) if self.point else factor.expected() for factor in factors]

    def statistics(self, values: Values) -> list[Any]:
        pairs = zip(self.priors, self.names, strict=True)
        return [prior.statistics(*(values[name] for name in names)) for prior, names in pairs]

    def named(self, values: Iterable[tuple[Tensor, ...]]) -> Values:
        """Each factor's values under the latents' names."""
        return {k: v for pair in zip(self.names, values, strict=True) for k, v in zip(*pair, strict=True)}

    def mode(self, natural: Tensor) -> Values:
        return self.named(factor.mode() for factor in self.factors(natural))

    def features(self, batch: Batch) -> Any:
        features = self.statement.features(batch)
        return DenseFeatures(features) if isinstance(features, Tensor) else features

    def coefficients(self, natural: Tensor) -> Tensor:
        return self.statement.coefficients(*self.expected(self.factors(natural)))

    @cached_property
    def shape(self) -> tuple[int, int]:
        """The number of components, and of the numbers that a row's features take up."""
        coefficients = self.statement.coefficients(*self._typical)
        if coefficients.dim() != 2:
            shape = tuple(coefficients.shape)
            raise InputError(f"A Conjugate's coefficients must be (components, features), not {shape}.")
        return len(coefficients), coefficients.shape[
            1
        ] if self.statement.width is None else self.statement.width

    def chunk_rows(self) -> int:
        """So many rows' features and scores fit in the processor's cache, or keep a GPU busy."""
        cells = CHUNK_CELLS * (1 if self.prior.device.type == "cpu" else 128)
        return self.statement.chunk_rows or max(LEAST_CHUNK_ROWS, cells // sum(self.shape))

    def chunks(self, batch: Batch, size: int) -> Iterator[Any]:
        """The batch's features, for at most ``size`` rows at a time."""
        for start in range(0, batch.size, size):
            yield self.features(batch if batch.size <= size else _part(batch, start, size))

    def sweep(self, natural: Tensor, rows: Rows) -> Sweep:
        """Optimise the local factors. The bound is NaN, at no cost, if ``natural`` is no distribution."""
        factors = self.factors(natural)
        normalizer = _log_normalizer(factors)
        if not normalizer.isfinite():
            return Sweep(natural, torch.nan, torch.nan, natural, natural, torch.nan)
        expected = self.expected(factors)
        rows_term, totals, target = self.update(expected, rows)
        means, best = flat(expected), self.factors(target)
        entropy = 0 if self.point else normalizer - natural @ means
        prior_term = self.prior @ means - self._prior_normalizer + entropy
        summit = target @ flat(self.expected(best)) if self.point else _log_normalizer(best)
        gain = summit - target @ means - entropy
        return Sweep(natural, float(rows_term), float(prior_term), totals, target, float(gain))

    def update(self, expected: list[Any], rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
        """The rows' part of the ELBO, its gradient in the coefficients, and the best natural parameters."""
        traced = self._traced(expected)
        coefficients = traced[0].detach()
        bound, totals = coefficients.new_zeros(()), torch.zeros_like(coefficients)
        for features in rows.chunks:
            part, gradient = self.statement.local.solve(coefficients, features)
            bound.add_(part, alpha=rows.weight)
            totals.add_(gradient, alpha=rows.weight)
        if rows.sharded:
            bound, totals = distributed.total(bound, totals)
        return bound, totals, self._target(*traced, totals)

    def assigned(self, weights: Tensor, features: Any) -> Tensor:
        """The best natural parameters when the rows' labels have these probabilities, (K, rows)."""
        return self._target(*self._traced(self._typical), features.totals(weights))

    def _traced(self, expected: list[Any]) -> tuple[Tensor, list[Any]]:
        leaves = [group._make(part.detach().requires_grad_() for part in group) for group in expected]
        with torch.enable_grad():
            return self.statement.coefficients(*leaves), leaves

    def _target(self, coefficients: Tensor, leaves: list[Any], totals: Tensor) -> Tensor:
        target, settled = self.prior + _gradient(coefficients, leaves, totals), 0
        for turn in range(1, len(leaves) if self._coupled else 0):  # each must see the new ones before it
            settled += sum(part.numel() for part in leaves[turn - 1])
            leaves = [*self.expected(self.factors(target)[:turn]), *leaves[turn:]]
            target[settled:] = (self.prior + _gradient(*self._traced(leaves), totals))[settled:]
        return target

    @cached_property
    def _prior_normalizer(self) -> Tensor:
        return _log_normalizer(self.priors)

    @cached_property
    def _typical(self) -> list[Any]:
        return [prior.statistics(*prior.mode()) for prior in self.priors]

    @cached_property
    def _coupled(self) -> bool:
        """Whether the statement multiplies one factor's statistics by another's."""
        if len(self.priors) == 1:
            return False
        moved = [group._make(part + 0.7 for part in group) for group in self._typical]
        here, there = self._traced(self._typical), self._traced(moved)
        probe = torch.arange(here[0].numel()).to(self.prior).cos().view_as(here[0])
        return not _gradient(*here, probe).allclose(_gradient(*there, probe))


@dataclass(frozen=True)
class Rows:
    """Features in chunks. ``weight`` scales their sums, and ``sharded`` adds the other processes' sums."""

    chunks: Iterable[Any]
    weight: float = 1.0
    sharded: bool = False


def _part(batch: Batch, start: int, size: int) -> Batch:
    rows, end = batch.rows, min(start + size, batch.size)
    by_row = {k: v[start:end] for k, v in batch.items() if getattr(v, "shape", ())[:1] == (batch.size,)}
    rows = slice(rows.start + start, rows.start + end) if isinstance(rows, slice) else rows[start:end]
    return Batch(batch | by_row, batch.levels, rows)


def _gradient(coefficients: Tensor, leaves: list[Any], totals: Tensor) -> Tensor:
    with torch.enable_grad():  # a scalar, because passing totals as grad_outputs would import sympy
        linear = (coefficients * totals).sum()
    return flat([torch.autograd.grad(linear, [x for group in leaves for x in group], materialize_grads=True)])


def flat(groups: Iterable[Iterable[Tensor]]) -> Tensor:
    parts = [part.reshape(-1) for group in groups for part in group]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def _log_normalizer(factors: list[Factor]) -> Tensor:
    return torch.stack([factor.log_normalizer() for factor in factors]).sum()
