"""From documents to a topic model's batches."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from bbvi.data.corpus import COUNTS, NAME, read_corpus
from bbvi.data.preprocessor import Preprocessor
from bbvi.data.table import Table
from bbvi.errors import InputError
from bbvi.models.arguments import check_memory
from bbvi.models.lda import counts as lda_counts
from bbvi.models.lda.density import TopicDensity

DOCUMENTS_A_TOPIC = 5  # a document is long at twice the length that so many for each topic reach


class TopicColumns(TopicDensity, Preprocessor):
    """A batch holds a sparse matrix of documents × words."""

    _training_counts: Any = None  # kept from `learn` for `select`: tokenising is slow

    def read(self, source: Any, **options: Any) -> Table:
        return read_corpus(source, self.arguments["text"], strict=not self.learned, **options)

    def learn(self, table: Table) -> dict[str, Any]:
        column, arguments = lda_counts.text_column(table, self.arguments["text"]), self.arguments
        if column is None:
            counts, words = lda_counts.given_counts(table)
        else:
            many = len(table) >= lda_counts.PRUNED_FROM
            counts, words = lda_counts.count_words(
                table,
                column,
                stop_words=None if arguments["stop_words"] == "none" else arguments["stop_words"] or None,
                min_df=arguments["min_documents"] or (2 if many else 1),
                max_df=arguments["max_share"] or (0.9 if many else 1.0),
                max_features=arguments["max_words"],
            )
        if not counts.nnz or counts.shape[1] < 2:
            raise InputError("The documents must hold at least two different words between them.")
        check_memory(self.size * counts.shape[1], "ask for fewer topics, or use a smaller vocabulary")
        self._training_counts = counts
        lengths = np.asarray(counts.sum(1, dtype=np.float64)).ravel()
        ranked = np.sort(lengths[lengths > 0])
        long = 2 * ranked[max(len(ranked) // 2, len(ranked) - DOCUMENTS_A_TOPIC * self.size)]
        return {
            "vocabulary": words or [str(index) for index in range(counts.shape[1])],
            "named": words is not None,
            "column": column,
            "length": float(lengths.clip(max=long).mean()),
            "long": float(long),
            "documents": len(table),
        }

    def adopt_format_1(self, table: Table) -> None:
        """It treated long documents as any other."""
        words = float(table.columns[COUNTS].data.sum(dtype=np.float64))
        self.adopt(self.learned | {"length": words / len(table), "long": math.inf, "documents": None})

    def select(self, table: Table, *, training: bool) -> Table:
        counts, self._training_counts = self._training_counts, None
        if counts is None or not training:
            counts = self._recount(table)
        names = {NAME: table.columns[NAME]} if NAME in table.levels and self.learned["column"] != NAME else {}
        words, distinct = int(counts.data.sum(dtype=np.float64)), counts.shape[1]
        source = f" in column {self.learned['column']!r}" if self.learned["column"] else ""
        held = f"{len(table):,} documents{source} hold {words:,} words from a vocabulary of {distinct:,}."
        notes = [held] if training else []
        if empty := np.count_nonzero(np.diff(counts.indptr) == 0):
            notes.append(
                f"{empty:,} documents have no word of the vocabulary, and get equal shares of all topics."
            )
        levels = {name: table.levels[name] for name in names}
        return Table({COUNTS: counts, **names}, levels, notes=(*table.notes, *notes))

    def _recount(self, table: Table) -> Any:
        trained, vocabulary = self.learned["column"], self.learned["vocabulary"]
        known = trained and trained.strip().casefold() in {name.strip().casefold() for name in table.levels}
        if (column := lda_counts.text_column(table, trained if known else None)) is None:
            return lda_counts.aligned(*lda_counts.given_counts(table), vocabulary)
        if not self.learned["named"]:
            raise InputError("This model was fitted to a matrix without words, so it cannot read text.")
        lower = [word.lower() for word in vocabulary]
        return lda_counts.aligned(*lda_counts.count_words(table, column, vocabulary=set(lower)), lower)

    def usable(self, table: Table) -> np.ndarray:
        return np.ones(len(table), bool)

    def encode(self, table: Table) -> dict[str, Any]:
        return {COUNTS: table.columns[COUNTS]}
