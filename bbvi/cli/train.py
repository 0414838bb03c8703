"""`bbvi-train`: a config becomes one call of `bbvi.fit`."""

from __future__ import annotations

import inspect
import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from hydra.utils import get_class, instantiate

from bbvi.cli import app
from bbvi.cli.keys import (
    CODE_KEYS,
    FIT_KEYWORDS,
    MODEL_KEYS,
    Keys,
    construct,
    custom_code,
    flatten,
    instance,
    section,
)
from bbvi.cli.sweep import Sweep, comparable
from bbvi.errors import InputError
from bbvi.settings import Settings

KNOWN = (*FIT_KEYWORDS, *CODE_KEYS, "data.path", "data.columns", "data.text", "likelihood.name")
OPEN_SECTIONS = ("model", "optimizer", "trainer")


def main(arguments: list[str] | None = None) -> None:
    sweep = Sweep()

    def task(config: app.Config, folder: Path) -> None:
        if HydraConfig.get().mode is RunMode.MULTIRUN:
            sweep.run(partial(train, comparable(config), folder), folder)
        else:
            train(config, folder)

    app.launch("config", task, arguments)
    if sweep.runs:
        print(sweep.table())
    if sweep.failed:
        sys.exit(1)


def train(config: app.Config, folder: Path) -> None:
    keys = flatten(config, KNOWN, OPEN_SECTIONS)
    if "resume" in keys:  # the run has its own settings, so the config's defaults must not speak
        keys = {key: value for key, value in keys.items() if _chosen(key, value)}
    _check(keys)
    keywords = {name: keys[key] for key, name in FIT_KEYWORDS.items() if key in keys}
    Settings.of(**{name: value for name, value in keywords.items() if name in Settings.__dataclass_fields__})

    import bbvi

    code = custom_code(keys)
    if "encoder" in code:
        keywords["encoder"] = code.pop("encoder")
    if optimizer := section(keys, "optimizer"):
        keywords["optimizer"] = _optimizer(optimizer)
    kind = code.get("model", _model_class(keys) if "model._target_" in keys else None)
    if "data.columns" in keys and kind is not None and not _takes_columns(kind):
        keywords["columns"] = keys.pop("data.columns")
    model, observed, path = (_resumed_model if "resume" in keys else _new_model)(keys, code)
    trainer = instantiate(section(keys, "trainer"), _convert_="all") or {}
    bbvi.fit(
        model, str(path), observed=observed, output_dir=folder, verbose=True, trainer=trainer, **keywords
    )


def _takes_columns(model: Any) -> bool:
    return isinstance(model, type) and "columns" in inspect.signature(model).parameters


def _chosen(key: str, value: Any) -> bool:
    """Whether the user set this key, as opposed to a default."""
    typed, group = app.typed_keys(), key.partition(".")[0]
    if group == "model":
        return key in typed or (key == "model._target_" and group in typed)
    return key in typed or group in typed or value != getattr(Settings(), FIT_KEYWORDS.get(key, ""), None)


def _check(keys: Keys) -> None:
    """The mistakes that can be told before torch is imported."""
    likelihood, resuming = keys.get("likelihood.name"), "resume" in keys
    if likelihood == "custom" and "likelihood.source" not in keys:
        raise InputError("likelihood=custom needs likelihood.source=file.py:name.")
    if "likelihood.source" in keys and likelihood not in (None, "custom"):
        raise InputError(f"likelihood.source needs likelihood=custom, not likelihood={likelihood}.")
    if section(keys, "optimizer") and "optimizer._target_" not in keys:
        raise InputError("optimizer.* keys need an optimiser, such as optimizer=adam.")
    if "model._target_" in keys and "model.source" in keys:
        raise InputError("model.source needs model=custom.")
    if not (resuming or "model._target_" in keys or {"model.source", "data.path"} <= keys.keys()):
        raise InputError(
            "model=custom needs model.source=file.py:name, data.path=FILE and model.observed=COLUMN."
        )
    if "data.path" in keys and not os.path.exists(os.path.expanduser(path := str(keys["data.path"]))):
        raise InputError(f"data.path: there is no file {path!r}.")


def _model_arguments(keys: Keys, code: Keys) -> Keys:
    """The constructor's keywords."""
    own = {
        k: v
        for k, v in section(keys, "model").items()
        if k not in ("_target_", "example", "source", "observed")
    }
    named = {name: keys.get(key, keys.get(f"{key}.name")) for name, key in MODEL_KEYS.items()}
    arguments = {**own, **{k: v for k, v in named.items() if v is not None}}
    return {**arguments, **{name: value for name, value in code.items() if name != "model"}}


def _new_model(keys: Keys, code: Keys) -> tuple[Any, str | None, Any]:
    arguments, path = _model_arguments(keys, code), keys.get("data.path")
    observed = str(keys["model.observed"]) if "model.observed" in keys else None
    if "model" in code:
        return instance(code["model"], arguments, keys.get("seed", 0)), observed, path
    if path is None:
        example = dict(keys.get("model.example", {}))
        if "path" not in example:
            raise InputError("This model has no example data; give data.path=FILE.")
        path = app.PACKAGE / "datasets" / example.pop("path")
        arguments = {**example, **arguments}
    return (
        construct(_model_class(keys), arguments, f"model={HydraConfig.get().runtime.choices['model']}"),
        observed,
        path,
    )


def _resumed_model(keys: Keys, code: Keys) -> tuple[Any, str | None, Any]:
    """The stored model. Keys that the user repeats go into it, so that `fit` can refuse a changed one."""
    from bbvi.training import checkpoint
    from bbvi.training.recipe import rebuild_model, require_code, with_stored_columns

    stored = checkpoint.read(str(keys["resume"]))
    recipe, path = stored["model"], keys.get("data.path", stored["source"]["path"])
    if path is None:
        raise InputError("That run was given its data in Python; name the same rows with data.path=FILE.")
    arguments = _model_arguments(keys, with_stored_columns(recipe, code))
    if not recipe["built_in"]:
        require_code(["model"], code)
        model = instance(code["model"], arguments, 0)
        return (
            model,
            keys.get("model.observed", recipe["observed"]),
            path,
        )
    kind = type(rebuild_model(recipe, code))
    if "model._target_" in keys and _model_class(keys) is not kind:
        raise InputError(f"A resumed run keeps its own settings: it has model={recipe['name']}.")
    model = construct(kind, {**recipe["arguments"], **arguments}, f"model={recipe['name']}")
    return model, keys.get("model.observed"), path


def _model_class(keys: Keys) -> type:
    try:
        return get_class(keys["model._target_"])
    except (ImportError, ValueError) as error:
        raise InputError(
            f"model._target_={keys['model._target_']} is not a class that can be imported."
        ) from error


def _optimizer(options: Keys) -> partial:
    import torch

    from bbvi.training.recipe import torch_optimizer

    make = partial(torch_optimizer(str(options.pop("_target_")).removeprefix("torch.optim.")), **options)
    try:
        make([torch.zeros(1, 1)])
    except (TypeError, ValueError) as error:
        raise InputError(f"optimizer: {error}") from None
    return make
