"""log p(x, z) − log q(z) for a batch, term by term."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, Normal

from bbvi.core.densities import log_prob
from bbvi.core.joint import RowJoint
from bbvi.core.latent import Values
from bbvi.core.supports import elementary
from bbvi.data.dataset import Batch
from bbvi.families.draw import Draw


@dataclass
class Terms:
    """What an objective is given. Every term carries its gradient.

    Attributes:
        log_likelihood, log_prior, log_q: of each row and its locals, as (draws, rows).
        log_ratios: the first two less the third.
        global_log_prior, global_log_q, global_log_ratios: the same for the globals, as (draws,). They count
            once for the whole data, and ``latent.factor`` counts as prior.
        values: each latent's draws, as (draws, ...) or for a local (draws, rows, ...).
        q: the distribution of each latent that an encoder or your guide draws. An encoder's is on the
            unconstrained scale, and a full-rank one of several locals is named as in ``"a+b"``.
        kl: log q − log prior for each local, as (draws, rows, units); exact where it has a closed form.
        batch: the rows.
        total_rows: how many the whole data has.
        step: the number of the step.
        nested: whether all the draws share one draw of the globals, as they do under an encoder. The
            globals' terms then have length 1, and each row's draws are independent of the other rows'.
    """

    log_likelihood: Tensor
    log_prior: Tensor
    log_q: Tensor
    global_log_prior: Tensor
    global_log_q: Tensor
    values: Values
    batch: Batch
    total_rows: float
    draws: dict[str, Draw] = field(repr=False)
    rows: RowJoint | None = field(default=None, repr=False)  # if nested
    step: float = math.inf
    share: float = 1.0  # this process's part of the step's rows

    @property
    def nested(self) -> bool:
        return self.rows is not None

    @property
    def log_ratios(self) -> Tensor:
        return self.log_likelihood + self.log_prior - self.log_q

    @property
    def global_log_ratios(self) -> Tensor:
        return self.global_log_prior - self.global_log_q

    @property
    def q(self) -> dict[str, Distribution]:
        return {name: draw.q for name, draw in self.draws.items() if draw.q is not None}

    @cached_property
    def kl(self) -> Values:
        local = {name: draw for name, draw in self.draws.items() if draw.local}
        if self.rows is None or self.rows.conditional is not None or not local:
            return {"locals": (self.path_log_q(local=True) - self.log_prior)[..., None]}
        found = {}
        for name, draw in local.items():
            if (cells := _exact_kl(draw, name, self.rows)) is None:
                cells = (draw.path_log_q() - total([self.rows.local_priors[k] for k in draw.inputs]))[
                    ..., None
                ]
            found[name] = cells.expand(*self.log_likelihood.shape, -1)
        return found

    def path_log_q(self, *, local: bool) -> Any:
        """``log_q`` or ``global_log_q`` with the gradient of `Draw.path_log_q`."""
        return total([draw.path_log_q() for draw in self.draws.values() if draw.local == local])


def total(terms: list[Tensor]) -> Any:
    return sum(terms[1:], terms[0]) if terms else 0.0


def _exact_kl(draw: Draw, name: str, rows: RowJoint) -> Tensor | None:
    """By unit, as (draws or 1, rows, units), between Normals or from an encoder's categorical factors."""
    if draw.q is None or len(draw.inputs) > 1:
        return None
    q, prior, site = elementary(draw.q), elementary(rows.run.distributions[name]), rows.run.sites[name]
    count, dims = draw.log_q.shape[1], 1 + len(site.shape)

    def by_draw(parameter: Tensor, dims: int) -> Tensor:
        """One that differs between rows has every copy of them on its first axis."""
        varies = parameter.dim() == dims and len(parameter) > 1
        return parameter.unflatten(0, (-1, count)) if varies else parameter

    if type(q) is Normal and type(prior) is Normal:
        loc, scale, centre, spread = (by_draw(p, dims) for p in (q.loc, q.scale, prior.loc, prior.scale))
        ratio = scale / spread
        cells = 0.5 * (ratio.square() + ((loc - centre) / spread).square() - 1) - ratio.log()
    elif site.options is not None and name not in rows.run.direct and isinstance(q, Categorical):
        every = site.options.reshape(-1, *[1] * dims, *prior.event_shape)
        log_prior = by_draw(log_prob(prior, every).movedim(0, -1), dims + 1)
        cells = (q.logits.exp() * (q.logits - log_prior)).sum(-1)
    else:
        return None
    return torch.reshape(cells, (-1, count, site.size))
