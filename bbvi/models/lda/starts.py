"""First topics from the counts' leading singular vectors, turned until each has a few words of its own.

From a random start, two topics often settle on one theme while a third covers two. Orthogonal factors
cannot share a theme. The rotation is varimax's, but it rewards only positive loadings.
"""

from __future__ import annotations

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn.functional import normalize

MOST_WORDS = 3000  # the commonest, which place the factors
SPARE_VECTORS, POWER_STEPS, ROTATIONS = 8, 3, 20
MARGINS = (1.1, 1.4)  # over the noise's largest singular value; with none between them, all below are noise
BACKGROUND = 0.1  # the weight, beside a factor's words, of all others: EM cannot revive a word at zero


def first_topics(counts: sparse.csr_matrix, topics: int, random: torch.Generator) -> Tensor:
    """(topics, words), each summing to one. Those beyond the factors lean toward one document each."""
    counts = counts.astype(np.float32).sorted_indices()  # equal counts must round alike
    totals = np.asarray(counts.sum(0)).ravel()
    picks = torch.randperm(max(counts.shape[0], topics), generator=random)[:topics] % counts.shape[0]
    jitter = (1 + 0.1 * torch.randn(topics, len(totals), generator=random, dtype=torch.float32)).abs_()
    documents = torch.as_tensor(counts[picks.tolist()].toarray())
    found = normalize(torch.as_tensor(totals + 1) / topics * jitter + documents, 1)
    commonest = np.sort(np.argsort(-totals, kind="stable")[:MOST_WORDS])
    shares = _shares(counts[:, commonest], topics, random)
    themes = normalize(_times(counts.T, shares).T, 1)
    found[: len(themes)].mul_(BACKGROUND).add_(themes)
    return normalize(found.double(), 1)


def _shares(counts: sparse.csr_matrix, rank: int, random: torch.Generator) -> Tensor:
    """Each document's share in each of at most ``rank`` factors."""
    by_document, by_word = _evening(counts.sum(1)), _evening(counts.sum(0))
    matrix = sparse.csr_matrix(by_document @ counts @ by_word)
    size = matrix.shape[1], min(rank + SPARE_VECTORS, *matrix.shape)
    basis = torch.randn(size, generator=random, dtype=torch.float32)
    for _ in range(POWER_STEPS):
        basis = torch.linalg.qr(_times(matrix.T, _times(matrix, basis))).Q
    scores = _times(matrix, basis)
    squares, axes = torch.linalg.eigh(scores.T @ scores)
    edge = _noise_edge(by_document @ matrix @ by_word)
    likely, certain = (int((squares > (margin * edge) ** 2).sum()) for margin in MARGINS)
    kept = min(rank, certain) if 0 < certain == likely else rank  # a factor of noise would split a theme
    vectors = turned = basis @ axes[:, -kept:]
    for _ in range(ROTATIONS):
        left, _, right = torch.linalg.svd(vectors.T @ turned.clamp(min=0).square())
        turned = vectors @ (left @ right)
        turned *= turned.pow(3).sum(0).sign()
    loadings = _times(matrix, turned)
    if kept < rank:  # a theme that is some of the others less the rest has no factor, only negative loadings
        loadings = torch.cat([loadings, -loadings.clamp(max=0).sum(1, True)], 1)
    return normalize(loadings.clamp(min=0).pow(3), 1, eps=1e-30)


def _evening(totals: np.matrix) -> sparse.dia_matrix:
    """Weights that even out the counts' noise, without raising the rarest words or the shortest documents."""
    sums = np.asarray(totals).ravel()
    return sparse.diags(np.maximum(sums + sums.mean(), 1) ** -0.5)


def _noise_edge(variances: sparse.csr_matrix) -> float:
    """About the largest singular value of independent noise with these variances."""
    sums = (np.asarray(variances.sum(axis)).ravel() for axis in (0, 1))
    return sum(float(each @ each / max(each.sum(), 1e-30)) ** 0.5 for each in sums)


def _times(matrix: sparse.spmatrix, dense: Tensor) -> Tensor:
    return torch.as_tensor(matrix @ dense.cpu().numpy())
