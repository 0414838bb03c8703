"""log p(row | draw) for each draw and row, in the data's units: what leave-one-out needs."""

from __future__ import annotations

import torch
from torch import Tensor

from bbvi.core.joint import Joint
from bbvi.core.latent import Given, Values
from bbvi.core.model import Model
from bbvi.core.observations import observe
from bbvi.data.dataset import Batch, Dataset

BLOCK_CELLS = 2**18  # draws × observed cells at once


class UnavailableError(Exception):
    """Why a fit has no pointwise log likelihood."""


def log_likelihood(model: Model, draws: Values, data: Dataset) -> Tensor:
    """(draws, rows). Small discrete locals are summed out; other locals stay at their draws, as in Stan."""
    joint, batch = Joint(model, data), data.whole()
    if not joint.rows_independent:
        raise UnavailableError("the rows depend on each other, so none can be left out by itself")
    conditional = any(site.local and site not in joint.summable() for site in joint.sites.values())
    names = [name for name, site in joint.sites.items() if conditional or not site.local]
    if not names or not draws.keys() >= set(names):
        raise UnavailableError("the fit keeps no draws of the rows' own latents")
    count = len(draws[names[0]])
    terms = torch.empty(count, batch.size, dtype=torch.float32)
    step = max(1, BLOCK_CELLS // (batch[model.observed].numel() if model.observed else batch.size))
    for start in range(0, count, step):
        known = {name: draws[name][start : start + step] for name in names}
        found = _given(model, known, batch) if conditional else joint({}, batch, known=known).likelihood
        terms[start : start + step] = found
    if not terms.any():
        raise UnavailableError("the model has no term for each row")
    return terms


class _Scoring(Given):
    def __init__(self, values: Values, rows: int) -> None:
        super().__init__(values, rows)
        self.total = torch.zeros(rows)

    def local_factor(self, name: str, values: Tensor) -> None:
        self.total = self.total + torch.as_tensor(values).reshape(self.rows, -1).sum(1)


def _given(model: Model, draws: Values, batch: Batch) -> Tensor:
    def one(draw: Values) -> Tensor:
        output = model(latent := _Scoring(draw, batch.size), batch)
        return latent.total if output is None else latent.total + observe(output, batch, model.observed)

    try:
        return torch.func.vmap(one)(draws)
    except (RuntimeError, TypeError, ValueError):  # not every model can be vmapped
        each = zip(*draws.values(), strict=True)
        return torch.stack([one(dict(zip(draws, values, strict=True))) for values in each])
