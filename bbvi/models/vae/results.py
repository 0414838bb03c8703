"""What a fitted autoencoder makes of rows: codes, reconstructions, filled gaps and samples."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bbvi.auto.encoded import Encoded
from bbvi.core.approximation import Approximation
from bbvi.data import extremes
from bbvi.data.dataset import Batch, Dataset
from bbvi.data.table import some
from bbvi.errors import InputError
from bbvi.likelihoods.adapters import Typical
from bbvi.models import reconstruction
from bbvi.models.reconstruction import MOST_WRITTEN
from bbvi.models.vae import cells
from bbvi.models.vae.density import Decoding

SAMPLES = 100
FRAME_ROWS = 8192
FEWEST_DRAWS, TOTAL_DRAWS = 8, 2**23  # a long file gets fewer importance draws a row


def rows(model: Decoding, approximation: Approximation, data: Dataset) -> Iterator[dict[str, Any]]:
    """The code and log likelihood; for a table also each cell's reconstruction, and its gaps filled."""
    fitted, names, pending = encoded(approximation), cells.names(model.learned), list[dict[str, Tensor]]()
    written = len(model.learned["shape"]) == 1 and len(names) <= MOST_WRITTEN
    gaps = cells.survey(data.table, model.learned)["gaps"].nonzero()[:, 0].tolist() if written else []
    for inferred in fitted.infer(
        data, min(fitted.default_draws, max(FEWEST_DRAWS, TOTAL_DRAWS // len(data) // 4 * 4))
    ):
        found = {
            "z": fitted.means(inferred)["z"],
            "log_likelihood": reconstruction.log_likelihood(model, inferred),
        }
        with suppress(InputError):
            if written:
                found["reconstructed"] = guess = reconstruction.reconstructed(model, inferred)
                x = reconstruction.observed(model, inferred.batch)
                found["imputed"] = x.where(~x.isnan(), guess)
        pending.append(found)
        if len(pending) * inferred.batch.size < FRAME_ROWS and inferred.batch.rows.stop < len(data):  # type: ignore[union-attr]
            continue
        joined, pending = {key: torch.cat([part[key] for part in pending]).numpy() for key in found}, []
        codes = joined["z"].argmax(-1) + 1 if joined["z"].ndim > 2 else joined["z"]
        columns = {f"z_{k + 1}": column for k, column in enumerate(codes.T)}
        columns["log_likelihood"] = joined["log_likelihood"]
        for kind, chosen in (("reconstructed", range(len(names))), ("imputed", gaps)):
            if kind in joined:
                columns |= {
                    f"{kind}_{names[j]}": _labelled(model, names[j], joined[kind][:, j]) for j in chosen
                }
        yield columns


def tables(model: Decoding, approximation: Approximation) -> dict[str, pd.DataFrame]:
    try:
        blank = reconstruction.conditions(model)
        samples = reconstruction.generated(model, encoded(approximation), blank, SAMPLES, 0).numpy()
    except InputError:
        return {}
    names = cells.names(model.learned)
    if len(model.learned["shape"]) > 1 or len(names) > MOST_WRITTEN:
        return {}
    return {"samples.csv": pd.DataFrame({n: _labelled(model, n, samples[:, j]) for j, n in enumerate(names)})}


def describe(model: Decoding, data: Dataset) -> list[str]:
    learned = model.learned
    layers = "convolutions" if learned["image"] else "a linear map" if model.linear else "a perceptron"
    decoder = "your decoder" if model.arguments.get("decoder") else layers
    shape = " × ".join(map(str, learned["shape"]))
    name = "mixed" if model.mixed else model.likelihood.name
    lines = [f"A code of {learned['latent_dim']} goes through {decoder} to {shape} {name} cells."]
    for kind, places in learned.get("kinds", {}).items():
        lines.append(f"Under the likelihood {kind}: {some([learned['columns'][j] for j in places])}.")
    if gaps := learned["gaps"].mean().item():
        lines.append(f"{gaps:.1%} of the cells are missing, and are left out of the likelihood.")
    chunks = (cells.matrix(chunk, learned) for chunk in data.table.chunks())
    return lines + extremes.notes(chunks, learned.get("fences"), cells.names(learned))


def dims(model: Decoding) -> dict[str, list[str]]:
    declared, width = Typical(), len(model.learned["gaps"])
    own = dict.fromkeys(model.extras, torch.ones(1))
    model.noise(declared, model.origin[None].cpu(), Batch(own, {}, slice(0, 1)))
    by_column = [name for name, value in declared.values.items() if value.shape == (width,)]
    return {name: ["column"] for name in by_column} if len(model.learned["shape"]) == 1 else {}


def _labelled(model: Decoding, name: str, column: np.ndarray) -> np.ndarray:
    return np.array(model.levels[name])[column.astype(int)] if name in model.levels else column


def encoded(approximation: Approximation) -> Encoded:
    assert isinstance(approximation, Encoded)
    return approximation
