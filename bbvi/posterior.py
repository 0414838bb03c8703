"""What a fit returns."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bbvi.core.latent import Values
from bbvi.core.model import Model
from bbvi.data.dataset import Dataset
from bbvi.inference.base import Result
from bbvi.summary import summarise
from bbvi.torch_state import scope, seeded


class Posterior:
    """Draws, summaries, predictions and the verdict on them."""

    def __init__(self, model: Model, result: Result, data: Dataset | None = None) -> None:
        self.model, self.approximation, self.data = model, result.approximation, data
        self.elbo, self.elbo_se, self.log_evidence = result.elbo, result.elbo_se, result.log_evidence
        self.khat, self.converged, self.reliable = result.khat, result.converged, result.reliable
        self.advice, self.metrics = result.advice, result.metrics
        self.history: dict[str, dict[int, float]] = {}  # each training curve, by step
        self.reading: dict[str, Any] = {}  # the reading options that also hold for new rows
        self._calls = 0

    def sample(self, n: int, seed: int | None = None) -> Values:
        """``n`` draws of each latent in the data's units. Calls differ unless they share a seed."""
        self._calls += 1
        with scope(self.model.dtype):
            return self.model.report(self.approximation.sample(n, self._calls if seed is None else seed))

    @cached_property
    def mean(self) -> Values:
        with scope(self.model.dtype):
            return self.approximation.mean(self.model)

    @property
    def coords(self) -> dict[str, list[Any]]:
        return self.model.coords()

    def summary(self) -> pd.DataFrame:
        with scope(self.model.dtype):
            return summarise(*self.model.summarised(self.approximation), self.model.dims(), self.coords)

    def predict(self, data: Any, **reading: Any) -> pd.DataFrame:
        return pd.concat(self.row_frames(self.new_rows(data, **reading)), ignore_index=True)

    def new_rows(self, data: Any, **reading: Any) -> Dataset:
        """``data`` under the training rows' columns, scaling and levels."""
        table = self.model.read(data, **{**self.reading, **reading})
        return Dataset(self.model.select(table, training=False), self.model)

    def row_frames(self, data: Dataset) -> Iterator[pd.DataFrame]:
        """``rows.csv`` in pieces: a line for each row of the table, empty where it could not be used."""
        # A copy cannot go back to the training data for more draws, so it predicts as a loaded run does.
        chunks = self.model.predict(copy.copy(self.approximation), data)
        done = written = 0
        while done < len(data):
            with scope(self.model.dtype), seeded(done):
                frame = pd.DataFrame(next(chunks))
            frame.index = data.positions(slice(done, done + len(frame)))
            done += len(frame)
            end = frame.index[-1] + 1 if done < len(data) else len(data.table)
            frame = frame.astype(dict.fromkeys(frame.select_dtypes("integer"), "Int64"))
            frame = frame.reindex(np.arange(written, end))
            frame.insert(0, "row", frame.index + 1, allow_duplicates=True)
            written = end
            yield frame
