"""A table whose columns are of several kinds, each kind under its own likelihood."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bbvi.core.cells import SideBySide, split
from bbvi.core.latent import Latent
from bbvi.data.dataset import Batch
from bbvi.data.table import Table
from bbvi.likelihoods import Likelihood, resolve
from bbvi.models.vae import cells, learning

LEAST_DISPERSION = 0.8  # a count's variance over its mean, which is at least 1 but for chance
NEAR_ZERO = 0.25  # a count's least value over its mean


def kinds(sample: Table, learned: dict[str, Any]) -> dict[str, list[int]]:
    """The places of the columns under each likelihood. Whole numbers such as ages and years are no counts."""
    x, found = cells.matrix(sample, learned), dict[str, list[int]]()
    for j, name in enumerate(learned["columns"]):
        seen, least, greatest = x[~np.isnan(x[:, j]), j], learned["least"][j], learned["greatest"][j]
        natural = bool(learned["wholes"][j] and least >= 0 and len(seen))
        if name in learned["levels"]:
            kind = "categorical"
        elif natural and greatest <= 1:
            kind = "bernoulli"
        elif natural and least <= NEAR_ZERO * seen.mean() and seen.var() >= LEAST_DISPERSION * seen.mean():
            kind = "negative_binomial"
        else:
            kind = "normal"
        found.setdefault(kind, []).append(j)
    return found


def parts(learned: dict[str, Any]) -> Iterator[tuple[Likelihood, dict[str, Any]]]:
    """Each likelihood, with what is known of its own columns."""
    for kind, places in learned["kinds"].items():
        own = {
            name: learned[name][..., places] for name in ("least", "greatest", "fences") if name in learned
        }
        names = [learned["columns"][j] for j in places]
        yield resolve(kind), learned | own | {"columns": names, "shape": [len(names)]}


def units(sample: Table, rows: int, learned: dict[str, Any]) -> dict[str, Any]:
    """`learning.fences` and `learning.units` of each kind. The predictor has the kinds end to end."""
    found = []
    for likelihood, own in parts(learned):
        own |= learning.fences(likelihood, sample, rows, own)
        found.append(own | learning.units(likelihood, sample, own))
    back = torch.tensor([j for places in learned["kinds"].values() for j in places]).argsort()
    joined: dict[str, Any] = {
        k: torch.cat([own[k] for own in found])[back] for k in ("least", "greatest", "fill")
    }
    if any("fences" in own for own in found):
        none = torch.tensor([[-torch.inf], [torch.inf]])
        joined["fences"] = torch.cat([own.get("fences", none.expand(2, *own["shape"])) for own in found], 1)[
            :, back
        ]
    return joined | {
        "calibration": {kind: own["calibration"] for kind, own in zip(learned["kinds"], found, strict=True)},
        "origin": torch.cat([own["origin"].flatten() for own in found]),
        "gain": torch.cat([own["gain"].expand_as(own["origin"]).flatten() for own in found]),
        "float64": any(own["float64"] for own in found),
    }


class Mixed(nn.Module):
    """The likelihoods of all the kinds."""

    order: Tensor

    def __init__(self, learned: dict[str, Any]) -> None:
        super().__init__()
        self.each = {kind: resolve(kind) for kind in learned["kinds"]}
        self.held = nn.ModuleDict(self.each)
        for kind, likelihood in self.each.items():
            likelihood.adopt(learned["calibration"][kind])
        self.shapes = {kind: [len(places)] for kind, places in learned["kinds"].items()}
        self.widths = [
            len(places) * (self.each[kind].classes or 1) for kind, places in learned["kinds"].items()
        ]
        order = torch.tensor([j for places in learned["kinds"].values() for j in places])
        self.register_buffer("order", order, persistent=False)

    def forward(self, latent: Latent, predictor: Tensor, batch: Batch) -> SideBySide:
        parts = {}
        for (kind, likelihood), own in zip(self.each.items(), predictor.split(self.widths, 1), strict=True):
            own = own.unflatten(1, (-1, likelihood.classes)) if likelihood.classes else own
            parts[kind] = likelihood(latent, own, batch, self.shapes[kind])
        return SideBySide(parts, self.shapes, len(predictor), self.order)

    def inputs(self, x: Tensor) -> Tensor:
        """For the encoder: text one-hot, and counts by their logs. A gap stays NaN."""
        parts = split(x[:, self.order], self.shapes)
        for kind, own in parts.items():
            if classes := self.each[kind].classes:
                parts[kind] = ((own[..., None] == torch.arange(classes)) + 0 * own[..., None]).flatten(1)
            elif kind == "negative_binomial":
                parts[kind] = own.log1p()
        return torch.cat(list(parts.values()), 1)
