"""The objects that a config names, by ``source`` or ``_target_``. Nothing here reads a run's folder."""

from __future__ import annotations

import inspect
import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.utils import get_object, instantiate

from bbvi.cli import sources
from bbvi.cli.keys import MODEL_KEYS, Keys, has_code, section
from bbvi.errors import InputError

# They name the object, or tell Hydra how to build it, and so are no keywords of it.
NAMING = ("name", "source", "_target_", "_partial_", "_convert_")


def built(keys: Keys, seed: int) -> Keys:
    """The keys, with objects in place of nested ``_target_``s. Networks start from the seed and their key."""
    from bbvi.torch_state import seeded

    keys = dict(keys)
    for key, value in keys.items():
        if targets := list(_targets(value)):
            for target in targets:
                sources.make_importable(target, HydraConfig.get().runtime.cwd)
            with seeded(seed, zlib.crc32(key.encode())):
                keys[key] = instantiate({key: value}, _convert_="all")[key]
    return keys


def _targets(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and "_target_" in value:
        yield str(value["_target_"])
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _targets(item)


def named(keys: Keys, key: str) -> Any:
    """What a key names as ``file.py:name``, unless it has been built already."""
    value = keys[key]
    return value if callable(value) else sources.load(key, value, HydraConfig.get().runtime.cwd)


def code_of(keys: Keys, group: str) -> Any:
    """The function, class or network that a group's ``source`` or ``_target_`` names."""
    if f"{group}.source" in keys:
        return named(keys, f"{group}.source")
    target = str(keys[f"{group}._target_"])
    sources.make_importable(target, HydraConfig.get().runtime.cwd)
    try:
        return get_object(target)
    except (ImportError, ValueError) as error:
        raise InputError(f"{group}._target_={target} cannot be imported.") from error


def options_of(keys: Keys, group: str) -> Keys:
    return {name: value for name, value in section(keys, group).items() if name not in NAMING}


def _check_keywords(parameters: list[inspect.Parameter], arguments: Keys, title: str, group: str) -> None:
    def key(name: str) -> str:
        return MODEL_KEYS[name] if group == "model" and name in MODEL_KEYS else f"{group}.{name}"

    own = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    unknown = [name for name in arguments if name not in own]
    if unknown and not any(p.kind is p.VAR_KEYWORD for p in parameters):
        known = ", ".join(map(key, own)) or "no keys"
        raise InputError(f"{key(unknown[0])} does not apply to {title}, which takes {known}.")
    if missing := [key(name) for name, p in own.items() if p.default is p.empty and name not in arguments]:
        raise InputError(f"{title} needs {' and '.join(missing)}.")


def instance(code: Any, arguments: Keys, seed: int, group: str = "model", title: str | None = None) -> Any:
    """A function or a network as it is; a class built from the group's other keys."""
    if not isinstance(code, type):
        _check_keywords([], arguments, "a custom function", group)
        return code
    from bbvi.torch_state import seeded

    _check_keywords(
        list(inspect.signature(code).parameters.values()), arguments, title or code.__name__, group
    )
    with seeded(seed) if group == "model" else seeded(seed, zlib.crc32(group.encode())):
        return code(**arguments)


def seed_of(stored: dict[str, Any]) -> int:
    """The seed that a run's networks were built from."""
    return stored["settings"]["values"].get("seed", 0)


def model_code(keys: Keys) -> Keys:
    """The user's likelihood and decoder, under the model's keywords for them."""
    homes = {"likelihood": "likelihood.source", "decoder": "model.decoder"}
    code = {name: named(keys, key) for name, key in homes.items() if key in keys}
    if "likelihood.columns" in keys:
        if "likelihood" not in code:
            raise InputError("likelihood.columns needs likelihood=custom and likelihood.source=file.py:name.")
        columns = keys["likelihood.columns"]
        code["likelihood"].columns = [str(c) for c in (columns if isinstance(columns, list) else [columns])]
    return code


def family_code(keys: Keys, seed: int, stored: dict[str, Any] | None) -> Keys:
    """``guide=`` under ``family=custom``, or for a ``stored`` run that had one; otherwise ``encoder=``."""
    if not has_code(keys, "family"):
        return {}
    code, options = code_of(keys, "family"), options_of(keys, "family")
    had_guide = stored is not None and "guide" in stored["settings"]["code"]
    if keys.get("family.name", "custom" if had_guide else None) == "custom":
        return {"guide": instance(code, options, seed, "family")}
    options = {name: value for name, value in options.items() if name not in ("head", "columns")}
    return {"encoder": instance(code, options, seed, "family") if options else code}


def factory(keys: Keys, group: str) -> partial:
    """An optimiser but for its parameters, or a scheduler but for its optimiser."""
    import torch

    kind, options = code_of(keys, group), options_of(keys, group)
    title = getattr(kind, "__name__", repr(kind))
    if not callable(kind):
        raise InputError(f"{group}._target_ must name a class or a function.")
    _check_keywords(list(inspect.signature(kind).parameters.values())[1:], options, title, group)
    make = partial(kind, **options)
    if getattr(kind, "__module__", "").startswith("torch.optim"):  # so that bad values end here
        parameters = [torch.zeros(1, 1)]
        try:
            make(parameters if group == "optimizer" else torch.optim.Adam(parameters))
        except (TypeError, ValueError) as error:
            raise InputError(f"{group}: {error}") from None
    return make


def trainer_options(keys: Keys) -> Keys:
    """Callbacks and loggers may each have a name, as they must to be merged across config files."""
    options = section(keys, "trainer")
    for name in ("callbacks", "logger", "plugins"):
        if isinstance(options.get(name), dict):
            options[name] = [item for item in options[name].values() if item is not None]
    for name, kind in (("callbacks", "Callback"), ("logger", "Logger")):
        items = options[name] if isinstance(options.get(name), list) else [options.get(name)]
        if any(isinstance(item, str | dict) for item in items):
            raise InputError(f"Each of trainer.{name} needs a _target_ that names a Lightning {kind}.")
    return options
