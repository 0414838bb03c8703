"""Reading and writing tables, beside the libraries alone: ``python -m benchmarks.loading [--quick]``."""

import argparse
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from bbvi.data.read import read_table
from bbvi.results.export.spreadsheet import write_csv

Tools = dict[str, Callable[[], Any]]


def run(quick: bool) -> list[dict]:
    """The best time of each tool at each job. The tools take turns, so that other load hits all alike."""
    rows, repeats = (20_000, 1) if quick else (1_000_000, 3)
    results = []
    with tempfile.TemporaryDirectory() as folder:
        for job, tools in _jobs(Path(folder), rows).items():
            times = [[timeit.timeit(call, number=1) for call in tools.values()] for _ in range(repeats)]
            for tool, seconds in zip(tools, np.min(times, axis=0), strict=True):
                results.append({"job": job, "tool": tool, "seconds": float(seconds)})
    return results


def _jobs(folder: Path, rows: int) -> dict[str, Tools]:
    random = np.random.default_rng(0)
    numbers = pd.DataFrame(random.normal(size=(rows, 20)).round(6)).add_prefix("x")
    mixed = numbers.assign(
        **{f"x{j}": random.choice([f"level {k}" for k in range(50)], rows) for j in range(4)},
        **{f"x{j}": numbers[f"x{j}"].mask(random.random(rows) < 0.05) for j in range(4, 8)},
    )
    parquet, out = folder / "numbers.parquet", folder / "out.csv"
    numbers.to_parquet(parquet)
    arrow = pa.Table.from_pandas(numbers)
    return {
        "read CSV, 300 × 20": _csv_readers(mixed.head(300), folder / "small.csv"),
        f"read CSV, {rows:,} × 20 numbers": _csv_readers(numbers, folder / "numbers.csv"),
        f"read CSV, {rows:,} × 20 with text and gaps": _csv_readers(mixed, folder / "mixed.csv"),
        f"read Parquet, {rows:,} × 20": {
            "bbvi": partial(read_table, parquet),
            "pyarrow": partial(pyarrow.parquet.read_table, parquet),
        },
        f"write CSV, {rows:,} × 20": {
            "bbvi": partial(write_csv, [numbers], out),
            "pyarrow": partial(pyarrow.csv.write_csv, arrow, out),
        },
    }


def _csv_readers(frame: pd.DataFrame, path: Path) -> Tools:
    write_csv([frame], path)
    readers = {"bbvi": read_table, "pyarrow": pyarrow.csv.read_csv, "pandas": pd.read_csv}
    return {tool: partial(read, path) for tool, read in readers.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small tables, timed once")
    print(pd.DataFrame(run(parser.parse_args().quick)).to_string(index=False))
