"""The gradient of any objective: through the draws where they carry one, and else by the score function.

∇E[L] = E[∇L + Σ (L − b) ∇log q], for any baseline b that does not depend on the draw. L − b is the draw's
*credit*. A local's comes from its own row alone, so that its variance does not grow with the rows.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from bbvi.errors import InputError
from bbvi.objectives.bounds import ELBO, Bound, Renyi
from bbvi.objectives.terms import Terms, total

Objective = Callable[[Terms], Tensor]
BY_ROW, GLOBAL = ("log_likelihood", "log_prior", "log_q"), ("global_log_prior", "global_log_q")


def leave_one_out(values: Tensor) -> Tensor:
    """Each draw's value less the mean of the other draws': a baseline that adds no bias."""
    return (values - values.mean(0)) * (len(values) / (len(values) - 1))


def evaluated(objective: Objective, terms: Terms) -> Tensor:
    value = objective(terms)
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise InputError(f"The objective must return a tensor of one element, not {found}.")
    return value.reshape(()) if value.dim() else value


def surrogate(objective: Objective, terms: Terms, *, independent_rows: bool = True) -> Tensor:
    """A scalar with the objective's value, whose gradient is an unbiased estimate of the objective's."""
    value, scored = evaluated(objective, terms), [draw for draw in terms.draws.values() if draw.scored]
    if (
        not terms.step
        and not isinstance(objective, Bound)
        and value.isnan()
        and terms.log_ratios.isfinite().all()
    ):
        raise InputError("The objective is NaN at the first step, although its terms are finite.")
    if not scored:
        return value
    with torch.no_grad():
        by_row, whole = _credits(objective, terms)
    by_row = by_row if independent_rows else whole[:, None]
    scores = total([((by_row if draw.local else whole) * draw.log_q).sum() for draw in scored])
    return value + (scores - scores.detach())


def _credits(objective: Objective, terms: Terms) -> tuple[Tensor, Tensor]:
    """Of each draw of each row, and of each draw as a whole."""
    draws, rows = terms.log_likelihood.shape
    if type(objective) is ELBO:
        by_row = leave_one_out(objective.log_ratios(terms)) / (draws * rows)
        shared = 0 if terms.nested else leave_one_out(terms.global_log_ratios) / (draws * terms.total_rows)
        return by_row, by_row.sum(1) + shared
    if type(objective) is Renyi and terms.nested:
        by_row = _vimco(terms.log_ratios, objective.alpha) / rows
        return by_row, by_row.sum(1)
    if type(objective) is Renyi:
        whole = _vimco(terms.log_ratios.sum(1) + terms.global_log_ratios, objective.alpha) / terms.total_rows
        return whole[:, None], whole
    by_row, whole = (
        torch.stack(each) for each in zip(*(_without(objective, terms, k) for k in range(draws)), strict=True)
    )
    return by_row + (whole - by_row.sum(1))[:, None], whole


def _vimco(log_ratios: Tensor, alpha: float) -> Tensor:
    """What the bound loses when a draw is replaced by the others' geometric mean (Mnih and Rezende 2016)."""
    stand_ins = log_ratios - leave_one_out(log_ratios)
    if alpha == 1:
        return (log_ratios - stand_ins) / len(log_ratios)
    powers = (1 - alpha) * log_ratios
    nothing = torch.full_like(powers[:1], -torch.inf)
    before = torch.cat([nothing, powers[:-1].logcumsumexp(0)])
    after = torch.cat([powers[1:].flip(0).logcumsumexp(0).flip(0), nothing])
    without = torch.stack([before, after, (1 - alpha) * stand_ins]).logsumexp(0)
    return (powers.logsumexp(0) - without) / (1 - alpha)


def _without(objective: Objective, terms: Terms, draw: int) -> tuple[Tensor, Tensor]:
    """The same for any objective: each row's part of that loss, to first order, and all of it."""
    chosen = torch.arange(len(terms.log_likelihood)) == draw

    def swapped(value: Tensor, other: Callable[[Tensor], Tensor]) -> Tensor:
        value = value.detach()
        return (
            other(value).where(chosen.view(-1, *[1] * (value.dim() - 1)), value) if len(value) > 1 else value
        )

    parts = {k: swapped(getattr(terms, k), lambda v: v - leave_one_out(v)) for k in BY_ROW + GLOBAL}
    values = {name: swapped(value, lambda v: v.roll(1, 0)) for name, value in terms.values.items()}
    with torch.enable_grad():
        leaves = [parts[name].requires_grad_() for name in BY_ROW]
        rest = replace(terms, **parts, values=values)  # type: ignore[arg-type]
        rest.kl = {
            name: swapped(kl, lambda v: v - leave_one_out(v)).requires_grad_()
            for name, kl in terms.kl.items()
        }
        value = evaluated(objective, rest) + 0 * leaves[0].sum()
        slopes = torch.autograd.grad(value, leaves := leaves + list(rest.kl.values()), materialize_grads=True)
    actual = [*(getattr(terms, name) for name in BY_ROW), *terms.kl.values()]
    changes = [(slope * (now - leaf))[draw] for slope, now, leaf in zip(slopes, actual, leaves, strict=True)]
    return total([c.reshape(len(c), -1).sum(1) for c in changes]), evaluated(
        objective, terms
    ) - value.detach()
