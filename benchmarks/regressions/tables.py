"""Which columns of each public table make its regression, and how a fit of it is scored."""

import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import bbvi
from benchmarks import accuracy, references
from benchmarks.accuracy import Moments, read_moments

NAMES = ("wells", "roaches", "radon", "grouseticks", "verbagg", "insteval")


@dataclass(frozen=True)
class Regression:
    path: Path
    likelihood: str
    target: str
    features: list[str]
    groups: list[str]
    exposure: str | None = None
    reference: dict[str, Moments] | None = None

    def fit(self, **settings: Any) -> "bbvi.Posterior":
        model = bbvi.models.GLM(
            target=self.target,
            features=self.features,
            groups=self.groups,
            exposure=self.exposure,
            likelihood=self.likelihood,
        )
        return bbvi.fit(model, self.path, **settings)

    def errors(self, posterior: "bbvi.Posterior") -> dict[str, float]:
        """Each parameter's error, from the posterior's summary."""
        return accuracy.errors(accuracy.summary_moments(posterior.summary()), self.reference)

    def error(self, posterior: "bbvi.Posterior") -> float:
        return max(self.errors(posterior).values())


def load(name: str, data: Path | str) -> Regression:
    """The regression that `<name>.reference.json` describes.

    insteval has no such file: its reference is our own NUTS run, and None until that has been made.
    """
    path = Path(data) / "tables" / f"{name}.csv"
    if name == "insteval":
        own = references.saved(name)
        features, groups = ["service", "studage", "lectage"], ["s", "d"]
        return Regression(path, "normal", "y", features, groups, reference=own.moments if own else None)
    described = json.loads(path.with_suffix(".reference.json").read_text())
    columns = {field.name: described[field.name] for field in fields(Regression) if field.name in described}
    return Regression(path, **columns, reference=read_moments(described["parameters"]))
