"""The one measure of accuracy that every tool is held to."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

DRAWS = 4000
"""How many draws of an approximation are scored."""


class Moments(NamedTuple):
    mean: float
    sd: float


def scalars(draws: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
    """Split arrays with the draws first into scalars: a vector gives `name[1]`, `name[2]`, ..."""
    split = {}
    for name, values in draws.items():
        array = np.asarray(values, dtype=float)
        columns = array.reshape(len(array), -1).T
        for index, column in enumerate(columns, start=1):
            split[name if len(columns) == 1 else f"{name}[{index}]"] = column
    return split


def moments(draws: Mapping[str, ArrayLike]) -> dict[str, Moments]:
    return {name: Moments(float(x.mean()), float(x.std(ddof=1))) for name, x in scalars(draws).items()}


def read_moments(parameters: Mapping[str, Mapping[str, float]]) -> dict[str, Moments]:
    """Moments from records that hold `mean` and `sd`, as reference files and summaries do."""
    return {name: Moments(record["mean"], record["sd"]) for name, record in parameters.items()}


def summary_moments(summary: pd.DataFrame) -> dict[str, Moments]:
    return read_moments(summary.set_index("parameter").to_dict("index"))


def errors(found: Mapping[str, Moments], reference: Mapping[str, Moments]) -> dict[str, float]:
    """max(|mean − reference mean| / reference sd, |log(sd / reference sd)|) for each reference parameter.

    A NaN counts as an infinite error, so that a diverged fit cannot hide in a maximum.
    """
    mean, sd = np.array([found[name] for name in reference]).T
    true_mean, true_sd = np.array(list(reference.values())).T
    with np.errstate(all="ignore"):
        error = np.maximum(abs(mean - true_mean) / true_sd, abs(np.log(sd / true_sd)))
    return dict(zip(reference, np.where(np.isnan(error), np.inf, error).tolist(), strict=True))


def worst_error(found: Mapping[str, Moments], reference: Mapping[str, Moments]) -> float:
    return max(errors(found, reference).values())
