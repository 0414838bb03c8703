"""A `Posterior` but for the files and pages that are made of it."""

from __future__ import annotations

import copy
import hashlib
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from bbvi.core.approximation import Approximation
from bbvi.core.latent import Values
from bbvi.core.model import Model
from bbvi.core.presenter import ROW
from bbvi.core.result import Result
from bbvi.core.summary import summarise
from bbvi.data.dataset import Dataset
from bbvi.data.fingerprint import fingerprint
from bbvi.data.table import Table
from bbvi.data.usage import describe_rows
from bbvi.diagnostics.parameters import with_verdicts
from bbvi.errors import InputError
from bbvi.models.scoring import inspecting
from bbvi.results.encoded import EncoderMethods
from bbvi.results.export.names import index_columns
from bbvi.results.predictive import responses
from bbvi.settings import is_open
from bbvi.torch_state import derived_seed, scope, seeded

SHOWN_LINES = 12  # of the summary, in a repr


class Fitted(EncoderMethods):
    """Draws, summaries, predictions and the verdict on them."""

    def __init__(self, model: Model, result: Result, data: Dataset | None = None, seed: int = 0) -> None:
        self.model, self._fitted, self.data = model, result.approximation, data
        self.elbo, self.elbo_se, self.log_evidence = result.elbo, result.elbo_se, result.log_evidence
        self.khat, self.converged, self.reliable = result.khat, result.converged, result.reliable
        self.advice, self.metrics, self.parts = result.advice, result.metrics, result.parts
        self.history: dict[str, dict[int, float]] = {}  # each training curve, by step
        self.reading: dict[str, Any] = {}  # the reading options that also hold for new rows
        self.fitted_rows = data  # without those held out
        self.folder: Path | None = None  # of a loaded run
        self.store_data: bool | None = None  # as given to the fit
        self._seed, self._calls = seed, 0

    def __repr__(self) -> str:
        words = {True: "yes", False: "NO", None: "not judged"}
        lines = [
            self._headline,
            f"Converged: {words[self.converged]}. Reliable: {words[self.reliable]}.",
            *self.advice,
        ]
        if len(table := self._summary):
            shown = table[:SHOWN_LINES].set_index("parameter").rename_axis(None).dropna(axis=1, how="all")
            shown = shown if shown["heavy_tail"].any() else shown.drop(columns="heavy_tail")
            lines.append(shown.to_string(float_format="{:.4g}".format))
        if len(table) > SHOWN_LINES:
            lines.append(f"summary() has {len(table) - SHOWN_LINES:,} more.")
        return "\n".join(lines)

    @property
    def _headline(self) -> str:
        rows = "" if self.data is None else f" on {len(self.data):,} of {len(self.data.table):,} rows"
        error = f" ± {self.elbo_se:,.2f}" if (self.elbo_se or 0) >= 0.005 else ""
        return f"Posterior of {getattr(self.model, 'name', 'custom')}{rows}: ELBO {self.elbo:,.2f}{error}"

    @cached_property
    def approximation(self) -> Approximation:  # type: ignore[override]
        """The fitted q, with the model's derived quantities."""
        with scope(self.model.dtype):
            return (
                self._fitted
                if self.fitted_rows is None
                else self.model.derive(self._fitted, self.fitted_rows)
            )

    @cached_property
    def notes(self) -> list[str]:
        """Which rows and columns were used, and what the model found. A loaded run has none."""
        if self.data is None:
            return []
        with scope(self.model.dtype), seeded(0):
            return [*describe_rows(self.data), *self.model.describe(self.approximation, self.data)]

    def sample(self, n: int, seed: int | None = None) -> Values:
        """``n`` draws of each latent in the data's units. Calls differ unless they share a seed."""
        n = check_whole("n", n, least=1)
        with scope(self.model.dtype):
            draws = self.model.report(self.approximation.sample(n, self._stream(seed)))
            return draws | {name: value.expand(n, *value.shape) for name, value in self._points.items()}

    @cached_property
    def identity(self) -> int:
        """A hash of the fit's seed, data and result. Every random stream starts from it, so that the draws
        of two fits are independent, and those of the same fit, run again or loaded, are the same."""
        rows = "" if self.data is None else fingerprint(next(self.data.table.chunks()))
        digest = hashlib.sha256(repr((self._seed, float(self.elbo), rows)).encode())
        with scope(self.model.dtype):
            for value in self._fitted.sample(1, 0).values():
                digest.update(value.double().numpy().tobytes())
        return int.from_bytes(digest.digest()[:8], "big")

    def _stream(self, seed: int | None) -> int:
        """The seed of one call. It is taken inside `scope`, whose lock keeps threads' calls apart."""
        if seed is not None:
            return derived_seed(self.identity, 0, check_whole("seed", seed, least=0))
        self._calls += 1
        return derived_seed(self.identity, self._calls)

    @cached_property
    def mean(self) -> Values:
        with scope(self.model.dtype):
            return self.approximation.mean(self.model.report) | self._points

    @property
    def _points(self) -> Values:
        """A model's own point estimates, which are the same in every draw."""
        return getattr(self.model, "point_estimates", dict)()

    @property
    def coords(self) -> dict[str, list[Any]]:
        return {axis: labels for axis, labels in self.model.coords().items() if axis != ROW}

    def summary(self) -> pd.DataFrame:
        """The content of ``summary.csv``: ``parameter, mean, sd, q05, q50, q95``, then the checks.

        Those are ``ess``, ``r_hat``, ``reliable`` for the quantiles, and ``heavy_tail``, which marks a mean
        and sd that the draws do not measure.
        """
        return self._summary.copy()

    @cached_property
    def _summary(self) -> pd.DataFrame:
        with scope(self.model.dtype), seeded(0):
            draws, weights = self.model.summarised(self.approximation)
            table = summarise(draws, weights, self.model.dims(), self.model.coords())
            return with_verdicts(table, draws, weights, self.parts, self.reliable)

    def predict(self, data: Any, **reading: Any) -> pd.DataFrame:
        """A line for each row of ``data``, under its index; empty where the row cannot be used."""
        rows = self.new_rows(data, **reading)
        frame = pd.concat(self._frames(rows), ignore_index=True)
        frame.attrs["notes"] = list(rows.table.notes)
        return frame if rows.table.index is None else frame.set_axis(rows.table.index)

    def expected(
        self, data: Any = None, n: int = 1000, groups: bool = True, *, seed: int = 0, **reading: Any
    ) -> Tensor:
        """Draws of each row's mean response, (n, rows, ...); for a class, its probabilities.

        Calls with the same ``n`` and ``seed`` share their draws of the latents, which are those of `sample`.
        So the difference of two calls is the posterior of a contrast.

        Args:
            data: any rows, by default the training rows. One that cannot be used gets NaN.
            n: the number of draws.
            groups: if false, every group effect of a regression is zero.
            seed: picks the draws.
            reading: the reading options, as for `fit`.
        """
        return self._responses("mean", data, n, groups, seed, reading)

    def sample_predictive(
        self, data: Any = None, n: int = 1000, groups: bool = True, *, seed: int | None = None, **reading: Any
    ) -> Tensor:
        """New observations, (n, rows, ...): a whole copy of the data for each draw of the latents.

        The arguments are those of `expected`, but calls differ unless they share a seed.
        """
        return self._responses("sample", data, n, groups, seed, reading)

    def _responses(
        self, kind: Any, data: Any, n: int, groups: bool, seed: int | None, reading: Any
    ) -> Tensor:
        if not isinstance(groups, bool):
            raise InputError(f"groups must be True or False, not {groups!r}.")
        if data is None and (self.data is None or not groups):
            raise InputError("Give the rows: data=..., as for predict.")
        n, rows = (
            check_whole("n", n, least=1),
            self.data if data is None else self.new_rows(data, groups, **reading),
        )
        with self.predicting():
            return responses(self.model, self.approximation, rows, kind, n, self._stream(seed))  # type: ignore[arg-type]

    @cached_property
    def learned(self) -> dict[str, Any]:
        """All that the model keeps of its training rows, for predicting others."""
        if self.data is not None:
            with scope(self.model.dtype):
                self.model.remember(copy.copy(self.approximation), self.data)
        return self.model.learned

    @contextmanager
    def predicting(self) -> Iterator[None]:
        """Where the fitted model is run."""
        with scope(self.model.dtype), inspecting(self.model):
            self.model.learned = self.learned
            yield

    def _read(self, data: Any, **reading: Any) -> Table:
        if isinstance(data, Mapping) and data and all(map(np.isscalar, data.values())):  # one row
            data = {name: [value] for name, value in data.items()}
        return self.model.read(data, **{**self.reading, **reading})

    def new_rows(self, data: Any, groups: bool = True, /, **reading: Any) -> Dataset:
        """``data`` under the training rows' columns, scaling and levels."""
        table = self._read(data, **reading)
        selected = self.model.select(table if groups else self.model.without_groups(table), training=False)
        rows = Dataset(replace(selected, index=table.index), self.model)
        for note in rows.table.notes[len(table.notes) :]:  # what the model found, such as unseen groups
            logging.getLogger("bbvi").warning("%s", note)
        if not len(rows):
            columns = rows.table.columns if len(table) else ()
            gaps = [name for name in columns if rows.table.missing(name).any()]
            raise InputError(
                f"No row can be used: each one has a missing cell in {gaps[:10]}."
                if gaps
                else "There is no usable row to predict."
            )
        return rows

    def row_frames(self, data: Dataset) -> Iterator[pd.DataFrame]:
        """``rows.csv`` in pieces. A frame's own index is in the last columns."""
        labels = index_columns(data.table.index)
        for frame in self._frames(data):
            own = {
                f"index_{name}" if name in frame else name: values[frame.index]
                for name, values in labels.items()
            }
            yield pd.concat([frame, pd.DataFrame(own, frame.index)], axis=1) if own else frame

    def _frames(self, data: Dataset) -> Iterator[pd.DataFrame]:
        """A line for each row of the table, empty where it could not be used, in consecutive pieces."""
        # A copy cannot go back to the training data for more draws, so it predicts as a loaded run does.
        with self.predicting():
            chunks = self.model.predict(copy.copy(self.approximation), data)
        done = written = 0
        while done < len(data):
            with self.predicting(), seeded(done):
                frame = pd.DataFrame(next(chunks))
            frame.index = data.positions(slice(done, done + len(frame)))
            done += len(frame)
            end = frame.index[-1] + 1 if done < len(data) else len(data.table)
            if whole := dict.fromkeys(frame.select_dtypes("integer"), "Int64"):
                frame = frame.astype(whole)
            frame = frame.reindex(np.arange(written, end))
            written = end
            yield pd.concat([pd.Series(frame.index + 1, frame.index, name="row"), frame], axis=1)


def check_store_data(value: Any) -> bool | None:
    if not (is_open(value) or isinstance(value, bool)):
        raise InputError(f"store_data must be true or false, not {value!r}.")
    return None if is_open(value) else value


def check_whole(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)
