"""q(zᵢ | xᵢ): a network from a row to the factors of its locals, and a head for each local."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from bbvi.core.generative import GenerativeModel
from bbvi.core.latent import Values
from bbvi.core.sites import Site
from bbvi.data.dataset import Batch
from bbvi.data.extremes import bulk
from bbvi.families.draw import Draw
from bbvi.families.heads import HEADS, DiscreteHead, Head, joined, ladder
from bbvi.networks.layers import Bypassed, downward, perceptron, tried
from bbvi.networks.products import Dense

WIDEST_SPREAD = 6.0  # a cell's scale is at least its range over this, so a rare value is no huge input
LARGEST_INPUT = 12.0
MOST_LEVELS = 1000  # a text column with more is not shown to the encoder
MINOR_UNIT = 0.1  # of the factors beyond a mean and a log sd


class Design(NamedTuple):
    """What a model wants of its encoder."""

    hidden: Sequence[int] = (64, 64)
    shape: Sequence[int] = (-1,)  # in which the user's own network gets a row
    image: Sequence[int] | None = None  # (channels, height, width), for convolutions
    gaps: bool = False  # rows have missing cells, so the network is told which
    logged: Sequence[str] | None = None  # columns shown by their logs; None shows each both ways


@runtime_checkable
class Autoencoder(Protocol):
    """A model written for an encoder. Any other gets one on the columns that it reads."""

    linear: bool  # it has too few parameters to overfit

    def encoder_design(self) -> Design: ...

    def encoder_inputs(self, batch: Batch) -> Tensor:
        """(rows, width), NaN where a cell is missing."""

    def pictures(self, batch: Batch, values: Values) -> Values:
        """Images for the training curves, given one draw of the latents."""


@dataclass
class Inputs:
    """What the encoder sees of a batch: (rows, width), NaN where a cell is missing."""

    model: GenerativeModel
    columns: dict[str, int]  # the batch's entries that have rows, with the number of levels of each
    plain: bool  # for the user's network: the cells alone

    def __post_init__(self) -> None:
        self.autoencoder: Autoencoder | None = self.model if isinstance(self.model, Autoencoder) else None
        self.design: Design = getattr(self.model, "encoder_design", Design)()

    def __call__(self, batch: Batch) -> Tensor:
        if self.autoencoder:
            return self.autoencoder.encoder_inputs(batch)
        parts, logged = [], self.design.logged
        for name, levels in self.columns.items():
            if not levels:
                cells = batch[name].reshape(batch.size, -1)
                if logged is None and not self.plain:
                    parts += [cells, cells.asinh()]  # sizes act by their logs
                else:
                    parts.append(cells.asinh() if logged and name in logged else cells)
            elif levels <= MOST_LEVELS:
                parts.append(batch[name][:, None] == torch.arange(levels))
        if len(parts) == 1:
            return parts[0].to(torch.get_default_dtype())
        return torch.cat([torch.zeros(batch.size, 0), *parts], 1)


class Encoder(nn.Module):
    """Inputs and outputs are both rescaled to be near 1."""

    centre: Tensor
    gain: Tensor
    offsets: Tensor
    units: Tensor

    def __init__(
        self, sites: Sequence[Site], inputs: Inputs, width: int, head: str, own: nn.Module | None
    ) -> None:
        super().__init__()
        self.design = design = inputs.design
        self.inputs, self.is_own, self.sites = inputs, own is not None, {site.name: site for site in sites}
        self.continuous = [site for site in sites if not site.categories]
        self._form(head)
        for name, size in (("centre", width), ("gain", width), ("offsets", sum(self.sizes))):
            self.register_buffer(name, torch.zeros(size))
        self.register_buffer("units", torch.ones(sum(self.sizes)))
        copies = 1 + design.gaps
        if own is not None:
            self.body = own.to(self.centre.device, self.centre.dtype)
        elif design.image:
            self.body = downward([copies * design.image[0], *design.image[1:]], design.hidden)
        else:
            self.body = perceptron([copies * width, *design.hidden])
        features = tried(self.body, self._standardised(torch.zeros(2, width)), "encoder").shape[1]
        if not self.is_own and (design.image or len(design.hidden) > 1):
            self.body = Bypassed(self.body, copies * width, features)
        self.heads = Dense(features, sum(self.sizes))
        nn.init.zeros_(self.heads.bias)

    def _form(self, head: str) -> None:
        together = HEADS[head](joined(self.continuous)) if head != "diagonal" else None
        self.head, self.each = head, dict[str, Head]()
        for name, site in self.sites.items():
            self.each[name] = DiscreteHead(site) if site.categories else together or Head(site)
        self.forms = nn.ModuleList(dict.fromkeys(self.each.values()))
        self.sizes = [site.size * self.each[name].width for name, site in self.sites.items()]

    @property
    def ladder(self) -> list[str]:
        return ladder(sum(site.size for site in self.continuous)) if self.continuous else ["diagonal"]

    @torch.no_grad()
    def take_head(self, head: str) -> None:
        """Go over to another of the `ladder`. Under a richer one, q stays as it is."""
        sizes, old = self.sizes, self.heads
        self._form(head)

        def refitted(outputs: Tensor, fill: float) -> Tensor:
            parts = []
            for (name, site), part in zip(self.sites.items(), outputs.split(sizes), strict=True):
                by_element = part.unflatten(0, (site.size, -1)).movedim(1, -1)
                padded = nn.functional.pad(
                    by_element, (0, self.each[name].width - by_element.shape[-1]), value=fill
                )
                parts.append(padded.movedim(-1, 1).flatten(0, 1))
            return torch.cat(parts)

        self.heads = Dense(old.in_features, sum(self.sizes))
        self.heads.load_state_dict({name: refitted(value, 0.0) for name, value in old.state_dict().items()})
        self.offsets, self.units = refitted(self.offsets, 0.0), refitted(self.units, MINOR_UNIT)

    def take_head_of(self, state: Values) -> None:
        """Go over to the head that a state dict was made under."""
        for head in self.ladder:
            if len(state.get("offsets", self.offsets)) != len(self.offsets):
                self.take_head(head)

    def draws(
        self,
        factors: Values,
        count: int,
        random: torch.Generator,
        keys: Tensor | None,
        summed: Collection[str],
        scored: Collection[str],
    ) -> dict[str, Draw]:
        """One for each head, but for the ``summed`` locals."""
        drawn = {}
        for name, head in self.each.items():
            if head.site is self.sites[name] and name not in summed:
                drawn[name] = head(factors[name], count, random, keys, name in scored)
            elif name not in summed and head.site.name not in drawn:
                sites = self.continuous
                together = torch.cat([factors[s.name].reshape(-1, s.size, head.width) for s in sites], 1)
                draw = head(together, count, random, keys, name in scored)
                parts = draw.inputs[head.site.name].split([site.size for site in sites], 2)
                inputs = {s.name: v.reshape(count, -1, *s.shape) for s, v in zip(sites, parts, strict=True)}
                drawn[head.site.name] = replace(draw, inputs=inputs)
        return drawn

    def factors(self, batch: Batch) -> Values:
        return self(self.inputs(batch))

    def forward(self, inputs: Tensor) -> Values:
        features = self.body(self._standardised(inputs)).reshape(len(inputs), -1)
        outputs = torch.addcmul(self.offsets, self.units, self.heads(features))
        parts = outputs.split(self.sizes, 1) if len(self.sizes) > 1 else [outputs]
        return {
            name: part.view(-1, *self.sites[name].shape, form.width)
            for (name, form), part in zip(self.each.items(), parts, strict=True)
        }

    def calibrate(self, sample: Batch, factors: Values, units: Values) -> None:
        """Start from a sample of the rows, a typical row's first ``factors``, and how far means vary."""
        inputs = self.inputs(sample)
        if len(self.design.shape) == 1:  # one extreme cell would hide the rest of its column
            inputs = inputs.clamp(*bulk(inputs))
        centre = inputs.nanmean(0).nan_to_num()
        offsets = (inputs - centre).nan_to_num()
        scale = offsets.square().mean(0).sqrt().maximum((offsets.amax(0) - offsets.amin(0)) / WIDEST_SPREAD)
        if len(self.design.shape) > 1 or ((inputs == 0) | (inputs == 1) | inputs.isnan()).all():
            scale = scale.max().expand_as(scale)  # pixels share their units
        self.centre, self.gain = centre, torch.where(scale > 1e-6 * centre.abs(), 1 / scale, 0.0)
        parts = zip(
            self.each.items(), self.offsets.split(self.sizes), self.units.split(self.sizes), strict=True
        )
        for (name, form), offset, unit in parts:
            first = factors[name].reshape(self.sites[name].size, -1)
            offset.view(-1, form.width)[:, : first.shape[1]] = first
            if not form.site.categories:
                unit[:] = MINOR_UNIT
                unit[:: form.width], unit[1 :: form.width] = units[name].flatten(), 0.5

    def _standardised(self, inputs: Tensor) -> Tensor:
        rows = (inputs - self.centre).mul_(self.gain).nan_to_num_(0.0)
        if self.design.hidden:  # a linear encoder can be exact however far out a row lies
            rows.clamp_(-LARGEST_INPUT, LARGEST_INPUT)
        if self.is_own:
            return rows.view(len(rows), *self.design.shape)
        if self.design.image and tuple(self.design.shape[:2]) == tuple(self.design.image[1:]):
            rows, inputs = (_channels_first(part, self.design.image[0]) for part in (rows, inputs))
        return torch.cat([rows, inputs.isnan()], 1) if self.design.gaps else rows


def _channels_first(rows: Tensor, channels: int) -> Tensor:
    return rows.view(len(rows), -1, channels).mT.flatten(1)
