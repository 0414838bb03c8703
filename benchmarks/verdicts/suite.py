"""Each target's error beside its verdict, and how often the two disagree."""

from benchmarks.accuracy import moments, worst_error
from benchmarks.measure import installed, timed
from benchmarks.verdicts.densities import DENSITIES, Density
from benchmarks.verdicts.models import MODELS, Series

WRONG, RIGHT = 0.3, 0.1
DRAWS = 20_000  # heavy tails make a sample's sd noisy
QUICK_NAMES = ("funnel(0.3, dim=2)", "funnel(3, dim=10)", "banana(2, dim=2)", "student_t(30, dim=10)")


def run(quick: bool) -> list[dict]:
    targets = DENSITIES | (MODELS if not quick and installed("numpyro") else {})
    rows = [
        verdict_row(name, targets[name], seed) for seed, name in enumerate(QUICK_NAMES if quick else targets)
    ]
    wrong = [bool(row["reliable"]) for row in rows if row["error"] > WRONG]
    right = [not row["reliable"] for row in rows if row["error"] < RIGHT]
    return [
        *rows,
        _count_row(f"error > {WRONG} but reliable", wrong),
        _count_row(f"error < {RIGHT} but unreliable", right),
    ]


def verdict_row(name: str, target: Density | Series, seed: int) -> dict:
    posterior, seconds = timed(target.fit, seed=seed)
    return {
        "job": name,
        "tool": "bbvi",
        "seed": seed,
        "seconds": seconds,
        "error": worst_error(moments(posterior.sample(DRAWS)), target.reference),
        "khat": posterior.khat,
        "reliable": posterior.reliable,
    }


def _count_row(job: str, misjudged: list[bool]) -> dict:
    return {"job": job, "tool": "bbvi", "seconds": None, "fits": f"{sum(misjudged)} of {len(misjudged)}"}
