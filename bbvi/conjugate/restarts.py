"""Good optima of a mixture on a few thousand rows: many partitions, raced by their ELBO."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from bbvi.conjugate.ascent import Ascent
from bbvi.conjugate.engine import Engine, Rows, Sweep
from bbvi.conjugate.statement import Labels

RESTARTS, TRIALS, LLOYD_STEPS = 6, 4, 4
ROUNDS = ((4, 3), (20, 2))  # sweeps, and how many candidates go on after them
DISTINCT = 0.5  # nats between two optima that count as different
SLACK = 0.05


def optima(engine: Engine, features: Any, points: Tensor, count: int, random: torch.Generator) -> list[Sweep]:
    """Distinct optima with ``count`` components, best first. ``points`` place the rows for k-means."""
    rows = Rows([features])
    leaders = race(engine, rows, (engine.assigned(p, features) for p in partitions(points, count, random)))
    for _ in range(count if count > 1 else 0):
        moves = _rearranged(Labels().memberships(engine.coefficients(leaders[0].target), features), points)
        rivals = race(engine, rows, (engine.assigned(move, features) for move in moves), leaders[0].bound)
        if not rivals or rivals[0].bound < leaders[0].bound + DISTINCT:
            break
        leaders = [rivals[0], leaders[0]]
    return leaders


def race(
    engine: Engine, rows: Rows, starts: Iterable[Tensor], to_beat: float = -torch.inf, slack: float = 0
) -> list[Sweep]:
    """Refine the starts, dropping the worst and the repeated ones after each round."""
    running, leaders = [Ascent(start, max(slack, SLACK), SLACK) for start in starts], []
    for sweeps, survivors in ROUNDS:
        ranked = sorted(((a.run(engine, rows, sweeps), a) for a in running), key=lambda pair: -pair[0].bound)
        running, leaders = [], []
        for sweep, ascent in ranked:
            hope = sweep.bound + (0 if ascent.finished else 30 * sweep.gain)
            if hope < (leaders[0].bound - SLACK * 1000 if leaders else to_beat):
                continue
            if len(leaders) < survivors and (not leaders or sweep.bound < leaders[-1].bound - DISTINCT):
                running.append(ascent)
                leaders.append(sweep)
    return leaders


def partitions(points: Tensor, count: int, random: torch.Generator) -> Iterator[Tensor]:
    """One-hot labels, (count, rows), from distinct runs of greedy k-means++ that all advance at once."""
    x = (points - points.mean(0)).float()
    lifted = torch.cat([-2 * x, x.new_ones(len(x), 1), x.square().sum(1, True)], 1).T.contiguous()

    def distances(centres: Tensor) -> Tensor:
        squares = centres.square().sum(-1, True)
        return (torch.cat([centres, squares, torch.ones_like(squares)], -1) @ lifted).clamp_(min=1e-12)

    runs = torch.arange(RESTARTS if count > 1 else 1)
    seeds = [torch.randint(len(x), runs.shape, generator=random)]
    nearest = distances(x[seeds[0]])
    for _ in range(count - 1):
        trials = torch.multinomial(nearest, TRIALS, replacement=True, generator=random)
        closer = torch.minimum(distances(x[trials]), nearest[:, None])
        best = closer.sum(-1).argmin(-1)
        nearest = closer[runs, best]
        seeds.append(trials[runs, best])
    centres = x[torch.stack(seeds, 1)]
    for _ in range(LLOYD_STEPS):
        squares = distances(centres)
        nearest = squares.amin(1, True)
        members = squares.le_(nearest)
        centres = members @ x / members.sum(-1, True).clamp(min=1)
    last = 0.0
    for inertia, run in sorted(zip(nearest.sum((1, 2)).tolist(), runs.tolist(), strict=True)):
        if inertia > last * 1.002:
            last = inertia
            yield (members[run] / members[run].sum(0)).to(points.dtype)


def _rearranged(labels: Tensor, points: Tensor) -> Iterator[Tensor]:
    """Merge the two components that overlap most, and give the free one half of the least Normal other."""
    sizes = labels.sum(1)
    overlap = (labels @ labels.T / sizes.minimum(sizes[:, None]) + (sizes < 1)).fill_diagonal_(-1)
    kept, freed = divmod(int(overlap.argmax()), len(labels))
    if overlap[kept, freed] < 0.01:
        return
    merged = labels.clone()
    merged[kept] += labels[freed]
    merged[freed] = 0
    yield merged
    weights = merged / merged.sum(1, True).clamp(min=1e-9)
    along = _principal_scores(weights, points)
    second, third, fourth = ((weights * along**power).sum(1) for power in (2, 3, 4))
    bimodality = ((third**2 / second**3 + 1) / (fourth / second**2)).nan_to_num(0)  # 1/3 if Normal
    for split in ((bimodality - 1 / 3) * merged.sum(1).sqrt()).topk(2).indices.tolist():
        if split != freed:
            move = merged.clone()
            move[freed] = merged[split] * (along[split] > 0)
            move[split] -= move[freed]
            yield move


def _principal_scores(weights: Tensor, points: Tensor) -> Tensor:
    """Each row's place along each component's longest axis, by power iteration."""
    means, axes = weights @ points, 1 + torch.arange(points.shape[1]).to(points).sin()
    for _ in range(6):
        along = axes @ points.T - (axes * means).sum(1, True)
        axes = torch.nn.functional.normalize((weights * along) @ points, dim=1)
    return along
