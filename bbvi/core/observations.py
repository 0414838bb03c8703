"""The log likelihood of the observed column, and the checks that torch's validation would make."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import (
    Bernoulli,
    Categorical,
    ComposeTransform,
    Distribution,
    TransformedDistribution,
    constraints,
)

from bbvi.core.bijections import elementary
from bbvi.core.densities import log_prob
from bbvi.data.dataset import Batch
from bbvi.errors import InputError


def observe(output: Any, batch: Batch, observed: str | None, *, enforce: bool = False) -> Tensor:
    """One log likelihood for each row; a scalar if the distribution is over all rows jointly.

    Outside its support torch's `log_prob` is often finite, so a support that latents move is ``enforce``d.
    """
    value = _observations(batch, observed)
    result = log_prob(output, value)
    if result.shape != value.shape[: result.dim()]:
        raise _mismatch(result.shape, value.shape, observed)
    result = result.flatten(1).sum(1) if result.dim() > 1 else result
    if enforce:
        possible = support_of(output, batch, observed).possible
        return result.where(possible if result.dim() else possible.all(), -math.inf)
    return result


class Support(NamedTuple):
    possible: Tensor  # for each row
    edges: list[Tensor]  # the tensors that it depends on


def support_of(output: Any, batch: Batch, observed: str | None) -> Support:
    value, edges = _observations(batch, observed), []
    output = elementary(output)
    while type(output) is TransformedDistribution:  # its stated support may be wider than the true one
        value = ComposeTransform(output.transforms).inv(value)
        output, edges = elementary(output.base_dist), [value]
    try:
        support = output.support
    except (AttributeError, NotImplementedError):
        support = None
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    if support is None or constraints.is_dependent(support):
        return Support(torch.ones(batch.size, dtype=torch.bool), [])
    possible = support.check(value)
    possible = possible.expand(batch.size, *possible.shape[1:]).reshape(batch.size, -1).all(1)
    edges += [edge for edge in vars(support).values() if torch.is_tensor(edge)]
    return Support(possible, [] if support is constraints.real else edges)


def check_clamping(output: Any, batch: Batch, observed: str | None) -> None:
    """torch clamps probabilities, so where they round to 0 or 1 the density is flat and a fit stays there."""
    output = elementary(output)
    if isinstance(output, Bernoulli | Categorical) and output._param is vars(output).get("probs"):
        floor = math.log(torch.finfo(output.probs.dtype).eps)
        if (output.log_prob(_observations(batch, observed)) < floor + 0.01).any():
            raise InputError(
                "At the fitted values an observation's probability rounds to zero, where no gradient leads "
                f"back. Give {type(output).__name__} logits= in place of probs."
            )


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


def check_shape(output: Any, batch: Batch, observed: str | None) -> None:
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
