"""What black-box inference will do: q's structure, and the stages that fit it."""

from __future__ import annotations

from dataclasses import dataclass

import psutil

from bbvi.core.target import Target
from bbvi.errors import InputError
from bbvi.estimators import Estimator
from bbvi.families.gaussian import Structure

ALWAYS_DENSE = 64  # dimensions; beyond that, effects and locals get blocks
MOST_HEAD, MOST_DENSE_BY_CHOICE, MOST_DENSE = 300, 1000, 3000
MOST_FLOW_BY_CHOICE, MOST_FLOW = 30, 1000
FIRST_ROWS, GROWTH = 4096, 8
STEP_BUDGET = 0.25  # nominal seconds, above which a step takes no more draws than it must
ESCALATION_BUDGET = 30.0
REPEATS = 8
ROUGH, FINE = 0.3, 0.01  # nats
REFINED = ("mean_field", "low_rank", "flow")


@dataclass(frozen=True)
class Stage:
    """A run of one update (natural, quasi_newton, stochastic), or a single action (recentre, jumps, diagnose)."""

    kind: str
    draws: int = 0
    tolerance: float = FINE
    limit: int = 200  # steps
    rows: int = 0  # a random subset; 0 for all
    repeats: int = 0  # further runs on fresh draws, for as long as they gain
    rough: bool = False  # a later stage finishes its work
    recentres: bool = False  # after each run
    family: str = ""  # the refinement to fit, if not a Gaussian of the frame's structure
    visit: int = 0  # tells one run's draws from another's


def structure(estimator: Estimator, family: str) -> Structure:
    """Dense where that is cheap or needed, and otherwise dense for the globals alone."""
    layout, joint = estimator.target.layout, estimator.target.joint
    blocks = layout.blocks()
    dense = layout.size - sum(count * width for count, width in blocks)
    if family == "full_rank" or not blocks:
        dense, blocks = layout.size, []
    elif family != "structured" and not any(joint.sites[name].local for name in estimator.scored):
        small = layout.size <= ALWAYS_DENSE
        if small or (
            layout.size <= MOST_DENSE_BY_CHOICE and (any(s.joint for s in layout.effects) or joint.coupled)
        ):
            dense, blocks = layout.size, []
    # Nested or crossed effects trade off against each other, which q sees only if the fewer are in the head.
    while len(blocks) > 1 and (wider := dense + blocks[0][0] * blocks[0][1]) <= MOST_HEAD:
        if estimator.target.cost(3 * wider) > STEP_BUDGET:
            break
        dense, blocks = wider, blocks[1:]
    if dense > MOST_DENSE_BY_CHOICE and family != "full_rank":
        dense, blocks = 0, [(dense, 1), *blocks]
    _refuse_if_too_large(estimator.target, Structure(dense, blocks), family)
    return Structure(dense, blocks)


def few_draws(estimator: Estimator, shape: Structure) -> int:
    """The fewest that a step works with. The score function needs about one for each parameter of the head."""
    few = 2 * max(shape.least_pairs + max(4, shape.least_pairs // 4), 8)
    if estimator.noisy:
        wanted = max(512, shape.dense**2 if estimator.scored else 0)
        return estimator.target.affordable(STEP_BUDGET, max(few, 64), wanted)
    return few


def many_draws(estimator: Estimator, shape: Structure) -> int:
    few = few_draws(estimator, shape)
    wanted = 8 * few if estimator.noisy else max(8 * shape.least_pairs, 128)
    return estimator.target.affordable(STEP_BUDGET, few, max(few, wanted))


def subsets(target: Target) -> list[int]:
    """Growing counts of rows. The posterior of each subset is wide enough to cover the next one's."""
    if len(target.data) < 4 * FIRST_ROWS or target.layout.locals or target.layout.effects or target.discrete:
        return []
    counts = [len(target.data) // GROWTH**power for power in range(12, 0, -1)]
    return [] if target.joint.coupled else [count for count in counts if count >= FIRST_ROWS / 2]


def gaussian_stages(
    estimator: Estimator, shape: Structure, draws: int | None, stochastic: bool
) -> list[Stage]:
    """Rough fits on few draws find the posterior and whiten it; ``stochastic`` steps may then do the rest."""
    target = estimator.target
    few = few_draws(estimator, shape)
    many = max(draws, few) if draws else many_draws(estimator, shape)
    size = target.layout.size + len(target.data) * any(site.local for site in target.discrete)
    slack = max(1.0, size / 200) ** (1 if estimator.noisy else 0.5)
    rough = Stage("natural", few, ROUGH * slack, 100, repeats=REPEATS, rough=True)
    stages = [Stage("natural", few, ROUGH, 100, rows, rough=True) for rows in subsets(target)]
    if target.joint.trace.differentiable and any(site.recentred for site in target.joint.sites.values()):
        stages.append(Stage("natural", few, 2 * ROUGH * slack, 10, repeats=REPEATS, recentres=True))
    stages.append(rough)
    if stochastic:
        return [*stages, stochastic_stage(estimator, draws)]
    fine = Stage("natural", many, FINE * slack, 40 if shape.blocks else 200, repeats=REPEATS)
    if target.parameters:
        return [*stages, free_stage(estimator, few, ROUGH), fine, free_stage(estimator, many)]
    return [*stages, fine]


def free_stage(estimator: Estimator, draws: int, tolerance: float = FINE, stochastic: bool = False) -> Stage:
    """For parameters that have no natural step."""
    if estimator.noisy or stochastic:
        return stochastic_stage(estimator, None)
    return Stage("quasi_newton", draws, tolerance / 10, 400)


def stochastic_stage(estimator: Estimator, draws: int | None) -> Stage:
    return Stage("stochastic", draws or estimator.target.affordable(0.01, 8, 256), FINE, 50_000)


def richer(estimator: Estimator, family: str) -> str | None:
    """The family that `auto` moves up to, if there is one within the budget."""
    target, size = estimator.target, estimator.target.layout.size
    if estimator.noisy or not size:
        return None
    if family == "structured":
        cheap = (
            size <= MOST_DENSE_BY_CHOICE and 30 * (target.cost(3 * size) + 1e-9 * size**3) < ESCALATION_BUDGET
        )
        return "full_rank" if cheap else None
    cheap = size <= MOST_FLOW_BY_CHOICE and 1500 * target.cost(64) < ESCALATION_BUDGET
    return "flow" if family == "full_rank" and cheap else None


def _refuse_if_too_large(target: Target, shape: Structure, family: str) -> None:
    size = target.layout.size
    needed = 8 * size * (24 * (shape.least_pairs + 8) + 6 * shape.dense)
    most = {"full_rank": MOST_DENSE, "flow": MOST_FLOW}.get(family, size)
    if size > most:
        raise InputError(
            f"family={family} takes at most {most:,} dimensions; this model has {size:,}, and a dense "
            f"covariance would need about {240 * size**2 / 1e9:,.1f} GB. Use family=auto."
        )
    if needed > (memory := psutil.virtual_memory().total):
        remedy = "family=encoder" if target.layout.locals else "fewer latents"
        raise InputError(
            f"{size:,} latent dimensions need about {needed / 1e9:,.0f} GB, and this machine has "
            f"{memory / 1e9:,.0f} GB. It would fit with {remedy}."
        )
