"""bbvi, NUTS and R on each job."""

import shutil
from functools import partial

import bbvi
from benchmarks import accuracy, references
from benchmarks.formulas import in_r
from benchmarks.formulas.jobs import JOBS, Job, middles
from benchmarks.measure import installed
from benchmarks.seeds import over_seeds

QUICK_NAMES = ("sleepstudy", "cbpp", "motorcycle", "lung")
TOO_LONG = ("insteval",)  # for a NUTS reference


def run(quick: bool) -> list[dict]:
    return [row for name in (QUICK_NAMES if quick else JOBS) for row in _rows(name, JOBS[name], quick)]


def _rows(name: str, job: Job, quick: bool) -> list[dict]:
    reference = references.saved(f"formulas-{name}")
    if not (reference or quick or name in TOO_LONG) and installed("numpyro"):
        from benchmarks.formulas.numpyro_model import nuts

        reference = references.cached(f"formulas-{name}", partial(nuts, job))
    summaries = []

    def error(posterior: "bbvi.Posterior") -> float:
        summaries.append(posterior.summary())
        found = middles(posterior.model, posterior.sample(accuracy.DRAWS, 0))
        return accuracy.worst_error(found, reference.moments) if reference else float("nan")

    rows = [over_seeds(name, partial(bbvi.fit, job.model(), job.table()), error, quick)]
    if reference:
        rows.append({"job": name, "tool": "NumPyro NUTS", "seconds": reference.seconds})
    if shutil.which("Rscript"):
        estimates, seconds = in_r.estimates(job)
        tool, distance = job.in_r.partition("(")[0], in_r.distance(summaries[0], estimates)
        rows.append({"job": name, "tool": tool, "seconds": seconds, "distance": distance})
    return rows
