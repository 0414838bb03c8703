"""Re-centring of latents whose prior's location or scale depends on other latents.

The latent is written u = m + s·e, with m and s its conditional mean and sd if the prior were
N(μ, σ²) and the data contributed exp(−½au² + bu): 1/s² = 1/σ² + a and m = s²(μ/σ² + b).
With no data that is the non-centred form and with much data the centred one; in between it follows
σ, so e is close to N(0, 1) whatever the other latents are. Any a ≥ 0 and b leave the model unchanged.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch import distributions as dist

from bbvi.core.supports import elementary

LOCATION_SCALE = (dist.Normal, dist.LogNormal, dist.StudentT, dist.Laplace, dist.Cauchy, dist.Gumbel)


class Pull(NamedTuple):
    """The data's pull on each element of a latent: log likelihood ≈ −½·precision·u² + shift·u."""

    precision: Tensor
    shift: Tensor
    links: dict[str, Tensor]  # by earlier latent: the shift falls by link @ its u


class Placement(NamedTuple):
    """A prior's location and scale in unconstrained space; a ``joint`` scale is a Cholesky factor."""

    loc: Tensor
    scale: Tensor
    joint: bool = False

    def apply(self, e: Tensor, pull: tuple[Tensor, Tensor] | None) -> tuple[Tensor, Tensor]:
        """u, and the log Jacobian by element, under a pull of (precision, shift)."""
        if self.joint:
            return self._apply_joint(e, pull)
        loc, scale = self.loc, self.scale
        if pull is not None:
            precision, shift = pull
            scale = scale * (1 + precision * scale.square()).rsqrt()
            loc = loc + scale.square() * (shift - precision * loc)
        return loc + scale * e, scale.log().expand_as(e)

    def _apply_joint(self, e: Tensor, pull: tuple[Tensor, Tensor] | None) -> tuple[Tensor, Tensor]:
        factor, column = self.scale, e.unsqueeze(-1)
        log_jacobian = factor.diagonal(dim1=-2, dim2=-1).log()
        if pull is not None:
            precision, shift = pull
            root = torch.linalg.cholesky(
                torch.eye(e.shape[-1]) + factor.mT @ (precision.unsqueeze(-1) * factor)
            )
            force = factor.mT @ (shift - precision * self.loc).unsqueeze(-1)
            column = column + torch.linalg.solve_triangular(root, force, upper=False)
            column = torch.linalg.solve_triangular(root.mT, column, upper=True)
            log_jacobian = log_jacobian - root.diagonal(dim1=-2, dim2=-1).log()
        return self.loc + (factor @ column).squeeze(-1), log_jacobian.expand_as(e)

    def invert(self, u: Tensor) -> Tensor:
        """e for a given u, before the data has any pull."""
        if self.joint:
            return torch.linalg.solve_triangular(self.scale, (u - self.loc)[..., None], upper=False)[..., 0]
        return (u - self.loc) / self.scale


def placement(prior: dist.Distribution) -> Placement | None:
    """None for a prior whose location and scale are not known."""
    prior = elementary(prior)
    if isinstance(prior, LOCATION_SCALE):
        return Placement(prior.loc, prior.scale)
    if isinstance(prior, dist.MultivariateNormal | dist.LowRankMultivariateNormal):
        return Placement(prior.loc, prior.scale_tril, joint=True)
    if isinstance(prior, dist.HalfNormal | dist.HalfCauchy):
        return Placement(prior.scale.log(), torch.ones(()))
    if isinstance(prior, dist.Exponential):
        return Placement(-prior.rate.log(), torch.ones(()))
    # Below, the mode and curvature of the prior on log z or logit z.
    if isinstance(prior, dist.Gamma):
        return Placement((prior.concentration / prior.rate).log(), prior.concentration.rsqrt())
    if isinstance(prior, dist.Beta):
        a, b = prior.concentration1, prior.concentration0
        return Placement((a / b).log(), (1 / a + 1 / b).sqrt())
    return None
