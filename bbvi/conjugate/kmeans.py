"""Several runs of k-means at once, as starts for a mixture. Importing scikit-learn's takes longer."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

RUNS, TRIALS, LLOYD_STEPS = 4, 3, 3
MOST_SPARES = 30
DISTINCT = 1.003  # the ratio of two runs' sums of squares


def partitions(points: Tensor, count: int, random: torch.Generator) -> Iterator[Tensor]:
    """One-hot labels, (count, rows), tightest first.

    Greedy k-means++ misses small clusters and, with many columns, large ones too. So each run begins with
    spare centres and merges the cheapest by Ward's rule. One more run keeps the plain seeds, for variety.
    """
    space = _Space(points)
    seeds = space.seeds(count + min(count + 1, MOST_SPARES), random)
    centres, members, _ = space.settle(seeds)
    merged = _merged(centres, members.sum(-1), count)
    _, members, inertias = space.settle(torch.cat([merged, seeds[:1, :count]]))
    last = -1.0
    for inertia, run in sorted((inertia, run) for run, inertia in enumerate(inertias.tolist())):
        if inertia > last * DISTINCT:
            last = inertia
            yield (members[run] / members[run].sum(0)).to(points.dtype)


class _Space:
    def __init__(self, points: Tensor) -> None:
        x = self.x = points
        self.lifted = torch.cat([-2 * x.T, x.new_ones(1, len(x)), x.square().sum(1)[None]])

    def distances(self, centres: Tensor) -> Tensor:
        """Squared, from (..., columns) to (..., rows)."""
        squares = centres.square().sum(-1, True)
        return (torch.cat([centres, squares, torch.ones_like(squares)], -1) @ self.lifted).clamp_(min=1e-30)

    def seeds(self, count: int, random: torch.Generator) -> Tensor:
        runs, chosen = torch.arange(RUNS), [torch.randint(len(self.x), (RUNS,), generator=random)]
        nearest = self.distances(self.x[chosen[0]])
        for _ in range(count - 1):
            trials = torch.multinomial(nearest, TRIALS, replacement=True, generator=random)
            closer = torch.minimum(self.distances(self.x[trials]), nearest[:, None])
            best = closer.sum(-1).argmin(-1)
            nearest = closer[runs, best]
            chosen.append(trials[runs, best])
        return self.x[torch.stack(chosen, 1)]

    def settle(self, centres: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Lloyd's steps: the centres, their members and each run's sum of squares."""
        for _ in range(LLOYD_STEPS):
            squares = self.distances(centres)
            nearest = squares.amin(1, True)
            members = squares.le_(nearest)
            centres = members @ self.x / members.sum(-1, True).clamp(min=1)
        return centres, members, nearest.sum((1, 2))


def _merged(centres: Tensor, sizes: Tensor, count: int) -> Tensor:
    centres, sizes, runs = centres.clone(), sizes + 1e-3, torch.arange(len(centres))
    for left in range(centres.shape[1], count, -1):
        here, inverse = centres[:, :left], 1 / sizes[:, :left]
        costs = torch.cdist(here, here).square() / (inverse[:, None] + inverse[..., None])
        cheapest = (costs + torch.full((left, left), math.inf).tril()).flatten(1).argmin(1)
        kept, gone = (runs, cheapest // left), (runs, cheapest % left)
        sizes[kept] += sizes[gone]
        centres[kept] = centres[kept].lerp(centres[gone], (sizes[gone] / sizes[kept])[:, None])
        centres[gone], sizes[gone] = centres[:, left - 1].clone(), sizes[:, left - 1].clone()
    return centres[:, :count]
