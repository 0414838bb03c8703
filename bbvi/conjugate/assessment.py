"""How far a mean-field q falls short, from draws of its global factors with the labels summed out."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bbvi.conjugate.engine import Engine, Rows, Sweep, flat
from bbvi.conjugate.features import Features
from bbvi.conjugate.passes import GROWTH, sample_size
from bbvi.conjugate.statement import FEWEST_BITS, LOG_2, Labels
from bbvi.data.dataset import Dataset
from bbvi.torch_state import seeded

FEWEST_DRAWS, MOST_DRAWS = 16, 1000
WORK = 2**21  # draws × components × rows, for narrow features
BLOCK_CELLS = 2**18
POWER_STEPS = 5
SETTLED, SETTLED_SHARE = 1e-5, 1e-5  # nats, and a share of the first gain, under which gains are roundoff
NARROWEST_RELIABLE = 0.75  # q's sd over the posterior's


@dataclass(frozen=True)
class Assessment:
    elbo: float
    elbo_se: float
    log_ratios: Tensor | None  # log p(x, β) − log q(β) for each draw, if every row went into them
    narrowing: float  # the least ratio of q's sd to the posterior's, in any direction


def assess(engine: Engine, sweep: Sweep, data: Dataset, seed: int) -> Assessment:
    """Summing out a label adds KL(q(label) ‖ p(label | x, β)) to the bound: small, so a sample will do."""
    (components, width), rows = engine.shape, len(data)
    size = rows if rows <= 2 * sample_size(engine) else sample_size(engine)
    count = WORK * 30 // (components * size * (30 + width) + 30 * len(sweep.natural))
    count = max(FEWEST_DRAWS, min(count, MOST_DRAWS) if size == rows else 0)

    def sample(size: int) -> list[Features]:
        return list(engine.chunks(data.batch(data.random_rows(size, seed, 0)), engine.chunk_rows()))

    chunks, factors = sample(size), engine.factors(sweep.natural)
    with seeded(seed):
        statistics = [factor.statistics(*factor.sample(count)) for factor in factors]
    expected = engine.expected(factors)
    centre = engine.statement.coefficients(*expected)
    drawn = torch.func.vmap(engine.statement.coefficients)(*statistics)
    gaps = torch.cat([_gaps(centre, drawn, features) for features in chunks], 1)
    by_draw = gaps.sum(1) * (rows / size)
    variance = by_draw.var() / count + gaps.mean(0).var(correction=0) * rows * (rows / size - 1)

    deviations = torch.cat([x.reshape(count, -1) for group in statistics for x in group], 1) - flat(expected)
    linear = (drawn - centre).flatten(1) @ sweep.totals.flatten() + deviations @ (
        engine.prior - sweep.natural
    )
    log_ratios = sweep.bound + by_draw + linear if size == rows or components == 1 else None
    draw = [group._make(x[0] for x in group) for group in statistics]
    narrowing = _narrowing(engine, draw, Rows(chunks))
    if narrowing < NARROWEST_RELIABLE and size < rows:  # a small sample exaggerates it
        narrowing = _narrowing(engine, draw, Rows(sample(GROWTH * size)))
    return Assessment(sweep.bound + float(by_draw.mean()), float(variance.sqrt()), log_ratios, narrowing)


def _gaps(centre: Tensor, drawn: Tensor, features: Features) -> Tensor:
    """That KL divergence for each draw and row."""
    labels, normalizers = Labels().probabilities(centre, features)
    entropies, gaps = normalizers - (features.scores(centre) * labels).sum(0), []
    for block in (drawn / LOG_2).split(max(1, BLOCK_CELLS // labels.numel())):
        bits = features.scores(block.flatten(0, 1)).unflatten(0, block.shape[:2])
        linear = (bits.sub_(bits.amax(1, True)) * labels).sum(1)
        gaps.append(bits.clamp_(min=FEWEST_BITS).exp2_().sum(1).log_().sub_(linear, alpha=LOG_2))
    return torch.cat(gaps) - entropies


def _narrowing(engine: Engine, draw: list[Any], rows: Rows) -> float:
    """√(1 − r), where r is the rate at which plain sweeps return to the optimum from a draw.

    r is the largest share of q's precision that the posterior lacks, because q takes each factor's
    neighbours as known: the fraction of missing information that also sets EM's rate.
    """
    gains: list[float] = []
    natural = engine.update(draw, rows)[2]
    expected = engine.expected(engine.factors(natural))
    for _ in range(POWER_STEPS):
        target = engine.update(expected, rows)[2]
        moved = engine.expected(engine.factors(target))
        # The symmetric KL, as a product of differences: a difference of bounds is lost among tight clusters.
        gains.append(max(float((target - natural) @ (flat(moved) - flat(expected))) / 2, 0.0))
        natural, expected = target, moved
        if gains[-1] < max(SETTLED, gains[0] * SETTLED_SHARE):
            break
    return math.sqrt(max(0.0, 1 - math.sqrt(gains[-1] / gains[-2]))) if len(gains) > 1 else 1.0
