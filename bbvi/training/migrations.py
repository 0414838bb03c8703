"""Checkpoints of each released format, brought up to the next."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Checkpoint = dict[str, Any]


def from_format_1(checkpoint: Checkpoint) -> Checkpoint:
    return checkpoint


MIGRATIONS: dict[int, Callable[[Checkpoint], Checkpoint]] = {1: from_format_1}
