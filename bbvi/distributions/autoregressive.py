"""The stationary autoregression."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Normal, constraints

from bbvi.core.densities import normal_log_prob
from bbvi.distributions.modified import floats
from bbvi.distributions.process import Series
from bbvi.errors import InputError

FARTHEST = 100_000  # steps beyond the fitted times, each of which is simulated


class AutoRegressive(Series):
    """xₜ − μ = Σₖ φₖ·(xₜ₋ₖ − μ) + N(0, scale²), from its stationary distribution onwards.

    Coefficients with no stationary distribution, such as |φ| ≥ 1 for one lag, are impossible.

    Args:
        times: Consecutive whole numbers, one for each element and in any order; or n, for 0, ..., n − 1.
        coefficients: φ. A single number, or the lags on a last axis; earlier axes give several series.
        scale: The sd of the innovations.
        mean: μ.

    >>> series = AutoRegressive(100, [0.5, 0.3], 1.0)
    >>> series.log_prob(series.sample()).shape
    torch.Size([])
    """

    arg_constraints = {"scale": constraints.positive}  # noqa: RUF012

    def __init__(self, times: Any, coefficients: Any, scale: Any, mean: Any = 0.0) -> None:
        self.coefficients = torch.atleast_1d(floats(coefficients))
        self.scale, self.loc = floats(scale), floats(mean)
        super().__init__(times, self.coefficients.shape[:-1], self.scale.shape, self.loc.shape)

    @property
    def mean(self) -> Tensor:
        return self.loc[..., None].expand(self._extended_shape())

    def log_prob(self, value: Tensor) -> Tensor:
        gaps, value = self._in_order(value)
        if (gaps != 1).any():
            raise InputError(
                "The times of an AutoRegressive must be consecutive whole numbers. Where some are not "
                "observed, give it all of them, and each row its latent[index]."
            )
        return self._centred_log_prob(value - self.loc[..., None])

    def sample(self, sample_shape: Any = ()) -> Tensor:
        steps = self._steps(self.inputs.min())
        nothing = torch.zeros(*sample_shape, *self.batch_shape, 0)
        return self.loc[..., None] + self._extended(nothing, int(steps.max()) + 1)[..., steps]

    def each_given_others(self, value: Tensor) -> Normal:
        """Each element's distribution given all the others."""
        times, order = self.inputs.sort()
        centred, span = value[..., order] - self.loc[..., None], self.coefficients.shape[-1] + 1
        gradient = torch.func.grad(lambda x: self._centred_log_prob(x).sum())
        # The gradient is −Qx, and elements a span apart do not meet in Q.
        combs = [(torch.arange(len(times)) % span == k).to(value).expand_as(centred) for k in range(span)]
        precision = -torch.stack([comb * gradient(comb) for comb in combs]).sum(0)
        back = order.argsort()
        return Normal(value + (gradient(centred) / precision)[..., back], precision[..., back] ** -0.5)

    def _centred_log_prob(self, x: Tensor) -> Tensor:
        total, length = torch.zeros(()), x.shape[-1]
        for weights, scale in self._predictors():
            lags = weights.shape[-1]
            stop = length if lags == self.coefficients.shape[-1] else lags + 1
            if lags < length:
                terms = (weights[..., k, None] * x[..., lags - k - 1 : stop - k - 1] for k in range(lags))
                predicted = sum(terms, torch.zeros(()))
                total = total + normal_log_prob(predicted, scale[..., None], x[..., lags:stop]).sum(-1)
        return total

    def _predictors(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The weights and the error's sd given p, p − 1, ..., 0 earlier values, by Levinson's recursion."""
        weights, scale = self.coefficients, self.scale
        yield weights, scale
        while weights.shape[-1]:
            last, weights = weights[..., -1:], weights[..., :-1]
            kept = 1 - last.square()
            weights, scale = (weights + last * weights.flip(-1)) / kept, scale * kept[..., 0].rsqrt()
            yield weights, scale

    def _extended(self, past: Tensor, count: int) -> Tensor:
        """A centred series, and a draw of its next ``count`` values."""
        predictors, lags = list(self._predictors())[::-1], self.coefficients.shape[-1]
        parts, recent = [past], past[..., -lags:].flip(-1)
        for noise in torch.randn(count, *past.shape[:-1]):
            weights, scale = predictors[recent.shape[-1]]
            parts.append(((weights * recent).sum(-1) + scale * noise)[..., None])
            recent = torch.cat([parts[-1], recent[..., : lags - 1]], -1)
        return torch.cat(parts, -1)

    def _continued(self, inputs: Tensor, value: Tensor) -> Tensor:
        steps = self._steps(inputs.min())
        before, after = max(0, -int(steps.min())), max(0, int(steps.max()) + 1 - len(inputs))
        if before + after > FARTHEST:
            raise InputError(f"An AutoRegressive forecasts up to {FARTHEST:,} steps, not {before + after:,}.")
        series = self._extended(value[..., inputs.argsort()] - self.loc[..., None], after)
        series = self._extended(series.flip(-1), before).flip(-1)  # it has the same law backwards
        return self.loc[..., None] + series[..., steps + before]

    def _steps(self, origin: Tensor) -> Tensor:
        if ((self.inputs - origin) % 1 != 0).any():
            raise InputError("The times of an AutoRegressive must be whole numbers.")
        return (self.inputs - origin).long()
