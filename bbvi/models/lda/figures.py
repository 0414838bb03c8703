"""A topic model's pictures: the largest topics' words, and a predictive check."""

from __future__ import annotations

import numpy as np

from bbvi.conjugate.posterior import Factorised
from bbvi.data.corpus import COUNTS
from bbvi.data.dataset import Dataset
from bbvi.figures import Bars, Figure, Plot, predictive_check

MOST_TOPICS, WORDS = 24, 10
COPIES, CHECKED_DOCUMENTS, CHECKED_WORDS = 30, 200, 30_000


def figures(fitted: Factorised, vocabulary: list[str], eta: float, sample: Dataset) -> list[Figure]:
    concentration = fitted.factors()[0].concentration
    totals = concentration.sum(1)
    sizes = (totals - eta * concentration.shape[1]).clamp(min=0)
    found: list[Figure] = []
    for k in sizes.argsort(descending=True)[:MOST_TOPICS].tolist():
        top = (concentration[k] / totals[k]).topk(min(WORDS, concentration.shape[1]))
        words = [vocabulary[index] for index in top.indices.tolist()]
        share = f"{sizes[k] / sizes.sum():.1%} of words"
        found.append(Bars(f"Topic {k + 1}", words, top.values.numpy(), share, k))
    return found + _variety(fitted, sample, concentration.numpy(), totals.numpy())


def _variety(
    fitted: Factorised, sample: Dataset, concentration: np.ndarray, totals: np.ndarray
) -> list[Plot]:
    """Real documents repeat their words more than topics explain; this shows by how much."""
    rows = sample.random_rows(CHECKED_DOCUMENTS, 0)
    lengths = np.asarray(sample.batch(rows)[COUNTS].sum(1)).ravel().round().astype(int)
    kept = (lengths > 0) & (lengths <= CHECKED_WORDS)
    kept &= (lengths * kept).cumsum() <= CHECKED_WORDS
    if not kept.any():
        return []
    documents, lengths = sample.subset(rows[kept]), lengths[kept]
    shares = np.concatenate(list(fitted.memberships(documents)), 1, dtype=float)
    random, vocabulary = np.random.default_rng(0), concentration.shape[1]
    words_by_topic = random.multinomial(lengths, (shares / shares.sum(0)).T, (COPIES, len(lengths)))
    owners, seen = np.arange(COPIES * len(lengths)), []
    for k, counts in enumerate(words_by_topic.reshape(len(owners), -1).T):
        words = random.permutation(
            np.arange(vocabulary).repeat(random.multinomial(counts.sum(), concentration[k] / totals[k]))
        )
        seen.append(owners.repeat(counts) * vocabulary + words)
    pairs = np.sort(np.concatenate(seen))
    distinct = np.bincount(pairs[np.diff(pairs, prepend=-1) > 0] // vocabulary).reshape(COPIES, -1)
    observed = np.diff(documents.whole()[COUNTS].indptr)
    plot = predictive_check(
        "distinct words ÷ words", observed / lengths, distinct / lengths, unit="documents"
    )
    plot.title = "Posterior predictive check"
    plot.caption = (
        f"{len(lengths)} documents beside copies simulated from their topics. A line to the left of the band "
        "means that real documents repeat their words more than topics explain, as most do."
    )
    return [plot]
