"""How time and memory grow with rows, groups and documents; minibatches and processes beside the plain fit.

Files are streamed from a temporary folder, which needs 1.6 GB. Their fits run in a fresh process, whose
anonymous memory includes the imports and leaves out the file's mapped pages. `error` is against the plain
fit. `efficiency` is one process's
time over twice that of two, at one thread each; a whole fit's includes starting the second process.
"""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

import bbvi
from bbvi.models import GLM, LDA, GaussianMixture
from benchmarks import synthetic
from benchmarks.accuracy import summary_moments, worst_error
from benchmarks.clock import StepClock
from benchmarks.measure import in_fresh_process, timed, with_anonymous_peak

BLOCK_ROWS, TOPICS, SWEEPS = 100_000, 10, 20
Table = Callable[[int, int], np.ndarray]


def run(quick: bool) -> list[dict]:
    bbvi.fit(_mixture(), synthetic.clustered(100), inference="cavi")  # the first fit imports Lightning
    return [*_streamed(quick), *_wider(quick), *_shared_out(quick), *([] if quick else _efficiency())]


def _mixture() -> GaussianMixture:
    return GaussianMixture(synthetic.CLUSTERS)


def _logistic() -> GLM:
    return GLM(f"x{synthetic.COLUMNS}", likelihood="bernoulli")


def _streamed(quick: bool) -> Iterator[dict]:
    jobs = {"mixture": (_mixture, synthetic.clustered), "logistic": (_logistic, synthetic.logistic)}
    sizes = [BLOCK_ROWS] if quick else [2_000_000, 20_000_000]
    for name, (model, table) in jobs.items():
        yield from _with_growth([_from_file(name, model, table, rows, ".npy") for rows in sizes])
    if not quick:
        yield _from_file("mixture", *jobs["mixture"], sizes[-1], ".parquet")


def _from_file(name: str, model: Callable, table: Table, rows: int, suffix: str) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        _write(path := Path(folder, "table").with_suffix(suffix), table, rows)
        found = in_fresh_process(
            with_anonymous_peak, _fit_file, model, path, imports=["bbvi.training.fitting"]
        )
    verdict, peak = found.result
    return _row(f"{name}, {rows:,} rows of {suffix}", found.seconds, **verdict, anonymous_mb=peak)


def _write(path: Path, table: Table, rows: int) -> None:
    """A .npy file, or a folder of Parquet files."""
    blocks = ((start, table(BLOCK_ROWS, start)) for start in range(0, rows, BLOCK_ROWS))
    if path.suffix == ".npy":
        file = np.lib.format.open_memmap(path, "w+", shape=(rows, synthetic.COLUMNS))
        for start, block in blocks:
            file[start : start + BLOCK_ROWS] = block
        return
    path.mkdir()
    for start, block in blocks:
        _frame(block).to_parquet(path / f"{start:09}.parquet", use_dictionary=False)


def _frame(table: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(table, columns=range(1, synthetic.COLUMNS + 1)).add_prefix("x")


def _fit_file(model: Callable, path: Path) -> dict:
    return _verdict(bbvi.fit(model(), path))


def _wider(quick: bool) -> Iterator[dict]:
    for name, least, model, data in (
        ("groups", 2000, GLM("y", groups=["group"]), synthetic.grouped),
        ("documents", 5000, LDA(TOPICS), lambda count: synthetic.documents(count, TOPICS)),
    ):
        sizes = (least // 10, least) if quick else (least, 10 * least)
        yield from _with_growth([_fit_row(f"{size:,} {name}", model, data(size))[0] for size in sizes])


def _shared_out(quick: bool) -> Iterator[dict]:
    job, frame = "logistic, 30,000 rows", _frame(synthetic.logistic(30_000))
    batches, processes = {"batch_size": 500}, {"trainer": {"devices": 2}}
    ways = {
        "batch_size=500": batches,
        "devices=2": processes,
        "batch_size=500 devices=2": batches | processes,
    }
    row, plain = _fit_row(job, _logistic(), frame)
    reference = summary_moments(plain.summary())
    yield row
    for way in list(ways)[-1 if quick else 0 :]:
        row, posterior = _fit_row(f"{job}, {way}", _logistic(), frame, **ways[way])
        yield row | {"error": worst_error(summary_moments(posterior.summary()), reference)}


def _efficiency() -> Iterator[dict]:
    x, threads = synthetic.clustered(2_000_000), torch.get_num_threads()
    job, fits, steps = f"{len(x):,} rows, 50 components", [], []
    torch.set_num_threads(1)
    for devices in (1, 2):
        trainer = {"devices": devices, "logger": (clock := StepClock())}
        settings = {"max_steps": SWEEPS, "early_stopping": False, "trainer": trainer}
        seconds = timed(bbvi.fit, GaussianMixture(50), x, **settings)[1]
        fits.append(_row(f"a fit of {SWEEPS} sweeps, {job}, devices={devices}", seconds))
        steps.append(_row(f"one sweep, {job}, devices={devices}", clock.seconds_a_step(SWEEPS)))
    torch.set_num_threads(threads)
    for one, two in (steps, fits):
        yield from (one, two | {"efficiency": one["seconds"] / two["seconds"] / 2})


def _fit_row(job: str, model: Any, data: Any, **settings: Any) -> tuple[dict, bbvi.Posterior]:
    posterior, seconds = timed(bbvi.fit, model, data, **settings)
    return _row(job, seconds, **_verdict(posterior)), posterior


def _verdict(posterior: bbvi.Posterior) -> dict:
    return {"converged": posterior.converged, "reliable": posterior.reliable}


def _row(job: str, seconds: float, **figures: Any) -> dict:
    return {"job": job, "tool": "bbvi", "seconds": seconds, **figures}


def _with_growth(rows: list[dict]) -> list[dict]:
    return rows[:1] + [row | {"time / a tenth's": row["seconds"] / rows[0]["seconds"]} for row in rows[1:]]
