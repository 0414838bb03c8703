"""q(θ) q(u | θ): a few scales θ, and many latents u that are Gaussian given them.

The mean of u and the triangular factor of its precision are interpolated between values of θ at which they
were fitted. So q is one smooth map of standard normal noise, and drawing from it factorises nothing.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bbvi.families.gaussian import Gaussian
from bbvi.families.marginal import Marginal
from bbvi.families.sparse import Factors, Levels, Root

LENGTH = 3.0  # of the kernel, in normal scores of θ
NOISES = (1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1)  # variances in the kernel's units, to choose from
# Nominal seconds, as in `Target.cost`, for a draw and its gradient.
SECONDS_A_PRODUCT, SECONDS_AN_ENTRY = 1.5e-10, 5e-9


class Interpolation(NamedTuple):
    """Multiquadric kernel regression, as a mixture of a few fixed combinations of the fitted values."""

    places: Tensor  # of the fitted points
    projection: Tensor  # from the kernel's values to the weights of the mixture

    @classmethod
    def through(
        cls, places: Tensor, values: Tensor, trust: Tensor, most: int
    ) -> tuple[Interpolation, Tensor]:
        """With at most so many combinations; also the matrix that makes them from the points' values.

        It smooths as much as best predicts each row of ``values`` from the others, weighted by ``trust``.
        """
        count, gram = len(places), _kernel(places, places)
        inverses = torch.linalg.inv(gram + (places.new_tensor(NOISES)[:, None] / trust).diag_embed())
        totals = inverses.sum(2, keepdim=True)
        levels = totals.mT / totals.sum(1, keepdim=True)  # the weights of the generalised least-squares mean
        smoothers, values = inverses - totals * levels, values - values.mean(0)
        misses = ((smoothers @ (values @ values.T)) * smoothers).sum(2).abs().sqrt()
        best = (misses / smoothers.diagonal(dim1=1, dim2=2) @ trust).argmin()
        # Contrasts, so that what is the same at every point stays exactly so.
        basis = torch.linalg.eigh(gram - gram.mean(0) - gram.mean(1, keepdim=True) + gram.mean() - 1)[1]
        basis = basis.flip(1)[:, : min(most, count) - 1]
        centre = 1 / count + levels[best] @ basis @ basis.T
        return cls(places, smoothers[best] @ basis), torch.cat([centre, basis.T])

    def weights(self, places: Tensor) -> Tensor:
        return torch.nn.functional.pad(_kernel(places, self.places) @ self.projection, (1, 0), value=1.0)


def _kernel(first: Tensor, second: Tensor) -> Tensor:
    return -(1 + (first[:, None] - second).square().sum(2) / LENGTH**2).sqrt()


@dataclass(frozen=True)
class Conditional:
    """``order`` lists the coordinates of θ, then those of u as they are drawn. ``basis`` is mixed by θ."""

    frame: Gaussian  # what it was started from
    order: Tensor
    marginal: Marginal
    shapes: Interpolation  # of all the factors but log s, in θ's normal scores
    sizes: Interpolation  # of log s, which is nearly linear in θ itself
    levels: Levels
    basis: Factors

    separates_rows = False

    def transport(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Points from standard normal noise, and the map's log determinant at each."""
        outer, inner = noise.index_select(1, self.order).tensor_split([len(self.marginal.loc)], 1)
        scores = outer @ self.marginal.root.T
        scales, log_det = self.marginal.at(scores)
        factors, weights = self.factors(scores, scales)
        root = Root(self.levels, factors, weights)
        points = torch.cat([scales, factors.mean + root.times(inner[:, None])[:, 0]], 1)
        return torch.empty_like(points).index_copy(1, self.order, points), log_det + root.log_det

    def score(self, noise: Tensor) -> Tensor:
        """No update needs ∇ log q of this family."""
        raise NotImplementedError

    def factors(self, scores: Tensor, scales: Tensor) -> tuple[Factors, Tensor]:
        """Those of q(u | θ), and the weights that mix their entries and core."""
        weights = self.shapes.weights(scores)
        log_sd = self.sizes.weights(scales / self.marginal.shape.sum(1)) @ self.basis.log_sd
        mean, _, entries, ties, core = self.basis
        ties = torch.tensordot(weights, ties, 1)
        return Factors(weights @ mean, log_sd, entries, ties, core), weights

    @property
    def seconds(self) -> float:
        """The nominal cost of a draw and its gradient."""
        passes = 1 + self.basis.ties.shape[1]
        entries = passes * (len(self.levels.rows) + 4 * len(self.order))
        return SECONDS_AN_ENTRY * entries + SECONDS_A_PRODUCT * passes * sum(map(torch.numel, self.basis))

    def tensors(self) -> dict[str, Tensor]:
        """Its tensors but for the frame's, by flat names."""
        parts = {name: getattr(self, name)._asdict() for name in _PARTS}
        flat = {f"{name}_{key}": value for name, part in parts.items() for key, value in part.items()}
        return {"order": self.order, **flat}

    @classmethod
    def from_tensors(cls, frame: Gaussian, state: dict[str, Tensor]) -> Conditional:
        parts = (kind(*(state[f"{name}_{key}"] for key in kind._fields)) for name, kind in _PARTS.items())
        return cls(frame, state["order"], *parts)


_PARTS: dict[str, Any] = {
    "marginal": Marginal,
    "shapes": Interpolation,
    "sizes": Interpolation,
    "levels": Levels,
    "basis": Factors,
}
