"""Good optima of a mixture on a few thousand rows: partitions, merges and splits, raced by their ELBO."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from bbvi.conjugate import search
from bbvi.conjugate.ascent import Ascent
from bbvi.conjugate.engine import Engine, Rows, Sweep
from bbvi.conjugate.features import ROUNDOFF, Features
from bbvi.conjugate.kmeans import partitions
from bbvi.conjugate.statement import Labels

ROUNDS = ((2, 4), (4, 3), (20, 2))  # sweeps, and how many candidates go on after them
SLACK = 0.05  # nats; the winner is refined afterwards
DISTINCT = 0.5  # nats between two optima that count as different
RIVAL = 20.0  # nats behind the leader, from where more rows could still reverse the order
HOPE = 30  # a candidate may yet gain so many times its next update's gain
SPLIT_EVIDENCE = 2.75  # standard errors from a Normal's shape
APART_EVIDENCE = 4.0  # likewise, along an axis that was fitted to the same rows
APART_ROWS = 3  # for each column; among fewer, some axis shows two humps by chance
ROUNDING_GAP = 0.18  # nats a row that the bound takes from a cluster on one rounded value: log(2πe / 12) / 2
EMPTY = 0.5  # rows
LOOSENESS = 0.25  # nats a parameter, as when q has about three quarters of the posterior's width
MERGES, SPLITS, MOST_MOVES = 2, 2, 40


def optima(
    engine: Engine, features: Features, random: torch.Generator, views: Sequence[Tensor] = ()
) -> list[Sweep]:
    """Distinct optima, best first. ``views`` are the rows in various units; later ones give a start each."""
    first, *others = (partitions(view, engine.shape[0], random) for view in views or [features.points])
    labellings = [*first, *map(next, others)]
    leaders = improved(engine, features, race(engine, features, _starts(engine, features, labellings)))
    return _filled(engine, features, leaders[0], labellings) or leaders


def improved(engine: Engine, features: Features, leaders: list[Sweep], merges: int = MERGES) -> list[Sweep]:
    """The leaders, after merging and splitting the best one's components for as long as that helps."""
    for _ in range(min(2 * (engine.shape[0] - 1), MOST_MOVES)):
        best = leaders[0]
        coefficients = engine.coefficients(best.target)
        labels = Labels().memberships(coefficients, features)
        fits = features.totals(labels) @ coefficients.T
        pairs = 0 if not merges or _apart(engine, labels, features.points) else merges
        moves = itertools.chain(_merges(labels, pairs), _splits(labels, fits, features.points))
        to_beat = best.bound + _allowance(engine, best, labels.sum(1)) + DISTINCT
        hopeless = to_beat - _allowance(engine, best, labels.new_full(labels.shape[:1], math.inf))
        rivals = race(engine, features, _starts(engine, features, moves), hopeless)
        if not rivals or _merit(engine, features, rivals[0]) < to_beat:
            break
        leaders = [rivals[0], best]
    return [sweep for sweep in leaders if sweep.bound > leaders[0].bound - RIVAL]


def _filled(engine: Engine, features: Features, best: Sweep, labellings: list[Tensor]) -> list[Sweep]:
    """If ``best`` leaves components empty, the first optimum that fits about as well with all of them apart.

    The ELBO merges groups that plainly differ, if their rows are too few to pay for more parameters.
    """
    empty = (current := _labels(engine, features, best)).sum(1) < EMPTY
    if not empty.any():
        return []
    if empty.sum() == 1:
        labellings = [*labellings, _split_by_column(current.round(), features.points)]
    hopeful = (labels for labels in labellings if _apart(engine, labels, features.points))
    for start in _starts(engine, features, hopeful):
        (rival,) = race(engine, features, [start])
        fits = rival.rows_term > best.rows_term - ROUNDING_GAP * len(features.points)
        if fits and _apart(engine, _labels(engine, features, rival), features.points):
            return [rival]
    return []


def _apart(engine: Engine, labels: Tensor, points: Tensor) -> bool:
    """Whether each component and its nearest show two humps, along the axis that tells them apart.

    Never if the number of components is only an upper limit, or one has too few rows to tell.
    """
    sizes = labels.sum(1, True)
    if not engine.statement.exchangeable or sizes.min() < APART_ROWS * points.shape[1]:
        return False
    means = labels @ points / sizes
    variances = (labels @ points.square() / sizes - means.square()).clamp(min=ROUNDOFF)
    nearest = torch.cdist(means, means).fill_diagonal_(math.inf).argmin(1)
    axes = (means - means[nearest]) / (variances + variances[nearest])
    pairs, along = labels + labels[nearest], axes @ points.T
    along -= (pairs * along).sum(1, True) / (sizes + sizes[nearest])
    return bool(_bimodality(pairs, along).min() > APART_EVIDENCE)


def _labels(engine: Engine, features: Features, sweep: Sweep) -> Tensor:
    return Labels().memberships(engine.coefficients(sweep.target), features)


def _merit(engine: Engine, features: Features, sweep: Sweep) -> float:
    return sweep.bound + _allowance(engine, sweep, _labels(engine, features, sweep).sum(1))


def _allowance(engine: Engine, sweep: Sweep, sizes: Tensor) -> float:
    """The bound is loose where components overlap, so by itself it would merge some that are distinct.

    Each component with a row for each of its parameters is allowed that looseness.
    """
    parameters = min(sweep.totals.shape[1], len(engine.prior) / len(sizes))
    return LOOSENESS * parameters * int((sizes >= parameters).sum())


def _starts(engine: Engine, features: Features, labellings: Iterable[Tensor]) -> Iterator[Tensor]:
    return (engine.assigned(by_size(labels), features) for labels in labellings)


def by_size(labels: Tensor) -> Tensor:
    return labels[labels.sum(1).argsort(descending=True)]


def race(
    engine: Engine, features: Features, starts: Iterable[Tensor], to_beat: float = -math.inf
) -> list[Sweep]:
    """Refine the starts, dropping the hopeless and the repeated ones after each round."""
    rows, running = Rows([features]), [Ascent(start, SLACK, SLACK) for start in starts]
    leaders: list[Sweep] = []
    for sweeps, survivors in ROUNDS:
        ranked = sorted(((a.run(engine, rows, sweeps), a) for a in running), key=lambda pair: -pair[0].bound)
        running, leaders = [], []
        if ranked and to_beat == -math.inf:
            search.report(ranked[0][0].bound, len(features.points))
        for sweep, ascent in ranked:
            needed = max(to_beat, ranked[0][0].bound - RIVAL)
            repeated = leaders and sweep.bound > leaders[-1].bound - DISTINCT
            if sweep.bound + HOPE * sweep.gain >= needed and not repeated and len(leaders) < survivors:
                running.append(ascent)
                leaders.append(sweep)
    return sorted(leaders, key=lambda sweep: -_merit(engine, features, sweep)) if leaders[1:] else leaders


def _merges(labels: Tensor, count: int) -> Iterator[Tensor]:
    """Of the pairs of components that overlap most."""
    sizes = labels.sum(1)
    overlap = (labels @ labels.T / sizes[:, None]).fill_diagonal_(0) * (sizes.minimum(sizes[:, None]) > EMPTY)
    shares, pairs = overlap.maximum(overlap.T).triu().flatten().topk(count)
    for share, pair in zip(shares.tolist(), pairs.tolist(), strict=True):
        if share > 0.005:
            yield _merged(labels, *divmod(pair, len(labels)))


def _splits(labels: Tensor, fits: Tensor, points: Tensor) -> Iterator[Tensor]:
    """The least needed component gives up its rows, and takes half of one that is skewed or has two humps.

    ``fits[j, k]`` is the log density of component j's rows under component k.
    """
    losses = (fits.diagonal()[:, None] - fits).fill_diagonal_(math.inf)  # from giving one's rows to another
    freed, kept = divmod(int(losses.argmin()), len(labels))
    merged = _merged(labels, kept, freed)
    along = _principal_scores(merged, points)
    evidence, splits = _bimodality(merged, along).topk(SPLITS)
    for z, split in zip(evidence.tolist(), splits.tolist(), strict=True):
        if z > SPLIT_EVIDENCE:
            move = merged.clone()
            move[freed] = merged[split] * (along[split] > 0)
            move[split] -= move[freed]
            yield move


def _split_by_column(labels: Tensor, points: Tensor) -> Tensor:
    """Gives the empty component one side of the clearest two humps in any column, however narrow."""
    evidence, sides = [], []
    for members in labels:
        along = points.T - (members @ points / members.sum().clamp(min=1))[:, None]
        above = members * (along > 0)
        fewer = above.sum(1).minimum(members.sum() - above.sum(1))
        z, column = _bimodality(members.expand_as(along), along).where(fewer > 0, -math.inf).max(0)
        evidence.append(z)
        sides.append(above[column].clone())
    split, freed, move = int(torch.stack(evidence).argmax()), labels.sum(1).argmin(), labels.clone()
    move[freed] = sides[split]
    move[split] -= sides[split]
    return move


def _bimodality(weights: Tensor, along: Tensor) -> Tensor:
    """Sarle's coefficient of each row of centred values, in standard errors above a Normal's."""
    powers, sizes = weights * along, weights.sum(1)
    second, third, fourth = (powers.mul_(along).sum(1) / sizes.clamp(min=1e-9) for _ in range(3))
    coefficient = ((third**2 / second**3 + 1) / (fourth / second**2)).nan_to_num(0)  # 1/3 ± 0.54/√n if Normal
    return (coefficient - 1 / 3) * sizes.sqrt() / 0.54


def _merged(labels: Tensor, kept: int, freed: int) -> Tensor:
    merged = labels.clone()
    merged[kept] += labels[freed]
    merged[freed] = 0
    return merged


def _principal_scores(weights: Tensor, points: Tensor) -> Tensor:
    """Each row's place along each component's longest axis, by power iteration."""
    means = weights @ points / weights.sum(1, True).clamp(min=1e-9)
    axes, room = (
        (1 + torch.arange(points.shape[1]).to(points).sin()).expand_as(means),
        torch.empty_like(weights),
    )

    def along() -> Tensor:
        return torch.mm(axes, points.T, out=room).sub_((axes * means).sum(1, True))

    for _ in range(5):
        axes = torch.nn.functional.normalize(along().mul_(weights) @ points, dim=1)
    return along()
