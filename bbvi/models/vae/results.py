"""What a fitted autoencoder makes of rows: codes, reconstructions, filled gaps and samples."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bbvi.auto.encoded import Encoded, Inferred
from bbvi.core.approximation import Approximation
from bbvi.core.latent import Given
from bbvi.data.dataset import Batch, Dataset
from bbvi.errors import InputError
from bbvi.likelihoods.adapters import Typical
from bbvi.models.vae import cells
from bbvi.torch_state import seeded

if TYPE_CHECKING:
    from bbvi.models.vae.model import VAE

MOST_WRITTEN = 200  # cells a row, for rows.csv to hold them
SAMPLES, GENERATED_AT_ONCE = 100, 64
FRAME_ROWS = 8192
FEWEST_DRAWS, TOTAL_DRAWS = 8, 2**23  # a long file gets fewer importance draws a row
LACKING = NotImplementedError, AttributeError


def reconstructed(model: VAE, inferred: Inferred) -> Tensor:
    """Each cell's posterior mean, or its likeliest class; (rows, cells)."""
    if model.likelihood.classes:
        return inferred.expected([output.probs for output in inferred.outputs]).argmax(-1).to(model.dtype)
    with seeded(0):
        return inferred.expected([centre(model, output) for output in inferred.outputs])


def log_likelihood(inferred: Inferred) -> Tensor:
    """Extreme cells have no say in a row's code, but they count in its score."""
    batch = inferred.batch
    if "ordinary" not in batch:
        return inferred.log_likelihood
    extreme, terms = ~batch["ordinary"] & batch.get("seen", True), []
    for output in inferred.outputs:
        copies = len(output.seen) // batch.size
        terms.append(
            output.cells.log_prob(batch["x"].repeat(copies, 1)).where(extreme.repeat(copies, 1), 0.0).sum(1)
        )
    return inferred.log_likelihood + inferred.expected(terms).nan_to_num(-torch.inf)


def imputed(model: VAE, inferred: Inferred) -> Tensor:
    x, seen = inferred.batch["x"], inferred.batch.get("seen")
    return x if seen is None else torch.where(seen, x, reconstructed(model, inferred))


def generated(model: VAE, approximation: Encoded, count: int, seed: int, mean: bool) -> Tensor:
    """New rows from the prior, (count, cells); with ``mean``, before the likelihood's noise."""
    if model.extras:
        raise InputError(f"Rows cannot be generated, since the likelihood reads the columns {model.extras}.")
    chunks = [torch.zeros(0, len(model.learned["gaps"]))]
    with torch.no_grad(), seeded(seed):
        for start in range(0, count, GENERATED_AT_ONCE):
            rows = min(GENERATED_AT_ONCE, count - start)
            known = approximation.known(int(torch.randint(len(approximation.weights), ())))
            output = model(Given(known, rows), Batch({}, {}, slice(0, rows)))
            try:
                chunks.append((centre(model, output) if mean else output.sample()).to(model.dtype))
            except LACKING:
                raise InputError(f"The likelihood {model.likelihood.name} has no `sample`.") from None
    return torch.cat(chunks)


def rows(model: VAE, approximation: Approximation, data: Dataset) -> Iterator[dict[str, Any]]:
    """The code and log likelihood; for a table also each cell's reconstruction, and its gaps filled."""
    fitted, names, pending = encoded(approximation), cells.names(model.learned), list[dict[str, Tensor]]()
    written = len(model.learned["shape"]) == 1 and len(names) <= MOST_WRITTEN
    gaps = cells.survey(data.table, model.learned)["gaps"].nonzero()[:, 0].tolist() if written else []
    for inferred in fitted.infer(
        data, min(fitted.default_draws, max(FEWEST_DRAWS, TOTAL_DRAWS // len(data) // 4 * 4))
    ):
        found = {"z": fitted.means(inferred)["z"], "log_likelihood": log_likelihood(inferred)}
        with suppress(InputError):
            if written:
                found["reconstructed"] = guess = reconstructed(model, inferred)
                found["imputed"] = torch.where(
                    inferred.batch.get("seen", torch.tensor(True)), inferred.batch["x"], guess
                )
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


def tables(model: VAE, approximation: Approximation) -> dict[str, pd.DataFrame]:
    try:
        samples = generated(model, encoded(approximation), SAMPLES, 0, mean=False).numpy()
    except InputError:
        return {}
    names = cells.names(model.learned)
    if len(model.learned["shape"]) > 1 or len(names) > MOST_WRITTEN:
        return {}
    return {"samples.csv": pd.DataFrame({n: _labelled(model, n, samples[:, j]) for j, n in enumerate(names)})}


def describe(model: VAE, data: Dataset) -> list[str]:
    learned = model.learned
    layers = "convolutions" if learned["image"] else "a linear map" if model.linear else "a perceptron"
    decoder = "your decoder" if model.arguments.get("decoder") else layers
    shape = " × ".join(map(str, learned["shape"]))
    lines = [
        f"A code of {learned['latent_dim']} goes through {decoder} to {shape} {model.likelihood.name} cells."
    ]
    if gaps := learned["gaps"].mean().item():
        lines.append(f"{gaps:.1%} of the cells are missing, and are left out of the likelihood.")
    return lines + extremes(model, data)


def extremes(model: VAE, data: Dataset) -> list[str]:
    """A line on the extreme cells, if there are any."""
    learned, found, start = model.learned, [], 0
    for chunk in data.table.chunks() if "fences" in learned else ():
        x = cells.matrix(chunk, learned)
        found += [(start + row, cell, x[row, cell]) for row, cell in np.argwhere(cells.extreme(x, learned))]
        start += len(chunk)
    if not found:
        return []
    row, cell, value = found[0]
    return [
        f"Extreme cells left out of the fit: {len(found):,}. The first is {value:g}, in row {row + 1} of "
        f"column {cells.names(learned)[cell]!r}."
    ]


def dims(model: VAE) -> dict[str, list[str]]:
    declared, width = Typical(), len(model.learned["gaps"])
    own = dict.fromkeys(model.extras, torch.ones(1))
    model.noise(declared, model.origin[None].cpu(), Batch(own, {}, slice(0, 1)))
    by_column = [name for name, value in declared.values.items() if value.shape == (width,)]
    return {name: ["column"] for name in by_column} if len(model.learned["shape"]) == 1 else {}


def centre(model: VAE, output: Any) -> Tensor:
    """The mean of each cell; failing that, a draw."""
    if model.likelihood.classes:
        return output.probs.argmax(-1).to(model.dtype)
    with suppress(*LACKING):
        return output.mean
    with suppress(*LACKING):
        return output.sample()
    raise InputError(f"The likelihood {model.likelihood.name} needs a `mean` or `sample` to give cells back.")


def _labelled(model: VAE, name: str, column: np.ndarray) -> np.ndarray:
    return np.array(model.levels[name])[column.astype(int)] if name in model.levels else column


def encoded(approximation: Approximation) -> Encoded:
    assert isinstance(approximation, Encoded)
    return approximation
