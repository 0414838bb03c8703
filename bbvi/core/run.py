"""One run of a model at known inputs, adding up its log density."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.distributions.transforms import identity_transform

from bbvi.core.bijections import bijection
from bbvi.core.centring import Pull, placement
from bbvi.core.densities import log_prob
from bbvi.core.latent import Values
from bbvi.core.sites import Site
from bbvi.data.dataset import Batch
from bbvi.errors import InputError

VARYING = "A model must declare the same latents, with the same shapes, on every run: {!r} changed."


@dataclass
class Run:
    """The `Latent` of one draw. Terms are densities of the inputs, so they include each Jacobian."""

    sites: dict[str, Site]
    inputs: Values
    batch: Batch
    pulls: dict[str, Pull]
    nudges: Values  # added to a latent after its prior is scored, to probe what the rest makes of it
    known: Values  # latents held at these values, whose priors do not count
    direct: frozenset[str] = (
        frozenset()
    )  # latents whose inputs are their values, as the user's guide draws them
    distributions: dict[str, Distribution] = field(default_factory=dict)
    values: Values = field(default_factory=dict)
    placed: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    priors: Values = field(default_factory=dict)
    local_priors: Values = field(default_factory=dict)
    factors: list[Tensor] = field(default_factory=list)
    local_factors: list[Tensor] = field(default_factory=list)

    def __call__(self, name: str, prior: Distribution, init: object = None) -> Tensor:
        if name in self.known:
            return self.known[name]
        self.priors[name] = self._score(name, prior, prior.batch_shape + prior.event_shape, keep=0)
        return self.values[name]

    def local(self, name: str, prior: Distribution, init: object = None) -> Tensor:
        self.local_priors[name] = self._score(name, prior, (self.batch.size, *prior.event_shape), keep=1)
        return self.values[name]

    def factor(self, name: str, value: Tensor) -> None:
        self.factors.append(_summed(torch.as_tensor(value), keep=0))

    def local_factor(self, name: str, values: Tensor) -> None:
        self.local_factors.append(_summed(torch.as_tensor(values), keep=1))

    def _score(self, name: str, prior: Distribution, shape: tuple[int, ...], keep: int) -> Tensor:
        if name not in self.sites:
            raise InputError(VARYING.format(name))
        site, free, self.distributions[name] = self.sites[name], self.inputs[name], prior
        if name in self.direct:
            self.values[name] = free
            return _summed(log_prob(prior, free), keep)
        if site.options is not None:
            self.values[name] = site.options[free.reshape(-1)].reshape(shape)
            return _summed(log_prob(prior, self.values[name]), keep)
        terms = []
        if site.recentred and (place := placement(prior)):
            free, log_jacobian = place.apply(free, self._pull(site))
            terms.append(log_jacobian)
            self.placed[name] = free, log_jacobian
        transform = bijection(prior, site.centre)
        value = transform(free)
        if value.shape != shape:
            raise InputError(VARYING.format(name))
        if transform is not identity_transform:
            terms.append(transform.log_abs_det_jacobian(free, value))
        self.values[name] = transform(free + self.nudges[name]) if name in self.nudges else value
        return sum((_summed(term, keep) for term in terms), _summed(log_prob(prior, value), keep))

    def _pull(self, site: Site) -> tuple[Tensor, Tensor] | None:
        if (pull := self.pulls.get(site.name)) is None:
            return None
        rows = self.batch.rows if site.local else ...
        ties = (link[rows] @ self.placed[parent][0].flatten() for parent, link in pull.links.items())
        return pull.precision[rows], pull.shift[rows] - sum(ties)


class Enough(Exception):
    """Ends a `PartialRun`."""


@dataclass
class PartialRun(Run):
    """Stops the model once it has declared the ``wanted`` latents, which spares a decoder."""

    wanted: frozenset[str] = frozenset()

    def _score(self, name: str, prior: Distribution, shape: tuple[int, ...], keep: int) -> Tensor:
        term = super()._score(name, prior, shape, keep)
        if self.wanted <= self.values.keys():
            raise Enough
        return term


def _summed(term: Tensor, keep: int) -> Tensor:
    """The sum over all axes but the first ``keep``."""
    return term.sum(tuple(range(keep, term.dim()))) if term.dim() > keep else term
