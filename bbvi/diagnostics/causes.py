"""Why a fit is not reliable, in sentences that name the parameters."""

from __future__ import annotations

import numpy as np

from bbvi.core.summary import split_label
from bbvi.diagnostics import limits
from bbvi.diagnostics.correction import Correction
from bbvi.diagnostics.importance import Importance

MOST_NAMED = 3


def of_weights(importance: Importance) -> str:
    if not importance.resolved:
        return (
            f"The log density, {importance.elbo:.2g}, is so far from zero that rounding hides its shape. "
            "The likely cause is a column on a very large scale: centre and scale it."
        )
    if importance.even:
        return (
            f"q is close to the posterior, but its {len(importance.weights)} draws are too few for quantiles."
        )
    return (
        "q differs from the posterior, and importance weights cannot correct it "
        f"(k-hat {importance.khat:.2f}, "
        f"{importance.effective_draws:.0f} effective draws of {len(importance.weights)})."
    )


def of_gaps(names: list[str], gaps: np.ndarray) -> str:
    worst = _named(names, gaps > limits.MOST_ERROR, gaps)
    return f"q differs from the posterior in {worst}, by up to {gaps.max():.1f} in sds or log widths."


def of_tails(names: list[str], heavy: np.ndarray) -> str:
    return (
        f"The tails of {_named(names, heavy, heavy)} are too heavy for a mean or sd to be measured. "
        "Read the quantiles, which hold."
    )


def of_chains(found: Correction, names: list[str], discrete: np.ndarray) -> str:
    mixing, ess, r_hat = found.mixing, found.mixing.ess, found.mixing.r_hat
    if not found.sound:
        return (
            f"{found.divergent:.0%} of the chains' trajectories diverge; {names[ess.argmin()]} mixes worst. "
            "The likely cause is a funnel, where a scale nears zero: give it a prior that keeps it away, or "
            "write what it scales as scale * standard normal."
        )
    if mixing.settled.all():
        few = _named(names, ~mixing.reliable, -ess)
        return f"The chains agree, but give too few effective draws of {few} (as few as {found.ess:.0f})."
    unsettled = ~mixing.settled
    if discrete[np.where(unsettled, r_hat, 0).argmax()]:
        cause = "discrete latents that can only change together: sum them out if you can"
    else:
        cause = "a curved ridge, a long tail or a second mode, where the data says little: try firmer priors"
    verb = "disagree on" if r_hat.max() > limits.MOST_R_HAT else "are still moving in"
    return (
        f"The chains {verb} {_named(names, unsettled, r_hat)} (R-hat up to {r_hat.max():.2f}). "
        f"The likely cause is {cause}."
    )


def _named(names: list[str], chosen: np.ndarray, badness: np.ndarray) -> str:
    """The worst few that are chosen, from different latents if possible, and how many others there are."""
    ranked = [names[i] for i in np.flatnonzero(chosen)[np.argsort(-1.0 * badness[chosen], kind="stable")]]
    worst_of_each = {split_label(name)[0]: name for name in reversed(ranked)}.values()
    shown = sorted(ranked, key=lambda name: name not in worst_of_each)[:MOST_NAMED]
    return ", ".join(shown) + (f" and {len(ranked) - len(shown):,} more" if len(ranked) > len(shown) else "")
