"""Simulated data of any size."""

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import expit

COLUMNS, CLUSTERS = 10, 5


def clustered(rows: int, seed: int = 0) -> np.ndarray:
    """The same five clusters under every seed."""
    centres, random = np.random.default_rng(0).normal(0, 4, (CLUSTERS, COLUMNS)), _random(seed)
    return centres[random.integers(CLUSTERS, size=rows)] + random.standard_normal((rows, COLUMNS))


def logistic(rows: int, seed: int = 0) -> np.ndarray:
    """Nine features, then the outcome."""
    random = _random(seed)
    table = random.standard_normal((rows, COLUMNS))
    table[:, -1] = random.random(rows) < expit(table[:, :-1] @ np.linspace(-1, 1, COLUMNS - 1) - 0.5)
    return table


def grouped(groups: int, rows_each: int = 10) -> pd.DataFrame:
    random, group = _random(0), np.arange(groups * rows_each) % groups
    x, noise = random.standard_normal((2, len(group)))
    return pd.DataFrame({"y": x + random.standard_normal(groups)[group] + noise, "x": x, "group": group})


def documents(count: int, topics: int, words: int = 2000, length: int = 80) -> sparse.csr_matrix:
    random = _random(0)
    distributions = random.dirichlet(np.full(words, 0.05), topics)
    lengths = random.multinomial(length, random.dirichlet(np.full(topics, 0.1), count)).T
    rows = np.concatenate([np.repeat(np.arange(count), each) for each in lengths])
    pairs = zip(lengths, distributions, strict=True)
    columns = np.concatenate([random.choice(words, each.sum(), p=shares) for each, shares in pairs])
    return sparse.csr_matrix((np.ones(len(rows)), (rows, columns)), (count, words))


def _random(seed: int) -> np.random.Generator:
    return np.random.default_rng([1, seed])
