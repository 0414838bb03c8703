"""Draws of the latents and the observations from the prior."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from bbvi.core.densities import sample
from bbvi.core.latent import Given, Values
from bbvi.core.model import Model
from bbvi.data.dataset import Batch
from bbvi.errors import InputError
from bbvi.models.custom.naming import Named
from bbvi.models.predictive import each_draw, outcome

OBSERVATIONS = "<observations>"


def draw_prior(model: Model, batch: Batch, count: int, observe: bool = True) -> tuple[Values, Tensor | None]:
    """The latents with what the model records, and the observations if wanted and possible; in data units."""

    def one(_: Tensor) -> Values:
        handle = Named(_Prior({}, batch.size))
        response = model.response(handle, batch)
        observations = outcome(response, "sample", batch.size) if observe else None
        return handle.values | ({} if observations is None else {OBSERVATIONS: observations})

    draws = each_draw(one, torch.arange(count))
    observations = draws.pop(OBSERVATIONS, None)
    return model.report(draws), None if observations is None else model.report_observed(observations, batch)[
        0
    ]


class _Prior(Given):
    def __call__(self, name: str, prior: Distribution, init: Any = None) -> Tensor:
        try:
            return sample(prior)
        except NotImplementedError:
            kind = type(prior).__name__
            raise InputError(f"The prior of {name!r}, a {kind}, cannot be drawn from.") from None

    def factor(self, name: str, value: Tensor) -> None:
        raise InputError(f"The prior cannot be drawn from, because the factor {name!r} may be part of it.")
