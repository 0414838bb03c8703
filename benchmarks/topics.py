"""`LDA`'s default fit beside 20 passes of scikit-learn's and of gensim's, on the AP corpus.

All three have priors of 1 / topics. One function scores their topics, by document completion on a tenth
of the documents.
"""

import math
from pathlib import Path

import numpy as np
import torch
from scipy import sparse
from sklearn.decomposition import LatentDirichletAllocation

import bbvi
from bbvi.conjugate.admixture import Admixture, Documents
from bbvi.data.corpus import COUNTS, read_corpus
from bbvi.models import LDA
from bbvi.torch_state import scope
from benchmarks.measure import installed, timed

PASSES = 20


def run(quick: bool, data: Path) -> list[dict]:
    path = (data / "corpora/ap.ldac").resolve(strict=True)
    counts = read_corpus(path).columns[COUNTS].astype(np.float64)
    counts = counts[np.random.default_rng(0).permutation(counts.shape[0])]
    new, training = counts[: counts.shape[0] // 10], counts[counts.shape[0] // 10 :]
    tools = {"bbvi": _ours, "scikit-learn": _scikit_learn}
    if not quick and installed("gensim"):
        tools["gensim"] = _gensim
    _ours(training[:50], 2)  # the first fit imports Lightning
    rows = []
    for topics in (20,) if quick else (20, 100):
        for tool, fit in tools.items():
            found, seconds = timed(fit, training, topics)
            job = f"AP, {topics} topics"
            rows.append({"job": job, "tool": tool, "seconds": seconds, "perplexity": perplexity(found, new)})
    return rows


def perplexity(topics: np.ndarray, documents: sparse.csr_matrix) -> float:
    with scope(torch.float64):
        logs = torch.tensor(topics / topics.sum(1, keepdims=True)).double().log()
        total, words = Admixture(1 / len(topics)).held_out(logs, Documents(documents, len(topics)))
    return math.exp(-total / words)


def _ours(counts: sparse.csr_matrix, topics: int) -> np.ndarray:
    return bbvi.fit(LDA(topics), counts).mean["topics"].numpy()


def _scikit_learn(counts: sparse.csr_matrix, topics: int) -> np.ndarray:
    return LatentDirichletAllocation(topics, max_iter=PASSES, random_state=0).fit(counts).components_


def _gensim(counts: sparse.csr_matrix, topics: int) -> np.ndarray:
    from gensim.matutils import Sparse2Corpus
    from gensim.models import LdaModel

    corpus, words = list(Sparse2Corpus(counts, False)), {i: str(i) for i in range(counts.shape[1])}
    return LdaModel(corpus, topics, words, passes=PASSES, eval_every=None, random_state=0).get_topics()
