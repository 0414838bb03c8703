"""The table that ends a Hydra sweep."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig

from bbvi.cli.app import Config, explained, typed_keys

BLACK_BOX_KEYS = {"inference", "family", "estimator", "optimizer", "likelihood", "draws"}
COLUMNS = ("inference", "elbo", "elbo_all_labellings", "log_evidence", "perplexity", "converged", "reliable")


def comparable(config: Config) -> Config:
    """The config of one run among several that are to be compared."""
    return _under_one_method(_without_idle_source(config))


def _without_idle_source(config: Config) -> Config:
    """In ``likelihood=custom,poisson``, the source and its columns are for the custom one alone."""
    likelihood = config["likelihood"]
    swept = any(argument.startswith("likelihood=") and "custom" in argument for argument in sys.argv)
    if likelihood["name"] == "custom" or not swept:
        return config
    return {**config, "likelihood": {k: v for k, v in likelihood.items() if k not in ("source", "columns")}}


def _under_one_method(config: Config) -> Config:
    """A sweep over a mixture's size takes CAVI throughout, where `auto` would change method along the way."""
    typed = {key.partition(".")[0] for key in typed_keys()}
    if "model.components" not in typed_keys() or typed & BLACK_BOX_KEYS:
        return config
    return {**config, "inference": {"name": "svi" if config["batch_size"] else "cavi"}}


class Sweep:
    def __init__(self) -> None:
        self.runs: list[tuple[list[str], dict[str, Any] | None, Path]] = []  # overrides, metrics, folder

    @property
    def failed(self) -> bool:
        return any(metrics is None for _, metrics, _ in self.runs)

    def run(self, train: Callable[[], None], folder: Path) -> None:
        """One run. A mistake in it is shown, and the others go on."""
        overrides = [override.lstrip("+") for override in HydraConfig.get().overrides.task]
        print(f"\nRun {len(self.runs)}: {' '.join(overrides)}", flush=True)
        try:
            with explained():
                train()
        except SystemExit as exit:
            if exit.code != 1:
                raise
            self.runs.append((overrides, None, folder))
        else:
            if (metrics := folder / "metrics.json").exists():  # only the first process has them
                self.runs.append((overrides, json.loads(metrics.read_text()), folder))

    def table(self) -> str:
        shared = set.intersection(*(set(overrides) for overrides, _, _ in self.runs))
        finished = [metrics for _, metrics, _ in self.runs if metrics]
        columns = [name for name in COLUMNS if any(metrics.get(name) is not None for metrics in finished)]
        rows = [["run", *columns, "folder"]]
        for overrides, metrics, folder in self.runs:
            cells = [_cell(metrics.get(name)) if metrics else "-" for name in columns]
            label = " ".join(override for override in overrides if override not in shared)
            rows.append([label, *cells, os.path.relpath(folder) if metrics else "failed"])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        if finished:
            lines.append("A higher ELBO is better, among runs on the same rows and columns.")
            lines.append("A gap of under 2 nats is weak evidence: prefer the simpler model.")
        if len({metrics.get("inference") for metrics in finished}) > 1:
            lines.append("These runs used different methods; set inference= to compare models under one.")
        if "elbo_all_labellings" in columns:
            lines.append("elbo_all_labellings adds log K! to a mixture's ELBO: use it to compare sizes.")
        return "\n" + "\n".join(lines)


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "NO"
    return "-" if value is None else f"{value:,.2f}" if isinstance(value, float) else str(value)
