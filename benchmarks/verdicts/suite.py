"""Each fit's error beside its verdict, and how often the two disagree.

The limits in `bbvi.diagnostics.limits` are set on the tuning half of the targets alone.
"""

from collections.abc import Iterator

import numpy as np

from benchmarks.measure import timed
from benchmarks.verdicts import densities, models
from benchmarks.verdicts.targets import Exact, errors

WRONG, RIGHT = 0.3, 0.1
HALVES = ("tuning", "held out")
RECIPES = {
    "default": {},
    "low effort": {"effort": 0.03},
    "full rank": {"family": "full_rank"},
    "mean field": {"family": "mean_field"},
    "early stop": {"max_steps": 1},
}
QUICK_TARGETS = 2


def run(quick: bool) -> list[dict]:
    rows = []
    for half in HALVES:
        chosen = list(targets(half))[: QUICK_TARGETS if quick else None]
        found = [row for seed, (name, target) in enumerate(chosen) for row in fits(name, target, seed)]
        rows += [*found, *counts(half, found)]
    return rows


def targets(half: str) -> Iterator[tuple[str, Exact]]:
    for kind, cases in (densities.CASES | models.CASES).items():
        for case in cases[HALVES.index(half) :: 2]:
            yield f"{kind.__name__}{case}", kind(*case)


def fits(name: str, target: Exact, seed: int) -> Iterator[dict]:
    reference = target.sample(np.random.default_rng(0))
    for recipe, settings in RECIPES.items():
        posterior, seconds = timed(target.fit, seed=seed, **settings)
        found, trusted = errors(posterior, reference), posterior.summary()["reliable"].to_numpy(bool)
        yield {
            "job": f"{name}, {recipe}",
            "tool": "bbvi",
            "seed": seed,
            "seconds": seconds,
            "error": float(found.max()),
            "reliable": posterior.reliable,
            "worst reliable parameter": float(found[trusted].max(initial=0)),
        }


def counts(half: str, rows: list[dict]) -> Iterator[dict]:
    wrong = [row for row in rows if row["error"] > WRONG]
    misjudged = {
        f"error > {WRONG} but reliable": [row["reliable"] for row in wrong],
        f"error > {WRONG} in a parameter marked reliable": [
            row["worst reliable parameter"] > WRONG for row in wrong
        ],
        f"error < {RIGHT} but unreliable": [not row["reliable"] for row in rows if row["error"] < RIGHT],
    }
    for job, each in misjudged.items():
        yield {
            "job": f"{half}: {job}",
            "tool": "bbvi",
            "seconds": None,
            "fits": f"{sum(each)} of {len(each)}",
        }
