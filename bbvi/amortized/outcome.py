"""The figures of a fit with an encoder, and what they advise."""

from __future__ import annotations

import copy
import math
from dataclasses import replace
from typing import Any

import torch

from bbvi import distributed, objectives
from bbvi.amortized.bound import Bound
from bbvi.amortized.encoded import Encoded, values_at
from bbvi.core.joint import Joint
from bbvi.core.latent import Values
from bbvi.data.dataset import Batch, Dataset
from bbvi.errors import InputError
from bbvi.families.encoder import draw
from bbvi.inference import Result
from bbvi.networks.products import quick_products
from bbvi.torch_state import CPU, generator

EFFORT = 0.1  # rows run for each final figure, as a share of those run in training
FREE_CELLS = 2**22  # so few cost nothing
FEWEST_PASSES, MOST_PASSES = 4, 64
FEWEST_DRAWS, MOST_DRAWS = 16, 1000
POOL_DRAWS, POOL_CHUNK, MOST_LOCALS = 2000, 200, 4096
ACTIVE = 0.01  # variance of a unit's mean over the rows (Burda et al. 2016)
SAMPLE_ROWS = 500
COLLAPSE = (
    "The posterior has collapsed: no latent unit depends on the row. Either the columns are independent, or "
    "the fit needs more steps, kl_warmup=1000, free_bits=0.1 or a lower kl_weight."
)
NARROW = (
    "An encoder makes the globals independent of the locals, so their intervals are too narrow. "
    "Use family=auto if they matter."
)
BROKEN = (
    "The ELBO is not finite under family=encoder. Check that the model's priors keep it valid on every row."
)


def outcome(bound: Bound, every: Dataset, data: Dataset, held_out: Dataset | None, effort: float) -> Result:
    """``data`` is the part of ``every`` row that was trained on, and ``effort`` the rows run in all steps."""
    seed, guide = bound.settings.seed, bound.guide
    sample = data.subset(data.random_rows(SAMPLE_ROWS, seed))
    batch, joint = sample.whole(), Joint(guide.model, sample, recentre=False)
    summable = [site.name for site in joint.summable()]
    bound = replace(bound, terms=replace(bound.terms, summed=summable))
    budget = max(EFFORT * effort, FREE_CELLS / (len(guide.encoder.centre) + 32)) / bound.terms.combinations
    passes = int(min(max(budget // len(data), 1 if len(data) > 4096 else FEWEST_PASSES), MOST_PASSES))
    with quick_products():
        estimates = bound.elbo(data, passes, generator(seed, 1), generator(seed, 2, distributed.rank()))
    if not estimates.isfinite().all():
        raise InputError(BROKEN)
    spread = estimates.var().item() if passes >= FEWEST_PASSES else bound.variance(batch, generator(seed, 3))
    approximation = _approximation(bound, joint, every, summable)
    active, units = _active_units(bound, batch)
    metrics: dict[str, Any] = {"training_rows": len(data), "active_units": active, "latent_units": units}
    if held_out is not None:
        draws = int(min(max(budget / len(held_out), FEWEST_DRAWS), MOST_DRAWS)) // 4 * 4
        with quick_products():
            ratios = _held_out_ratios(bound, held_out, draws)
        metrics |= {
            "validation_rows": len(held_out),
            "importance_draws": draws,
            "held_out_elbo": objectives.elbo(ratios).mean().item(),
            "held_out_log_likelihood": objectives.iwae(ratios).mean().item(),
        }
    advice = [COLLAPSE] if not active and len(data) > 1 else []
    if bound.layout.size and not guide.autoencoder and len(summable) < len(guide.encoder.sites):
        advice.append(NARROW)
    return Result(
        approximation,
        estimates.mean().item(),
        False,
        math.sqrt(spread / passes),
        advice=advice,
        metrics=metrics,
    )


def _held_out_ratios(bound: Bound, data: Dataset, draws: int) -> torch.Tensor:
    """(draws, rows), with a new draw of the globals for each quarter of the draws."""
    random, size = generator(bound.settings.seed, 4), bound.chunk_rows(data, draws // 4)
    chunks = [
        torch.cat([bound(batch, draws // 4, random, analytic=False).ratios.log_ratios for _ in range(4)])
        for batch in data.chunks(size, sharded=False)
    ]
    return torch.cat(chunks, 1)


def _active_units(bound: Bound, batch: Batch) -> tuple[int, int]:
    """The elements of the locals that vary with the row, measured against q's whole spread; and all."""
    shares = []
    for name, factors in bound.guide.factors(batch).items():
        if bound.guide.sites[name].categories:
            shares.append(factors.softmax(-1).var(0, correction=0).sum(-1).flatten())
        else:
            between, within = factors[..., 0].var(0, correction=0), (2 * factors[..., 1]).exp().mean(0)
            shares.append((between / (between + within)).flatten())
    return int((torch.cat(shares) > ACTIVE).sum()), sum(map(len, shares))


def _approximation(bound: Bound, joint: Joint, data: Dataset, summable: list[str]) -> Encoded:
    """A copy on the CPU, which later steps leave alone."""
    guide, random = bound.guide, generator(bound.settings.seed, 5)
    local_sites = guide.encoder.sites
    with_locals = not guide.autoencoder and len(data) * sum(site.size for site in local_sites) <= MOST_LOCALS
    batch, parts = data.whole() if with_locals else data.batch(slice(0, 1)), list[Values]()
    factors = guide.factors(batch)
    for _ in range(POOL_DRAWS // POOL_CHUNK if with_locals or bound.layout.size else 0):
        inputs = bound.globals(POOL_CHUNK, random)[0]
        inputs |= {site.name: draw(site, factors[site.name], POOL_CHUNK, random) for site in local_sites}
        values = values_at(joint, inputs, batch, {}, random)
        parts.append(
            {name: value for name, value in values.items() if with_locals or not guide.sites[name].local}
        )
    draws = {name: torch.cat([part[name] for part in parts]) for name in (parts[0] if parts else ())}
    sites = {
        k: replace(s, options=s.options if s.options is None else s.options.cpu())
        for k, s in guide.sites.items()
    }
    kept = replace(guide, sites=sites)
    kept.encoder = copy.deepcopy(guide.encoder).to(CPU)
    kept.encoder.sites = [site for site in sites.values() if site.local]
    return Encoded(draws, POOL_DRAWS, kept, summable)
