"""Checkpoints of each released format, brought up to the next."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any

import torch

from bbvi.training import format_1

Checkpoint = dict[str, Any]


def from_format_1(checkpoint: Checkpoint) -> Checkpoint:
    _without_probes(checkpoint)
    _without_parts(checkpoint)
    _with_fixed_priors(checkpoint["model"])
    if checkpoint["model"]["name"] == "glm" and "posterior" in checkpoint:
        _with_formula(checkpoint["posterior"]["learned"], checkpoint["model"]["arguments"])
    format_1.checkpoint(checkpoint)
    return checkpoint


def _without_probes(checkpoint: Checkpoint) -> None:
    """Its code cannot be checked. A hash of its data and figures sets its draws apart from other runs'."""
    training = checkpoint.get("training", {})
    training["probes"] = None
    if saved := checkpoint.get("posterior"):
        saved.get("learned", {})["fingerprints"] = [training.get("data")]  # by which its own rows are known
        described = training.get("data"), checkpoint.get("settings"), saved.get("figures")
        saved |= {
            "probes": None,
            "identity": int(hashlib.sha256(repr(described).encode()).hexdigest(), 16) >> 192,
        }


def _without_parts(checkpoint: Checkpoint) -> None:
    """It does not say how its draws were made, so its parameters have no verdicts of their own."""
    checkpoint.get("posterior", {}).get("figures", {})["parts"] = None


def _with_fixed_priors(model: dict[str, Any]) -> None:
    """A regression's default priors did not follow the data. It stored the other scales as numbers."""
    arguments = model["arguments"]
    if model["name"] == "glm" and arguments.get("likelihood") in ("gamma", "negative_binomial"):
        arguments["concentration_prior"] = arguments["concentration_prior"] or 2.0


def _with_formula(learned: dict[str, Any], arguments: dict[str, Any]) -> None:
    """A regression had one predictor, of main effects and of an intercept for each group."""
    levels, features, groups = learned["levels"], learned["features"], learned["groups"]
    columns = [
        [(name, at)]
        for name in features
        for at in (range(1, len(levels[name])) if name in levels else [None])
    ]
    zero, one = torch.zeros(1, dtype=torch.float64), torch.ones(1, dtype=torch.float64)
    parents = {child: (f"{parent}_effect", codes) for child, (parent, codes) in learned["parents"].items()}
    terms = [*features, *(f"(1 | {name})" for name in groups)]
    predictor = {
        "fixed": {
            "columns": [[], *columns],
            "mean": torch.cat([zero, learned["mean"]]),
            "sd": torch.cat([one, learned["sd"]]),
        },
        "groups": [
            {"group": name, "columns": [[]], "mean": zero, "sd": one, "parent": parents.get(name)}
            for name in groups
        ],
        "smooths": [],
        "offsets": [],
        "exposure": learned["exposure"],
        "offset": float(learned["log_exposure"]),
        "centre": float(learned["calibration"]["centre"]),
        "unit": float(learned["calibration"]["unit"]),
        "start": zero.repeat(1 + len(columns)),
        "has_cutpoints": False,
    }
    learned |= {
        "formula": f"{learned['target']} ~ {' + '.join(terms) or 1}",
        "predictors": {"": predictor},
        "factors": [name for name in levels if name not in groups],
        "numbers": [
            name for name in (*features, learned["exposure"], *learned["reads"]) if name not in levels
        ],
        "trials": arguments["trials"],
        **dict.fromkeys(["weights", "censored"]),
        **{name: {} for name in ("derived", "summaries", "latents")},
    }


MIGRATIONS: dict[int, Callable[[Checkpoint], Checkpoint]] = {1: from_format_1}
