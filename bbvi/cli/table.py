"""The table that ends a sweep."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

COLUMNS = (
    "inference",
    "data",
    "training_rows",
    "elbo",
    "elbo_all_labellings",
    "elbo_per_row",
    "log_evidence",
    "held_out_elbo",
    "held_out_log_likelihood",
    "perplexity",
    "converged",
    "reliable",
)
ONLY_IF_UNLIKE = ("data", "training_rows", "elbo_per_row")


@dataclass
class SweptRun:
    """One run of a sweep. A refused one has no figures."""

    number: int
    overrides: list[str]
    folder: str
    figures: dict[str, Any] = field(default_factory=dict)
    data: str = ""  # equal for runs whose ELBOs are of the same cells
    optimized: dict[str, float] = field(default_factory=dict)


def table(trials: list[SweptRun], *, with_optimized: bool) -> str:
    """Runs on the same data stand together, and the groups are numbered if there are several."""
    groups = list(dict.fromkeys(trial.data for trial in trials if trial.figures))
    unlike = len(groups) > 1
    if unlike:
        trials = sorted(trials, key=lambda trial: groups.index(trial.data) if trial.figures else len(groups))
    shown = [
        {**t.figures, "data": groups.index(t.data) + 1, **t.optimized} if t.figures else {} for t in trials
    ]
    optimized = list(dict.fromkeys(name for trial in trials for name in trial.optimized if with_optimized))
    columns = [
        name
        for name in dict.fromkeys([*(c for c in COLUMNS if unlike or c not in ONLY_IF_UNLIKE), *optimized])
        if any(figures.get(name) is not None for figures in shown)
    ]
    shared = set.intersection(*(set(trial.overrides) for trial in trials))
    rows = [["run", *columns, "folder"]]
    for trial, figures in zip(trials, shown, strict=True):
        label = " ".join(override for override in trial.overrides if override not in shared)
        cells = [_cell(name, figures.get(name)) for name in columns]
        rows.append([label or str(trial.number), *cells, trial.folder if figures else "failed"])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    methods = {figures.get("inference") for figures in shown if figures}
    notes = {
        "These runs scored different rows or columns: compare only those with the same number under data.": (
            unlike
        ),
        "A higher ELBO is better. A gap of under 2 nats is weak evidence: prefer the simpler model.": groups,
        "Networks can overfit the elbo: compare them by held_out_elbo, in nats a row.": (
            "held_out_elbo" in columns
        ),
        "These runs used different methods; set inference= to compare models under one.": len(methods) > 1,
        "elbo_all_labellings adds log K! to a mixture's ELBO: use it to compare sizes.": (
            "elbo_all_labellings" in columns
        ),
        f"The sweeper was given {', '.join(optimized)}.": optimized,
    }
    return "\n".join(["", *lines, *(note for note, applies in notes.items() if applies)])


def _cell(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "NO"
    if isinstance(value, float):
        return f"{value:,.4f}" if "held_out" in name or "per_row" in name else f"{value:,.2f}"
    return "-" if value is None else str(value)
