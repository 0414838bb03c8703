"""The methods of a `Posterior` that only a fit with an encoder has."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from bbvi.auto.encoded import Encoded, Inferred
from bbvi.core.approximation import Approximation
from bbvi.core.latent import Values
from bbvi.core.model import Model
from bbvi.data.dataset import Dataset
from bbvi.errors import InputError
from bbvi.models.arguments import check_count
from bbvi.models.vae import VAE, results
from bbvi.torch_state import scope

MOST_DRAWS, MOST_GENERATED = 100_000, 2**31


class EncoderMethods:
    """Each result has one entry for each row of ``data``, and NaN for a row that cannot be used."""

    model: Model
    approximation: Approximation
    new_rows: Callable[..., Dataset]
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
        of = results.log_likelihood if isinstance(self.model, VAE) else attrgetter("log_likelihood")
        return _aligned(map(of, encoded.infer(rows, draws)), rows)

    def reconstruct(self, data: Any, **reading: Any) -> Tensor:
        """The posterior mean of every cell, in the training data's shape, order and units."""
        return self._cells("reconstruct", results.reconstructed, data, reading)

    def impute(self, data: Any, **reading: Any) -> Tensor:
        """The rows with each missing cell replaced by its posterior mean."""
        return self._cells("impute", results.imputed, data, reading)

    def generate(self, n: int, seed: int | None = None, *, mean: bool = False) -> Tensor:
        """``n`` new rows, or with ``mean`` their means. Calls differ unless they share a seed."""
        model, count = self._autoencoder("generate"), check_count("n", n, MOST_GENERATED)
        with scope(model.dtype):
            rows = results.generated(model, self._encoded("generate"), count, self._stream(seed), mean)
        return rows.unflatten(1, model.learned["shape"])

    def _cells(self, verb: str, of: Callable[[VAE, Inferred], Tensor], data: Any, reading: Any) -> Tensor:
        model, rows = self._autoencoder(verb), self.new_rows(data, **reading)
        with scope(model.dtype), torch.no_grad():
            parts = [of(model, inferred) for inferred in self._encoded(verb).infer(rows)]
        return _aligned(parts, rows).unflatten(1, model.learned["shape"])

    def _encoded(self, verb: str) -> Encoded:
        if not isinstance(self.approximation, Encoded):
            raise InputError(f"Only a fit with family=encoder can {verb} rows; see predict.")
        return self.approximation

    def _autoencoder(self, verb: str) -> VAE:
        if not isinstance(self.model, VAE):
            raise InputError(f"Only vae, discrete_vae and ppca can {verb} rows; see predict.")
        return self.model


def _aligned(parts: Iterable[Tensor], rows: Dataset) -> Tensor:
    found = torch.cat(list(parts))
    if rows.kept is None:
        return found
    aligned = found.new_full((len(rows.table), *found.shape[1:]), torch.nan)
    aligned[rows.kept] = found
    return aligned
