"""Variational inference that needs no tuning and says when it is wrong."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bbvi import distributions, models, objectives
    from bbvi.distributions import Flat, Ordered
    from bbvi.errors import InputError
    from bbvi.results.posterior import Posterior
    from bbvi.training.fitting import fit, fit_density
    from bbvi.training.load import load
    from bbvi.training.module import ELBOModule
    from bbvi.training.prior import prior_predictive

__all__ = [
    "ELBOModule",
    "Flat",
    "InputError",
    "Ordered",
    "Posterior",
    "distributions",
    "fit",
    "fit_density",
    "load",
    "models",
    "objectives",
    "prior_predictive",
]

# Names resolve on first use, so that the command line can answer before torch is imported.
_HOMES = {
    "ELBOModule": "bbvi.training.module",
    "Flat": "bbvi.distributions",
    "InputError": "bbvi.errors",
    "Ordered": "bbvi.distributions",
    "Posterior": "bbvi.results.posterior",
    "fit": "bbvi.training.fitting",
    "fit_density": "bbvi.training.fitting",
    "load": "bbvi.training.load",
    "prior_predictive": "bbvi.training.prior",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    if name in __all__:
        return importlib.import_module(f"bbvi.{name}")
    raise AttributeError(f"module 'bbvi' has no attribute {name!r}")
