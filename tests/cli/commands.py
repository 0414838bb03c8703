"""Shorthands for the tests of the commands."""

import json
from pathlib import Path

from bbvi.cli import train

CUSTOM = "model=custom model.observed=y data.path=data.csv"


def run(line, folder="run"):
    train.main([*line.split(), f"hydra.run.dir={folder}", "report=false"])
    return json.loads(Path(folder, "metrics.json").read_text())


def experiment(text):
    """The arguments that add a config file of the user's."""
    Path("conf/experiment").mkdir(parents=True, exist_ok=True)
    Path("conf/experiment/mine.yaml").write_text(f"# @package _global_\n{text}")
    return "--config-dir conf +experiment=mine"


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
