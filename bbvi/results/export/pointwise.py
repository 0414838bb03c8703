"""log p(row | draw) for each draw and row, in the data's units: what leave-one-out needs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from bbvi.core.joint import Joint
from bbvi.core.latent import Values
from bbvi.core.model import Model
from bbvi.core.sites import Site
from bbvi.data.dataset import Batch, Dataset
from bbvi.models.predictive import each_draw
from bbvi.models.scoring import Scoring
from bbvi.results.export.quadrature import NODES, log_integrals

BLOCK_CELLS = 2**18  # draws × observed cells at once
INTEGRATED_CELLS = 2**19  # draws × observed cells in all


class UnavailableError(Exception):
    """Why a fit has no pointwise log likelihood."""


def log_likelihood(model: Model, draws: Values, data: Dataset) -> Tensor:
    """(draws, rows). Small discrete locals are summed out, and one continuous local is integrated out.

    Failing that, locals stay at their draws, as in Stan: leave-one-out is still valid, but less precise.
    """
    joint, batch = Joint(model, data), data.whole()
    if not joint.rows_independent:
        raise UnavailableError("the rows depend on each other, so none can be left out by itself")
    shared = {name: draws[name] for name, site in joint.sites.items() if not site.local}
    own = [site for site in joint.sites.values() if site.local and site not in joint.summable()]
    count = len(next(iter(draws.values())))
    cells = batch[model.observed].numel() if model.observed else batch.size

    def by_blocks(terms: Callable[[Values], Tensor | None], given: Values, width: int) -> Tensor | None:
        found, step = [], max(1, BLOCK_CELLS // width)
        for start in range(0, count if given else 1, step):
            if (block := terms({name: value[start : start + step] for name, value in given.items()})) is None:
                return None
            found.append(block.float())
        return torch.cat(found).expand(count, -1)

    terms = None
    if not own:
        terms = by_blocks(lambda known: joint({}, batch, known=known).likelihood, shared, cells)
    elif [(site.size, site.categories) for site in own] == [(1, 0)] and count * cells <= INTEGRATED_CELLS:
        terms = by_blocks(partial(_integrated, joint, own[0], batch), shared, cells * NODES)
    kept = [draws.get(name) for name in joint.sites.keys() - shared.keys()]
    if terms is None and all(value is not None and value.shape[1] == batch.size for value in kept):
        terms = by_blocks(partial(_given, model, batch), draws, cells)
    if terms is None:
        raise UnavailableError("the fit keeps no draws of these rows' own latents")
    if not terms.any():
        raise UnavailableError("the model has no term for each row")
    return terms


def _integrated(joint: Joint, site: Site, batch: Batch, known: Values) -> Tensor | None:
    count = next((len(value) for value in known.values()), 1)
    repeated = {name: torch.cat([value] * NODES) for name, value in known.items()}

    def log_density(nodes: Tensor) -> Tensor:
        terms = joint({site.name: nodes.reshape(-1, batch.size, *site.shape)}, batch, known=repeated)
        return (terms.local_prior + terms.likelihood).reshape(nodes.shape)

    return log_integrals(log_density, joint.trace.start[site.name].median().expand(count, batch.size))


def _given(model: Model, batch: Batch, draws: Values) -> Tensor:
    def one(draw: Values) -> Values:
        (latent := Scoring(draw, batch.size)).run(model, batch, model.observed)
        return {"rows": latent.likelihood}

    return each_draw(one, draws)["rows"]
