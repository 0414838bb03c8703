"""What is said of each parameter: its error against a reference, and its verdict in the summary."""

from __future__ import annotations

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bbvi.core.latent import Values
from bbvi.core.result import Part
from bbvi.core.summary import blocks, statistics
from bbvi.diagnostics import limits
from bbvi.diagnostics.mixing import mixing

CENTRAL = (0.16, 0.5, 0.84)
LEAST_SPREAD = 0.05  # added to a discrete element's sd, so that a rare label does not count for much
TAIL_SHARE = 0.01  # of the draws


def centres_and_widths(draws: Tensor, weights: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Each element's median, and half its central 68% interval; of whole numbers, the mean and sd."""
    mean, sd, low, middle, high = statistics(draws, weights, CENTRAL).T
    return (mean, sd + LEAST_SPREAD) if _whole(draws) else (middle, (high - low) / 2)


def errors(own: tuple[np.ndarray, np.ndarray], reference: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """max(|Δ centre| / w, |log ratio of the widths w|) for each element. Equal constants have none."""
    (centre, width), (true_centre, true_width) = own, reference
    rounding = 1e-9 * np.abs(true_centre) + 1e-100
    width, true_width = width + rounding, true_width + rounding
    return np.maximum(np.abs(centre - true_centre) / true_width, np.abs(np.log(width / true_width)))


def heavy_tails(draws: Values, weights: Tensor) -> np.ndarray:
    """Whether a few draws carry so much of an element's variance that more must lie unseen."""
    shares, count = (weights.double() / weights.sum()).numpy(), int(TAIL_SHARE * len(weights))
    found = [np.zeros(0, bool)]
    for value in draws.values():
        if count < 2 or _whole(value):
            found.append(np.zeros(value[0].numel(), bool))
            continue
        for block in blocks(value):
            shifted = block - block[:, :1]
            squares = (shifted - (shifted @ shares)[:, None]) ** 2
            limit = limits.HEAVY_TAIL * (squares @ shares)
            heavy = squares.max(1) * TAIL_SHARE > limit  # which is necessary, and far quicker to see
            heavy[heavy] = np.partition(squares[heavy] * shares, -count)[:, -count:].sum(1) > limit[heavy]
            found.append(heavy)
    return np.concatenate(found)


def with_verdicts(
    table: pd.DataFrame, draws: Values, weights: Tensor, parts: list[Part] | None, reliable: bool | None
) -> pd.DataFrame:
    """The summary with ``ess``, ``r_hat``, ``reliable`` and ``heavy_tail``; ``parts`` is as in `Result`.

    Yes and no are 1 and 0, so that a line of the table stays numeric.
    """
    ess = r_hat = verdicts = np.full(len(table), np.nan)
    if parts is not None:
        ess, r_hat, passed = _pooled(draws, weights, parts or [(len(weights), 0, bool(reliable))], len(table))
        verdicts = verdicts if reliable is None else passed.astype(np.int64)
    varies = table["sd"].to_numpy() > 0
    ess = np.where(varies, ess.round(), np.nan)
    return table.assign(
        ess=ess if np.isnan(ess).any() else ess.astype(np.int64),
        r_hat=np.where(varies, r_hat, np.nan),
        reliable=verdicts,
        heavy_tail=heavy_tails(draws, weights).astype(np.int64),
    )


def _pooled(
    draws: Values, weights: Tensor, parts: list[Part], size: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    variance, r_hat, passed, start = np.zeros(size), np.full(size, np.nan), np.ones(size, bool), 0
    for count, chains, sound in parts:
        rows, start = slice(start, start + count), start + count
        mass = weights[rows].double().sum().item()
        found = mixing({name: value[rows] for name, value in draws.items()}, chains) if chains else None
        variance += mass**2 / found.ess if found else weights[rows].double().square().sum().item()
        if mass >= limits.LEAST_JUDGED:
            passed &= found.reliable & sound if found else sound
            r_hat = np.fmax(r_hat, found.r_hat) if found else r_hat
    return 1 / variance, r_hat, passed


def _whole(draws: Tensor) -> bool:
    """Most continuous latents show it in their first draw."""
    return not draws.is_floating_point() or all(
        torch.equal(part, part.round()) for part in (draws[:1], draws)
    )
