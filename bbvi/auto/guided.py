"""The figures of a fit whose draws are q's own: under an encoder, or the user's guide or objective."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bbvi import distributed, objectives
from bbvi.auto import encoders, gap, pilot
from bbvi.auto.encoded import Encoded
from bbvi.auto.outcome import predictive_log_likelihood
from bbvi.auto.problem import Problem
from bbvi.core.approximation import Pool
from bbvi.core.checks import review
from bbvi.core.latent import Values
from bbvi.core.result import Result
from bbvi.data.dataset import Batch, Dataset
from bbvi.diagnostics.limits import MOST_ERROR
from bbvi.diagnostics.parameters import centres_and_widths, errors
from bbvi.networks.products import quick_products
from bbvi.objectives.evaluator import Evaluator
from bbvi.objectives.loss import chunk_rows, row_elbos
from bbvi.torch_state import CPU, generator

EFFORT = 0.1  # rows run for each final figure, as a share of those run in training
FREE_CELLS = 2**22  # so few cost nothing
FEWEST_PASSES, MOST_PASSES = 4, 64
FEWEST_DRAWS, MOST_DRAWS = 16, 1000
POOL_DRAWS, MOST_LOCALS, POOL_ELEMENTS = 2000, 4096, 2**22
ACTIVE = 0.01  # variance of a unit's mean over the rows (Burda et al. 2016)
SAMPLE_ROWS = 500
CHECKED_STEPS = 100  # a shorter run is not worth checking
COLLAPSE = (
    "The posterior has collapsed: no latent unit depends on the row. Either the columns are independent, or "
    "the fit needs more steps, kl_warmup=1000, free_bits=0.1 or a lower kl_weight."
)
WIDE_GAP = (
    "The ELBO lies {:.2f} nats a row below the log likelihood, so q misses the locals' posterior, and the "
    "model's parameters may be biased. Try {}objective=iwae."
)
NARROW = (
    "An encoder makes the globals independent of the locals, so their intervals are too narrow. "
    "Use family=auto if they matter."
)


def summing(problem: Problem) -> Evaluator:
    """With small discrete locals summed out, however they were fitted, so that ELBOs compare."""
    summable = frozenset(site.name for site in problem.joint.summable()) - problem.joint.direct
    return replace(problem.evaluator, summed=summable)


def outcome(problem: Problem, converged: bool, effort: float, *, check: bool) -> Result:
    """``effort`` is the rows run in all the steps. Without ``check`` there is no verdict."""
    evaluator = summing(problem)
    budget = max(EFFORT * effort, FREE_CELLS / (evaluator.row_cells + 32)) / evaluator.combinations
    with torch.no_grad():
        elbo, error = _by_row(problem, evaluator, budget) if problem.nested else _jointly(problem, evaluator)
        if not math.isfinite(elbo):
            raise FloatingPointError
        draws = _draws(problem, evaluator)
        pool = Pool(draws, torch.full((POOL_DRAWS,), 1 / POOL_DRAWS, device=CPU))
        result = Result(
            Encoded.of(evaluator, draws, POOL_DRAWS) if problem.nested else pool, elbo, converged, error
        )
        if problem.nested:
            _describe_codes(problem, evaluator, result, budget)
        elif problem.held_out is not None:
            result.metrics["held_out_log_likelihood"] = predictive_log_likelihood(
                problem.joint, pool, problem.held_out
            )
    if check and problem.steps >= CHECKED_STEPS and not problem.loop.total_rows:
        _check(problem, result, pool.draws)
    if converged and not evaluator.autoencoder:
        result.advice += review(problem.joint, pool)
    encoder = problem.guide.encoder
    if encoder and evaluator.layout.size and result.reliable is None:
        if not evaluator.autoencoder and encoder.each.keys() - evaluator.summed:
            result.advice.append(NARROW)
        if encoders.may_jump(problem.joint):
            result.advice.append(
                "If the density jumps as a global latent moves, this fit misses it; use family=auto."
            )
    return result


def _by_row(problem: Problem, evaluator: Evaluator, budget: float) -> tuple[float, float]:
    """The ELBO and its standard error, from passes over the rows."""
    data, seed, weight = problem.data, problem.settings.seed, problem.total_rows / len(problem.data)
    passes = int(min(max(budget // len(data), 1 if len(data) > 4096 else FEWEST_PASSES), MOST_PASSES))
    random, totals = generator(seed, 2, distributed.rank()), torch.zeros(passes)
    with quick_products():
        for index in range(passes):
            for batch in data.chunks(chunk_rows(evaluator, 1)):
                terms = evaluator(batch, 1, random)
                totals[index] += weight * row_elbos(terms).sum() + terms.global_log_ratios[0] * (
                    batch.size / len(data)
                )
    (totals,) = distributed.total(totals)
    if passes >= FEWEST_PASSES and weight == 1:
        return totals.mean().item(), math.sqrt(totals.var().item() / passes)
    ratios = objectives.ELBO().log_ratios(evaluator(_sample(problem), 2, generator(seed, 3)))
    variance = ratios.var(0).mean() / passes + ratios.mean(0).var() * (
        1 - 1 / weight
    )  # each global adds a half
    return totals.mean().item(), math.sqrt(
        len(data) * weight**2 * variance.item() + evaluator.layout.size / 2 / passes
    )


def _jointly(problem: Problem, evaluator: Evaluator) -> tuple[float, float]:
    data, weight, random = (
        problem.data,
        problem.total_rows / len(problem.data),
        generator(problem.settings.seed, 2),
    )
    count = _at_once(evaluator, len(data))
    parts = [evaluator.jointly(data.whole(), count, random) for _ in range(min(MOST_DRAWS // count, 16) or 1)]
    rows = torch.cat([terms.log_ratios for terms in parts])
    totals = weight * rows.sum(1) + torch.cat([terms.global_log_ratios for terms in parts])
    sampling = len(data) * rows.mean(0).var(correction=0) * weight * (weight - 1)
    return totals.mean().item(), (totals.var() / len(totals) + sampling).sqrt().item()


def _at_once(evaluator: Evaluator, rows: int) -> int:
    """How many draws on so many rows."""
    joint = evaluator.joint
    elements = (joint.trace.watch.elements / joint.probe.size + 1) * rows * evaluator.combinations
    return int(min(max(POOL_ELEMENTS / elements, 2), POOL_DRAWS / 4))


def _sample(problem: Problem) -> Batch:
    return problem.data.batch(problem.data.random_rows(SAMPLE_ROWS, problem.settings.seed))


def _draws(problem: Problem, evaluator: Evaluator) -> Values:
    """Of the globals, and of the locals if they are few or have no other home."""
    sites, data, random = problem.joint.sites, problem.every, generator(problem.settings.seed, 5)
    few = len(data) * sum(site.size for site in sites.values() if site.local) <= MOST_LOCALS
    needs_rows = not (evaluator.exchangeable and problem.by_row)
    with_locals = needs_rows or (few and not evaluator.autoencoder)
    if not (names := [name for name, site in sites.items() if with_locals or not site.local]):
        return {}
    batch = (
        data.whole() if needs_rows or any(sites[name].local for name in names) else data.batch(slice(0, 1))
    )
    counts = [len(part) for part in torch.arange(POOL_DRAWS).split(_at_once(evaluator, batch.size))]
    if (
        evaluator.decodes and problem.guide.custom is None
    ):  # the encoder has learned the summed-out locals too
        evaluator = replace(evaluator, summed=frozenset())
    parts = [evaluator.values(batch, count, random, names) for count in counts]
    return {name: torch.cat([part[name] for part in parts]) for name in names}


def _describe_codes(problem: Problem, evaluator: Evaluator, result: Result, budget: float) -> None:
    active, units = _active_units(evaluator, _sample(problem))
    metrics: dict[str, Any] = {
        "training_rows": problem.total_rows,
        "active_units": active,
        "latent_units": units,
        "elbo_gap": gap.measured(problem, max(FEWEST_DRAWS, int(budget) // FEWEST_DRAWS)),
    }
    if (held_out := problem.held_out) is not None:
        draws = int(min(max(budget / len(held_out), FEWEST_DRAWS), MOST_DRAWS)) // 4 * 4
        ratios = _held_out_ratios(evaluator, held_out, draws, generator(problem.settings.seed, 4))
        metrics |= {
            "validation_rows": len(held_out),
            "importance_draws": draws,
            "held_out_elbo": objectives.elbo(ratios).mean().item(),
            "held_out_log_likelihood": objectives.iwae(ratios).mean().item(),
        }
    result.metrics |= metrics
    wide = problem.steps >= CHECKED_STEPS and gap.is_wide(problem, metrics["elbo_gap"])
    if wide and encoders.needs_close_q(problem.joint):
        last = problem.guide.encoder and problem.guide.encoder.head == "flow"
        result.advice.append(WIDE_GAP.format(metrics["elbo_gap"], "" if last else "head=flow or "))
    if not active and len(problem.data) > 1:
        result.advice.append(COLLAPSE)


def _held_out_ratios(evaluator: Evaluator, data: Dataset, draws: int, random: torch.Generator) -> Tensor:
    """(draws, rows), with a new draw of the globals for each quarter of the draws."""
    with quick_products():
        batches = data.chunks(chunk_rows(evaluator, draws // 4), sharded=False)
        return torch.cat(
            [torch.cat([evaluator(b, draws // 4, random).log_ratios for _ in range(4)]) for b in batches], 1
        )


def _active_units(evaluator: Evaluator, batch: Batch) -> tuple[int, int]:
    """The elements of the locals that vary with the row, measured against q's whole spread; and all."""
    shares, encoder = [], evaluator.guide.encoder
    for name, factors in encoder.factors(batch).items() if encoder else ():
        if evaluator.joint.sites[name].categories:
            shares.append(factors.softmax(-1).var(0, correction=0).sum(-1).flatten())
        else:
            between, within = factors[..., 0].var(0, correction=0), (2 * factors[..., 1]).exp().mean(0)
            shares.append((between / (between + within)).flatten())
    if evaluator.guide.custom is not None:
        for name, draw in evaluator(batch, FEWEST_DRAWS, generator(0)).draws.items():
            if draw.local and name in evaluator.joint.direct:
                value = draw.inputs[name].to(torch.get_default_dtype())
                shares.append((1 - value.var(0).mean(0) / value.var((0, 1))).nan_to_num(0.0).flatten())
    return int((torch.cat(shares) > ACTIVE).sum()), sum(map(len, shares))


def _check(problem: Problem, result: Result, draws: Values) -> None:
    """Hold q's draws against the automatic fit's, which on only some of the rows can only find fault."""
    sites = problem.joint.sites
    shared = {name: value for name, value in draws.items() if not sites[name].local}
    judged = shared if problem.nested or problem.held_out is not None else draws
    judged = {name: value for name, value in judged.items() if name not in summing(problem).summed}
    start = {name: value[0] if sites[name].categories else value.mean(0) for name, value in shared.items()}
    if not judged or (found := pilot.reference(problem, start)) is None or not found[0].reliable:
        return
    theirs, share = found[0].approximation.sample(POOL_DRAWS, 0), len(found[1]) / len(problem.data)
    gaps = {k: _error(v, theirs[k], share) for k, v in judged.items() if share == 1 or k in shared}
    if gaps and gaps[name := max(gaps, key=gaps.__getitem__)] > MOST_ERROR:
        cause = (
            NARROW
            if problem.guide.encoder
            else "Its draws are q's own; the automatic family would correct them."
        )
        result.reliable = False
        result.advice.append(
            f"q differs from the posterior of {name!r} by {gaps[name]:.1f}, in sds or log widths. {cause}"
        )
    elif share == 1:
        result.reliable = True
    if share == 1:
        result.log_evidence = found[0].log_evidence


def _error(own: Tensor, theirs: Tensor, share: float) -> float:
    """``theirs`` are from a ``share`` of the rows, which widens them and leaves their place uncertain."""
    mine, reference = (
        centres_and_widths(draws, torch.ones(len(draws), device=CPU)) for draws in (own.cpu(), theirs)
    )
    if share == 1:
        return errors(mine, reference).max()
    # What each row adds to the precision is alike, unless the prior has most of the say.
    (centre, width), (their_centre, their_width) = mine, reference
    with np.errstate(divide="ignore", invalid="ignore"):
        narrower = np.log(their_width * math.sqrt(share) / width)
        return np.nan_to_num(np.fmax(narrower, np.abs(centre - their_centre) / their_width - 4)).max()
