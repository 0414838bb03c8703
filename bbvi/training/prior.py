"""`prior_predictive`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from bbvi.core.latent import Values
from bbvi.data.dataset import Dataset
from bbvi.errors import InputError
from bbvi.models.custom.model import Custom
from bbvi.models.glm.columns import listed
from bbvi.models.scoring import inspecting
from bbvi.results.fitted import check_whole
from bbvi.results.predictive import on_every_row
from bbvi.results.prior import draw_prior
from bbvi.settings import READING
from bbvi.torch_state import scope, seeded
from bbvi.training.own_copy import own_copy


def prior_predictive(
    model: Callable[..., Any],
    data: Any,
    n: int = 1000,
    observed: str | list[str] | None = None,
    *,
    seed: int = 0,
    **options: Any,
) -> Values:
    """Draws of the latents, the derived quantities and the observations, before any fit.

    Args:
        model: as for `fit`.
        data: the rows to simulate. A built-in model scales its priors by them; your own needs only the
            columns that it reads.
        n: the number of draws, which are on each tensor's first axis.
        observed: as for `fit`; the name of the observations in the result.
        seed: another gives other draws.
        options: the reading options, and ``likelihood``, ``columns``, ``text`` or ``coords``, as for `fit`.
    """
    n, seed = check_whole("n", n, least=1), check_whole("seed", seed, least=0)
    reading = {name: options.pop(name) for name in READING if name in options}
    own = own_copy(model, observed, **options)
    with scope(own.dtype), seeded(seed):
        table = own.read(data, **reading)
        if isinstance(own, Custom) and not own.finds_observed(table):
            own.observed = None
        table = own.prepare(table)
    with scope(own.dtype), inspecting(own), seeded(seed):
        if not len(rows := Dataset(table, own)):
            raise InputError("No row can be used: each one has a missing cell.")
        draws, observations = draw_prior(own, rows.whole(), n)
        if observations is None:
            return draws
        name = own.observed or ", ".join(listed(observed)) or "observed"
        if name in draws:
            raise InputError(f"A latent has the name of the observations, {name!r}; rename it.")
        return draws | {name: on_every_row(observations, rows)}
