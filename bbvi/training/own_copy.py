"""The `Model` that a fit works on."""

from __future__ import annotations

import copy
from typing import Any

from torch import nn

from bbvi.core.model import Model
from bbvi.errors import InputError
from bbvi.families.guide import Guide
from bbvi.models.custom.model import Custom
from bbvi.settings import Settings
from bbvi.training.reach import Reached

MODEL_KEYWORDS = (
    "likelihood",
    "columns",
    "text",
    "coords",
)  # a model's, which `fit` takes as the command line does


def own_copy(model: Any, observed: Any, **keywords: Any) -> Model:
    """A fit learns scaling and levels, so it takes a copy. The user's own weights are trained in place."""
    copied = _copy(model, observed, keywords)
    reached = Reached([*filter(callable, copied.arguments.values()), type(copied).forward])
    if list(reached.parameters()):
        copied.reached = reached.to(copied.dtype)
    return copied


def own_guide(settings: Settings) -> Guide:
    """It holds the weights that the user's guide and objective reach, so that they are trained too."""
    guide, objective = Guide(settings), settings.objective
    guide.reached = Reached([settings.guide] if settings.guide else [])
    if callable(objective):
        guide.auxiliary = nn.ModuleList(
            [Reached([objective]), *([objective] if isinstance(objective, nn.Module) else [])]
        )
    return guide


def _copy(model: Any, observed: Any, keywords: dict[str, Any]) -> Model:
    if isinstance(model, type):
        raise InputError(f"The model must be an instance, not a class: write {model.__name__}(...).")
    if not callable(model):
        raise InputError(f"The model must be a callable (latent, batch) -> Distribution, not {model!r:.80}.")
    if not isinstance(model, Model):
        if name := min(keywords.keys() - {"coords"}, default=None):
            raise InputError(f"{name} does not apply to a model of your own.")
        return Custom(model, observed, **keywords)
    if observed is not None and model.arguments.get("target", "") is None:
        keywords["target"] = observed
    if keywords:
        model = _with_arguments(model, keywords)
    if observed not in (None, model.observed):
        raise InputError(f"{type(model).__name__} knows what it observes; leave observed={observed!r} out.")
    return copy.deepcopy(model, {id(code): code for code in model.arguments.values() if callable(code)})


def _with_arguments(model: Model, keywords: dict[str, Any]) -> Model:
    kind = type(model)
    for name in keywords:
        if name not in model.arguments:
            raise InputError(f"{name} does not apply to {kind.__name__}.")
        if model.arguments[name] is not None:
            raise InputError(f"{name} is given both to {kind.__name__} and to the fit; leave one out.")
    return kind(**model.arguments | keywords)
