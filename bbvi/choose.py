"""Which kind of inference a model, its data and the settings call for."""

from __future__ import annotations

from bbvi.amortized.inference import Amortized
from bbvi.auto.inference import BlackBox
from bbvi.conjugate.inference import closed_forms
from bbvi.core.model import Model
from bbvi.data.dataset import Dataset
from bbvi.inference import Inference
from bbvi.settings import Settings


def choose(model: Model, data: Dataset, settings: Settings) -> Inference:
    if model.family == "encoder" or settings.family == "encoder" or settings.encoder is not None:
        return Amortized(model, data, settings)
    if (inference := closed_forms(model, data, settings)) is not None:
        return inference
    return BlackBox(model, data, settings)
