"""The gap between the ELBO and the importance-sampled log likelihood, which estimates KL(q ‖ posterior).

The bound rewards a model for having posteriors that q can match, so a wide gap biases its parameters.
"""

from __future__ import annotations

import torch

from bbvi import distributed, objectives
from bbvi.auto import encoders
from bbvi.auto.problem import Problem
from bbvi.networks.modes import evaluating
from bbvi.networks.products import quick_products
from bbvi.objectives.loss import OUTLYING, chunk_rows
from bbvi.torch_state import generator

ROWS, DRAWS, DECODED_DRAWS = 200, 64, 16
WIDE, WIDE_PER_ELEMENT = 0.04, 0.004  # nats a row; a network's own imprecision costs about the latter
STREAM = 6


@torch.no_grad()
def measured(problem: Problem, most_rows: int = ROWS) -> float:
    """In nats a row, on a sample of the training rows. The widest few count as no wider than the next."""
    evaluator, seed = problem.evaluator, problem.settings.seed
    data = problem.data.subset(problem.data.random_rows(min(ROWS, most_rows), seed))
    draws, random = DECODED_DRAWS if evaluator.decodes else DRAWS, generator(seed, STREAM)
    with quick_products(), evaluating(problem.model), evaluating(problem.guide), distributed.among(1):
        batches = data.chunks(chunk_rows(evaluator, draws))
        ratios = torch.cat([evaluator(batch, draws, random).log_ratios for batch in batches], 1)
    gaps = (objectives.iwae(ratios) - objectives.elbo(ratios)).nan_to_num()
    return gaps.clamp(0, gaps.quantile(1 - OUTLYING, interpolation="lower").item()).mean().item()


def is_wide(problem: Problem, gap: float) -> bool:
    """An importance-weighted bound leaves q wide on purpose, and is biased much less."""
    encoder = problem.guide.encoder
    elements = sum(site.size for site in encoder.continuous) if encoder else 0
    return problem.settings.objective == "elbo" and elements > 0 and gap > WIDE + WIDE_PER_ELEMENT * elements


def richer_head(problem: Problem) -> str | None:
    """The next one, if it is for bbvi to take and the gap calls for it."""
    if (encoder := problem.guide.encoder) is None or not encoders.adapts(problem.joint, problem.settings):
        return None
    scored = any(site.name in problem.evaluator.scored for site in encoder.continuous)
    richer = [
        h for h in encoder.ladder[encoder.ladder.index(encoder.head) + 1 :] if h != "flow" or not scored
    ]
    return richer[0] if richer and is_wide(problem, measured(problem)) else None
