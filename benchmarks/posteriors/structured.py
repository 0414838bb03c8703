"""Hierarchies, item responses, splines, a hidden Markov model and a spatial field, beside compiled Stan.

Times are bbvi's whole fit, and NUTS's four chains on all cores without compiling. The error is the
worst element's max(|Δ median| / w, |log w ratio|), where w is half the central 68% interval.
"""

import json
import time
from collections.abc import Mapping
from pathlib import Path
from statistics import median
from subprocess import CalledProcessError
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

import bbvi
from benchmarks.accuracy import DRAWS
from benchmarks.peers import with_stan
from benchmarks.posteriors import structured_models

SOURCES = {  # our name for the model and its Stan program: posteriordb's
    "rats": "rats_data-rats_model",
    "seeds": "seeds_data-seeds_model",
    "surgical": "surgical_data-surgical_model",
    "pilots": "pilots-pilots",
    "irt": "irt_2pl-irt_2pl",
    "splines": "mcycle_splines-accel_splines",
    "hidden_markov": "bball_drive_event_0-hmm_drive_0",
    "correlated_irt": "sat-hier_2pl",
    "bym2": "traffic_accident_nyc-bym2_offset_only",
}
QUICK_NAMES = ("rats", "surgical", "pilots")
PEERS = {"Stan NUTS": with_stan.nuts, "Stan Pathfinder": with_stan.pathfinder}


class Job(NamedTuple):
    name: str
    data: dict
    reference: dict[str, dict[str, float]]

    def error(self, elements: Mapping[str, np.ndarray]) -> float:
        varying = {name: known for name, known in self.reference.items() if known["w"] > 0}
        low, middle, high = np.quantile([elements[name] for name in varying], [0.16, 0.5, 0.84], axis=1)
        medians, widths = np.array([[known["q50"], known["w"]] for known in varying.values()]).T
        with np.errstate(divide="ignore"):
            return float(
                np.maximum(abs(middle - medians) / widths, abs(np.log((high - low) / 2 / widths))).max()
            )


def run(quick: bool, data: Path) -> list[dict]:
    rows, peers = [], PEERS if with_stan.available() else {}
    for job in [load(name, data) for name in (QUICK_NAMES if quick else SOURCES)]:
        rows += [bbvi_row(job, 3 if quick else 5), *(stan_row(job, tool) for tool in peers)]
    return rows


def load(name: str, data: Path) -> Job:
    folder, source = data / "posteriors", SOURCES[name]
    files = folder / "data" / f"{source.split('-')[0]}.json", folder / "references" / f"{source}.json"
    given, reference = (json.loads(file.read_text()) for file in files)
    return Job(name, given, reference["parameters"])


def bbvi_row(job: Job, seeds: int) -> dict:
    tensors = {key: torch.tensor(value, dtype=torch.float64) for key, value in job.data.items()}
    model, columns, observed = getattr(structured_models, job.name)(SimpleNamespace(**tensors))
    seconds, errors, reliable = [], [], 0
    for seed in range(seeds):
        start = time.perf_counter()
        posterior = bbvi.fit(model, columns, observed=observed, seed=seed)
        seconds.append(time.perf_counter() - start)
        errors.append(job.error(_elements(posterior.sample(DRAWS))))
        reliable += bool(posterior.reliable)
    found = {"seconds": median(seconds), "error": max(errors), "reliable": f"{reliable} of {seeds}"}
    return {"job": job.name, "tool": "bbvi", **found}


def stan_row(job: Job, tool: str) -> dict:
    program = with_stan.compiled(Path(__file__).with_name("stan") / f"{job.name}.stan")
    try:
        draws, seconds = PEERS[tool](program, job.data)
    except CalledProcessError:  # Pathfinder gives up if none of its paths works
        return {"job": job.name, "tool": tool, "seconds": None, "error": float("inf")}
    return {"job": job.name, "tool": tool, "seconds": seconds, "error": job.error(draws)}


def _elements(draws: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
    elements = {}
    for name, values in draws.items():
        array = np.asarray(values)
        for index in np.ndindex(array.shape[1:]):
            elements[f"{name}[{','.join(str(i + 1) for i in index)}]" if index else name] = array[:, *index]
    return elements
