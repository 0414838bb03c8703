"""Tells whether the code that a user passes again is the code that a run was fitted with.

A checkpoint keeps the log density at a few points, on made-up rows, and the guide's and encoder's too.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from bbvi.core.densities import log_prob
from bbvi.core.latent import Values
from bbvi.core.model import Model
from bbvi.data.dataset import Batch, Dataset
from bbvi.data.table import Table
from bbvi.errors import InputError
from bbvi.families.custom import log_densities
from bbvi.families.encoder import Encoder
from bbvi.families.guide import Guide
from bbvi.models.scoring import Scoring, agree, inspecting
from bbvi.torch_state import generator
from bbvi.training.plain import plain
from bbvi.training.recipe import own_code

SPREADS = (1.5, 0.1, 0.001)  # of the points; on large features only the narrow ones do not overflow
ROWS, SURVEYED_ROWS = 32, 1024
MOST_CELLS = 2**24  # of made-up rows, for a model that runs only on as many rows as its data has
FAILED = "an error"  # the term of a run that did not reach its end
Probes = dict[str, Any]


def record(model: Model, table: Table, guide: Guide | None = None) -> Probes:
    """What to keep beside the present weights. Like the checks, it runs inside `torch_state.scope`."""
    probes: Probes = {}
    if own_code(model):
        probes = _probe(model, _outline(_surveyed(table), ROWS))
        cells = sum(np.prod(column.shape) for column in table.columns.values())
        if all(FAILED in terms for terms in probes["terms"]) and cells <= MOST_CELLS:
            probes = _probe(model, _outline(table, len(table), whole_range=True))
    if guide is not None and guide.custom is not None:
        outline = _outline(_surveyed(table), ROWS)
        point, terms = _guided(guide, batch := _made_up(model, outline), {})
        if not _changed(terms, _guided(guide, batch, point)[1], model.dtype):
            probes["guide"] = outline, point, terms
    if guide is not None and (encoder := guide.encoder) is not None and encoder.is_own:
        noise = torch.randn(2, len(encoder.centre), generator=generator(0))
        inputs = encoder.centre + noise / encoder.gain.where(encoder.gain > 0, 1)
        probes["encoder"] = inputs, _encoded(encoder, inputs)
    return plain(probes)


def restore_weights(model: Model, weights: Values, probes: Probes | None) -> None:
    """Load a checkpoint's weights, and refuse code that does not give its log densities with them."""
    if probes is None:  # nor did format 1 keep the weights that code reaches
        weights = {k: v for k, v in model.state_dict().items() if k.startswith("reached.")} | weights
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise _differs(
            own_code(model), f"its weights do not fit ({' '.join(str(error).split()):.300})"
        ) from None
    if probes and "terms" in probes:
        batch = _made_up(model, probes["outline"])
        for point, expected in zip(probes["points"], probes["terms"], strict=True):
            if changed := _changed(expected, _terms(model, batch, point)[1], model.dtype):
                raise _differs(own_code(model), f"at a test point it differs in {', '.join(changed[:5])}")


def check_guide(model: Model, guide: Guide | None, probes: Probes | None) -> None:
    """Refuse a guide or an encoder that, with the checkpoint's weights, does not give its outputs."""
    if guide is None or not probes:
        return
    if guide.custom is not None and "guide" in probes:
        outline, point, expected = probes["guide"]
        if changed := _changed(expected, _guided(guide, _made_up(model, outline), point)[1], model.dtype):
            raise _differs(["guide"], f"at a test point it differs in {', '.join(changed[:5])}")
    if (encoder := guide.encoder) is not None and "encoder" in probes:
        inputs, expected = probes["encoder"]
        if _changed(expected, _encoded(encoder, inputs.to(encoder.centre)), inputs.dtype):
            raise _differs(["encoder"], "it gives other codes for test rows")


def _differs(code: list[str], how: str) -> InputError:
    if not code:
        return InputError(f"The checkpoint is damaged: {how}.")
    return InputError(
        f"The {' or '.join(code)} differs from the run's: {how}. "
        "Pass the code that it was fitted with, or fit the new code afresh."
    )


def _probe(model: Model, outline: dict[str, Any]) -> Probes:
    """A point at which the code does not repeat itself, as with NumPy's random numbers, proves nothing."""
    batch, points, terms = _made_up(model, outline), [], []
    for spread in SPREADS:
        point, first = _terms(model, batch, {}, spread)
        if not _changed(first, _terms(model, batch, point)[1], model.dtype):
            points.append(point)
            terms.append(first)
    return {"outline": outline, "points": points, "terms": terms}


def _terms(model: Model, batch: Batch, point: Values, spread: float = SPREADS[0]) -> tuple[Values, Values]:
    """The latents' values, and the log density's terms as far as the model gets on made-up rows."""
    device, terms = torch.get_default_device(), {}
    latent = Scoring({name: value.to(device) for name, value in point.items()}, batch.size, spread)
    with inspecting(model):
        try:
            try:
                latent.run(model, batch, model.observed)
            finally:
                for name, prior in latent.priors.items():
                    terms[f"the prior of {name!r}"] = log_prob(prior, latent.values[name]).sum()
        except Exception:  # the user's code may refuse such rows in any way
            terms[FAILED] = torch.ones(())
    return latent.values, terms | {"the factors": latent.factors, "the likelihood": latent.likelihood}


def _guided(guide: Guide, batch: Batch, point: Values) -> tuple[Values, Values]:
    assert guide.custom
    device = torch.get_default_device()
    with inspecting(guide):
        try:
            return log_densities(guide.custom, batch, {k: value.to(device) for k, value in point.items()})
        except Exception:  # as one with parameters for each row does on other rows
            return {}, {FAILED: torch.ones(())}


def _surveyed(table: Table) -> Table:
    return next(table.take(slice(None, None, max(1, len(table) // SURVEYED_ROWS))).chunks())


def _encoded(encoder: Encoder, inputs: torch.Tensor) -> Values:
    with inspecting(encoder):
        return encoder(inputs)


def _changed(expected: Values, found: Values, dtype: torch.dtype) -> list[str]:
    shared = expected.keys() & found.keys()
    return [n for n in expected | found if n not in shared or not agree(expected[n], found[n], dtype)]


def _outline(table: Table, rows: int, *, whole_range: bool = False) -> dict[str, Any]:
    """Each column's range, between the means of its lowest and its highest eighth: no row's own cells.

    With ``whole_range``, a column that numbers groups or times, without gaps, keeps all its numbers.
    """
    columns = {}
    for name, column in table.columns.items():
        values = np.asarray(column.toarray() if hasattr(column, "toarray") else column, float)
        seen = np.isfinite(values)
        whole = (np.where(seen, values, 0) % 1 == 0).all(0)
        values = np.where(seen, values, values.sum(0, where=seen) / seen.sum(0).clip(1))
        ordered, tail = np.sort(values, 0), max(3, len(values) // 8)
        if name in table.levels:
            low, high = np.array([0, len(table.levels[name]) - 1])
        elif whole_range and whole.all() and (np.diff(ordered, axis=0) <= 1).all():
            low, high = ordered[0], ordered[-1]
        else:
            low, high = ordered[:tail].mean(0), ordered[-tail:].mean(0)
        low, high = np.where(whole, np.floor(low), low), np.where(whole, np.ceil(high) + 1, high)
        rising = bool((values == ordered).all())
        columns[name] = *map(torch.tensor, (low, high, whole)), rising, str(column.dtype)
    return {"rows": rows, "columns": columns, "levels": table.levels}


def _made_up(model: Model, outline: dict[str, Any]) -> Batch:
    """Rows that cover each column's range evenly. NumPy promises never to change `RandomState`'s stream."""
    random, columns = np.random.RandomState(0), {}
    for name, (*bounds, rising, dtype) in outline["columns"].items():
        low, high, whole = (bound.numpy() for bound in bounds)
        ranks = random.random_sample((outline["rows"], *low.shape)).argsort(0)
        values = low + (high - low) * ((np.sort(ranks, 0) if rising else ranks) + 0.5) / len(ranks)
        columns[name] = np.where(whole, np.floor(values), values).astype(dtype)
    table = Table(columns, outline["levels"], model.learned.get("constants", {}))
    try:
        return Dataset(table, model, torch.get_default_device()).whole()
    except Exception:  # a subclass of `Model` encodes rows with code of its own
        return Batch({}, {}, slice(0, 0))
