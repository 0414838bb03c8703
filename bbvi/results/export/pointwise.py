"""log p(row | draw) for each draw and row, in the data's units: what leave-one-out needs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from bbvi.core.densities import log_prob
from bbvi.core.joint import Joint
from bbvi.core.latent import Values
from bbvi.core.model import Model
from bbvi.core.observations import observe
from bbvi.core.sites import Site
from bbvi.data.dataset import FILLED, SEEN, Batch, Dataset
from bbvi.models.predictive import each_draw
from bbvi.models.scoring import Scoring, agree, by_row
from bbvi.results.export.quadrature import NODES, log_integrals
from bbvi.torch_state import generator

BLOCK_CELLS = 2**18  # draws × observed cells at once
INTEGRATED_CELLS = 2**19  # draws × observed cells in all
MOST_JOINT_ROWS = 500  # conditioning each on the others costs the cube of their number, for each draw


class UnavailableError(Exception):
    """Why a fit has no pointwise log likelihood."""


def log_likelihood(model: Model, draws: Values, data: Dataset) -> Tensor:
    """(draws, rows). Small discrete locals are summed out, and one continuous local is integrated out.

    Failing that, locals stay at their draws, as in Stan: leave-one-out is still valid, but less precise.
    """
    joint, batch = Joint(model, data), data.whole()
    if not joint.rows_independent or joint.trace.has_factor:
        _check_leavable(model, {name: value[0] for name, value in draws.items()}, data)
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
    separate = joint.rows_independent  # or else a row's locals can only stay at their draws
    if separate and not own:
        terms = by_blocks(lambda known: joint({}, batch, known=known).likelihood, shared, cells)
    elif (
        separate
        and [(site.size, site.categories) for site in own] == [(1, 0)]
        and count * cells <= INTEGRATED_CELLS
    ):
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
        output = model(latent := Scoring(draw, batch.size), batch)
        if output is None:
            return {"rows": latent.likelihood}
        if not (own := observe(output, batch, model.observed)).dim():
            if batch.size > MOST_JOINT_ROWS or (each := by_row(output, batch[str(model.observed)])) is None:
                raise UnavailableError("the distribution is over all the rows jointly")
            own = observe(each, batch, model.observed)
        return {"rows": latent.likelihood + own}

    return each_draw(one, draws)["rows"]


def _check_leavable(model: Model, draw: Values, data: Dataset) -> None:
    """A row can be left out if no other term reads its observation, as a lag does.

    To find out, some rows trade their observations, which leaves a column's mean or maximum as it is.
    """
    if model.observed and not model.learned.get("reads_observed"):
        return
    batch, traded = data.whole(), torch.randperm(len(data), generator=generator(0))
    traded, others = traded.tensor_split([max(2, len(data) // 2)])
    order = torch.arange(len(data)).index_put((traded,), traded.roll(1))
    names = (
        {model.observed, *model.targets, SEEN, FILLED} if model.observed else set(data.table.columns)
    ) & batch.keys()
    terms = []
    for rows in (
        batch,
        Batch(batch | {name: batch[name][order] for name in map(str, names)}, batch.levels, batch.rows),
    ):
        (latent := Scoring(draw, batch.size)).run(model, rows, model.observed)
        priors = [log_prob(prior, latent.values[k]) for k, prior in latent.priors.items()]
        own = [v[others] if k in latent.locals else v for k, v in zip(latent.priors, priors, strict=True)]
        terms.append([latent.likelihood[others], latent.factors, *own])
    if not all(agree(before, after, model.dtype) for before, after in zip(*terms, strict=True)):
        raise UnavailableError(
            "a row's observation enters other terms too, so it cannot be left out by itself"
        )
