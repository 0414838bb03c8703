"""The log likelihood of the observed column, and the checks that torch's validation would make."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Distribution, constraints

from bbvi.core.densities import log_prob
from bbvi.core.supports import Support, elementary, support_at
from bbvi.data.dataset import FILLED, SEEN, Batch
from bbvi.errors import InputError


def observe(output: Any, batch: Batch, observed: str | None, *, enforce: bool = False) -> Tensor:
    """One log likelihood for each row; a scalar if the distribution is over all rows jointly.

    Outside its support torch's `log_prob` is often finite, so a support that latents move is ``enforce``d.
    """
    value = observations(batch, observed)
    result = log_prob(elementary(output) if SEEN in batch else output, value)
    if result.shape != value.shape[: result.dim()]:
        raise _mismatch(result.shape, value.shape, observed)
    result = result.where(batch[SEEN], 0.0) if SEEN in batch else result
    result = result.flatten(1).sum(1) if result.dim() > 1 else result
    if enforce:
        possible = support_of(output, batch, observed).possible
        return result.where(possible if result.dim() else possible.all(), -math.inf)
    return result


def support_of(output: Any, batch: Batch, observed: str | None) -> Support:
    """Which rows are possible."""
    possible, edges = support_at(output, observations(batch, observed))
    possible = possible | ~batch[SEEN] if SEEN in batch else possible
    return Support(possible.expand(batch.size, *possible.shape[1:]).reshape(batch.size, -1).all(1), edges)


def check_clamping(distribution: Any, value: Tensor, role: str) -> None:
    """torch clamps probabilities, so where they round to 0 or 1 the density is flat and a fit stays there."""
    distribution = elementary(distribution)
    if isinstance(distribution, Bernoulli | Categorical) and _given_probs(distribution) is not None:
        floor = math.log(torch.finfo(distribution.probs.dtype).eps)
        if (distribution.log_prob(value.to(distribution.probs.dtype)) < floor + 0.01).any():
            raise InputError(
                f"At the fitted values the probability of {role} rounds to zero, where no gradient leads "
                f"back. Give {type(distribution).__name__} logits= in place of probs."
            )


def check_parameters(distribution: Any, role: str, *, settled: bool) -> None:
    """Refuse impossible parameters: those that depend on latents only once the latents have ``settled``."""
    for part in parts_of(distribution):
        try:
            rules = part.arg_constraints
        except NotImplementedError:
            continue
        for name, rule in rules.items():
            value = vars(part).get(name)
            if not torch.is_tensor(value) or constraints.is_dependent(rule):
                continue
            if (settled or not value.requires_grad) and not rule.check(value.detach()).all():
                verb = "is" if part is elementary(distribution) else "holds"
                hint = " If it is a logit, pass it as logits=." if name == "probs" else ""
                raise InputError(
                    f"{role} {verb} a {type(part).__name__} whose parameter {name!r} breaks its rule, "
                    f"{rule}.{hint}"
                )


def probabilities(distribution: Any) -> list[Tensor]:
    """What it and its parts were given as ``probs``."""
    return [probs for part in parts_of(distribution) if (probs := _given_probs(part)) is not None]


def _given_probs(distribution: Distribution) -> Tensor | None:
    probs = vars(distribution).get("probs")
    return probs if probs is vars(distribution).get("_param") else None


def parts_of(distribution: Any) -> Iterator[Distribution]:
    """A distribution, and those that it is made of."""
    if isinstance(distribution, Distribution):
        yield distribution
        for attribute in (*vars(distribution).values(), *vars(distribution).get("parts", {}).values()):
            yield from parts_of(attribute)


def observations(batch: Batch, observed: str | None) -> Tensor:
    """With stand-ins for the cells that do not count."""
    value = batch[FILLED if FILLED in batch else observed]  # type: ignore[index]
    return value if value.is_floating_point() else value.to(torch.get_default_dtype())


def check_shape(output: Any, batch: Batch, observed: str | None) -> None:
    if not hasattr(output, "log_prob"):
        hint = " For a dict of them, give observed= the list of its keys." if isinstance(output, dict) else ""
        raise InputError(f"A model returns a distribution or None, not {type(output).__name__}.{hint}")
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
