"""Ordered classes, by cumulative logits."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, Normal
from torch.distributions.utils import lazy_property
from torch.nn.functional import pad

from bbvi.core.latent import Latent
from bbvi.distributions import Ordered
from bbvi.likelihoods.base import built_in, softplus

BEYOND = 1e30  # the outer classes' further cutpoints; infinity would put NaN into gradients


class OrderedLogistic(Categorical):
    """P(y ≤ k) = sigmoid(cutpoints[k] − predictor). `log_prob` reads two cutpoints a row, not all classes."""

    def __init__(self, predictor: Tensor, cutpoints: Tensor) -> None:
        self.predictor, self.cutpoints, self._num_events = predictor, cutpoints, cutpoints.shape[-1] + 1
        lower, upper = pad(cutpoints, (1, 0), value=-BEYOND), pad(cutpoints, (0, 1), value=BEYOND)
        self.classes = lower, upper, (-torch.expm1(lower - upper)).log()
        shape = torch.broadcast_shapes(predictor.shape, cutpoints.shape[:-1])
        Distribution.__init__(self, shape, validate_args=False)

    @lazy_property
    def logits(self) -> Tensor:
        return _between(self.predictor[..., None], *self.classes)

    @property
    def _param(self) -> Tensor:  # type: ignore[override]
        return self.logits

    @property
    def mean(self) -> Tensor:
        """Of the classes' positions, from 0."""
        return torch.sigmoid(self.predictor[..., None] - self.cutpoints).sum(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        if self.cutpoints.dim() > 1:
            return super().log_prob(value)
        return _between(self.predictor, *(each[value.long()] for each in self.classes))

    def log_survival(self, value: Tensor) -> Tensor:
        """log P(y > value), for a regression's one set of cutpoints."""
        return -softplus(pad(self.classes[0], (0, 1), value=BEYOND)[value.long() + 1] - self.predictor)

    def expand(self, batch_shape: Any, _instance: Any = None) -> OrderedLogistic:
        return OrderedLogistic(self.predictor.expand(batch_shape), self.cutpoints)


def _between(predictor: Tensor, lower: Tensor, upper: Tensor, log_gap: Tensor) -> Tensor:
    """log(sigmoid(upper − predictor) − sigmoid(lower − predictor)), as a product with no cancellation."""
    return log_gap - softplus(predictor - upper) - softplus(lower - predictor)


@built_in("cumulative")
def ordinal(latent: Latent, predictor: Tensor, *, grades: int = 2) -> Distribution:
    """One of ``grades`` classes, higher as the predictor grows, with increasing cutpoints ~ N(0, 5)."""
    return OrderedLogistic(
        predictor, latent("cutpoints", Ordered(Normal(torch.tensor(0.0).expand(grades - 1), 5.0)))
    )
