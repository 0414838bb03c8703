"""R's point estimates of the coefficients, and its time without loading packages or data."""

import re
import subprocess
import tempfile
from pathlib import Path

import pandas as pd

from benchmarks.formulas.jobs import Job

SCRIPT = """
invisible(Sys.setlocale("LC_COLLATE", "C"))
d <- read.csv("table.csv", stringsAsFactors = TRUE)
f <- {formula}
for (package in c({packages})) loadNamespace(package)
seconds <- system.time(fit <- {call})[["elapsed"]]
b <- if (inherits(fit, c("merMod", "glmmTMB"))) lme4::fixef(fit) else coef(fit)
if (is.list(b)) b <- b$cond
write.csv(data.frame(name = names(b), estimate = b, seconds), "estimates.csv")
"""


def estimates(job: Job) -> tuple[pd.Series, float]:
    packages = ", ".join(f'"{name}"' for name in re.findall(r"(\w+)::", job.in_r))
    script = SCRIPT.format(formula=job.formula.split(";")[0], packages=packages, call=job.in_r)
    with tempfile.TemporaryDirectory() as folder:
        job.table().to_csv(Path(folder, "table.csv"), index=False)
        Path(folder, "fit.R").write_text(script)
        subprocess.run(["Rscript", "fit.R"], cwd=folder, check=True, capture_output=True)
        found = pd.read_csv(Path(folder, "estimates.csv"))
    return found.set_index(found["name"].map(_plain))["estimate"], found["seconds"][0]


def distance(summary: pd.DataFrame, found: pd.Series) -> float:
    """Over the coefficients that both name. R's smooths have other bases, and its names differ."""
    ours = summary.set_index(
        summary["parameter"].str.replace(r"^(?:coef|cutpoints)\[(.*)\]$", r"\1", regex=True).map(_plain)
    )
    shared = ours.index.intersection(found.index)
    return ((ours["q50"][shared] - found[shared]).abs() / ours["sd"][shared]).max()


def _plain(name: str) -> str:
    return re.sub(r"factor|[()= ]", "", name).casefold()
