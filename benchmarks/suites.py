"""Runs one suite: a module with `run(quick)` or, if it needs the public data, `run(quick, data)`."""

import importlib
import inspect
from pathlib import Path

SUITES = (
    "posteriors",
    "posteriors.structured",
    "regressions",
    "formulas",
    "calibration",
    "verdicts",
    "modes",
    "evaluations",
    "methods",
    "estimators",
    "mixtures",
    "topics",
    "planted",
    "autoencoders",
    "processes",
    "scaling",
    "loading",
    "outputs",
    "commands",
)


def run_suite(name: str, quick: bool, data: Path | None) -> list[dict]:
    """The suite's rows, or none, with one line on why, if something that it needs is absent."""
    try:
        run = importlib.import_module(f"benchmarks.{name}").run
        if "data" not in inspect.signature(run).parameters:
            return run(quick)
        if data is not None:
            return run(quick, data)
        reason = "it needs --data"
    except ModuleNotFoundError as error:
        if str(error.name).startswith("bbvi"):
            raise
        reason = f"{error.name} is not installed"
    except FileNotFoundError as error:
        reason = f"{error.filename or error} is absent"
    print(f"Skipped {name}: {reason}.", flush=True)
    return []
