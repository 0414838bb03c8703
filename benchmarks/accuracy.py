"""The one measure of accuracy that every tool is held to, and the cache of references that take long."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from benchmarks.measure import OUTPUTS

DRAWS = 4000
"""How many draws of an approximation are scored."""


class Moments(NamedTuple):
    mean: float
    sd: float


def moments(draws: Mapping[str, ArrayLike]) -> dict[str, Moments]:
    """Each scalar's moments, from arrays with draws first. Entries of a vector are `name[1]`, `name[2]`, ..."""
    found = {}
    for name, values in draws.items():
        columns = np.asarray(values, dtype=float)
        columns = columns.reshape(len(columns), -1).T
        for index, column in enumerate(columns, start=1):
            label = name if len(columns) == 1 else f"{name}[{index}]"
            found[label] = Moments(float(column.mean()), float(column.std(ddof=1)))
    return found


def read_moments(parameters: Mapping[str, Mapping[str, float]]) -> dict[str, Moments]:
    """Moments from records that hold `mean` and `sd`, as reference files and summaries do."""
    return {name: Moments(record["mean"], record["sd"]) for name, record in parameters.items()}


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


def cached_reference(
    name: str, compute: Callable[[], tuple[dict[str, Moments], float]]
) -> tuple[dict[str, Moments], float]:
    """A reference's moments and the seconds that it took, computed only if its file is missing."""
    path = OUTPUTS / "references" / f"{name}.json"
    if not path.exists():
        found, seconds = compute()
        parameters: dict[str, Any] = {label: moment._asdict() for label, moment in found.items()}
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"parameters": parameters, "seconds": seconds}, indent=1))
    saved = json.loads(path.read_text())
    return read_moments(saved["parameters"]), saved["seconds"]
