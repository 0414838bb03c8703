"""A config as keywords. Every key is used or refused; nothing here needs torch but the user's own code."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Callable, Collection
from typing import Any

from bbvi.cli import sources
from bbvi.cli.app import Config
from bbvi.errors import InputError
from bbvi.settings import READING

SETTINGS = (
    "seed",
    "batch_size",
    "max_steps",
    "max_epochs",
    "early_stopping",
    "kl_weight",
    "kl_warmup",
    "free_bits",
    "precision",
    "draws",
)
FIT_KEYWORDS = {
    **{key: key for key in (*SETTINGS, "resume", "report")},
    **{f"{group}.name": group for group in ("inference", "family", "estimator", "objective")},
    **{f"data.{key}": key for key in (*READING, "validation")},
    "family.rank": "rank",
    "checkpoint.every_steps": "checkpoint_every_steps",
}
CODE_KEYS = ("model.source", "model.decoder", "likelihood.source", "likelihood.columns", "family.source")
MODEL_KEYS = {"columns": "data.columns", "text": "data.text", "likelihood": "likelihood"}
ELSEWHERE = {"data": "data.path", "output_dir": "hydra.run.dir", "devices": "trainer.devices"}
Keys = dict[str, Any]


def flatten(config: Config, known: Collection[str], open_sections: Collection[str] = ()) -> Keys:
    """The keys that have a value, as ``section.key``. Open sections are checked where they are used."""
    keys = {}
    for section, content in config.items():
        entries = (
            {f"{section}.{k}": v for k, v in content.items()}
            if isinstance(content, dict)
            else {section: content}
        )
        for key, value in entries.items():
            if key not in known and not (section in open_sections and key != section):
                raise InputError(f"There is no key {key}. {suggest(key, [*known, *open_sections])}")
            if value is not None:
                keys[key] = value
    return keys


def section(keys: Keys, name: str) -> Keys:
    return {key.partition(".")[2]: value for key, value in keys.items() if key.startswith(f"{name}.")}


def suggest(key: str, known: Collection[str]) -> str:
    if key in ELSEWHERE:
        return f"Did you mean {ELSEWHERE[key]}?"
    ending = [name for name in known if name.endswith(f".{key}") or name.startswith(f"{key}.")]
    last = key.rpartition(".")[2]
    similar = ending[:3] or ([last] if last in known else []) or difflib.get_close_matches(key, known)
    return f"Did you mean {' or '.join(similar)}?" if similar else "See --help."


def construct(kind: Callable[..., Any], arguments: Keys, title: str) -> Any:
    """``kind(**arguments)``, with a mistake named by its key on the command line."""
    parameters = inspect.signature(kind).parameters
    known = [MODEL_KEYS.get(name, f"model.{name}") for name in parameters]
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in arguments.keys() - parameters.keys():
            key = MODEL_KEYS.get(name, f"model.{name}")
            raise InputError(f"{key} does not apply to {title}, which takes {', '.join(known) or 'no keys'}.")
    for key, (name, parameter) in zip(known, parameters.items(), strict=True):
        variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if parameter.default is parameter.empty and not variadic and name not in arguments:
            raise InputError(f"{title} needs {key}.")
    return kind(**arguments)


def custom_code(keys: Keys) -> Keys:
    """The objects that the ``*.source`` keys and ``model.decoder`` name, under their keywords."""
    named = {
        "model": "model.source",
        "likelihood": "likelihood.source",
        "encoder": "family.source",
        "decoder": "model.decoder",
    }
    code = {name: sources.load(key, keys[key]) for name, key in named.items() if key in keys}
    if "likelihood.columns" in keys:
        if "likelihood" not in code:
            raise InputError("likelihood.columns needs likelihood=custom and likelihood.source=file.py:name.")
        columns = keys["likelihood.columns"]
        code["likelihood"].columns = [str(c) for c in (columns if isinstance(columns, list) else [columns])]
    return code


def instance(model: Any, arguments: Keys, seed: int) -> Any:
    """The user's model: a class is built from the other ``model.*`` keys."""
    if not isinstance(model, type):
        return construct(lambda: model, arguments, "a custom function")
    from bbvi.torch_state import seeded

    with seeded(seed):
        return construct(model, arguments, model.__name__)
