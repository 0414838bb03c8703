"""What an autoencoder learns of its data before the fit: its likelihood's units and its networks' sizes."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from bbvi.data import extremes
from bbvi.data.table import Table
from bbvi.errors import InputError
from bbvi.likelihoods import Likelihood
from bbvi.likelihoods.support import impossible
from bbvi.models.vae import cells
from bbvi.networks.layers import default_hidden, image_of, suits_convolutions
from bbvi.torch_state import scope

MOST_WEIGHTS = 2**30
ABSENT_CLASS = -100.0  # the logit of a class beyond a column's levels


def fences(likelihood: Likelihood, sample: Table, rows: int, learned: dict[str, Any]) -> dict[str, Any]:
    """If some cells are extreme: the ``fences`` beyond which they are, and the others' least and greatest."""
    if likelihood.link in ("logit", "softmax", "cumulative"):
        return {}
    x = torch.tensor(cells.matrix(sample, learned), dtype=torch.float64)
    void = extremes.VOID if likelihood.link == "identity" else extremes.SKEWED_VOID
    (low, high), limits = extremes.fences(x, rows, void, pooled=len(learned["shape"]) > 1)
    below, above = learned["least"] < limits[0], learned["greatest"] > limits[1]
    if not (below | above).any():
        return {}
    return {
        "fences": limits,
        "least": learned["least"].where(~below, low),
        "greatest": learned["greatest"].where(~above, high),
    }


def units(likelihood: Likelihood, sample: Table, learned: dict[str, Any]) -> dict[str, Any]:
    """The predictor is ``origin + gain * decoder``, and a gap holds ``fill``, which is in the support."""
    x = torch.tensor(cells.matrix(sample, learned), dtype=torch.float64)
    x = x.masked_fill(torch.from_numpy(extremes.beyond(x.numpy(), learned.get("fences"))), torch.nan)
    own = {name: column.nan_to_num(1.0) for name, column in _own_columns(likelihood, sample).items()}
    calibration = likelihood.calibrate(x, own)
    origin, typical = calibration["start"], x.nanmedian(0).values
    if len(learned["shape"]) > 1 and not own:
        calibration = likelihood.calibrate(x[~x.isnan()])
    elif calibration["link"] == "identity" and not own:  # a sample can miss all of a sparse column's spread
        calibration = likelihood.calibrate(torch.vstack([x, learned["least"], learned["greatest"]]))
    gain = calibration["unit"]
    if likelihood.link == "softmax":
        if (greatest := learned["greatest"].max()) >= cells.MOST_CLASSES:
            raise InputError(
                f"likelihood=categorical takes classes below {cells.MOST_CLASSES}, not {greatest:g}."
            )
        options = torch.arange(max(2, int(greatest) + 1))
        origin, gain = ((x[..., None] == options).sum(0) + 0.5).log(), torch.ones(())
        calibration["classes"] = len(options)
        for j, name in enumerate(learned["columns"]):
            origin[j, len(learned["levels"].get(name, options)) :] = ABSENT_CLASS
    size = learned["greatest"].maximum(-learned["least"])
    ordinary = (size / gain <= extremes.FLOAT32_DIGITS).all() and 1e-8 < gain.min() <= gain.max() < 1e8
    fill = torch.where(typical.isnan(), learned["greatest"], typical)
    if likelihood.roles:  # a typical count may be more than a row's trials
        fill = torch.zeros_like(fill)
    return {"calibration": calibration, "origin": origin, "gain": gain, "fill": fill, "float64": not ordinary}


def layers(likelihood: Likelihood, given: dict[str, Any], learned: dict[str, Any]) -> dict[str, Any]:
    """The ``hidden`` widths, and the ``image`` if there are convolutions."""
    width, network, hidden = len(learned["gaps"]), given.get("network"), given.get("hidden")
    image = None if likelihood.link == "softmax" else image_of(learned["shape"])
    if network == "conv" and not image:
        raise InputError("network=conv needs images, with a likelihood other than categorical.")
    convolved = network == "conv" or (network is None and hidden is None and suits_convolutions(image))
    hidden = default_hidden(width, convolved) if hidden is None else hidden
    for inputs, outputs in zip([1 if convolved else width, *hidden], hidden, strict=False):
        if inputs * outputs > MOST_WEIGHTS:
            raise InputError(f"A layer of {inputs:,} × {outputs:,} weights is too large; lower model.hidden.")
    return {"hidden": hidden, "image": image if convolved else None}


def check_support(likelihood: Likelihood, table: Table, learned: dict[str, Any]) -> None:
    """Supports are intervals, so among whole numbers the extremes stand for the rest."""
    start = 0
    for chunk in table.chunks():
        x, own = cells.matrix(chunk, learned), _own_columns(likelihood, chunk)

        def outside(rows: np.ndarray, own: dict[str, Any] = own) -> tuple[torch.Tensor, str]:
            with scope(torch.float64):
                y = torch.tensor(rows, dtype=torch.float64)
                found, support = impossible(likelihood.typical(y, own), y)
                return found & ~sum(own.values(), torch.zeros(len(y))).isnan()[:, None], support

        if (
            own
            or not cells.are_whole(x)
            or outside(np.stack([np.fmin.reduce(x), np.fmax.reduce(x)]))[0].any()
        ):
            found, support = outside(x)
            for row, cell in found.nonzero()[:1].tolist():
                raise InputError(
                    f"Column {cells.names(learned)[cell]!r} has {x[row, cell]:g} in row {start + row + 1}, "
                    f"but the likelihood {likelihood.name} needs {support}."
                )
        start += len(chunk)


def _own_columns(likelihood: Likelihood, table: Table) -> dict[str, torch.Tensor]:
    return {name: torch.tensor(table.columns[name], dtype=torch.float64) for name in likelihood.columns}
