"""The intrinsic conditional autoregression on a map, scaled as BYM2 needs it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from scipy import sparse
from scipy.sparse import csgraph
from scipy.sparse.linalg import splu
from torch import Tensor
from torch.distributions import Distribution, constraints

from bbvi.distributions.modified import floats
from bbvi.errors import InputError

MEAN_SD = 0.001  # of a connected part's mean, which holds it at zero (Morris et al., 2019)
MOST_VARIANCES = 2048  # worked out for a part's scaling; a larger part uses so many, spread over it
SOLVED_CELLS = 2**22  # at a time


class Graph:
    """Which areas are neighbours. Make it once, outside the model: it factorises a sparse matrix.

    Args:
        first: For each pair of neighbours, one's number, from 0. A pair may be listed in both directions.
        second: The other's.
        size: The number of areas, with those that have no neighbour.

    Attributes:
        scaling: For each connected part, the geometric mean of its variances under an unscaled ICAR.

    >>> Graph([0, 1], [1, 2], size=4).parts
    tensor([0, 0, 0, 1])
    """

    def __init__(self, first: Any, second: Any, size: int) -> None:
        if np.shape(first) != np.shape(second) or np.ndim(first) != 1:
            raise InputError("A Graph needs two equally long lists of areas, with an entry for each pair.")
        pairs = np.sort(np.array([np.asarray(first), np.asarray(second)], float), 0)
        if not ((pairs % 1 == 0) & (pairs >= 0) & (pairs < size)).all():
            raise InputError(f"A Graph of size {size} numbers its areas from 0 to {size - 1}.")
        edges = np.unique(pairs[:, pairs[0] != pairs[1]].astype(np.int64), axis=1)
        adjacency = sparse.csr_array((np.ones(edges.shape[1]), tuple(edges)), shape=(size, size))
        parts = csgraph.connected_components(adjacency, directed=False)[1]
        self._laplacian, self._parts = csgraph.laplacian(adjacency + adjacency.T).tocsc(), parts
        counts = np.bincount(parts)
        scaling, log_determinant = np.ones(len(counts)), 0.0
        for part, areas in enumerate(self._areas()):
            if len(areas) > 1:
                factor = self._factor(areas)
                scaling[part] = _typical_variance(factor, len(areas))
                # The non-zero eigenvalues multiply to n times this minor's determinant (Kirchhoff).
                log_determinant += np.log(np.abs(factor.U.diagonal())).sum() + math.log(len(areas))
        sum_sds = np.where(counts > 1, MEAN_SD * counts, 1.0)
        log_determinant += ((counts - 1) * np.log(scaling) + np.log(counts / sum_sds**2)).sum()
        self.size, self.log_normaliser = size, float(log_determinant - size * math.log(2 * math.pi)) / 2
        self.edges, self.parts = torch.from_numpy(edges), torch.from_numpy(parts).long()
        self.scaling, self.sum_sds = torch.from_numpy(scaling), torch.from_numpy(sum_sds)

    def sample(self, count: int) -> Tensor:
        """Draws of a standard `ICAR`: L⁺Bᵀz has the covariance L⁺, for the Laplacian L = BᵀB."""
        noise = torch.randn(self.edges.shape[1], count, dtype=torch.float64, device="cpu")
        forces = noise.new_zeros(self.size, count).index_add(0, self.edges[0], noise)
        values = forces.index_add(0, self.edges[1], -noise).numpy()
        sums = (self.sum_sds[:, None] * torch.randn_like(forces[: len(self.sum_sds)])).numpy()
        for part, areas in enumerate(self._areas()):
            if len(areas) > 1:
                solved = self._factor(areas).solve(values[areas[1:]]) / self.scaling[part].sqrt().item()
                values[areas] = np.pad(solved, ((1, 0), (0, 0)))
            values[areas] += sums[part] / len(areas) - values[areas].mean(0)
        return torch.from_numpy(values.T)

    def _areas(self) -> list[np.ndarray]:
        """Those of each connected part."""
        return np.split(np.argsort(self._parts, kind="stable"), np.bincount(self._parts).cumsum()[:-1])

    def _factor(self, areas: np.ndarray) -> Any:
        """Of a part's Laplacian with its first area held at zero."""
        return splu(self._laplacian[:, areas[1:]][areas[1:]].tocsc(), permc_spec="MMD_AT_PLUS_A")


def _typical_variance(factor: Any, size: int) -> float:
    """With G the minor's inverse, padded with zeros, L⁺ is G centred by rows and by columns."""
    chosen = np.sort(np.random.default_rng(0).permutation(size)[:MOST_VARIANCES])
    means, diagonal = np.pad(factor.solve(np.ones(size - 1)), (1, 0)) / size, np.zeros(size)
    free = chosen[chosen > 0] - 1
    for block in np.array_split(free, min(len(free), math.ceil(len(free) * size / SOLVED_CELLS))):
        units, cells = np.zeros((size - 1, len(block)), order="F"), (block, np.arange(len(block)))
        units[cells] = 1
        diagonal[block + 1] = factor.solve(units)[cells]
    return math.exp(np.log((diagonal - 2 * means + means.mean())[chosen]).mean())


class ICAR(Distribution):
    """A field in which neighbours are alike: log p(x) = −½·Σ c·(xᵢ − xⱼ)²/scale² over pairs, plus a constant.

    Each connected part has its own c, which makes its typical sd ``scale`` (Riebler et al., 2016), and a
    mean that is held at zero to within a thousandth of that. An area with no neighbour is N(0, scale²).

    Args:
        graph: A `Graph` of the areas.
        scale: The typical sd. A vector of them gives several fields.

    >>> ICAR(Graph([0, 1], [1, 2], size=4)).sample().shape
    torch.Size([4])
    """

    arg_constraints = {"scale": constraints.positive}  # noqa: RUF012
    support = constraints.real_vector

    def __init__(self, graph: Graph, scale: Any = 1.0) -> None:
        if not isinstance(graph, Graph):
            raise InputError("ICAR needs a bbvi.distributions.Graph(first, second, size).")
        self.graph, self.scale = graph, floats(scale)
        super().__init__(self.scale.shape, torch.Size([graph.size]), validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> ICAR:
        return ICAR(self.graph, self.scale.expand(batch_shape))

    @property
    def mean(self) -> Tensor:
        return self.scale.new_zeros(self._extended_shape())

    def log_prob(self, value: Tensor) -> Tensor:
        graph = self.graph
        (first, second), parts = graph.edges.to(value.device), graph.parts.to(value.device)
        differences = value.index_select(-1, first) - value.index_select(-1, second)
        sums = value.new_zeros(*value.shape[:-1], len(graph.scaling)).index_add(-1, parts, value)
        squares = differences.square() @ graph.scaling.to(value)[parts[first]]
        squares = squares + (sums / graph.sum_sds.to(value)).square().sum(-1)
        return graph.log_normaliser - squares / (2 * self.scale.square()) - graph.size * self.scale.log()

    def sample(self, sample_shape: Any = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        return self.scale[..., None] * self.graph.sample(math.prod(shape[:-1])).to(self.scale).reshape(shape)
