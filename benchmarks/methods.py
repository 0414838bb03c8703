"""Every family and estimator on a small and a large regression, and every kind of inference on two mixtures.

A regression's error is against the default fit, which the suite `regressions` holds against NUTS. ELBOs
compare within a problem. Fits are cut off at 1,000 steps, and then have not `converged`.
A choice that bbvi refuses is listed with its reason.
"""

from collections.abc import Iterator
from typing import Any

import bbvi
from bbvi.errors import InputError
from bbvi.models import GLM, GaussianMixture
from bbvi.settings import CHOICES
from benchmarks import synthetic
from benchmarks.accuracy import summary_moments, worst_error
from benchmarks.measure import timed

MOST_STEPS = 1000
FAMILIES = [{"family": name} for name in CHOICES["family"] if name not in ("auto", "encoder")]
ESTIMATORS = [{"estimator": name} for name in CHOICES["estimator"] if name != "auto"]
INFERENCES = [{"inference": name} for name in CHOICES["inference"] if name != "auto"]


def run(quick: bool) -> list[dict]:
    regression, rows = GLM("y", groups=["group"]), []
    bbvi.fit(regression, synthetic.grouped(5))  # the first fit imports Lightning
    for groups, rows_each in [(8, 10)] if quick else [(8, 10), (30, 300)]:
        job, table = f"{groups * rows_each:,} rows in {groups} groups", synthetic.grouped(groups, rows_each)
        rows += _rows(job, regression, table, FAMILIES + ESTIMATORS)
    for size in (500,) if quick else (500, 20_000):
        x = synthetic.clustered(size)[:, :4]
        rows += _rows(f"mixture of {size:,} × 4", GaussianMixture(synthetic.CLUSTERS), x, INFERENCES)
    return rows


def _rows(job: str, model: Any, data: Any, choices: list[dict[str, Any]]) -> Iterator[dict]:
    default = None
    for settings in [{}, *choices]:
        row = {"job": job, "tool": " ".join(["bbvi", *(f"{key}={value}" for key, value in settings.items())])}
        try:
            posterior, seconds = timed(bbvi.fit, model, data, max_steps=MOST_STEPS, **settings)
        except InputError as error:
            if not settings:
                raise
            yield row | {"seconds": None, "refused": str(error)}
            continue
        row |= {"seconds": seconds, "elbo": posterior.elbo}
        row |= {"converged": posterior.converged, "reliable": posterior.reliable}
        if isinstance(model, GLM):  # a mixture's labels differ from fit to fit
            found = summary_moments(posterior.summary())
            row["error"] = default and worst_error(found, default)
            default = default or found
        yield row
