"""From a table of documents to a sparse matrix of word counts."""

from __future__ import annotations

import unicodedata
from typing import Any

import numpy as np
from scipy import sparse

from bbvi.data.corpus import NAME, VOCABULARY
from bbvi.data.table import Table
from bbvi.errors import InputError

# A word begins with a letter. \w lacks the combining marks, such as the vowels of Hindi or Thai.
MARKS = "".join(char for char in map(chr, range(0x300, 0x1100)) if unicodedata.category(char)[0] == "M")
TOKEN = rf"\b[^\W\d_][\w{MARKS}]+"
PRUNED_FROM = 20  # documents; in fewer, a word in just one of them is not rare


def text_column(table: Table, wanted: str | None) -> str | None:
    """The column of documents: the one named, or the only one with sentences. None if these are counts."""
    if wanted is not None:
        if (found := table.find(wanted)) not in table.levels:
            raise InputError(f"The column {wanted!r} holds numbers, not text.")
        return found
    texts = list(table.levels)
    if len(table.columns) > 1:
        texts = [name for name in texts if not (name == NAME and len(texts) == 2)]
        wordy = [
            name for name in texts if np.mean([len(cell.split()) for cell in table.levels[name][:500]]) > 3
        ]
        texts = wordy or texts
    if len(texts) > 1:
        raise InputError(f"Which column holds the documents? Set data.text to one of {texts[:10]}.")
    return texts[0] if texts else None


def count_words(table: Table, column: str, **options: Any) -> tuple[sparse.csr_matrix, list[str]]:
    """Counts and their words; ``options`` are those of scikit-learn's CountVectorizer."""
    from sklearn.feature_extraction.text import CountVectorizer

    cells = [*table.levels[column], ""]  # a missing cell has the code -1
    vectorizer = CountVectorizer(token_pattern=TOKEN, dtype=np.float32, **options)
    try:
        counts = vectorizer.fit_transform(
            unicodedata.normalize("NFC", cells[i]) for i in table.columns[column]
        )
    except ValueError:
        raise InputError(
            "No word of the documents is left once stop words and rare and common words are "
            "dropped; see the model's stop_words, min_documents and max_share."
        ) from None
    return sparse.csr_matrix(counts), vectorizer.get_feature_names_out().tolist()


def given_counts(table: Table) -> tuple[sparse.csr_matrix, list[str] | None]:
    """A matrix of counts or a column for each word, checked, and the words if they have names."""
    words, first = table.constants.get(VOCABULARY), next(iter(table.columns.values()))
    if len(table.columns) == 1 and first.ndim == 2:
        counts = sparse.csr_matrix(first, dtype=np.float32, copy=True)
    elif all(column.ndim == 1 for column in table.columns.values()):
        if faulty := [name for name in table.columns if name in table.faults]:
            raise InputError(table.faults[faulty[0]])
        words = list(table.columns)
        parts = (np.stack(list(chunk.columns.values()), 1, dtype=np.float32) for chunk in table.chunks())
        counts = sparse.vstack([sparse.csr_matrix(part) for part in parts], "csr")
    else:
        raise InputError(f"Give one matrix of documents × words, not {list(table.columns)[:10]}.")
    counts.sum_duplicates()
    if (missing := np.isnan(counts.data)).any():  # a row of empty cells is an empty document
        rows = np.arange(counts.shape[0]).repeat(np.diff(counts.indptr))
        counts.data[np.bincount(rows, missing)[rows] == counts.shape[1]] = 0
    counts.eliminate_zeros()
    whole = (counts.data > 0) & (counts.data == counts.data.round()) & np.isfinite(counts.data)
    if not whole.all():
        entry = whole.argmin()
        row = np.searchsorted(counts.indptr, entry, "right")
        raise InputError(
            f"Word counts must be whole numbers from 0, but row {row} has {counts.data[entry]:g}."
        )
    return counts, None if words is None else [str(word) for word in words]


def aligned(counts: sparse.csr_matrix, words: list[str] | None, vocabulary: list[str]) -> sparse.csr_matrix:
    """New counts under the training vocabulary; words outside it are dropped."""
    if words is None or words == vocabulary:
        if counts.shape[1] != len(vocabulary):
            raise InputError(
                f"The counts have {counts.shape[1]} columns, but the model has {len(vocabulary)} words."
            )
        return counts
    ids = {word: index for index, word in enumerate(vocabulary)}
    pairs = np.array([(at, ids[word]) for at, word in enumerate(words) if word in ids]).reshape(-1, 2)
    if not len(pairs):
        raise InputError(f"None of the words {words[:5]}... is in the model's vocabulary {vocabulary[:5]}...")
    moves = sparse.csr_matrix(
        (np.ones(len(pairs), np.float32), tuple(pairs.T)), (len(words), len(vocabulary))
    )
    return (counts @ moves).sorted_indices()
