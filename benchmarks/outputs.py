"""What follows a fit, small and large: its summary, report, ArviZ file, predictions, and loading it again."""

import tempfile
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

import bbvi
from bbvi.models import GLM, LDA, GaussianMixture
from bbvi.results.export import tree
from bbvi.results.report import page
from bbvi.training import results

DATASETS = Path(bbvi.__file__).parent / "datasets"


def run(quick: bool) -> list[dict]:
    """The best of three times for each job, and the size of what it writes. The fits are not timed."""
    found = []
    for case, model, data, settings in _cases(quick):
        with tempfile.TemporaryDirectory() as folder:
            posterior = bbvi.fit(model, data, output_dir=folder, **settings)
            for job, call in _jobs(posterior, data, folder).items():
                seconds = min(timeit.repeat(call, number=1, repeat=1 if quick else 3))
                file = Path(folder, job)
                size = {"kilobytes": file.stat().st_size / 1000} if file.exists() else {}
                found.append({"job": f"{case}: {job}", "tool": "bbvi", "seconds": seconds, **size})
    return found


def _jobs(posterior: bbvi.Posterior, data: Any, folder: str) -> dict[str, Callable[[], Any]]:
    def summary() -> pd.DataFrame:
        vars(posterior).pop("_summary", None)  # it is cached
        return posterior.summary()

    return {
        "summary.csv": summary,
        "report.html": lambda: page.render(posterior, results.metrics(posterior), posterior.notes),
        "posterior.nc": lambda: tree.as_bytes(tree.build(posterior)),
        "predict": lambda: posterior.predict(data),
        "load": lambda: bbvi.load(folder),
    }


def _cases(quick: bool) -> Iterator[tuple[str, Any, Any, dict[str, Any]]]:
    random, penguins = np.random.default_rng(0), pd.read_csv(DATASETS / "penguins.csv")
    yield "gmm, penguins", GaussianMixture(columns=list(penguins.columns[2:6])), penguins, {}
    yield "glm, penguins", GLM("body_mass_g", ["flipper_length_mm", "species", "sex"]), penguins, {}

    rows = 50_000 if quick else 2_000_000
    x = random.normal(size=(rows, 4)) + 4 * random.normal(size=(5, 4))[random.integers(5, size=rows)]
    yield f"gmm, {rows:,} rows", GaussianMixture(5), x, {}

    documents, words, topics = (200, 1000, 20) if quick else (2000, 20_000, 300)
    counts = sparse.random_array(
        (documents, words), density=100 / words, random_state=random, format="csr"
    ).ceil()
    yield f"lda, {topics} topics", LDA(topics), counts, {"max_steps": 2}

    if not quick:
        group = random.integers(4000, size=40_000)
        table = {"y": random.normal(size=4000)[group] + random.normal(size=len(group)), "group": group}
        yield "glm, 4,000 effects", GLM("y", groups=["group"]), table, {"family": "mean_field"}
