"""Whether a model has latent Gaussian structure worth using, by probing its gradient about a rough fit."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from bbvi import memory
from bbvi.auto.scales import STRONG, find_scales, gradients
from bbvi.core.target import Target
from bbvi.families.gaussian import Gaussian
from bbvi.families.sparse import Factors
from bbvi.objectives.estimator import Estimator
from bbvi.torch_state import generator
from bbvi.updates.elimination import Elimination
from bbvi.updates.nested import Effort, Nested
from bbvi.updates.profile import Fits, Profile
from bbvi.updates.sparsity import Survey, Unaffordable

STREAM = 4
MANY_EFFECTS = 2000
NUDGE = 0.1  # in conditional sds, of the differences that show the Hessian's pattern
FEWEST_PROBES, MOST_PROBES = 512, 4096  # that the survey of that pattern may take, whatever they cost
DRAWS, MOST_DRAWS = 16, 64  # of q(u | θ); the Hessian is averaged over the first number
# Budgets, in the nominal seconds of `Target.cost`.
SURVEY_BUDGET, DRAWS_BUDGET, EXPLORATION_BUDGET = 3.0, 0.001, 0.3
AVERAGING_BUDGET, NEEDED_AVERAGING_BUDGET = 0.005, 0.2  # for one Hessian
SECONDS_A_NUMBER = 1e-6  # of a factor, to factorise and solve with
BASIS_NUMBERS = 400_000  # in all the factors that q mixes, unless it needs more
COPIES = 100  # of one factor's numbers that a fit may hold at once


def may_have(target: Target) -> bool:
    """Not where pulls do as well for less: one large set of effects that are independent given the rest."""
    layout = target.layout
    sets = layout.effects + layout.locals
    simple = len(layout.blocks()) == 1 and any(site.recentred and not site.joint for site in sets)
    return layout.size > 1 and not (simple and layout.size > MANY_EFFECTS and not target.joint.coupled)


def nested(estimator: Estimator, frame: Gaussian, seed: int) -> Nested | None:
    """The update that fits q(θ) q(u | θ), or None where a Gaussian will do as well or it costs too much."""
    target, random, size = estimator.target, generator(seed, STREAM), len(frame.loc)
    effects = find_scales(target, frame, random)
    strongest, full_rank = max(effects.values(), default=0.0), not frame.blocks
    if full_rank and strongest <= (0 if target.layout.recentred else 2 * STRONG):
        return None
    scales = torch.tensor(list(effects), dtype=torch.long)
    inner = torch.arange(size)[~torch.isin(torch.arange(size), scales)]
    try:
        elimination = _elimination(target, frame, inner, random)
    except Unaffordable:
        return None
    starts = _starts(target, frame, scales, inner[elimination.order], elimination)
    numbers = starts.precisions.shape[1] + sum(part[0].numel() for part in starts.factors)
    if 8 * COPIES * numbers > memory.available():
        return None
    noise = _noise(target.affordable(DRAWS_BUDGET, DRAWS, MOST_DRAWS), len(inner), random)
    profile = Profile(target, torch.cat([scales, inner[elimination.order]]), elimination, noise)
    # The Hessian at the mean serves where u is log-concave. Where it is not, as with local scales or products
    # of latents, pulls do as well for less if the model has any.
    concave = profile.is_concave(starts)
    averaged = target.cost(DRAWS * elimination.probes) < (
        AVERAGING_BUDGET if concave else NEEDED_AVERAGING_BUDGET
    )
    if not concave and (target.layout.recentred or not averaged):
        return None
    profile.curving = noise[:DRAWS] if averaged else 0 * noise[:1]
    evaluations = len(profile.curving) * (elimination.probes + 1) + 3 * len(noise)
    affordable = int(EXPLORATION_BUDGET / (2 * (target.cost(evaluations) + SECONDS_A_NUMBER * numbers)))
    count = len(scales)
    if full_rank and affordable <= 2 * count and strongest < 4 * STRONG:
        return None
    points, basis = max(2 * count, min(affordable, 10 * count)), max(3 * count + 1, BASIS_NUMBERS // numbers)
    return Nested(estimator, frame, profile, starts, Effort(points, basis, leaps=affordable > 2 * count))


def _elimination(target: Target, frame: Gaussian, inner: Tensor, random: torch.Generator) -> Elimination:
    sd, own = frame.conditional_sd(), inner.cpu().numpy()
    # Entries can underflow at a stray fit, so this is the sum of the Hessians at both starts.
    points = _guesses(target, frame)[:, None] + NUDGE * sd * torch.randn(len(sd), generator=random)

    def product(vectors: Tensor) -> Tensor:
        moves = torch.zeros(len(vectors) + 1, len(sd))
        moves[1:, inner] = NUDGE * vectors
        found = (sd * gradients(target, points + sd * moves))[..., inner]
        return (found[:, :1] - found[:, 1:]).nan_to_num(0.0, 0.0, 0.0).sum(0) / NUDGE

    latents = [np.flatnonzero(np.isin(own, place.cpu().numpy())) for place in target.layout.places().values()]
    allowed = target.affordable(SURVEY_BUDGET / len(points), FEWEST_PROBES, MOST_PROBES)
    survey = Survey(product, len(inner), allowed, random.initial_seed())
    return Elimination.of(survey.sparsity(latents, np.flatnonzero(own < frame.structure.dense)))


def _guesses(target: Target, frame: Gaussian) -> Tensor:
    """The rough fit, and the model's own start: steps that ignore the structure can lead far astray."""
    layout, start = target.layout, target.joint.trace.start
    return torch.stack([frame.loc, layout.pack({site.name: start[site.name] for site in layout.globals})])


def _starts(target: Target, frame: Gaussian, scales: Tensor, inner: Tensor, elimination: Elimination) -> Fits:
    locs, sd = _guesses(target, frame), frame.conditional_sd()[inner]
    locs = torch.cat([locs, locs[1:].index_fill(1, scales, 0.0)])  # a vague prior's scale can be far too wide
    sds = torch.stack([sd, NUDGE * sd, NUDGE * sd])
    factors = Factors(
        locs[:, inner],
        sds.log(),
        torch.zeros(len(locs), len(elimination.levels.rows)),
        torch.zeros(len(locs), *elimination.supports.shape),
        torch.eye(*elimination.core).repeat(len(locs), 1, 1),
    )
    precisions = sds[:, elimination.rows] ** -2 * (elimination.rows == elimination.columns)
    return Fits(locs[:, scales], torch.full((len(locs),), -math.inf), precisions, factors)


def _noise(draws: int, size: int, random: torch.Generator) -> Tensor:
    """In sets of `DRAWS`, each antithetic and with exact variances."""
    half = torch.randn(draws // DRAWS, DRAWS // 2, size, generator=random)
    half = half / half.square().mean(1, keepdim=True).sqrt()
    return torch.cat([half, -half], 1).flatten(0, 1)
