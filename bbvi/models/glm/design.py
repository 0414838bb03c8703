"""A regression's design matrix: what it needs to know of the training rows, and how rows become it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from bbvi.data.table import Table
from bbvi.errors import InputError
from bbvi.models.levels import Coder, in_order, labels

SAMPLE_CELLS = 2**20
MOST_LEVELS = 2000  # of a feature; a group may have any number


def complete_chunks(table: Table) -> Iterator[tuple[Table, np.ndarray]]:
    """The rows with no missing cell, in memory a run at a time, and their numbers in the user's file."""
    done = 0
    for chunk in table.chunks():
        chunk = replace(chunk, columns={name: np.ascontiguousarray(v) for name, v in chunk.columns.items()})
        kept = np.flatnonzero(~np.any([chunk.missing(name) for name in chunk.columns], axis=0))
        if len(kept):
            yield chunk if len(kept) == len(chunk) else chunk.take(kept), done + kept + 1
        done += len(chunk)


def refuse(chunk: Table, rows: np.ndarray, column: str, wrong: np.ndarray, why: str) -> None:
    """Name the first row in which a column is ``wrong``, if there is one."""
    if wrong.any():
        at = int(wrong.argmax())
        value = chunk.columns[column][at]
        shown = repr(chunk.levels[column][value]) if column in chunk.levels else f"{value:.12g}"
        raise InputError(f"Column {column!r} has {shown} in row {rows[at]}, {why}.")


def check_numbers(chunk: Table, rows: np.ndarray, exposure: str | None) -> None:
    for name, values in chunk.columns.items():
        if values.dtype.kind == "f":
            refuse(chunk, rows, name, np.isinf(values), "but must be finite")
    if exposure:
        refuse(chunk, rows, exposure, chunk.columns[exposure] <= 0, "but an exposure must be above 0")


class Survey:
    """One pass over the complete rows: moments of numbers, counts of levels, and a random sample."""

    def __init__(self, table: Table, factors: Sequence[str], exposure: str | None) -> None:
        self.rows, self.log_exposure = 0, 0.0
        numeric = [name for name in table.columns if name not in factors]
        counts: dict[str, Counter[Any]] = {name: Counter() for name in factors}
        moments = []  # of each chunk: rows, then mean, variance, least and most for each column
        samples: list[Table] = []
        share, random = SAMPLE_CELLS / len(table.columns) / len(table), np.random.default_rng(0)
        for chunk, rows in complete_chunks(table):
            check_numbers(chunk, rows, exposure)
            for name in factors:
                counts[name].update(pd.Series(chunk.columns[name]).value_counts().to_dict())
            values = (chunk.columns[name].astype(float, copy=False) for name in numeric)
            moments.append([(len(v), v.mean(), v.var(), v.min(), v.max()) for v in values])
            if exposure:
                self.log_exposure += float(np.log(chunk.columns[exposure], dtype=float).sum())
            picked = random.random(len(chunk)) < share
            picked[0] |= not samples
            samples.append(chunk.take(np.flatnonzero(picked)))
            self.rows += len(chunk)
        if not self.rows:
            gaps = {name: sum(int(c.missing(name).sum()) for c in table.chunks()) for name in table.columns}
            worst = max(gaps, key=gaps.__getitem__)
            raise InputError(f"Every row has a missing cell; column {worst!r} lacks {gaps[worst]:,} values.")

        self.log_exposure /= self.rows
        self.sample = replace(
            table, columns={n: np.concatenate([s.columns[n] for s in samples]) for n in table.columns}
        )
        self.levels, self.shares = {}, {}
        for name, counted in counts.items():
            by_label = dict(zip(labels(table, name, counted), counted.values(), strict=True))
            self.levels[name] = in_order(by_label, table, name)
            self.shares[name] = np.array([by_label[level] for level in self.levels[name]]) / self.rows
        self.mean, self.sd = {}, {}
        for name, each in zip(numeric, zip(*moments, strict=True), strict=True):
            sizes, means, variances, least, most = np.transpose(each)
            self.mean[name] = np.average(means, weights=sizes)
            variance = np.average(variances + (means - self.mean[name]) ** 2, weights=sizes)
            varies = most.max() - least.min() > 4 * np.spacing(abs(self.mean[name]))
            self.sd[name] = np.sqrt(variance) if varies else 0.0

    def varies(self, name: str) -> bool:
        return len(self.levels[name]) > 1 if name in self.levels else self.sd[name] > 0

    def scaling(self, features: Sequence[str]) -> dict[str, torch.Tensor]:
        """The mean and sd of each column of the design matrix; a factor's first level has no column."""
        mean, sd = [], []
        for name in features:
            if name not in self.levels:
                mean.append(self.mean[name])
                sd.append(self.sd[name])
            elif len(self.levels[name]) > MOST_LEVELS:
                raise InputError(
                    f"The feature {name!r} has {len(self.levels[name]):,} levels, and the limit is "
                    f"{MOST_LEVELS:,}. Name it in model.groups instead, or leave it out."
                )
            else:
                shares = self.shares[name][1:]
                mean.extend(shares)
                sd.extend(np.sqrt(shares * (1 - shares)))
        return {"mean": torch.tensor(mean, dtype=torch.float64), "sd": torch.tensor(sd, dtype=torch.float64)}


class Design:
    """A column of ones, then the standardised features, with a dummy for each level but a factor's first."""

    def __init__(self, learned: dict[str, Any]) -> None:
        self.features, levels = learned["features"], learned["levels"]
        self.mean, self.sd = learned["mean"].cpu(), learned["sd"].cpu()
        self.coders = {name: Coder(name, found) for name, found in levels.items()}
        self.labels: list[str] = []
        for name in self.features:
            self.labels += [f"{name}={level}" for level in levels[name][1:]] if name in levels else [name]

    def matrix(self, table: Table) -> np.ndarray:
        """Transposed, (1 + columns, rows), so that each feature is written in one run."""
        matrix, at = np.empty((1 + len(self.labels), len(table))), 1
        matrix[0] = 1.0
        for name in self.features:
            if coder := self.coders.get(name):
                matrix[at : at + coder.unseen - 1] = np.arange(1, coder.unseen)[:, None] == coder(table)
                at += coder.unseen - 1
            else:
                matrix[at] = table.columns[name]
                at += 1
        matrix[1:] -= self.mean.numpy()[:, None]
        matrix[1:] /= self.sd.numpy()[:, None]
        return matrix


def check_new_rows(table: Table, learned: dict[str, Any], coders: dict[str, Coder]) -> list[str]:
    """Refuse text where there were numbers, and a feature's unseen level. Returns notes on unseen groups."""
    if texts := sorted(table.levels.keys() - coders.keys()):
        shown = table.levels[texts[0]][:3]
        raise InputError(f"Column {texts[0]!r} held numbers in training, but has text: {shown}.")
    strangers: dict[str, Counter[str]] = {group: Counter() for group in learned["groups"]}
    for chunk, rows in complete_chunks(table):
        check_numbers(chunk, rows, learned["exposure"])
        for name in [name for name in table.columns if name in coders]:
            unseen = coders[name](chunk) == coders[name].unseen
            if name in strangers:
                values, counts = np.unique(chunk.columns[name][unseen], return_counts=True)
                strangers[name].update(dict(zip(labels(chunk, name, values), counts.tolist(), strict=True)))
            else:
                why = f"a level not seen in training: {learned['levels'][name][:10]}"
                refuse(chunk, rows, name, unseen, why)
    return [
        f"{found.total():,} of {len(table):,} rows have a level of {group!r} not seen in training, such as "
        f"{next(iter(found))!r} (training had {learned['levels'][group][0]!r}, ...). They are predicted as a "
        "new group."
        for group, found in strangers.items()
        if found
    ]
