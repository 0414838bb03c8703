"""`fit` and `fit_density`."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl
from torch import Tensor

from bbvi.module import ELBOModule
from bbvi.posterior import Posterior


def fit(model: Callable[..., Any], data: Any, *, observed: str | None = None, **settings: Any) -> Posterior:
    module = ELBOModule(model, data, observed=observed, **settings)
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    pl.Trainer(accelerator="cpu", max_epochs=1, barebones=True).fit(module)
    return module.posterior()


def fit_density(log_density: Callable[[Tensor], Tensor], dim: int, **settings: Any) -> Posterior:
    from bbvi.models.density import Density

    return fit(Density(log_density, dim), {"row": [0.0]}, **settings)
