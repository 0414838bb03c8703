"""bbvi and NumPyro on every posterior; Pyro and PyMC on a few."""

from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import bbvi
from benchmarks.accuracy import DRAWS
from benchmarks.measure import installed
from benchmarks.posteriors import models
from benchmarks.posteriors.problems import NAMES, Problem, load
from benchmarks.seeds import over_seeds

QUICK_NAMES = ("earnings", "eight_schools")
"""In quick mode only NUTS stands beside bbvi, and only on these."""
PYRO_NAMES, PYMC_NAMES = ("eight_schools",), (*QUICK_NAMES, "arK", "gauss_mix")
"""These two take far longer than the other peers."""


class Peer(NamedTuple):
    fit: Callable[[Callable, dict], tuple[dict, float]]
    """From a model and its data to draws and seconds."""
    models: ModuleType
    names: Collection[str] = NAMES


def run(quick: bool, data: Path) -> list[dict]:
    problems = [load(name, data) for name in NAMES]
    rows = [bbvi_row(problem, quick) for problem in problems]
    for tool, peer in installed_peers(quick).items():
        rows += [
            peer_row(p, tool, peer) for p in problems if p.name in (QUICK_NAMES if quick else peer.names)
        ]
    return sorted(rows, key=lambda row: NAMES.index(row["job"]))


def bbvi_row(problem: Problem, quick: bool) -> dict:
    fit = partial(bbvi.fit, problem.model, problem.data, observed=problem.observed)
    return over_seeds(problem.name, fit, lambda posterior: problem.error(posterior.sample(DRAWS)), quick)


def peer_row(problem: Problem, tool: str, peer: Peer) -> dict:
    try:
        draws, seconds = peer.fit(problem.model_from(peer.models), problem.data)
    except FloatingPointError:  # how PyMC gives up on a NaN
        return {"job": problem.name, "tool": tool, "seconds": None, "error": float("inf")}
    return {"job": problem.name, "tool": tool, "seconds": seconds, "error": problem.error(draws)}


def installed_peers(quick: bool) -> dict[str, Peer]:
    peers = {}
    if installed("numpyro"):
        from benchmarks.peers import with_numpyro
        from benchmarks.posteriors import numpyro_models

        peers["NumPyro NUTS"] = Peer(with_numpyro.nuts, numpyro_models)
        peers["NumPyro NUTS, precompiled"] = Peer(with_numpyro.compiled_nuts, numpyro_models)
        if not quick:
            peers["NumPyro SVI"] = Peer(with_numpyro.svi, numpyro_models)
    if not quick and installed("pyro"):
        from benchmarks.peers import with_pyro

        peers["Pyro SVI"] = Peer(with_pyro.svi, models, PYRO_NAMES)
    if not quick and installed("pymc"):
        from benchmarks.peers import with_pymc
        from benchmarks.posteriors import pymc_models

        peers["PyMC ADVI"] = Peer(with_pymc.advi, pymc_models, PYMC_NAMES)
    return peers
