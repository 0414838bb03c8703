"""Finding which entries of a Hessian are not zero, from few of its products with vectors."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

FEWEST_BUCKETS, BRANCHING, CHECKS = 32, 4, 3
LONG_COLUMN = 100  # entries; a dense term with fewer is left in the pattern
TIE_TRIALS = 8  # random columns of a long latent that are looked at for a dense term
PROBE_ELEMENTS = 2**22  # in the vectors of one product


class Unaffordable(Exception):
    """The Hessian has too many entries for the products allowed."""


class Sparsity(NamedTuple):
    """H is ``graph``'s pattern plus a term wwᵀ for each tie."""

    graph: sparse.csr_array  # symmetric, with its diagonal
    pivots: Tensor  # (ties, 3): coordinates that only the tie connects
    supports: Tensor  # (ties, n): where each w may be other than zero


def ties_from(columns: Tensor, pivots: Tensor, supports: Tensor) -> Tensor:
    """Each w, from H's ``columns`` (..., ties, 3, n) at its pivots.

    All three are multiples of w, but at a pivot's few neighbours, so their median is w.
    """
    cross = columns.take_along_dim(pivots.roll(1, 1).expand(columns.shape[:-1])[..., None], -1)[..., 0]
    own = (cross * cross.roll(-1, -1) / cross.roll(1, -1)).sqrt()  # |w| at each pivot
    signs = torch.stack([torch.ones_like(own[..., 0]), cross[..., 1].sign(), cross[..., 0].sign()], -1)
    return (columns / (signs * own)[..., None]).median(-2).values.nan_to_num(0.0, 0.0, 0.0) * supports


class Survey:
    """``product`` gives H times each row, in units that make H's diagonal near one. It is called for at most
    ``allowed`` rows in all."""

    def __init__(self, product: Callable[[Tensor], Tensor], size: int, allowed: int, seed: int) -> None:
        self.product, self.size, self.allowed = product, size, allowed
        self.random, self.ties = np.random.default_rng(seed), torch.zeros(0, size)
        self.zero = torch.finfo(self.ties.dtype).eps ** 0.5

    def sparsity(self, latents: list[np.ndarray], suspects: np.ndarray) -> Sparsity:
        """``latents`` has each one's coordinates. ``suspects`` are few, and likely to touch most others."""
        found = [tie for members in latents if len(members) > LONG_COLUMN for tie in self._ties(members)]
        pivots = torch.tensor(np.array([pivots for pivots, _ in found]), dtype=torch.long).view(-1, 3)
        supports = torch.tensor(np.array([support for _, support in found])).view(-1, self.size)
        rest = np.setdiff1d(np.arange(self.size), suspects)
        pairs = [self._one_by_one(suspects), *self._pairs(rest, FEWEST_BUCKETS)]
        rows, columns = np.concatenate(pairs, 1)
        graph = sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape=(self.size, self.size))
        return Sparsity(graph + graph.T + sparse.eye_array(self.size, dtype=bool), pivots, supports.bool())

    def _ties(self, members: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """The dense terms of rank one within a latent. Later products leave them out."""
        found = []
        for first in self.random.choice(members, TIE_TRIALS):
            support = np.isin(np.arange(self.size), np.intersect1d(self._one_by_one(first[None])[1], members))
            if support.sum() < LONG_COLUMN:
                continue
            pivots = self.random.choice(np.flatnonzero(support), 3, replace=False)
            columns = self._residual(pivots, np.arange(3), torch.ones(3))
            tie = ties_from(columns[None], torch.tensor(pivots)[None], torch.tensor(support)[None])
            left = (columns - tie[:, pivots].T * tie)[:, torch.tensor(support)].abs() > self.zero
            if left.sum(1).max() < support.sum() / 4:
                found.append((pivots, support))
                self.ties = torch.cat([self.ties, tie])
        return found

    def _pairs(self, members: np.ndarray, buckets: int) -> list[np.ndarray]:
        """The entries among ``members``, as rows over columns.

        Each row keeps a list of the runs of columns that may hold its entries. The runs are split again and
        again, and thrown into random buckets; a bucket that leaves a row unmoved clears all the runs in it.
        Rows that too many buckets move are known by symmetry, except among themselves.
        """
        depth = math.ceil(math.log(max(1, len(members) / buckets), BRANCHING))
        if len(members) <= 2 * buckets * (depth + CHECKS):
            return [self._one_by_one(members)]
        width, places = BRANCHING**depth, np.arange(len(members))
        moved = self._moved(members, places // width)[:, members]
        crowded = moved.sum(0) > buckets / BRANCHING
        runs, rows = np.nonzero(moved & ~crowded)
        for level in range(depth + CHECKS if len(rows) else 0):
            if level < depth:
                width //= BRANCHING
                runs, rows = (
                    (BRANCHING * runs[:, None] + np.arange(BRANCHING)).ravel(),
                    rows.repeat(BRANCHING),
                )
                runs, rows = runs[runs * width < len(members)], rows[runs * width < len(members)]
            bucket = self.random.permutation(len(members)) % buckets
            moved = self._moved(members, bucket[places // width])[:, members]
            crowded |= moved.sum(0) > buckets / BRANCHING
            kept = moved[bucket[runs], rows] & ~crowded[rows]
            runs, rows = runs[kept], rows[kept]
        # A false entry is most unlikely to be found from both of its ends.
        mutual = np.isin(rows * len(members) + runs, runs * len(members) + rows) | crowded[runs]
        return [
            members[np.stack([rows, runs])[:, mutual]],
            *self._pairs(members[crowded], BRANCHING * buckets),
        ]

    def _one_by_one(self, columns: np.ndarray) -> np.ndarray:
        probes, rows = np.nonzero(self._moved(columns, np.arange(len(columns))))
        return np.stack([columns[probes], rows])

    def _moved(self, columns: np.ndarray, buckets: np.ndarray) -> np.ndarray:
        """For each bucket, the rows that have an entry in one of its columns."""
        count, stride = buckets.max(initial=-1) + 1, max(1, PROBE_ELEMENTS // self.size)
        if count > self.allowed:
            raise Unaffordable
        moved = np.empty((count, self.size), bool)
        for start in range(0, count, stride):
            chosen = (start <= buckets) & (buckets < start + stride)
            sizes = torch.tensor(self.random.uniform(0.5, 1.5, chosen.sum())).to(self.ties)
            found = self._residual(
                columns[chosen], buckets[chosen] - start, sizes, min(stride, count - start)
            )
            moved[start : start + stride] = ~(found.abs() <= self.zero).cpu().numpy()
        return moved

    def _residual(self, columns: np.ndarray, buckets: np.ndarray, sizes: Tensor, count: int = 3) -> Tensor:
        self.allowed -= count
        vectors = torch.zeros(count, self.size)
        vectors[buckets, columns] = sizes
        return self.product(vectors) - (vectors @ self.ties.T) @ self.ties
