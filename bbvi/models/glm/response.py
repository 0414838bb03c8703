"""A regression's target, and the likelihood that it is checked against."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bbvi.core.bijections import bijection
from bbvi.data.dataset import Batch
from bbvi.data.table import Table
from bbvi.distributions import Ordered
from bbvi.errors import InputError
from bbvi.likelihoods import Likelihood, resolve
from bbvi.likelihoods.adapters import Typical
from bbvi.likelihoods.likelihood import UndeclaredColumnError
from bbvi.likelihoods.support import impossible
from bbvi.models.glm.priors import bounds_of, in_words
from bbvi.models.glm.survey import complete_chunks, refuse
from bbvi.models.levels import Coder, value_of, zero_then_one

MOST_CLASSES = 200
OF_CLASSES = ("softmax", "cumulative")  # links


def choose_likelihood(asked: Mapping[str, Any], two_words: bool = False) -> Likelihood:
    """The one asked for; else binomial given trials, Bernoulli for a target of two words, or normal."""
    trials = asked["trials"]
    default = "binomial" if trials is not None else "bernoulli" if two_words else "normal"
    priors = {k: asked[k] for k in ("sigma_prior", "concentration_prior") if asked[k] is not None}
    likelihood = resolve(default if asked["likelihood"] is None else asked["likelihood"], **priors)
    if trials is None:
        return likelihood
    if not likelihood.takes_batch:
        raise InputError(f"model.trials has no effect on the likelihood {likelihood.name}; use binomial.")
    return resolve(likelihood, [*([] if likelihood.roles else likelihood.columns), str(trials)])


def with_columns_read(likelihood: Likelihood, table: Table) -> Likelihood:
    """The likelihood, with every column that it turns out to read among its ``columns``."""
    if roles := set(likelihood.roles) & set(likelihood.columns) - {c.casefold() for c in table.columns}:
        raise InputError(f"The likelihood {likelihood.name} needs model.{min(roles)}, the name of a column.")
    while likelihood.takes_batch:
        head = table.select(likelihood.columns).take(slice(0, 2))
        try:
            likelihood.typical(torch.zeros(min(2, len(table))), as_batch(head, {}))
        except UndeclaredColumnError as error:
            likelihood = resolve(likelihood, [*likelihood.columns, error.column])
        else:
            break
    return likelihood


def target_levels(
    likelihood: Likelihood, target: str, levels: list[str], named: int, ordered: bool
) -> list[str]:
    """The levels in the order of their codes, given how many the user ``named`` first.

    ``ordered`` says that the table gave the levels an order.
    """
    if len(levels) < 2:
        raise InputError(
            f"The target {target!r} is {levels[0]!r} in every usable row; there is nothing to fit."
        )
    if len(levels) == 2:
        return levels if named else zero_then_one(levels)
    if likelihood.link not in OF_CLASSES:
        raise InputError(
            f"The target {target!r} is text with {len(levels):,} values, such as {levels[:4]}, which the "
            f"likelihood {likelihood.name} cannot describe. For classes, use likelihood=categorical "
            "or likelihood=ordinal."
        )
    if len(levels) > MOST_CLASSES:
        raise InputError(f"The target {target!r} has {len(levels):,} classes; the limit is {MOST_CLASSES}.")
    if (
        likelihood.link == "cumulative"
        and not (ordered or named == len(levels))
        and any(isinstance(value_of(level), str) for level in levels)
    ):
        raise InputError(
            f"The order of the classes of {target!r}, {levels[:10]}, is unknown. List them from the lowest, "
            f"as in model.reference={{{target}: [low, high]}} or in factor({target}, levels = c(...))."
        )
    return levels


def own_latents(likelihood: Likelihood, y: Tensor, batch: Batch) -> dict[str, dict[str, Any]]:
    """What is kept of each of a likelihood's latents. Only those with ``bounds`` can take another prior."""
    likelihood.typical(y.to(torch.get_default_dtype()), batch, declared := Typical(rows=len(y)))
    found = {}
    for name, prior in declared.priors.items():
        start, elements = declared.values[name].detach(), prior.prior if isinstance(prior, Ordered) else prior
        simple = not elements.event_shape and not elements.support.is_discrete  # type: ignore[union-attr]
        found[name] = {
            "start": start,
            "bounds": bounds_of(elements) if simple else None,
            "centre": float(bijection(prior).inv(start)) if simple and not start.dim() else None,
            "prior": in_words(elements),
            "moved": None,
        }
    return found


def numbers(table: Table, name: str, coders: Mapping[str, Coder]) -> np.ndarray:
    """A column as a model gets it: codes for a factor, else floats."""
    return coders[name](table) if name in coders else np.array(table.columns[name], dtype=float)


def as_batch(table: Table, coders: Mapping[str, Coder]) -> Batch:
    """Every column of a table in memory, as a likelihood gets it: codes for text, else floats."""
    columns = {name: torch.from_numpy(numbers(table, name, coders)) for name in table.columns}
    columns |= {name: columns[name].long() for name in table.levels}
    return Batch(columns, table.levels, slice(0, len(table)))


def check_target(likelihood: Likelihood, table: Table, target: str, coders: Mapping[str, Coder]) -> None:
    """Refuse the first usable row whose target the likelihood rules out."""
    for chunk, rows in complete_chunks(table):
        batch = as_batch(chunk.select([target, *likelihood.columns]), coders)
        if likelihood.roles == ("trials",):
            trials = batch[likelihood.columns[0]].numpy()
            wrong = (trials < 0) | (trials % 1 != 0)
            refuse(chunk, rows, likelihood.columns[0], wrong, "but trials must be a whole number from 0")
        y = batch[target].to(torch.get_default_dtype())
        outside, support = impossible(likelihood.typical(y, batch), y)
        refuse(chunk, rows, target, outside.numpy(), f"but the likelihood {likelihood.name} needs {support}")
