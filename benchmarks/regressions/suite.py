"""bbvi and NUTS on each regression."""

from pathlib import Path

from benchmarks import posteriors, references
from benchmarks.accuracy import worst_error
from benchmarks.measure import in_fresh_process, installed
from benchmarks.posteriors.suite import Peer, bbvi_row, peer_row
from benchmarks.regressions.tables import NAMES, Regression, load
from benchmarks.seeds import over_seeds

NUTS = "NumPyro NUTS"
QUICK_NAMES = ("wells", "roaches", "radon")
"""In quick mode NUTS runs on the last of these only."""


def run(quick: bool, data: Path) -> list[dict]:
    has_numpyro = installed("numpyro")
    rows = []
    for name in QUICK_NAMES if quick else NAMES:
        if name == "insteval":
            rows += _insteval_rows(data, has_numpyro)
            continue
        regression = load(name, data)
        rows.append(over_seeds(name, regression.fit, regression.error, quick))
        if has_numpyro and (not quick or name == QUICK_NAMES[-1]):
            found, seconds = _nuts(regression)
            error = worst_error(found, regression.reference)
            rows.append({"job": name, "tool": NUTS, "seconds": seconds, "error": error})
    return rows + _centred_schools_rows(data, quick, has_numpyro and not quick)


def _insteval_rows(data: Path, has_numpyro: bool) -> list[dict]:
    """NUTS is both the peer and the reference here, so it has no error."""
    if not (has_numpyro or references.saved("insteval")):
        print("Skipped insteval: making its reference needs numpyro.", flush=True)
        return []
    reference = references.cached("insteval", lambda: _nuts(load("insteval", data)))
    regression = load("insteval", data)
    ours = over_seeds("insteval", regression.fit, regression.error, quick=False)
    ours["memory_mb"] = in_fresh_process(
        _fit_and_discard, regression, imports=["bbvi.training.fitting"]
    ).memory_mb
    return [ours, {"job": "insteval", "tool": NUTS, "seconds": reference.seconds}]


def _centred_schools_rows(data: Path, quick: bool, with_nuts: bool) -> list[dict]:
    problem = posteriors.load("eight_schools_centred", data)
    rows = [bbvi_row(problem, quick)]
    if with_nuts:
        from benchmarks.peers import with_numpyro
        from benchmarks.posteriors import numpyro_models

        rows.append(peer_row(problem, NUTS, Peer(with_numpyro.nuts, numpyro_models)))
    return rows


def _nuts(regression: Regression) -> references.Reference:
    from benchmarks.regressions import numpyro_glm

    return numpyro_glm.nuts(regression)


def _fit_and_discard(regression: Regression) -> None:
    regression.fit()
