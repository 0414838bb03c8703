"""The forms of an encoder's q: for one local, or for all of a row's continuous locals together.

The network gives each local one tensor of factors, (rows, *shape, width). A continuous local's first two
are a mean and a log sd on the unconstrained scale; a discrete one has the logit of each option.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, MultivariateNormal, Normal

from bbvi.core.sites import Site
from bbvi.errors import InputError
from bbvi.families.draw import Draw, by_row
from bbvi.families.flow import Layers

KEYS = 2039  # a prime
CONTEXT = 8  # features that tell a flow about the row, at least
MOST_CORRELATED = 128  # elements of a local under a full-rank head, whose outputs grow with the square
LOG_ROOT_2PI = math.log(2 * math.pi) / 2


class Head(nn.Module):
    """Independent Normals."""

    width = 2
    source = staticmethod(torch.randn)

    def __init__(self, site: Site) -> None:
        super().__init__()
        self.site = site

    def forward(
        self, factors: Tensor, count: int, random: torch.Generator, keys: Tensor | None, scored: bool
    ) -> Draw:
        """``count`` draws for each row. With ``keys``, a row's noise follows its key and not its place."""
        if keys is None:
            noise = self.source((count, len(factors), *self.site.shape), generator=random)
        else:
            noise = self.source((KEYS + count, *self.site.shape), generator=random)
            noise = noise[keys % KEYS + torch.arange(count)[:, None]]
        draw = self.draw(factors, noise)
        if not scored:
            return draw
        value = draw.inputs[self.site.name].detach()
        return Draw({self.site.name: value}, self.log_prob(factors, value), True, draw.q)

    def draw(self, factors: Tensor, noise: Tensor) -> Draw:
        loc, log_scale = (factors if self.width == 2 else factors[..., :2]).unbind(-1)
        value = torch.addcmul(loc, scale := log_scale.exp(), self.mixed(factors, noise))
        log_q = -by_row(torch.addcmul(log_scale + LOG_ROOT_2PI, noise, noise, value=0.5))
        q, held = self.distribution(factors, loc, scale), partial(self.log_prob, factors.detach(), value)
        return Draw({self.site.name: value}, log_q, False, q, held, value)

    def log_prob(self, factors: Tensor, value: Tensor) -> Tensor:
        loc, log_scale = factors[..., 0], factors[..., 1]
        noise = self.unmixed(factors, (value - loc) / log_scale.exp())
        return -by_row(torch.addcmul(log_scale + LOG_ROOT_2PI, noise, noise, value=0.5))

    def distribution(self, factors: Tensor, loc: Tensor, scale: Tensor) -> Distribution:
        return Normal(loc, scale)

    def mixed(self, factors: Tensor, noise: Tensor) -> Tensor:
        """A map of the noise that keeps its volume."""
        return noise

    def unmixed(self, factors: Tensor, mixed: Tensor) -> Tensor:
        return mixed


class FullRankHead(Head):
    """A Normal whose elements are correlated: each has its row of a unit lower-triangular matrix too."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        if site.size > MOST_CORRELATED:
            raise InputError(
                f"head=full_rank takes up to {MOST_CORRELATED} continuous elements a row, and this model has "
                f"{site.size:,}; use head=flow."
            )
        self.width = 2 + site.size

    def distribution(self, factors: Tensor, loc: Tensor, scale: Tensor) -> Distribution:
        root = scale.reshape(len(loc), -1, 1) * self._mixing(factors)
        return MultivariateNormal(loc.reshape(len(loc), -1), scale_tril=root)

    def mixed(self, factors: Tensor, noise: Tensor) -> Tensor:
        return (self._mixing(factors) @ _columns(noise)).permute(2, 0, 1).reshape(noise.shape)

    def unmixed(self, factors: Tensor, mixed: Tensor) -> Tensor:
        solved = torch.linalg.solve_triangular(self._mixing(factors), _columns(mixed), upper=False)
        return solved.permute(2, 0, 1).reshape(mixed.shape)

    def _mixing(self, factors: Tensor) -> Tensor:
        return factors[..., 2:].reshape(len(factors), self.site.size, -1).tril(-1) + torch.eye(self.site.size)


class FlowHead(Head):
    """A flow that knows the row, between the noise and the Normal. A fresh one changes nothing."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.normal = FullRankHead(site) if 1 < site.size <= MOST_CORRELATED else Head(site)
        features = math.ceil(CONTEXT / site.size)
        self.width, self.layers = self.normal.width + features, Layers(site.size, site.size * (2 + features))

    def draw(self, factors: Tensor, noise: Tensor) -> Draw:
        normal, features = factors.tensor_split([self.normal.width], -1)
        context = torch.cat([normal[..., :2], features], -1).flatten(1).asinh().expand(len(noise), -1, -1)
        bent, log_det = self.layers.transport(noise.reshape(*noise.shape[:2], -1), context)
        loc, log_scale = factors[..., 0], factors[..., 1]
        log_q = -by_row(0.5 * noise.square() + log_scale + LOG_ROOT_2PI) - log_det
        value = loc + log_scale.exp() * self.normal.mixed(normal, bent.view_as(noise))
        return Draw({self.site.name: value}, log_q)

    def log_prob(self, factors: Tensor, value: Tensor) -> Tensor:
        raise InputError(f"A flow needs reparameterization, but {self.site.name!r} takes estimator=score.")


class DiscreteHead(Head):
    """Independent choices among the options."""

    source = staticmethod(torch.rand)

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.width = site.categories

    def forward(
        self, factors: Tensor, count: int, random: torch.Generator, keys: Tensor | None, scored: bool
    ) -> Draw:
        return super().forward(factors, count, random, keys, False)

    def draw(self, factors: Tensor, noise: Tensor) -> Draw:
        labels = (noise[..., None] >= factors.detach().softmax(-1).cumsum(-1)[..., :-1]).sum(-1)
        return Draw(
            {self.site.name: labels}, self.log_prob(factors, labels), True, Categorical(logits=factors)
        )

    def log_prob(self, factors: Tensor, value: Tensor) -> Tensor:
        return by_row(factors.log_softmax(-1)[None].take_along_dim(value[..., None], -1))


HEADS = {"diagonal": Head, "full_rank": FullRankHead, "flow": FlowHead}


def joined(sites: Sequence[Site]) -> Site:
    """These locals' elements, end to end."""
    size = torch.Size([sum(site.size for site in sites)])
    return sites[0] if len(sites) == 1 else Site("+".join(site.name for site in sites), True, size)


def ladder(size: int) -> list[str]:
    """The heads for so many continuous elements. Each contains those before it."""
    return [name for name in HEADS if name != "full_rank" or 1 < size <= MOST_CORRELATED]


def _columns(draws: Tensor) -> Tensor:
    """(draws, rows, ...) as (rows, elements, draws)."""
    return draws.reshape(*draws.shape[:2], -1).permute(1, 2, 0)
