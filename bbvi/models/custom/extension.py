"""A draw of the latents, carried over to rows that need more of them: new groups, times or places."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.nn.functional import pad

from bbvi.core.bijections import elementary
from bbvi.core.latent import Values
from bbvi.models.scoring import Scoring


def inputs_of(prior: Distribution) -> Tensor | None:
    """The times or places of a process, such as a random walk, that can be conditioned on its values."""
    process: Any = elementary(prior)
    return process.inputs if hasattr(process, "given") else None


class Extending(Scoring):
    """Draws what the fitted values lack, given those values.

    Args:
        inputs: for each process, the times or places at which it was fitted.
        extensible: the latents with independent elements, whose priors may have more than were fitted.
    """

    def __init__(self, values: Values, rows: int, inputs: Values, extensible: Collection[str]) -> None:
        super().__init__(values, rows)
        self.inputs, self.extensible = inputs, extensible

    def __call__(self, name: str, prior: Distribution, init: Any = None) -> Tensor:
        if name in self.inputs:
            self.values[name] = self.moved(elementary(prior), self.inputs[name], self.values[name])
        elif name in self.extensible:
            self.values[name] = _lengthened(elementary(prior), self.values[name])
        return super().__call__(name, prior, init)

    def moved(self, process: Any, inputs: Tensor, value: Tensor) -> Tensor:
        return value if process.inputs.equal(inputs) else process.given(inputs, value).sample()


def _lengthened(prior: Distribution, value: Tensor) -> Tensor:
    shape = prior.batch_shape + prior.event_shape
    if shape == value.shape:
        return value
    if shape[len(prior.batch_shape) :] != value.shape[len(prior.batch_shape) :]:
        raise NotImplementedError(f"The elements of a {type(prior).__name__} depend on each other.")
    padding = [
        side for new, old in zip(shape[::-1], value.shape[::-1], strict=True) for side in (0, new - old)
    ]
    return torch.where(
        pad(torch.ones(value.shape, dtype=torch.bool), padding), pad(value, padding), prior.sample()
    )
