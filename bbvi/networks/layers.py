"""Perceptrons, convolutional stacks, and the user's own networks. Each maps a flat row to a flat row."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from bbvi.errors import InputError
from bbvi.networks.modes import evaluating
from bbvi.networks.products import Dense

SMALLEST_SIDE = 8  # an image is halved until no side is longer
SMALLEST_CONVOLVED, MOST_CHANNELS = 12, 4  # pixels a side; of an image
GAIN = 2.0
CHANNELS = (16, 32, 64)


def perceptron(sizes: Sequence[int]) -> nn.Sequential:
    """Every layer ends in its activation."""
    return _started(
        nn.Sequential(*(part for pair in pairwise(sizes) for part in (Dense(*pair), nn.ReLU(inplace=True))))
    )


def downward(image: Sequence[int], hidden: Sequence[int]) -> nn.Sequential:
    """From a flat (channels, height, width) image to features."""
    levels, layers = _levels(image), list[nn.Module]([nn.Unflatten(1, tuple(image))])
    for fine, coarse in pairwise(levels):
        layers += [nn.Conv2d(fine[0], coarse[0], 3, stride=2, padding=1), nn.ReLU(inplace=True)]
    return _started(nn.Sequential(*layers, nn.Flatten(), *perceptron([math.prod(levels[-1]), *hidden])))


def upward(sizes: Sequence[int], image: Sequence[int], *, interleaved: bool) -> nn.Sequential:
    """From a code, through layers of these ``sizes``, to a flat ``image`` of (channels, height, width)."""
    levels = _levels(image)[::-1]
    layers = [*perceptron([*sizes, math.prod(levels[0])]), nn.Unflatten(1, levels[0])]
    for coarse, fine in pairwise(levels):
        kernel = (4 - fine[1] % 2, 4 - fine[2] % 2)
        layers += [nn.ConvTranspose2d(coarse[0], fine[0], kernel, stride=2, padding=1), nn.ReLU(inplace=True)]
    return _started(nn.Sequential(*layers[:-1], _Interleaved() if interleaved else nn.Flatten()))


class Bypassed(nn.Module):
    """A deep network plus a linear map, through which the signal flows from the first step."""

    def __init__(self, network: nn.Module, inputs: int, outputs: int) -> None:
        super().__init__()
        self.bypass, self.network = Dense(inputs, outputs), network

    def forward(self, rows: Tensor) -> Tensor:
        return self.network(rows) + self.bypass(rows)


class _Interleaved(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images.movedim(1, -1).flatten(1)


def _started(network: nn.Sequential) -> nn.Sequential:
    """torch's default weights shrink the signal at each layer, which stalls a deep stack (He et al. 2015)."""
    layers = [layer for layer, after in pairwise(network) if isinstance(after, nn.ReLU)]
    for layer in layers[1:]:
        weight: Any = layer.weight
        spreads = isinstance(layer, nn.ConvTranspose2d)  # each output meets a quarter of its kernel
        nn.init.normal_(
            weight, std=math.sqrt(GAIN / (weight[:, 0].numel() / 4 if spreads else weight[0].numel()))
        )
    return network


def is_deep(model: nn.Module) -> bool:
    """Whether it trains more than one layer of weights, or one that is no plain linear map."""
    layers = [
        layer
        for layer in model.modules()
        for name, weight in layer.named_parameters(recurse=False)
        if "weight" in name and weight.requires_grad and weight.dim() > 1
        if isinstance(layer, nn.Linear) or type(layer).__module__.startswith("torch.nn")
        if not isinstance(layer, nn.Embedding | nn.ParameterDict)
    ]
    return len(layers) > 1 or any(not isinstance(layer, nn.Linear) for layer in layers)


def image_of(shape: Sequence[int]) -> list[int] | None:
    """(channels, height, width), if rows of this shape are images; the channels may come first or last."""
    if len(shape) == 3 and min(shape[0], shape[2]) <= MOST_CHANNELS:
        return [shape[2], shape[0], shape[1]] if channels_last(shape) else list(shape)
    return [1, *shape] if len(shape) == 2 else None


def channels_last(shape: Sequence[int]) -> bool:
    return len(shape) == 3 and shape[2] <= MOST_CHANNELS


def suits_convolutions(image: Sequence[int] | None) -> bool:
    return image is not None and min(image[1:]) >= SMALLEST_CONVOLVED


def default_hidden(cells: int, convolved: bool) -> list[int]:
    return [128 if convolved or cells < 256 else 400]


def own_network(given: Any, role: str) -> nn.Module:
    """The user's module, or the one that their class or function makes without arguments."""
    try:
        network = given() if callable(given) and not isinstance(given, nn.Module) else given
    except TypeError as error:
        raise InputError(f"The {role} must be an nn.Module, or make one without arguments: {error}") from None
    if not isinstance(network, nn.Module):
        raise InputError(f"The {role} must be an nn.Module, not {network!r:.80}.")
    return network


def tried(network: nn.Module, rows: Tensor, role: str) -> Tensor:
    """The network's output for a few rows, which also gives lazy layers their sizes."""
    try:
        with evaluating(network):
            output = network(rows)
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"The {role} cannot take rows of shape {tuple(rows.shape[1:])}: {cause}") from None
    if not isinstance(output, Tensor) or output.shape[:1] != rows.shape[:1]:
        raise InputError(f"The {role} must return one tensor, with rows on its first axis.")
    return output.detach().reshape(len(rows), -1)


def _levels(image: Sequence[int]) -> list[tuple[int, ...]]:
    levels = [tuple(image)]
    while len(levels) == 1 or max(levels[-1][1:]) > SMALLEST_SIDE:
        channels = CHANNELS[min(len(levels), len(CHANNELS)) - 1]
        levels.append((channels, *((side + 1) // 2 for side in levels[-1][1:])))
    return levels
