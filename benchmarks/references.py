"""References that no one has published: made once with NUTS and kept on disk."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.accuracy import Moments, read_moments
from benchmarks.measure import OUTPUTS


class Reference(NamedTuple):
    moments: dict[str, Moments]
    seconds: float


def saved(name: str) -> Reference | None:
    if not _path(name).exists():
        return None
    record = json.loads(_path(name).read_text())
    return Reference(read_moments(record["parameters"]), record["seconds"])


def cached(name: str, compute: Callable[[], Reference]) -> Reference:
    """The saved reference, computed and saved first if there is none."""
    if reference := saved(name):
        return reference
    reference = compute()
    parameters = {label: moments._asdict() for label, moments in reference.moments.items()}
    _path(name).parent.mkdir(parents=True, exist_ok=True)
    _path(name).write_text(json.dumps({"parameters": parameters, "seconds": reference.seconds}, indent=1))
    return reference


def _path(name: str) -> Path:
    return OUTPUTS / "references" / f"{name}.json"
