"""The methods of a `Posterior` that only a fit with an encoder has."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from bbvi.auto.encoded import Encoded, Inferred
from bbvi.core.approximation import Approximation
from bbvi.core.cells import split
from bbvi.core.latent import Values
from bbvi.core.model import Model
from bbvi.data.dataset import Dataset
from bbvi.data.table import Table, fold
from bbvi.errors import InputError
from bbvi.models import reconstruction
from bbvi.models.arguments import check_count
from bbvi.models.vae import VAE
from bbvi.networks.modes import evaluating
from bbvi.torch_state import scope

MOST_DRAWS, MOST_GENERATED = 100_000, 2**31


class EncoderMethods:
    """Each result has one entry for each row of ``data``, and NaN for a row that cannot be used."""

    model: Model
    approximation: Approximation
    new_rows: Callable[..., Dataset]
    _read: Callable[..., Table]
    _stream: Callable[[int | None], int]

    def encode(self, data: Any, **reading: Any) -> Values:
        """Each row's mean of each local. A categorical local has its probabilities on a last axis."""
        encoded, rows = self._encoded("encode"), self.new_rows(data, **reading)
        with scope(self.model.dtype):
            parts = list(encoded.codes(rows))
            return {name: _aligned([part[name] for part in parts], rows) for name in parts[0]}

    def score(self, data: Any, draws: int | None = None, **reading: Any) -> Tensor:
        """Each row's log likelihood in nats, by importance sampling. Outliers score lowest."""
        draws = None if draws is None else check_count("draws", draws, MOST_DRAWS)
        encoded, rows = self._encoded("score"), self.new_rows(data, **reading)
        with scope(self.model.dtype):
            return _aligned(
                map(partial(reconstruction.log_likelihood, self.model), encoded.infer(rows, draws)), rows
            )

    def reconstruct(self, data: Any, **reading: Any) -> Any:
        """The posterior mean of every observed cell, or its likeliest class, in the training data's shape.

        With ``observed=[...]`` it is a dict of the columns.
        """
        return self._shaped(self._cells("reconstruct", reconstruction.reconstructed, data, reading))

    def impute(self, data: Any, **reading: Any) -> Any:
        """The rows with each missing cell replaced as by `reconstruct`.

        A frame comes back as a frame, with its other columns, and in its own types.
        """
        is_frame = isinstance(data, pd.DataFrame)
        cells = self._cells("impute", partial(reconstruction.imputed, rounded=is_frame), data, reading)
        return self._filled(data, cells) if is_frame else self._shaped(cells)

    def generate(self, n: int, seed: int | None = None, *, mean: bool = False, given: Any = None) -> Any:
        """``n`` new rows, shaped as by `reconstruct`. Calls differ unless they share a seed.

        Args:
            n: the number of rows.
            seed: picks the draws.
            mean: leave out the likelihood's noise.
            given: one row, or ``n``, of the columns to condition on: all those that the model reads, and any
                observed cells. For a frame, the result is that frame with the observed columns filled in.
        """
        encoded, count = self._observing("generate"), check_count("n", n, MOST_GENERATED)
        table = None if given is None else self._read(given)
        if table is not None and len(table) not in (1, count):
            raise InputError(
                f"given has {len(table):,} rows; it needs one, or one for each of the {count:,}."
            )
        with scope(self.model.dtype), evaluating(self.model):
            rows = reconstruction.conditions(self.model, table)
            cells = reconstruction.generated(self.model, encoded, rows, count, self._stream(seed), mean)
        if not isinstance(given, pd.DataFrame):
            return self._shaped(cells)
        return self._filled(
            given if len(given) == count else given.iloc[[0] * count].reset_index(drop=True), cells
        )

    def _cells(self, verb: str, of: Callable[[Model, Inferred], Tensor], data: Any, reading: Any) -> Tensor:
        encoded, rows = self._observing(verb), self.new_rows(data, **reading)
        with scope(self.model.dtype), torch.no_grad():
            return _aligned([of(self.model, inferred) for inferred in encoded.infer(rows)], rows)

    def _shaped(self, cells: Tensor) -> Any:
        if isinstance(self.model, VAE):
            return cells.unflatten(1, self.model.learned["shape"])
        columns = split(cells, self.model.cell_shapes())
        return columns if getattr(self.model, "several", None) else columns.popitem()[1]

    def _filled(self, frame: pd.DataFrame, cells: Tensor) -> pd.DataFrame:
        """A copy, with these ``cells`` in its gaps and in the observed columns that it lacks."""
        frame, labels = frame.copy(), {fold(str(label)): label for label in frame.columns}
        for name, values in split(cells, self.model.cell_shapes()).items():
            label, new = labels.get(fold(name), name), _series(values, self.model.levels.get(name))
            frame[label] = (
                _merged(frame[label].reset_index(drop=True), new) if label in frame else new
            ).set_axis(frame.index)
        return frame

    def _observing(self, verb: str) -> Encoded:
        if not self.model.cell_shapes():
            raise InputError(
                f"Only autoencoders, and your own models with observed=, can {verb} rows; see predict."
            )
        return self._encoded(verb)

    def _encoded(self, verb: str) -> Encoded:
        if not isinstance(self.approximation, Encoded):
            raise InputError(f"Only a fit with family=encoder can {verb} rows; see predict.")
        return self.approximation


def _series(values: Tensor, levels: list[str] | None) -> pd.Series:
    if values.dim() > 1:
        return pd.Series(list(values.numpy()))
    series = pd.Series(values.double().numpy())
    return series.round().map(dict(enumerate(levels))) if levels else series


def _merged(old: pd.Series, new: pd.Series) -> pd.Series:
    """In the type of ``old``, if that can hold them. Whatever was read as a gap is replaced."""
    if new.dtype.kind == "f":
        whole = old.dtype.kind in "iub" or pd.api.types.infer_dtype(old) == "boolean"
        old = old if whole or old.dtype.kind == "f" else pd.to_numeric(old, errors="coerce")
        new = (
            new.round().astype("boolean" if pd.api.types.infer_dtype(old) == "boolean" else "Int64")
            if whole
            else new.astype(old.dtype)
        )
        return old.where(old.notna(), new)
    if isinstance(old.dtype, pd.CategoricalDtype):
        own = {str(level): level for level in old.cat.categories}
        new = new.map(lambda level: own.get(level, level), na_action="ignore")
        return new.where(new.notna(), old).astype(
            pd.CategoricalDtype(
                [*own.values(), *sorted(set(new.dropna()) - set(own.values()))], old.cat.ordered
            )
        )
    return new.where(new.notna(), old)


def _aligned(parts: Iterable[Tensor], rows: Dataset) -> Tensor:
    found = torch.cat(list(parts))
    if rows.kept is None:
        return found
    aligned = found.new_full((len(rows.table), *found.shape[1:]), torch.nan)
    aligned[rows.kept] = found
    return aligned
