"""A config as keywords. Every key is used or refused, and nothing here needs torch."""

from __future__ import annotations

import difflib
from collections.abc import Collection
from typing import Any

from omegaconf import OmegaConf

from bbvi.cli.arguments import CONF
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
    "effort",
)
FIT_KEYWORDS = {
    **{key: key for key in (*SETTINGS, "resume", "report", "store_data")},
    **{f"{group}.name": group for group in ("inference", "family", "estimator", "objective")},
    **{f"data.{key}": key for key in (*READING, "validation")},
    "family.rank": "rank",
    "family.head": "head",
    "family.columns": "encoder_columns",
    "objective.alpha": "alpha",
    "checkpoint.every_steps": "checkpoint_every_steps",
}
LIKELIHOOD_KEYS = ("likelihood.name", "likelihood.source", "likelihood.columns")
MODEL_KEYS = {"columns": "data.columns", "text": "data.text", "likelihood": "likelihood"}
ELSEWHERE = {"data": "data.path", "output_dir": "hydra.run.dir", "devices": "trainer.devices"}
Config = dict[str, Any]  # nested, as in the YAML
Keys = dict[str, Any]  # by ``section.key``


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


def nested(keys: Keys) -> Config:
    config: Config = {}
    for key, value in keys.items():
        name, _, inner = key.partition(".")
        config[name] = {**config.get(name, {}), inner: value} if inner else value
    return config


def section(keys: Keys, name: str) -> Keys:
    return {key.partition(".")[2]: value for key, value in keys.items() if key.startswith(f"{name}.")}


def suggest(key: str, known: Collection[str]) -> str:
    if key in ELSEWHERE:
        return f"Did you mean {ELSEWHERE[key]}?"
    ending = [name for name in known if name.endswith(f".{key}") or name.startswith(f"{key}.")]
    last = key.rpartition(".")[2]
    similar = ending[:3] or ([last] if last in known else []) or difflib.get_close_matches(key, known)
    return f"Did you mean {' or '.join(similar)}?" if similar else "See --help."


def has_code(keys: Keys, group: str) -> bool:
    return f"{group}.source" in keys or f"{group}._target_" in keys


def with_code(config: Config, groups: Collection[str]) -> list[str]:
    """The groups that name the user's code, and so may have any keys."""
    return [
        group
        for group in groups
        if has_code(flatten({group: config.get(group, {})}, [group], [group]), group)
    ]


def packaged(group: str, option: str) -> Config:
    """The keys and defaults of one of bbvi's own options."""
    file = CONF / group / f"{option}.yaml"
    content: Any = OmegaConf.to_container(OmegaConf.load(file)) if file.is_file() else {}
    return content
