"""Whole commands, from the interpreter's start to its exit, beside importing torch and Lightning alone.

The default mixture runs on ten seeds; its row has their median time and the least adjusted Rand index
against the penguins' species.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import pandas as pd
from sklearn.metrics import adjusted_rand_score

from benchmarks.measure import timed

ROOT = Path(__file__).parents[1]
TRAIN, PENGUINS = str(ROOT / "train.py"), ROOT / "bbvi/datasets/penguins.csv"
IMPORTS = "import torch, pytorch_lightning"
PREDICT = "from bbvi.cli.predict import main; main()"  # all that the script bbvi-predict does
OTHER_MODELS = ("glm", "lda", "ppca", "vae", "discrete_vae")


def run(quick: bool) -> list[dict]:
    with tempfile.TemporaryDirectory() as folder:
        floor = median(_python("-c", IMPORTS) for _ in range(1 if quick else 3))
        runs = [Path(folder, str(seed)) for seed in range(1 if quick else 10)]
        mixtures = [_train(run, "model=gmm", f"seed={run.name}") for run in runs]
        times = {"train.py model=gmm": median(mixtures), "train.py --help": _python(TRAIN, "--help")}
        keys = f"run={runs[0]}", f"data.path={PENGUINS}", f"hydra.run.dir={folder}/predicted"
        times["bbvi-predict"] = _python("-c", PREDICT, *keys)
        for model in () if quick else OTHER_MODELS:
            times[f"train.py model={model}"] = _train(Path(folder, model), f"model={model}")
        least = min(map(_adjusted_rand, runs))
    rows = [
        {"job": job, "tool": "bbvi", "seconds": t, "time / imports": t / floor} for job, t in times.items()
    ]
    rows[0] |= {"seeds": len(runs), "least adjusted Rand": least}
    return [{"job": IMPORTS, "tool": "python", "seconds": floor}, *rows]


def _train(folder: Path, *keys: str) -> float:
    return _python(TRAIN, *keys, f"hydra.run.dir={folder}")


def _python(*arguments: str) -> float:
    command = [sys.executable, *arguments]
    return timed(subprocess.run, command, cwd=ROOT, stdout=subprocess.DEVNULL, check=True)[1]


def _adjusted_rand(run: Path) -> float:
    rows = pd.read_csv(run / "rows.csv").assign(species=pd.read_csv(PENGUINS)["species"])
    used = rows.dropna(subset="cluster")
    return adjusted_rand_score(used["species"], used["cluster"])
