"""The half-t, a prior for scales."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import StudentT, constraints

from bbvi.core.densities import sample
from bbvi.distributions.modified import Modified
from bbvi.distributions.tails import log_survival


class HalfStudentT(Modified):
    """The size of a Student's t about zero: p(x) ∝ (1 + x²/(ν·s²))^(−(ν + 1)/2) for x ≥ 0 (Gelman, 2006).

    Args:
        df: The degrees of freedom ν. 1 gives the half-Cauchy, and many the half-normal.
        scale: s.

    >>> HalfStudentT(3.0, 2.5).mean
    tensor(2.7566)
    """

    support = constraints.nonnegative
    base: StudentT

    def __init__(self, df: Any, scale: Any = 1.0) -> None:
        super().__init__(StudentT(df, 0.0, scale, validate_args=False))

    @property
    def mean(self) -> Tensor:
        df, scale = self.base.df, self.base.scale
        finite = 2 * df / (df - 1) * scale.square() * self.base.log_prob(torch.zeros(())).exp()
        return finite.where(df > 1, math.inf).expand(self.batch_shape)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return sample(self.full_base, sample_shape).abs()

    def log_prob(self, value: Tensor) -> Tensor:
        return self.base.log_prob(value) + math.log(2)

    def log_survival(self, value: Tensor) -> Tensor:
        """log P(X > value)."""
        return log_survival(self.base, value.clamp(min=0)) + math.log(2)
