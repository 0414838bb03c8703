"""How large a q, how many draws and how many rows a problem calls for and can afford."""

from __future__ import annotations

from bbvi import memory
from bbvi.core.target import Target
from bbvi.errors import InputError
from bbvi.families.gaussian import Structure
from bbvi.objectives.estimator import Estimator

SMALL, SMALL_BUDGET = 64, 0.01  # dimensions and nominal seconds; beyond them, effects and locals get blocks
MOST_HEAD, MOST_DENSE_BY_CHOICE, MOST_DENSE = 300, 1000, 3000
MOST_FLOW = 1000
FIRST_ROWS, GROWTH = 2048, 8
STEP_BUDGET = 0.25  # nominal seconds, above which a step takes no more draws than it must


def structure(estimator: Estimator, family: str, *, sketch: bool = False) -> Structure:
    """Dense where that is cheap or needed, and otherwise dense for the globals alone.

    A ``sketch`` only shows a model's structure, so it leaves out what is costly.
    """
    layout, joint = estimator.target.layout, estimator.target.joint
    blocks = layout.blocks()
    dense = layout.size - sum(count * width for count, width in blocks)
    if family == "full_rank" or not blocks:
        dense, blocks = layout.size, []
    elif family != "structured" and not any(joint.sites[name].local for name in estimator.scored):
        small = layout.size <= SMALL and estimator.target.cost(8 * layout.size) < SMALL_BUDGET
        tangled = joint.coupled or any(site.joint and len(site.shape) == 1 for site in layout.effects)
        if small or (tangled and layout.size <= MOST_DENSE_BY_CHOICE and not sketch):
            dense, blocks = layout.size, []
    # Nested or crossed effects trade off against each other, which q sees only if the fewer are in the head.
    while not sketch and len(blocks) > 1 and (wider := dense + blocks[0][0] * blocks[0][1]) <= MOST_HEAD:
        if estimator.target.cost(5 * wider) > STEP_BUDGET:
            break
        dense, blocks = wider, blocks[1:]
    if dense > MOST_DENSE_BY_CHOICE and family != "full_rank":
        dense, blocks = 0, [(dense, 1), *blocks]
    _refuse_if_too_large(estimator.target, Structure(dense, blocks), family)
    return Structure(dense, blocks)


def few_draws(estimator: Estimator, shape: Structure) -> int:
    """The fewest that a step works with; the score function needs one for each of the head's parameters."""
    few = shape.mirrors * max(shape.widest + max(2, shape.widest // 2 // shape.mirrors), 6)
    if estimator.noisy:
        wanted = max(512, shape.dense**2 if estimator.scored else 0)
        return estimator.target.affordable(STEP_BUDGET, max(few, 64), wanted)
    return few


def takes_natural_steps(estimator: Estimator, family: str, draws: int) -> bool:
    """Whether exactly so many draws can be mirrored, and given exact variances."""
    shape = structure(estimator, family)
    return draws % shape.mirrors == 0 and draws > shape.mirrors * shape.widest


def many_draws(estimator: Estimator, shape: Structure) -> int:
    few = few_draws(estimator, shape)
    wanted = 8 * few if estimator.noisy else max(8 * shape.widest, 128)
    return estimator.target.affordable(STEP_BUDGET, few, max(few, wanted))


def subsets(target: Target) -> list[int]:
    """Growing counts of rows. The posterior of each subset is wide enough to cover the next one's."""
    counts = [len(target.data) // GROWTH**power for power in range(12, 0, -1)]
    counts = [count for count in counts if count >= FIRST_ROWS]
    return counts if counts and not target.layout.effects and target.exchangeable else []


def _refuse_if_too_large(target: Target, shape: Structure, family: str) -> None:
    size = target.layout.size
    needed = 8 * size * (12 * shape.mirrors * (shape.widest + 8) + 6 * shape.dense)
    most = {"full_rank": MOST_DENSE, "flow": MOST_FLOW}.get(family, size)
    if size > most:
        raise InputError(
            f"family={family} takes at most {most:,} dimensions; this model has {size:,}, and a dense "
            f"covariance would need about {240 * size**2 / 1e9:,.1f} GB. Use family=auto."
        )
    remedy = "family=encoder" if target.layout.locals else "fewer latents"
    memory.require(needed, f"A q of {size:,} latent dimensions", f"It would fit with {remedy}.")
