"""Planted clusters and topics in awkward data, beside the best of ten starts of scikit-learn.

A mixture scores its adjusted Rand index on the ordinary rows, and a topic model the share of the planted
topics that it finds, to within a total variation of 0.3. Each seed draws another shape.
The quick form has one seed and one corpus, on which scikit-learn gets one start.
"""

import warnings
from functools import partial

import numpy as np
from sklearn import mixture
from sklearn.decomposition import LatentDirichletAllocation
from sklearn.metrics import adjusted_rand_score

import bbvi
from bbvi.models import LDA, GaussianMixture
from benchmarks.measure import timed

TABLES = (
    "plain",
    "redundant",
    "converted",
    "sentinel",
    "sentinels",
    "tight",
    "nested",
    "rounded",
    "binary",
    "zeros",
)
CORPORA = ("plain", "unequal", "mixed", "short", "book")
COVARIANCES = {"full": "full", "diagonal": "diag"}


def run(quick: bool) -> list[dict]:
    rows, seeds = [], range(100, 101 if quick else 110)
    for kind in TABLES:
        for covariance in COVARIANCES:
            for tool, fit in (("bbvi", our_clusters), ("scikit-learn", their_clusters)):
                tables = (table(kind, seed) for seed in seeds)
                trials = [(timed(fit, x, count, covariance), labels) for x, labels, count in tables]
                scores = [(agreement(labels, found), seconds) for (found, seconds), labels in trials]
                rows.append(_row(f"{kind} table, {covariance}", tool, scores))
    for kind in CORPORA[-1:] if quick else CORPORA:
        for tool, fit in (
            ("bbvi", our_topics),
            ("scikit-learn", partial(their_topics, starts=1 if quick else 10)),
        ):
            corpora = (corpus(kind, seed) for seed in seeds[:3])
            trials = [(timed(fit, counts, len(topics)), topics) for counts, topics in corpora]
            scores = [(recovered(topics, found), seconds) for (found, seconds), topics in trials]
            rows.append(_row(f"{kind} corpus", tool, scores))
    return rows


def table(kind: str, seed: int, rows: int = 0) -> tuple[np.ndarray, np.ndarray, int]:
    """The cells, each row's cluster (−1 for a row with a sentinel), and the components that they need."""
    random = np.random.default_rng([seed, TABLES.index(kind)])
    count, dim = int(random.integers(2, 7)), int(random.integers(2, 8))
    labels = random.choice(
        count, rows or count * random.choice([60, 150, 700]), p=random.dirichlet([8] * count)
    )
    centres = random.normal(size=(count, dim))
    centres *= random.uniform(5, 8) / np.sort(np.linalg.norm(centres[:, None] - centres, axis=2))[:, 1].min()
    if kind == "tight":
        centres *= 10 ** random.uniform(1, 4)
    if kind == "nested":  # two near each other, beside the gaps to the rest
        centres[2:] *= 10 ** random.uniform(2, 4)
    x = (
        centres[labels]
        + random.normal(size=(len(labels), dim)) * random.uniform(0.7, 1.2, (count, dim))[labels]
    )
    if kind == "redundant":
        x = np.c_[x, x @ random.normal(size=(dim, random.integers(1, 3)))]
    if kind == "converted":  # a column again in other units, to a few decimals
        x = np.c_[x, (x[:, 0] * 2.54).round(random.integers(1, 4))]
    if kind in ("sentinel", "sentinels"):  # one whole row; or one column in a few rows
        hit = random.choice(len(x), 1 if kind == "sentinel" else len(x) // 30, replace=False)
        x[hit, : dim if kind == "sentinel" else 1] = random.choice([-999, 99999, 9999999, 1e20])
        labels[hit], count = -1, count + 1
    if kind == "rounded":
        x = (x / (step := random.uniform(1, 2.5))).round() * step
    if kind == "binary":  # answers that have nothing to do with the clusters
        x = np.c_[x, random.integers(2, size=len(x)), random.binomial(4, 0.5, len(x))]
    if kind == "zeros":  # a column that is exactly zero but in one cluster
        x = np.c_[x, (labels == 0) * random.normal(10, 2, len(x))]
    return x, labels, count


def corpus(kind: str, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Word counts, and the topics behind them."""
    random = np.random.default_rng([seed, CORPORA.index(kind)])
    count, words = int(random.choice([5, 10, 20, 30])), int(random.choice([300, 600, 1500]))
    topics = random.dirichlet(np.full(words, random.choice([0.02, 0.05])), count)
    prior = (
        np.geomspace(0.03, 0.3, count)
        if kind == "unequal"
        else np.full(count, 0.5 if kind == "mixed" else 0.1)
    )
    shares = random.dirichlet(prior, random.choice([600, 1500]) * (3 if kind == "short" else 1))
    lengths = random.poisson(15 if kind == "short" else random.choice([60, 150]), len(shares))
    if kind == "book":
        lengths[: random.integers(1, 4)] = random.choice([30_000, 300_000, 1_000_000])
    return random.multinomial(lengths, shares @ topics), topics


def agreement(labels: np.ndarray, found: np.ndarray) -> float:
    return adjusted_rand_score(labels[labels >= 0], found[labels >= 0])


def recovered(topics: np.ndarray, found: np.ndarray) -> float:
    return float(np.mean([np.abs(topic - found).sum(1).min() / 2 < 0.3 for topic in topics]))


def our_clusters(x: np.ndarray, count: int, covariance: str, **settings) -> np.ndarray:
    return bbvi.fit(GaussianMixture(count, covariance), x, **settings).predict(x)["cluster"].to_numpy(int)


def their_clusters(x: np.ndarray, count: int, covariance: str) -> np.ndarray:
    """All in one cluster, where it refuses the data."""
    peer = mixture.GaussianMixture(count, covariance_type=COVARIANCES[covariance], n_init=10, random_state=0)
    with warnings.catch_warnings(action="ignore"):
        try:
            return peer.fit_predict(x)
        except ValueError:
            return np.zeros(len(x), int)


def our_topics(counts: np.ndarray, count: int, **settings) -> np.ndarray:
    return bbvi.fit(LDA(count), counts, **settings).mean["topics"].numpy()


def their_topics(counts: np.ndarray, count: int, starts: int = 10) -> np.ndarray:
    fits = [LatentDirichletAllocation(count, max_iter=20, random_state=s).fit(counts) for s in range(starts)]
    best = min(fits, key=lambda fit: fit.bound_).components_  # bound_ is a perplexity
    return best / best.sum(1, keepdims=True)


def _row(job: str, tool: str, trials: list[tuple[float, float]]) -> dict:
    scores, seconds = np.transpose(trials)
    return {
        "job": job,
        "tool": tool,
        "seconds": seconds.mean(),
        "score": scores.mean(),
        "worst": scores.min(),
    }
