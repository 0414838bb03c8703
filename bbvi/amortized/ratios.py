"""log p(xᵢ, zᵢ | globals) − log q(zᵢ | xᵢ) for each draw and row.

Rows are independent given the globals, so further draws of the locals are further rows. The model runs
once, without `vmap`, and its networks see one large batch.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, Normal

from bbvi.core.bijections import elementary
from bbvi.core.densities import log_prob
from bbvi.core.generative import GenerativeModel
from bbvi.core.joint import label_combinations
from bbvi.core.latent import Values
from bbvi.core.observations import observe
from bbvi.core.run import Run
from bbvi.core.sites import Site
from bbvi.data.dataset import Batch
from bbvi.families.encoder import draw, log_density


@dataclass
class Ratios:
    """Tensors start with the axes (draws, rows). Only the draws carry q's gradient into a sampled log q."""

    likelihood: Tensor
    divergences: Values  # log q − log prior with a last axis: by element if it is an exact KL, else whole
    shared: Any  # the globals' log prior, and the factors
    paths: list[Tensor]  # the reparameterized draws
    scored_log_q: Tensor | None  # of the other draws, with its gradient
    imitation: Any  # E[log q] of the summed-out locals under their exact conditional, for each row
    conditional: Any  # of the summed-out locals, with their combinations on a further, first axis
    values: Values  # with combinations, draws and rows on one axis, as in ``output``
    output: Any

    @property
    def log_ratios(self) -> Tensor:
        return self.likelihood - sum(term.sum(2) for term in self.divergences.values())


@dataclass
class RowTerms:
    """The ``summed`` locals are summed out, the ``scored`` ones take the score function, the rest paths."""

    model: GenerativeModel
    sites: dict[str, Site]
    summed: Collection[str] = ()
    scored: Collection[str] = ()
    constants: Collection[str] = ()  # the batch's entries that have no rows

    def __post_init__(self) -> None:
        self.drawn = [site for site in self.sites.values() if site.local and site.name not in self.summed]
        self.labels = label_combinations([self.sites[name] for name in self.summed])
        self.combinations = max(map(len, self.labels.values()), default=1)

    def __call__(
        self,
        batch: Batch,
        factors: Values,
        draws: int,
        random: torch.Generator,
        *,
        inputs: Values | None = None,
        known: Values | None = None,
        analytic: bool = False,
        keys: Tensor | None = None,
    ) -> Ratios:
        """At one draw of the globals: their unconstrained ``inputs``, or their ``known`` values."""
        shape, paths, scored = (self.combinations, draws, batch.size), [], []
        drawn = {s.name: draw(s, factors[s.name], draws, random, keys) for s in self.drawn}
        for site in self.drawn:
            if site.categories or site.name in self.scored:
                drawn[site.name] = drawn[site.name].detach()
                scored.append(log_density(site, factors[site.name], drawn[site.name]))
            else:
                paths.append(drawn[site.name])
        every = drawn | {name: labels[:, None] for name, labels in self.labels.items()}
        own = {k: v.expand(*shape, *self.sites[k].shape).flatten(0, 2) for k, v in every.items()}
        rows = self._repeated(batch, shape[0] * shape[1])
        run = _ExactRun(
            sites=self.sites, inputs=own | (inputs or {}), batch=rows, pulls={}, nudges={}, known=known or {}
        )
        run.factors_of_q = factors if analytic and not self.summed else {}
        output = self.model(run, rows)
        terms = run.local_factors + ([] if output is None else [observe(output, rows, self.model.observed)])
        likelihood = (sum(terms[1:], terms[0]) if terms else torch.zeros(rows.size)).view(shape)
        divergences = {name: kl.expand(*shape[1:], -1) for name, kl in run.divergences.items()}
        for site in (site for site in self.drawn if site.name not in divergences):
            log_q = log_density(site, factors[site.name].detach(), drawn[site.name])
            prior = 0.0 if self.summed else run.local_priors[site.name].view(shape[1:])
            divergences[site.name] = (log_q - prior)[..., None]
        imitation: Any = 0.0
        conditional: Any = 1.0
        if self.summed:
            joint = likelihood + sum(run.local_priors.values()).view(shape)  # type: ignore[union-attr]
            conditional = joint.detach().softmax(0)
            likelihood = torch.where(conditional > 0, conditional * likelihood, 0.0).sum(0, keepdim=True)
            divergences["summed out"] = (likelihood[0] - joint.logsumexp(0))[..., None]
            for name, labels in self.labels.items():
                imitation += (conditional.mean(1) * log_density(self.sites[name], factors[name], labels)).sum(
                    0
                )
        shared = sum([*run.priors.values(), *run.factors])
        log_q = sum(scored[1:], scored[0]) if scored else None  # type: ignore[assignment]
        return Ratios(
            likelihood.squeeze(0),
            divergences,
            shared,
            paths,
            log_q,
            imitation,
            conditional,
            run.values,
            output,
        )

    def _repeated(self, batch: Batch, times: int) -> Batch:
        if times == 1:
            return batch
        columns = {k: v if k in self.constants else torch.cat([v] * times) for k, v in batch.items()}
        rows = np.arange(batch.rows.start, batch.rows.stop) if isinstance(batch.rows, slice) else batch.rows
        return Batch(columns, batch.levels, np.tile(rows, times))


@dataclass
class _ExactRun(Run):
    """Works out KL(q ‖ prior) in closed form where a local has one, instead of scoring its draw."""

    factors_of_q: Values = field(default_factory=dict)
    divergences: Values = field(default_factory=dict)

    def local(self, name: str, prior: Distribution, init: object = None) -> Tensor:
        base, factors = elementary(prior), self.factors_of_q.get(name)
        if factors is None or not (self.sites[name].categories or type(base) is Normal):
            return super().local(name, prior, init)
        site, rows = self.sites[name], len(factors)

        def by_draw(parameter: Tensor) -> Tensor:
            """A prior that differs between rows has them all on its first axis."""
            varies = parameter.dim() == factors.dim() and len(parameter) > 1
            return parameter.unflatten(0, (-1, rows)) if varies else parameter

        if site.options is None:
            self.values[name], (loc, log_scale) = self.inputs[name], factors.unbind(-1)
            centre, scale = (by_draw(part[..., None])[..., 0] for part in (base.loc, base.scale))  # type: ignore[attr-defined]
            log_ratio = log_scale - scale.log()
            cells = 0.5 * ((2 * log_ratio).expm1() + ((loc - centre) / scale).square()) - log_ratio
        else:
            self.values[name], log_q = site.options[self.inputs[name]], factors.log_softmax(-1)
            every = site.options.reshape(-1, *[1] * (factors.dim() - 1), *base.event_shape)
            cells = (log_q.exp() * (log_q - by_draw(log_prob(base, every).movedim(0, -1)))).sum(-1)
        self.divergences[name] = cells.reshape(-1, rows, site.size)
        return self.values[name]
