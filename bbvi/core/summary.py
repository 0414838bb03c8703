"""The table of means, sds and quantiles."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from bbvi.core.latent import Values

QUANTILES = {"q05": 0.05, "q50": 0.5, "q95": 0.95}
BLOCK_CELLS = 2**18  # draws × parameters sorted at once


def summarise(
    draws: Values, weights: Tensor, dims: dict[str, list[str]], coords: dict[str, list[Any]]
) -> pd.DataFrame:
    """One line for each element of each latent."""
    lines = [np.empty((0, 2 + len(QUANTILES))), *(statistics(value, weights) for value in draws.values())]
    table = pd.DataFrame(np.concatenate(lines), columns=["mean", "sd", *QUANTILES])
    table.insert(0, "parameter", labels(draws, dims, coords))
    return table


def labels(draws: Values, dims: dict[str, list[str]], coords: dict[str, list[Any]]) -> list[str]:
    """The name of each element of each latent. Axes without labels count from 1."""
    found = []
    for name, value in draws.items():
        axes = (
            [coords[dim] for dim in dims[name]]
            if name in dims
            else [range(1, n + 1) for n in value.shape[1:]]
        )
        found += [f"{name}[{','.join(map(str, at))}]" if at else name for at in itertools.product(*axes)]
    return found


def statistics(
    draws: Tensor, weights: Tensor, levels: Sequence[float] = tuple(QUANTILES.values())
) -> np.ndarray:
    """A line for each element: its mean, its sd, and its quantiles at these ``levels``."""
    shares = weights.double().numpy()
    return np.concatenate([_block(block, shares, levels) for block in blocks(draws)])


def blocks(draws: Tensor) -> Iterator[np.ndarray]:
    """A few elements at a time, as (elements, draws)."""
    for block in draws[..., None].flatten(1).split(max(1, BLOCK_CELLS // len(draws)), dim=1):
        yield block.T.double().contiguous().numpy()


def split_label(parameter: str) -> tuple[str, str]:
    """``coef[age]`` as the latent's name and the element's label, which is empty for a scalar."""
    name, _, label = parameter.partition("[")
    return (name, label[:-1]) if label.endswith("]") else (parameter, "")


def _block(values: np.ndarray, weights: np.ndarray, levels: Sequence[float]) -> np.ndarray:
    """NumPy's weighted quantile loops over the rows in Python, and is several times slower than this."""
    weights = weights / weights.sum()
    mean = values[:, 0] + (values - values[:, :1]) @ weights
    sd = np.sqrt((values - mean[:, None]) ** 2 @ weights)
    if (weights == weights[0]).all():
        ordered, below = np.sort(values), weights.cumsum()[None]
    else:
        order = values.argsort()
        ordered, below = np.take_along_axis(values, order, 1), weights[order].cumsum(1)
    ranks = np.column_stack([(below < share - 1e-12).sum(1) for share in levels])
    return np.column_stack([mean, sd, np.take_along_axis(ordered, ranks, 1)])
