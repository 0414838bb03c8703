"""Variational inference that needs no tuning and says when it is wrong."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bbvi import models
    from bbvi.core.distributions import Flat, Ordered
    from bbvi.errors import InputError
    from bbvi.fitting import fit, fit_density
    from bbvi.module import ELBOModule
    from bbvi.posterior import Posterior
    from bbvi.runs.load import load

__all__ = ["ELBOModule", "Flat", "InputError", "Ordered", "Posterior", "fit", "fit_density", "load", "models"]

# Names resolve on first use, so that the command line can answer before torch is imported.
_HOMES = {
    "ELBOModule": "bbvi.module",
    "Flat": "bbvi.core.distributions",
    "InputError": "bbvi.errors",
    "Ordered": "bbvi.core.distributions",
    "Posterior": "bbvi.posterior",
    "fit": "bbvi.fitting",
    "fit_density": "bbvi.fitting",
    "load": "bbvi.runs.load",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    if name in __all__:
        return importlib.import_module(f"bbvi.{name}")
    raise AttributeError(f"module 'bbvi' has no attribute {name!r}")
