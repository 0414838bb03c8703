"""Checkpoints of each released format, brought up to the next."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any

Checkpoint = dict[str, Any]


def from_format_1(checkpoint: Checkpoint) -> Checkpoint:
    _without_probes(checkpoint)
    _with_fixed_priors(checkpoint["model"])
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


def _with_fixed_priors(model: dict[str, Any]) -> None:
    """A regression's default priors did not follow the data. It stored the other scales as numbers."""
    arguments = model["arguments"]
    if model["name"] == "glm" and arguments.get("likelihood") in ("gamma", "negative_binomial"):
        arguments["concentration_prior"] = arguments["concentration_prior"] or 2.0


MIGRATIONS: dict[int, Callable[[Checkpoint], Checkpoint]] = {1: from_format_1}
