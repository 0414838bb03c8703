"""A model and its priors in a line each, read off a few runs of it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from bbvi.core.bijections import elementary
from bbvi.core.cells import SideBySide
from bbvi.core.latent import Values
from bbvi.core.model import Model
from bbvi.core.scored import scored
from bbvi.data.dataset import Batch, Dataset
from bbvi.models.custom.naming import Named
from bbvi.models.predictive import Fresh
from bbvi.models.scoring import unlike_draws

ROWS = 200
MOST_INPUTS = 40  # latents, and likewise columns: each costs a run
Parameters = dict[tuple[str, str], Tensor]  # by the name of the variable, and the parameter's own


def lines(model: Model, draws: Values, data: Dataset, independent: bool) -> list[str]:
    """``effect[rows] ~ Normal(loc=mu, scale=tau)``: a parameter is a number, an input, or a function of some.

    Which inputs it depends on is seen by changing each in turn: a latent to another of its ``draws``, and a
    column by rolling it. A few rows suffice if they are ``independent``.
    """
    batch = data.batch(data.random_rows(ROWS, 0)) if independent else data.whole()
    model(handle := Named(Fresh(unlike_draws(draws)[0], batch.size)), batch)
    kept = {name: value for name, value in draws.items() if not (independent and name in handle.locals)}
    values, other = (scored(model, batch, draw).values for draw in unlike_draws(kept))
    parameters = _parameters(model, run := scored(model, batch, values))
    changes = {name: (values | {name: other[name]}, batch) for name in run.priors}
    changes = dict(list(changes.items())[:MOST_INPUTS])
    for name in [name for name in data.table.columns if torch.is_tensor(batch.get(name))][:MOST_INPUTS]:
        changes.setdefault(
            name, (values, Batch(batch | {name: batch[name].roll(1, 0)}, batch.levels, batch.rows))
        )
    inputs: dict[tuple[str, str], list[str]] = {key: [] for key in parameters}
    for name, (changed, rows) in changes.items():
        with suppress(Exception):  # the user's code may refuse such values
            for key, value in _parameters(model, scored(model, rows, changed)).items():
                inputs[key] += [] if value.equal(parameters[key]) else [name]

    known, found = dict(batch) | values, []
    for name, distribution in list(_variables(model, run))[: MOST_INPUTS + 1]:
        sizes = list(map(str, values[name].shape)) if name in values else []
        shape = ", ".join(["rows", *sizes[1:]] if name in handle.locals else sizes)
        own = (f"{k}={_worded(v, inputs[at, k], known)}" for (at, k), v in parameters.items() if at == name)
        variable, kind = f"{name}[{shape}]" if shape else name, type(elementary(distribution)).__name__
        found.append(f"{variable} ~ {kind}({', '.join(own)})")
    return found + [f"log density += {name}" for name, _ in run.factors[:MOST_INPUTS]]


def _variables(model: Model, run: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(run.output, SideBySide):
        yield from ((name, getattr(part, "full", part)) for name, part in run.output.parts.items())
    elif run.output is not None:
        yield str(model.observed), getattr(run.output, "full", run.output)  # a built-in likelihood's own
    yield from run.priors.items()


def _parameters(model: Model, run: Any) -> Parameters:
    return {
        (name, k): v for name, each in _variables(model, run) for k, v in _given(elementary(each)).items()
    }


def _given(distribution: Any) -> Values:
    """The parameters that it was built from; a wrapper's are those of what it wraps."""
    state = getattr(distribution, "__dict__", {})
    names = [name for name in state if not name.startswith("_")]
    with suppress(NotImplementedError, AttributeError):
        names = list(distribution.arg_constraints) or names
    lazy = {"probs", "logits", "covariance_matrix", "precision_matrix", "scale_tril"} - state.keys()
    found = {name: getattr(distribution, name, None) for name in names if name not in lazy}
    inner = (_given(part) for part in state.values() if isinstance(part, Distribution))
    return {k: v for k, v in found.items() if torch.is_tensor(v)} or next(inner, {})


def _worded(value: Tensor, inputs: list[str], known: dict[str, Any]) -> str:
    if not inputs:
        ends = value.aminmax() if value.numel() else ()
        return " to ".join(dict.fromkeys(f"{float(end):.4g}" for end in ends))
    with suppress(RuntimeError):
        if len(inputs) == 1 and (value == known[inputs[0]]).all():
            return inputs[0]
    return f"f({', '.join(inputs)})"
