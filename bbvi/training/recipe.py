"""How a checkpoint names its model and settings. Names are looked up only among bbvi's and torch's own."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from bbvi import models
from bbvi.core.model import Model
from bbvi.errors import InputError
from bbvi.likelihoods import resolve
from bbvi.models.custom.density import Density
from bbvi.models.custom.model import Custom
from bbvi.settings import Settings, is_open
from bbvi.torch_state import scope
from bbvi.training.plain import plain, split_code

CAPS = ("max_steps", "max_epochs")  # the settings that a resumed run may change
CODE_KEYS = {
    "model": "model.source",
    "likelihood": "likelihood.source",
    "encoder": "family.source",
    "guide": "family.source",
}
CODE_KEYS |= {name: f"{name}.source" for name in ("objective", "optimizer", "scheduler")}


def describe_model(model: Model) -> dict[str, Any]:
    arguments, code = split_code(model.arguments)
    name = getattr(model, "name", "custom")
    built_in = _built_in(name) is type(model)
    return {
        "name": name,
        "built_in": built_in,
        "observed": (model.several or model.observed) if isinstance(model, Custom) else None,
        "coords": model.labels if isinstance(model, Custom) else {},
        "arguments": arguments,
        "code": code,
        "likelihood_columns": list(getattr(model, "extras", ())) if "likelihood" in code else [],
    }


def own_code(model: Model) -> list[str]:
    """The keywords through which the user's own code is part of the model."""
    description = describe_model(model)
    return description["code"] if description["built_in"] else ["model"]


def with_stored_columns(recipe: dict[str, Any], code: dict[str, Any]) -> dict[str, Any]:
    """The code passed again, its likelihood reading the columns that it read in the run."""
    columns, likelihood = recipe.get("likelihood_columns"), code.get("likelihood")
    if not columns or not callable(likelihood) or getattr(likelihood, "columns", None):
        return code
    return code | {"likelihood": resolve(likelihood, columns)}


def rebuild_model(recipe: dict[str, Any], code: dict[str, Any]) -> Any:
    """The model as the user gave it to `fit`, from the stored arguments and the ``code`` passed again."""
    needed = recipe["code"] if recipe["built_in"] else ["model"]
    require_code(needed, code)
    if name := min(code.keys() - set(needed), default=None):
        raise InputError(f"This run has no custom {name}, so leave {name}= ({_key(name)}) out.")
    if recipe["name"] == Density.name:
        return Density(code["model"], **recipe["arguments"])
    if not recipe["built_in"]:
        return code["model"]
    if (kind := _built_in(recipe["name"])) is None:
        raise InputError(f"This bbvi has no model {recipe['name']!r}.")
    return kind(**recipe["arguments"], **with_stored_columns(recipe, code))


def require_code(needed: list[str], given: dict[str, Any]) -> None:
    if name := min(set(needed) - given.keys(), default=None):
        raise InputError(
            f"This run used a custom {name}, and code is never loaded from a run's folder. "
            f"Pass it again: {name}= in Python, {_key(name)}=file.py:name on the command line."
        )


def check_same_model(recipe: dict[str, Any], model: Model) -> None:
    """Refuse a model other than the run's. The priors and labels that it leaves open become the run's."""
    left_open = [name for name in model.open_priors if model.arguments[name] is None]
    if kept := {name: recipe["arguments"][name] for name in left_open if recipe["arguments"].get(name)}:
        model.arguments |= kept
        with scope(model.dtype):
            model.adopt(model.learned)
    if isinstance(model, Custom) and not model.labels and recipe.get("coords"):
        model.labels = recipe["coords"]
        model.learned["coords"] = model.learned.get("coords", {}) | model.labels
    now = describe_model(model)
    before, after = ({"model": r["name"], "observed": r["observed"], **r["arguments"]} for r in (recipe, now))
    for description, values in ((recipe, before), (now, after)):
        values.update(dict.fromkeys(description["code"], "custom"))
    _refuse_changes(before, after, list({**before, **after}))


def describe_settings(settings: Settings) -> dict[str, Any]:
    given = settings.given()
    if optimizer := _describe_optimizer(given.get("optimizer")):
        given["optimizer"] = optimizer
    values, code = split_code(given)
    return {"values": values, "code": code}


def resumed_settings(stored: dict[str, Any], given: dict[str, Any], family: str) -> dict[str, Any]:
    """The run's own settings, with its code passed again and perhaps new caps. ``family`` is auto's."""
    given = {name: value for name, value in given.items() if value is not None}
    require_code(stored["code"], given)
    values = dict(stored["values"])
    asked = vars(Settings.of(**{k: v for k, v in values.items() if k != "optimizer"} | given)).copy()
    asked["optimizer"] = _describe_optimizer(asked["optimizer"]) or asked["optimizer"]
    asked |= {name: getattr(Settings, name) for name in given if is_open(given[name])}
    before = {**vars(Settings()), **values}
    if family == "encoder" and {before["family"], asked["family"]} == {"auto", "encoder"}:
        given.pop("family", None)  # two names for the same thing
    _refuse_changes(before, asked, [name for name in given if name not in (*CAPS, *stored["code"])])
    if "optimizer" in values:
        values["optimizer"] = rebuild_optimizer(values["optimizer"])
    return {**values, **given}


def rebuild_optimizer(described: dict[str, Any]) -> Callable[..., torch.optim.Optimizer]:
    return partial(torch_optimizer(described["name"]), **described["options"])


def torch_optimizer(name: str) -> Callable[..., torch.optim.Optimizer]:
    kind = getattr(torch.optim, name, None)
    if not (isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)):
        raise InputError(f"torch.optim has no optimiser {name!r}.")
    return kind


def _describe_optimizer(make: Callable[..., Any] | None) -> dict[str, Any] | None:
    kind, options = (make.func, make.keywords) if isinstance(make, partial) else (make, {})
    name = getattr(kind, "__name__", "")
    return (
        {"name": name, "options": plain(options)}
        if name and getattr(torch.optim, name, None) is kind
        else None
    )


def _refuse_changes(before: dict[str, Any], after: dict[str, Any], names: list[str]) -> None:
    for name in names:
        old, new = before.get(name), after.get(name)
        if _comparable(old) != _comparable(new):
            raise InputError(f"A resumed run keeps its own settings: it has {name}={old!r}, not {new!r}.")


def _comparable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _comparable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_comparable(item) for item in value]
    return value.tolist() if torch.is_tensor(value) else value


def _built_in(name: str) -> type[Model] | None:
    exported = (getattr(models, export) for export in getattr(models, "__all__", ()))
    return next((kind for kind in exported if getattr(kind, "name", None) == name), None)


def _key(name: str) -> str:
    return CODE_KEYS.get(name, f"model.{name}")
