"""Which kind of inference a model, its data and the settings call for."""

from __future__ import annotations

from bbvi.core.model import Model
from bbvi.data.dataset import Dataset
from bbvi.inference.base import Inference
from bbvi.settings import Settings


def choose(model: Model, data: Dataset, settings: Settings) -> Inference:
    from bbvi.inference.blackbox import BlackBox

    return BlackBox(model, data, settings)
