"""q(zᵢ | xᵢ): a network from a row to the factors of its locals.

A local's factors are one tensor, (rows, *shape, parameters). The parameters are the mean and log sd of a
Normal on the unconstrained scale, or for a discrete local the logit of each option.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bbvi.core.latent import Values
from bbvi.core.sites import Site
from bbvi.networks.layers import Bypassed, downward, own_network, perceptron, tried
from bbvi.networks.products import Dense

WIDEST_SPREAD = 6.0  # a cell's scale is at least its range over this, so a rare value is no huge input
LARGEST_INPUT = 12.0
KEYS = 2039  # a prime


class Design(NamedTuple):
    """What a model wants of its encoder."""

    hidden: Sequence[int] = (64, 64)
    shape: Sequence[int] = (-1,)  # in which the user's own network gets a row
    image: Sequence[int] | None = None  # (channels, height, width), for convolutions
    gaps: bool = False  # rows have missing cells, so the network is told which


class Encoder(nn.Module):
    """Takes (rows, width) inputs, NaN where missing. Inputs and outputs are both rescaled to be near 1."""

    centre: Tensor
    gain: Tensor
    offsets: Tensor
    units: Tensor

    def __init__(self, sites: Sequence[Site], width: int, design: Design, own: Any = None) -> None:
        super().__init__()
        self.sites, self.design, self.is_own = list(sites), design, own is not None
        self.sizes = [site.size * (site.categories or 2) for site in sites]
        for name, size in (("centre", width), ("gain", width), ("offsets", sum(self.sizes))):
            self.register_buffer(name, torch.zeros(size))
        self.register_buffer("units", torch.ones(sum(self.sizes)))
        copies = 1 + design.gaps
        if self.is_own:
            self.body = own_network(own, "encoder").to(self.centre.device, self.centre.dtype)
        elif design.image:
            self.body = downward([copies * design.image[0], *design.image[1:]], design.hidden)
        else:
            self.body = perceptron([copies * width, *design.hidden])
        features = tried(self.body, self._standardised(torch.zeros(2, width)), "encoder").shape[1]
        if not self.is_own and (design.image or len(design.hidden) > 1):
            self.body = Bypassed(self.body, copies * width, features)
        self.heads = Dense(features, sum(self.sizes))
        nn.init.zeros_(self.heads.bias)

    def forward(self, inputs: Tensor) -> Values:
        features = self.body(self._standardised(inputs)).reshape(len(inputs), -1)
        outputs = torch.addcmul(self.offsets, self.units, self.heads(features))
        parts = outputs.split(self.sizes, 1) if len(self.sizes) > 1 else [outputs]
        return {
            site.name: part.view(-1, *site.shape, site.categories or 2)
            for site, part in zip(self.sites, parts, strict=True)
        }

    def calibrate(self, inputs: Tensor, factors: Values, units: Values) -> None:
        """Start from a sample of the ``inputs``, a typical row's ``factors``, and how far means vary."""
        centre = inputs.nanmean(0).nan_to_num()
        offsets = (inputs - centre).nan_to_num()
        scale = offsets.square().mean(0).sqrt().maximum((offsets.amax(0) - offsets.amin(0)) / WIDEST_SPREAD)
        if len(self.design.shape) > 1 or ((inputs == 0) | (inputs == 1) | inputs.isnan()).all():
            scale = scale.max().expand_as(scale)  # pixels share their units
        self.centre, self.gain = centre, torch.where(scale > 1e-6 * centre.abs(), 1 / scale, 0.0)
        self.offsets = torch.cat([factors[site.name].flatten() for site in self.sites])
        for site, part in zip(self.sites, self.units.split(self.sizes), strict=True):
            if not site.categories:
                part[::2], part[1::2] = units[site.name].flatten(), 0.5

    def _standardised(self, inputs: Tensor) -> Tensor:
        rows = (inputs - self.centre).mul_(self.gain).nan_to_num_(0.0)
        if self.design.hidden:  # a linear encoder can be exact however far out a row lies
            rows.clamp_(-LARGEST_INPUT, LARGEST_INPUT)
        if self.is_own:
            return rows.view(len(rows), *self.design.shape)
        if self.design.image and tuple(self.design.shape[:2]) == tuple(self.design.image[1:]):
            rows, inputs = (_channels_first(part, self.design.image[0]) for part in (rows, inputs))
        return torch.cat([rows, inputs.isnan()], 1) if self.design.gaps else rows


def draw(
    site: Site, factors: Tensor, count: int, random: torch.Generator, keys: Tensor | None = None
) -> Tensor:
    """(count, rows, *shape) inputs. With ``keys``, a row's noise follows its key and not its place."""
    source = torch.rand if site.categories else torch.randn
    if keys is None:
        noise = source((count, len(factors), *site.shape), generator=random)
    else:
        noise = source((KEYS + count, *site.shape), generator=random)[
            keys % KEYS + torch.arange(count)[:, None]
        ]
    if site.categories:
        return (noise[..., None] >= factors.detach().softmax(-1).cumsum(-1)[..., :-1]).sum(-1)
    loc, log_scale = factors.unbind(-1)
    return torch.addcmul(loc, log_scale.exp(), noise)


def log_density(site: Site, factors: Tensor, inputs: Tensor) -> Tensor:
    """log q of (draws, rows, *shape) inputs, summed to (draws, rows)."""
    if site.categories:
        cells = factors.log_softmax(-1)[None].take_along_dim(inputs[..., None], -1)
    else:
        loc, log_scale = factors.unbind(-1)
        cells = -0.5 * ((inputs - loc) / log_scale.exp()).square() - (log_scale + math.log(2 * math.pi) / 2)
    return cells.reshape(*cells.shape[:2], -1).sum(2)


def _channels_first(rows: Tensor, channels: int) -> Tensor:
    return rows.view(len(rows), -1, channels).mT.flatten(1)
