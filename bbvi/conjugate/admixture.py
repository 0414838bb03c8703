"""Local latents of a topic model: Dirichlet shares for each document, and a label for each of its words."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn.functional import embedding, embedding_bag

from bbvi.conjugate.factors import Dirichlet

BUCKET_CELLS = 2**18  # documents × longest length × topics
FLOOR = -35.0  # of a log weight below the largest; the product of two such weights is still a float32
FITTING_ROUNDS, FINAL_ROUNDS, MOST_ROUNDS = 8, 60, 300


class Documents:
    """Word counts, sorted by length and padded within buckets, so that updates are batched products."""

    def __init__(self, counts: sparse.csr_matrix, topics: int, dtype: torch.dtype = torch.float32) -> None:
        self.counts, self.topics, self.dtype = counts, topics, dtype
        lengths = np.diff(counts.indptr)
        order = np.argsort(-lengths, kind="stable")
        cells = BUCKET_CELLS * (1 if torch.get_default_device().type == "cpu" else 128)
        self.buckets: list[tuple[Tensor, Tensor]] = []  # word ids and their counts, (documents, length)
        places, start, filled = np.zeros(counts.nnz, np.int64), 0, 0
        owners = np.zeros(counts.nnz, np.int64)
        while start < len(order):
            longest = max(1, lengths[order[start]])
            members = order[start : start + max(1, cells // (longest * topics))]
            members = members[: max(1, np.count_nonzero(2 * lengths[members] + 8 >= longest))]
            row, column = np.nonzero(np.arange(longest) < lengths[members, None])
            entries = counts.indptr[members][row] + column
            words, times = np.zeros((len(members), longest), np.int64), np.zeros((len(members), longest))
            words[row, column], times[row, column] = counts.indices[entries], counts.data[entries]
            places[entries], owners[entries] = filled + row * longest + column, start + row
            self.buckets.append((torch.as_tensor(words), torch.as_tensor(times, dtype=dtype)))
            start, filled = start + len(members), filled + words.size
        by_word = sparse.csr_matrix(
            (np.arange(counts.nnz), counts.indices, counts.indptr), counts.shape
        ).tocsc()
        self.places, self.owners = (torch.as_tensor(index[by_word.data]) for index in (places, owners))
        self.offsets = torch.as_tensor(by_word.indptr[:-1], dtype=torch.int64)
        self.word_totals = torch.as_tensor(np.bincount(counts.indices, counts.data, counts.shape[1]))
        self.unsorted = torch.as_tensor(np.argsort(order))


@dataclass(frozen=True)
class Admixture:
    """shares ~ Dirichlet(concentration); each word picks its row of the coefficients by those shares.

    Each sweep fits the shares afresh in a few rounds, which finds better optima than carrying them over.
    """

    concentration: float
    long: float = math.inf  # a document of more words takes more rounds, or its misfit would swamp the topics

    def solve(self, coefficients: Tensor, features: Documents) -> tuple[Tensor, Tensor]:
        return self.fit(coefficients, features, FITTING_ROUNDS)[:2]

    def memberships(self, coefficients: Tensor, features: Documents) -> Tensor:
        shares = self.fit(coefficients, features, FINAL_ROUNDS)[2][features.unsorted]
        return (shares / shares.sum(1, True)).T

    def held_out(self, coefficients: Tensor, features: Documents) -> tuple[Tensor, Tensor]:
        """Document completion: fit the shares to a random half of the words, and score the other half."""
        seen = features.counts.copy()
        seen.data = np.random.default_rng(0).binomial(seen.data.astype(np.int64), 0.5).astype(seen.dtype)
        shares = self.memberships(coefficients, Documents(seen, features.topics, features.dtype)).T
        shares = torch.empty_like(shares).index_copy_(0, features.unsorted, shares)
        hidden = Documents(_like(seen, features.counts.data - seen.data), features.topics, torch.float64)
        topics, total = coefficients.exp().T.contiguous(), coefficients.new_zeros(())
        for (words, times), share in zip(hidden.buckets, _by_bucket(shares, hidden), strict=True):
            total += (times * (share[:, None] @ embedding(words, topics).mT)[:, 0].log()).sum()
        return total, hidden.word_totals.sum()

    def fit(
        self, coefficients: Tensor, documents: Documents, rounds: int, start: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The bound, its gradient, and q(shares)'s parameters in sorted order, after so many rounds."""
        tops = coefficients.amax(0)
        topics = (coefficients - tops).to(documents.dtype).clamp_(min=FLOOR).exp_().T.contiguous()
        starts = _by_bucket(
            topics.new_ones(len(documents.unsorted), len(coefficients)) if start is None else start, documents
        )
        bound, found, weights, ratios = tops @ documents.word_totals.to(tops), [], [], []
        for (words, times), shares in zip(documents.buckets, starts, strict=True):
            rows, times, shares = embedding(words, topics), times[:, None], shares[:, None].to(topics)
            columns = rows.mT.contiguous()
            lengths = times.sum(2, dtype=bound.dtype)
            last = round(min(rounds * max(1.0, float(lengths.max()) / self.long) ** 0.5, MOST_ROUNDS))
            for turn in range(last + 1):
                logs = shares.digamma()
                weight = logs.sub_(logs.amax(2, True)).clamp_(min=FLOOR).exp_()
                mixed = weight.bmm(columns)
                if turn < last:
                    shares = (times / mixed).bmm(rows).mul_(weight).add_(self.concentration)
            ratios.append((times / mixed).flatten())
            logs = shares.amax(2).to(bound).digamma() - shares.sum(2, dtype=bound.dtype).digamma()
            bound += mixed.log_().mul_(times).sum(dtype=bound.dtype) + (lengths * logs).sum()
            found.append(shares[:, 0])
            weights.append(weight[:, 0])
        q, prior = (
            Dirichlet(torch.cat(found)),
            Dirichlet(torch.full((len(coefficients),), self.concentration)),
        )
        bound += ((self.concentration - q.concentration) * q.expected().log).sum()
        bound += q.log_normalizer() - len(q.concentration) * prior.log_normalizer()
        by_word = torch.cat(ratios)[documents.places]
        totals = embedding_bag(
            documents.owners, torch.cat(weights), documents.offsets, mode="sum", per_sample_weights=by_word
        )
        return bound, totals.mul_(topics).T.to(bound), q.concentration


def shortened(counts: sparse.csr_matrix, longest: float) -> sparse.csr_matrix:
    """The counts, scaled down in documents of more than ``longest`` words."""
    shares = 1 / np.maximum(np.asarray(counts.sum(1)).ravel() / longest, 1)
    return _like(counts, counts.data * shares.repeat(np.diff(counts.indptr)))


def _by_bucket(rows: Tensor, documents: Documents) -> tuple[Tensor, ...]:
    return rows.split([len(words) for words, _ in documents.buckets])


def _like(matrix: sparse.csr_matrix, data: np.ndarray) -> sparse.csr_matrix:
    return sparse.csr_matrix((data, matrix.indices, matrix.indptr), matrix.shape)
