"""The log likelihood of the observed column, and the checks that torch's validation would make."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from bbvi.core.bijections import elementary
from bbvi.core.densities import log_prob
from bbvi.data.dataset import Batch
from bbvi.errors import InputError


def observe(output: Any, batch: Batch, observed: str | None, *, check: bool = False) -> Tensor:
    """One log likelihood for each row; a scalar if the distribution is over all rows jointly."""
    if check:
        _check_shape(output, batch, observed)
    value = _observations(batch, observed)
    result = log_prob(output, value)
    if check and result.shape != value.shape[: result.dim()]:
        raise _mismatch(result.shape, value.shape, observed)
    return result.flatten(1).sum(1) if result.dim() > 1 else result


def impossible_rows(output: Any, batch: Batch, observed: str | None) -> Tensor:
    """The rows whose observation is outside a support that no latent moves."""
    try:
        support = output.support
    except (AttributeError, NotImplementedError):
        support = None
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    if support is None or constraints.is_dependent(support) or any(map(_moves, vars(support).values())):
        return torch.zeros(0, dtype=torch.long)
    possible = support.check(_observations(batch, observed))
    return (~possible.expand(batch.size, *possible.shape[1:])).reshape(batch.size, -1).any(1).nonzero()[:, 0]


def check_parameters(distribution: Any, role: str, *, settled: bool) -> None:
    """Refuse impossible parameters: those that depend on latents only once the latents have ``settled``."""
    if not isinstance(distribution, Distribution):
        return
    distribution = elementary(distribution)
    try:
        rules = distribution.arg_constraints
    except NotImplementedError:
        return
    for name, rule in rules.items():
        value = vars(distribution).get(name)
        if not torch.is_tensor(value) or constraints.is_dependent(rule) or (_moves(value) and not settled):
            continue
        if not rule.check(value.detach()).all():
            kind = type(distribution).__name__
            raise InputError(f"{role} is a {kind} whose parameter {name!r} breaks its rule, {rule}.")


def _moves(value: Any) -> bool:
    return torch.is_tensor(value) and value.requires_grad


def _observations(batch: Batch, observed: str | None) -> Tensor:
    value = batch[observed]  # type: ignore[index]
    return value if value.is_floating_point() else value.to(torch.get_default_dtype())


def _check_shape(output: Any, batch: Batch, observed: str | None) -> None:
    if not hasattr(output, "log_prob"):
        raise InputError(f"A model returns a distribution or None, not {type(output).__name__}.")
    if observed is None:
        raise InputError("The model returns a distribution, so name the column it is over: observed=COLUMN.")
    if isinstance(output, Distribution):
        shape, wanted = output.batch_shape + output.event_shape, batch[observed].shape
        if len(shape) > len(wanted) or any(
            n not in (1, m) for n, m in zip(shape[::-1], wanted[::-1], strict=False)
        ):
            raise _mismatch(shape, wanted, observed)


def _mismatch(shape: torch.Size, wanted: torch.Size, observed: str | None) -> InputError:
    return InputError(
        f"The model's distribution has shape {tuple(shape)}, but the observed column {observed!r} has shape "
        f"{tuple(wanted)}. It must broadcast to that shape without enlarging it."
    )
