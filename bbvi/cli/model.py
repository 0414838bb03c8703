"""The model of a config and its data: new, or that of a run to resume."""

from __future__ import annotations

import inspect
from typing import Any

from hydra.core.hydra_config import HydraConfig

from bbvi.cli import parts
from bbvi.cli.app import from_start
from bbvi.cli.arguments import PACKAGE
from bbvi.cli.keys import MODEL_KEYS, Keys, has_code, section
from bbvi.errors import InputError

NOT_KEYWORDS = ("source", "_target_", "_convert_", "example", "observed")


def fit_arguments(keys: Keys, seed: int, stored: dict[str, Any] | None) -> Keys:
    """``model``, ``data``, ``observed`` and ``coords``; also ``columns``, if the model does not take it."""
    kind = parts.code_of(keys, "model") if has_code(keys, "model") else None
    path = from_start(keys["data.path"]) if "data.path" in keys else None
    code, arguments = parts.model_code(keys), constructor_keywords(keys)
    observed = keys.get("model.observed")
    beside: Keys = {"observed": observed if observed is None or isinstance(observed, list) else str(observed)}
    beside["coords"] = section(keys, "coords") or None
    if "columns" in arguments and kind is not None and not _takes_columns(kind):
        beside["columns"] = arguments.pop("columns")
    if stored:
        model = _resumed(kind, arguments, code, stored["model"], seed)
        if (path := path or stored["source"]["path"]) is None:
            raise InputError("That run was given its data in Python; name the same rows with data.path=FILE.")
        return {"model": model, "data": path, **beside}
    if path is None:
        example = dict(keys.get("model.example", {}))
        if "path" not in example:
            raise InputError("This model has no example data; give data.path=FILE.")
        path = str(PACKAGE / "datasets" / example.pop("path"))
        if "formula" in arguments:  # which names its own columns
            example = {name: value for name, value in example.items() if name not in ("target", "columns")}
        arguments = {**example, **arguments}
    title = None if "model.source" in keys else HydraConfig.get().runtime.choices.get("model")
    model = parts.instance(kind, arguments | code, seed, title=title and f"model={title}")
    return {"model": model, "data": path, **beside}


def constructor_keywords(keys: Keys) -> Keys:
    own = {name: value for name, value in section(keys, "model").items() if name not in NOT_KEYWORDS}
    others = {name: keys.get(key, keys.get(f"{key}.name")) for name, key in MODEL_KEYS.items()}
    return own | {name: value for name, value in others.items() if value is not None}


def _takes_columns(kind: Any) -> bool:
    return isinstance(kind, type) and "columns" in inspect.signature(kind).parameters


def _resumed(kind: Any, arguments: Keys, code: Keys, recipe: dict[str, Any], seed: int) -> Any:
    """Keys that the user repeats go into the stored model, so that `fit` can refuse a changed one."""
    from bbvi.training.recipe import rebuild_model, require_code, with_stored_columns

    arguments = arguments | with_stored_columns(recipe, code)
    if not recipe["built_in"]:
        require_code(["model"], {} if kind is None else {"model": kind})
        return parts.instance(kind, arguments, seed)
    own, title = type(rebuild_model(recipe, code)), f"model={recipe['name']}"
    if kind not in (None, own):
        raise InputError(f"A resumed run keeps its own settings: it has {title}.")
    return parts.instance(own, {**recipe["arguments"], **arguments}, seed, title=title)
