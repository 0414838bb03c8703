"""Families by name, and in checkpoints."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from bbvi.families.family import Family
from bbvi.families.flow import Flow
from bbvi.families.gaussian import Gaussian
from bbvi.families.low_rank import LowRank, MeanField
from bbvi.families.refinement import Adjusted, Refinement
from bbvi.settings import Settings
from bbvi.torch_state import seeded

REFINEMENTS: dict[str, type[Refinement]] = {kind.name: kind for kind in (Adjusted, MeanField, LowRank, Flow)}


def refined(family: Family, name: str, settings: Settings) -> Family:
    """The named family, started from a fitted Gaussian."""
    with seeded(settings.seed):
        return replace(family, continuous=REFINEMENTS[name](family.frame, settings))


def family_snapshot(family: Family) -> dict[str, Any]:
    continuous = family.continuous
    return {
        "frame": dict(vars(family.frame)),
        "refinement": None
        if isinstance(continuous, Gaussian)
        else [continuous.name, continuous.state_dict()],
        "logits": {name: value.detach() for name, value in family.logits.items()},
    }


def restored_family(snapshot: dict[str, Any], settings: Settings) -> Family:
    family = Family(Gaussian(**snapshot["frame"]), snapshot["logits"])
    if snapshot["refinement"]:
        name, weights = snapshot["refinement"]
        family = refined(family, name, settings)
        assert isinstance(family.continuous, Refinement)
        family.continuous.load_state_dict(weights)
    return family
