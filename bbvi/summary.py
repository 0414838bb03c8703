"""The table of means, sds and quantiles."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from bbvi.core.latent import Values

QUANTILES = {"q05": 0.05, "q50": 0.5, "q95": 0.95}
BLOCK = 512  # parameters sorted at once


def summarise(
    draws: Values, weights: Tensor, dims: dict[str, list[str]], coords: dict[str, list[Any]]
) -> pd.DataFrame:
    """One line for each element of each latent. Axes without labels count from 1."""
    labels, blocks = [], [np.empty((0, 2 + len(QUANTILES)))]
    for name, value in draws.items():
        axes = (
            [coords[dim] for dim in dims[name]]
            if name in dims
            else [range(1, n + 1) for n in value.shape[1:]]
        )
        labels += [f"{name}[{','.join(map(str, at))}]" if at else name for at in itertools.product(*axes)]
        for block in value.reshape(len(value), -1).split(BLOCK, dim=1):
            blocks.append(_statistics(block.T.double().contiguous().numpy(), weights.double().numpy()))
    table = pd.DataFrame(np.concatenate(blocks), columns=["mean", "sd", *QUANTILES])
    table.insert(0, "parameter", labels)
    return table


def _statistics(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    mean = values[:, 0] + (values - values[:, :1]) @ weights
    sd = np.sqrt((values - mean[:, None]) ** 2 @ weights)
    quantiles = np.quantile(values, list(QUANTILES.values()), axis=1, weights=weights, method="inverted_cdf")
    return np.column_stack([mean, sd, *quantiles])
