"""From a Hessian's pattern to the order of its Cholesky factor, and to the probes that give its entries."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import splu
from torch import Tensor

from bbvi.families.sparse import Factors, Levels
from bbvi.updates.sparsity import Sparsity, ties_from

# In entries of the dense core, which matrix products get through far faster.
ENTRY_COST, LEVEL_COST = 5, 1000
SMALL = 128  # coordinates; up to it a dense factor is as quick to make, and interpolates better
SPREAD = 2.0  # of the degrees in one level, over the least
JITTER = 1e-4  # on one diagonal entry of each tie, without which the rest may be singular


class Elimination(NamedTuple):
    """Coordinates are numbered as they are drawn, which is the reverse of how they are eliminated."""

    order: Tensor  # the pattern's own number for each
    levels: Levels
    core: tuple[int, int]  # the shape of `Factors.core`
    colours: Tensor  # columns of one colour are probed together
    rows: Tensor  # H's entry at (row, column) is in that row of the probe of that column's colour
    columns: Tensor
    pivots: Tensor
    supports: Tensor

    @classmethod
    def of(cls, sparsity: Sparsity) -> Elimination:
        order, levels, core = _levels(sparsity.graph)
        graph, pivots = sparsity.graph[order][:, order], np.argsort(order)[sparsity.pivots.cpu().numpy()]
        colours, alone = _colours(graph, pivots.ravel())
        rows, columns = sparse.triu(graph).nonzero()
        read = np.where(alone[rows], (columns, rows), (rows, columns))
        drawn, coloured, rows, columns, pivots = (
            torch.tensor(a).long() for a in (order, colours, *read, pivots)
        )
        return cls(drawn, levels, core, coloured, rows, columns, pivots, sparsity.supports[:, drawn])

    @property
    def probes(self) -> int:
        return int(self.colours.max()) + 1

    def hessians(self, products: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
        """H's entries and ties, from its ``products`` (batch, colours, n) with ``steps`` (batch, n)."""
        columns = products[:, self.colours[self.pivots]] / steps[:, self.pivots, None]
        ties = ties_from(columns, self.pivots, self.supports)
        if len(self.pivots):
            sums = ties.new_zeros(*ties.shape[:2], self.probes).index_add(
                2, self.colours, ties * steps[:, None]
            )
            products = products - sums.mT @ ties
        return products[:, self.colours[self.columns], self.rows] / steps[:, self.columns], ties

    def factorise(self, entries: Tensor, ties: Tensor) -> Factors:
        """A matrix that is not positive definite gives NaN."""
        count, size = len(entries), len(self.order)
        entries = entries * (
            1 + JITTER * ((self.rows == self.columns) & torch.isin(self.rows, self.pivots[:, 0]))
        )
        if self.core[1] == size:
            matrices = entries.new_zeros(count, size, size)
            matrices[:, self.rows, self.columns] = matrices[:, self.columns, self.rows] = entries
            lower, failed = torch.linalg.cholesky_ex(matrices.flip(1, 2))
            roots = lower.diagonal(dim1=1, dim2=2).where(failed[:, None] == 0, torch.nan)
            log_sd, outer, inner = (
                -roots.log().flip(1),
                entries[:, :0],
                (lower / roots[:, None]).flip(1, 2).mT,
            )
        else:
            found = zip(*(self._sparse(each) for each in entries.cpu().numpy()), strict=True)
            log_sd, outer, inner = (entries.new_tensor(np.array(part)) for part in found)
        square, below = inner.tensor_split([self.core[1]], 1)
        core = torch.linalg.solve_triangular(square, torch.eye(self.core[1]), upper=False, unitriangular=True)
        core = torch.cat([core, -below @ core], 1)
        return Factors(torch.zeros_like(log_sd), log_sd, outer, ties, core)

    def _sparse(self, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """log s, the entries of A, and I − A in the core, from an LU factorisation without pivoting."""
        size, (height, width) = len(self.order), self.core
        rows, columns, later, earlier = (
            size - 1 - index.cpu().numpy() for index in (self.rows, self.columns, *self.levels[:2])
        )
        half = sparse.csc_array((np.where(rows == columns, entries / 2, entries), (rows, columns)))
        try:
            found = splu(half + half.T, "NATURAL", 0.0, options={"SymmetricMode": True})
            pivots, place = found.U.diagonal(), found.perm_c
            if (pivots > 0).all() and (found.perm_r == place).all():
                lower, last = sparse.csc_array(found.L), place[::-1][:height]
                lower.sort_indices()
                outer = -lower[place[earlier], place[later]] if len(later) else np.zeros(0)
                return -np.log(pivots[place][::-1]) / 2, outer, lower[:, last][last[:width]].toarray().T
        except RuntimeError:  # singular
            pass
        return np.full(size, np.nan), np.zeros(len(later)), np.eye(height, width)


def _levels(graph: sparse.csr_array) -> tuple[np.ndarray, Levels, tuple[int, int]]:
    """Eliminate sets of unconnected coordinates of low degree, for as long as that makes draws cheaper."""
    sets: list[np.ndarray] = []
    left, pairs = np.arange(graph.shape[0]), [np.zeros((2, 0), int)]
    while len(left) > (1 if sets else SMALL):
        degrees = np.diff(graph.indptr) - 1
        ranked = np.argsort(degrees, kind="stable")
        least = np.quantile(degrees, 0.1)
        chosen = _independent(graph, ranked[degrees[ranked] <= SPREAD * least + 2])
        rest = np.setdiff1d(np.arange(len(left)), chosen)
        if len(left) ** 2 - len(rest) ** 2 < ENTRY_COST * degrees[chosen].sum() + LEVEL_COST:
            break
        links = graph[chosen][:, rest]
        rows, columns = links.nonzero()
        sets.insert(0, left[chosen])
        pairs.insert(0, np.stack([left[chosen][rows], left[rest][columns]]))
        graph, left = sparse.csr_array(graph[rest][:, rest] + links.T @ links), left[rest]
    order, height = np.concatenate([left, *sets]), len(left)
    if sets and ENTRY_COST * pairs[0].shape[1] > len(sets[0]) * len(left):  # its rows are dense enough
        height, pairs = height + len(sets[0]), pairs[1:]
    rows, columns = torch.tensor(np.argsort(order)[np.concatenate(pairs, 1)])
    return order, Levels(rows, columns, torch.tensor([pair.shape[1] for pair in pairs])), (height, len(left))


def _colours(graph: sparse.csr_array, pivots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A colour for each column, and which have one to themselves: the pivots, and those with most entries.

    Those columns give their rows too. The others share a colour unless they meet in another row.
    """
    degrees = np.diff(graph.indptr)
    alone, best = np.ones(len(degrees), bool), len(degrees)
    for most in np.unique(np.ceil(np.geomspace(1, degrees.max(), 32))):
        hubs = (degrees > most) | np.isin(np.arange(len(degrees)), pivots)
        probes = hubs.sum() + 2 * (graph @ (~hubs).astype(float))[~hubs].max(initial=0)
        if probes < best:
            alone, best = hubs, probes
    colours, rest = np.cumsum(alone) - 1, np.flatnonzero(~alone)
    conflicts = sparse.csr_array(graph[rest][:, rest] @ graph[rest][:, rest])
    waiting, colour = np.argsort(-np.diff(conflicts.indptr), kind="stable"), alone.sum()
    while len(waiting):
        chosen = _independent(conflicts, waiting)
        colours[rest[chosen]], waiting, colour = colour, waiting[~np.isin(waiting, chosen)], colour + 1
    return colours, alone


def _independent(graph: sparse.csr_array, candidates: np.ndarray) -> np.ndarray:
    """Each candidate in turn, unless a neighbour has been taken."""
    free, chosen, starts = np.ones(graph.shape[0], bool), [], graph.indptr.tolist()
    for node in candidates.tolist():
        if free[node]:
            chosen.append(node)
            free[graph.indices[starts[node] : starts[node + 1]]] = False
    return np.array(chosen)
