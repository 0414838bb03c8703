"""More zeros than a distribution gives."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Distribution
from torch.nn.functional import logsigmoid

from bbvi.core.densities import log_prob, sample
from bbvi.core.supports import stated_support
from bbvi.distributions.modified import Modified, Widened
from bbvi.distributions.tails import is_discrete, log_survival


class ZeroInflated(Modified):
    """Zero with probability π, and otherwise a draw from ``base``: p(y) = π·[y = 0] + (1 − π)·f(y).

    Under a continuous base, or one truncated at 1, all zeros are the extra ones: a hurdle model.

    Args:
        base: The distribution f.
        probs: π.
        logits: Its logit, in place of ``probs``.

    >>> ZeroInflated(torch.distributions.Poisson(2.0), 0.3).log_prob(torch.tensor([0.0, 1.0])).exp()
    tensor([0.3947, 0.1895])
    """

    def __init__(self, base: Distribution, probs: Any = None, logits: Any = None) -> None:
        self.gate = Bernoulli(probs, logits, validate_args=False)
        super().__init__(base, self.gate.batch_shape)

    @property
    def support(self) -> Any:
        return Widened(stated_support(self.base), torch.logical_not, "zero")

    @property
    def mean(self) -> Tensor:
        return ((1 - self.gate.probs) * self.base.mean).expand(self.batch_shape)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        values = sample(self.full_base, sample_shape)
        return values * (torch.rand(values.shape) >= self.gate.probs)

    def log_prob(self, value: Tensor) -> Tensor:
        zero, odds = value == 0, self.gate.logits
        if is_discrete(self.base):
            usual = log_prob(self.base, value)
            return torch.where(zero, odds - logsigmoid(odds - usual), usual) + logsigmoid(-odds)
        # Its density at zero may be infinite; a half is inside nearly every support.
        return torch.where(zero, odds, log_prob(self.base, value.where(~zero, 0.5))) + logsigmoid(-odds)

    def log_survival(self, value: Tensor) -> Tensor:
        """log P(X > value)."""
        usual, odds = log_survival(self.base, value), self.gate.logits
        return torch.where(value < 0, odds - logsigmoid(odds - usual), usual) + logsigmoid(-odds)
