"""The `Model` that a fit works on."""

from __future__ import annotations

import copy
from typing import Any

from bbvi.core.model import Model
from bbvi.errors import InputError
from bbvi.models.custom import Custom


def own_copy(model: Any, observed: str | None) -> Model:
    """A fit learns scaling and levels, so it takes a copy. The user's own networks are trained in place."""
    if isinstance(model, type) or not callable(model):
        raise InputError(f"The model must be a callable (latent, batch) -> Distribution, not {model!r:.80}.")
    if not isinstance(model, Model):
        return Custom(model, observed)
    if observed not in (None, model.observed):
        raise InputError(f"{type(model).__name__} knows what it observes; leave observed={observed!r} out.")
    return copy.deepcopy(model, {id(code): code for code in model.arguments.values() if callable(code)})
