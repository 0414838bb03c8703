"""CmdStan's NUTS and Pathfinder at their defaults. The variable CMDSTAN names its folder."""

import json
import os
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.measure import OUTPUTS

CHAINS = 4


def available() -> bool:
    if "CMDSTAN" not in os.environ:
        print("Skipped Stan: CMDSTAN is not set.", flush=True)
    return "CMDSTAN" in os.environ


def compiled(source: Path) -> Path:
    """The program, kept in the folder STAN_MODELS, by default among the outputs."""
    folder = Path(os.environ.get("STAN_MODELS", OUTPUTS / "stan")).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    copy, program = folder / source.name, folder / source.stem
    if not (program.exists() and copy.read_text() == source.read_text()):
        shutil.copy(source, copy)
        subprocess.run(["make", "-s", "-C", os.environ["CMDSTAN"], program], check=True)
    return program


def nuts(program: Path, data: dict) -> tuple[dict[str, np.ndarray], float]:
    return _run(program, data, ["sample"], CHAINS)


def pathfinder(program: Path, data: dict) -> tuple[dict[str, np.ndarray], float]:
    return _run(program, data, ["pathfinder"], 1)


def _run(program: Path, data: dict, method: list[str], runs: int) -> tuple[dict[str, np.ndarray], float]:
    """Each element's draws, named as in `x[1,2]`, and the seconds of all the runs, one to a core."""
    with tempfile.TemporaryDirectory() as folder:
        (given := Path(folder, "data.json")).write_text(json.dumps(data))
        outputs = [Path(folder, f"{run}.csv") for run in range(runs)]

        def sample(seed: int, output: Path) -> None:
            options = ["data", f"file={given}", "output", f"file={output}", "random", f"seed={seed}"]
            subprocess.run([program, *method, *options], check=True, capture_output=True)

        start = time.perf_counter()
        with ThreadPoolExecutor(os.cpu_count()) as cores:
            list(cores.map(sample, range(1, runs + 1), outputs))
        seconds = time.perf_counter() - start
        draws = pd.concat(pd.read_csv(output, comment="#") for output in outputs)
    names = {
        name: name.replace(".", "[", 1).replace(".", ",") + "]" if "." in name else name for name in draws
    }
    return {names[name]: draws[name].to_numpy() for name in draws}, seconds
