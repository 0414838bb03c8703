"""A distribution for a few scales: a Gaussian copula with skewed, exponentially tailed margins."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor
from torch.nn.functional import softplus

SCORES = torch.linspace(-2.75, 2.75, 23, dtype=torch.float64)  # whose quantiles are matched
LEAST_SLOPE = 0.2  # of a margin's map at either end, over its slope in the middle


class Marginal(NamedTuple):
    """θⱼ = locⱼ + shapeⱼ · (r, −l, r², −l²), where r = softplus(zⱼ), l = softplus(−zⱼ) and z = root·ε.

    A log scale that the data cannot tell from zero has an exponential tail, which the squares give.
    """

    loc: Tensor
    shape: Tensor  # (scales, 4), not negative
    root: Tensor  # the Cholesky factor of the correlations of the scores z

    @classmethod
    def gaussian(cls, loc: Tensor, covariance: Tensor) -> Marginal:
        sd = covariance.diagonal().sqrt()[:, None]
        return cls(loc, sd * loc.new_tensor([1, 1, 0, 0]), torch.linalg.cholesky(covariance) / sd)

    @classmethod
    def matching(cls, points: Tensor, weights: Tensor) -> Marginal:
        """The one with the quantiles and rank correlations of these points, whose weights sum to one."""
        values, order = points.sort(0)
        shares = weights[order].cumsum(0) - weights[order] / 2
        scores = torch.special.ndtri(shares.clamp(1e-6, 1 - 1e-6))
        fits = [
            _margin(*(part[:, j].cpu().numpy() for part in (scores, values))) for j in range(len(order.T))
        ]
        fitted = points.new_tensor(np.array(fits))
        scores = torch.empty_like(scores).scatter(0, order, scores)
        moments = scores.T @ (weights[:, None] * scores) + 1e-4 * torch.eye(len(fitted))
        return cls(fitted[:, 0], fitted[:, 1:], cls.gaussian(fitted[:, 0], moments).root)

    def at(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """θ, and the log determinant of the map from ε."""
        right, left, rising = softplus(scores), softplus(-scores), scores.sigmoid()
        right_slope = self.shape[:, 0] + self.shape[:, 2] * right
        left_slope = self.shape[:, 1] + self.shape[:, 3] * left
        slope = torch.lerp(
            left_slope + self.shape[:, 3] * left, right_slope + self.shape[:, 2] * right, rising
        )
        log_det = slope.log().sum(-1) + self.root.diagonal().log().sum()
        return self.loc + right * right_slope - left * left_slope, log_det

    def scores(self, points: Tensor) -> Tensor:
        """The inverse of `at`, by bisection, as far out as 16."""
        scores = torch.zeros_like(points)
        for halving in range(24):
            scores = scores + 8 / 2**halving * (points - self.at(scores)[0]).sign()
        return scores

    def log_density(self, scores: Tensor) -> Tensor:
        """Of θ, up to a constant."""
        noise = torch.linalg.solve_triangular(self.root.T, scores, upper=True, left=False)
        return -0.5 * noise.square().sum(-1) - self.at(scores)[1]


def _margin(scores: np.ndarray, values: np.ndarray) -> np.ndarray:
    """One margin's loc and shape, by non-negative least squares on its quantiles."""
    grid = SCORES.numpy()
    quantiles = np.interp(grid, scores, values)
    least = LEAST_SLOPE * np.diff(np.interp([-1, 1], scores, values))[0] / 2
    right, left = np.logaddexp(0, grid), np.logaddexp(0, -grid)
    basis, rest = np.column_stack([right, -left, right**2, -(left**2)]), quantiles - least * grid
    shape = nnls(basis - basis.mean(0), rest - rest.mean())[0]
    return np.array([(rest - basis @ shape).mean(), *(shape + least * np.array([1, 1, 0, 0]))])
