"""`bbvi-train`: a config becomes one call of `bbvi.fit`."""

from __future__ import annotations

import os
from functools import partial
from typing import TYPE_CHECKING, Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from bbvi.cli import app, model, parts
from bbvi.cli.figures import figures_of, for_sweeper, optimized
from bbvi.cli.keys import (
    FIT_KEYWORDS,
    LIKELIHOOD_KEYS,
    Config,
    Keys,
    flatten,
    has_code,
    nested,
    packaged,
    with_code,
)
from bbvi.cli.sweep import Multirun
from bbvi.errors import InputError
from bbvi.settings import Settings

if TYPE_CHECKING:
    from bbvi.results.posterior import Posterior

FACTORIES = {
    "optimizer": "an optimiser, such as optimizer=adam",
    "scheduler": "a scheduler, such as scheduler=step",
}
REPLACEABLE = ("family", "objective")  # once they name the user's code, their keys are for that code
KNOWN = (
    *FIT_KEYWORDS,
    *LIKELIHOOD_KEYS,
    *(f"{group}.source" for group in REPLACEABLE),
    "data.path",
    "data.columns",
    "data.text",
    "optimized_metric",
)
DEFAULT_MODEL = "gmm"


def main(arguments: list[str] | None = None) -> None:
    sweep = Multirun()
    with sweep.reported():
        app.launch("config", partial(_job, sweep), arguments, sweep)


def _job(sweep: Multirun, composed: DictConfig) -> float | list[float] | None:
    config, run = app.resolved(composed), partial(train, composed=composed)
    if HydraConfig.get().mode is RunMode.MULTIRUN:
        return sweep.run(run, config)
    return for_sweeper(optimized(figures_of(run(config)), config.get("optimized_metric")))


def train(config: Config, composed: DictConfig) -> Posterior:
    """Fit what ``config`` describes; ``composed`` is the same with its interpolations unresolved."""
    replaced = with_code(config, REPLACEABLE)
    keys = flatten(config, KNOWN, ["model", "coords", "trainer", *FACTORIES, *replaced])
    if "resume" in keys:  # the run has its own settings, so the config's defaults must not speak
        keys = {key: value for key, value in keys.items() if _chosen(key, value)}
        config = nested(keys)
    _check(keys)
    own = {key: value for key, value in keys.items() if key.partition(".")[0] not in replaced}
    keywords = {name: own[key] for key, name in FIT_KEYWORDS.items() if key in own}
    seed = Settings.of(**{k: v for k, v in keywords.items() if k in Settings.__dataclass_fields__}).seed

    import bbvi
    from bbvi.training import checkpoint

    stored = None
    if "resume" in keys:
        keywords["resume"] = app.from_start(keys["resume"])
        stored = checkpoint.read(keywords["resume"])
        seed = parts.seed_of(stored)
    keys = parts.built(keys, seed)
    keywords |= parts.family_code(keys, seed, stored)
    if "encoder" in keywords:
        keywords |= {"family": keys.get("family.name"), "head": keys.get("family.head")}
        keywords["encoder_columns"] = keys.get("family.columns")
    if "objective" in replaced:
        options = parts.options_of(keys, "objective")
        keywords["objective"] = parts.instance(parts.code_of(keys, "objective"), options, seed, "objective")
    keywords |= {group: parts.factory(keys, group) for group in FACTORIES if has_code(keys, group)}
    keywords |= model.fit_arguments(keys, seed, stored)
    folder = app.output_folder(_record(config, composed))
    return bbvi.fit(output_dir=folder, verbose=True, trainer=parts.trainer_options(keys), **keywords)


def _record(config: Config, composed: DictConfig) -> str:
    """The run's config.yaml. A logger's keys stay as written, since they may resolve to a password."""
    record = _escaped(config)
    if config.get("trainer", {}).get("logger"):
        written: Any = OmegaConf.to_container(composed.trainer)
        record["trainer"]["logger"] = written["logger"]
    return OmegaConf.to_yaml(record)


def _escaped(value: Any) -> Any:
    """A name that holds ``${`` must not read as an interpolation."""
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return value.replace("${", r"\${") if isinstance(value, str) else value


def _chosen(key: str, value: Any) -> bool:
    """Whether the command line or a config file of the user's set this key, as opposed to a default."""
    typed, (group, _, name) = app.typed_keys(), key.partition(".")
    if group != "model":
        return key in typed or group in typed or value != getattr(Settings(), FIT_KEYWORDS.get(key, ""), None)
    option = HydraConfig.get().runtime.choices.get("model", "")
    if name == "_target_" and (group in typed or option != DEFAULT_MODEL):
        return True
    return key in typed or value != packaged(group, option).get(name)


def _check(keys: Keys) -> None:
    """The mistakes that can be told before torch is imported."""
    for group in ("likelihood", *REPLACEABLE):
        option = keys.get(f"{group}.name")
        if option == "custom" and not has_code(keys, group):
            raise InputError(f"{group}=custom needs {group}.source=file.py:name.")
        if has_code(keys, group) and option not in (None, "auto", "custom", "encoder"):
            own = "custom or family=encoder" if group == "family" else "custom"
            raise InputError(f"{group}.source needs {group}={own}, not {group}={option}.")
    for group, example in FACTORIES.items():
        if HydraConfig.get().runtime.choices.get(group) == "custom" and not has_code(keys, group):
            raise InputError(f"{group}=custom needs {group}.source=file.py:name.")
        if parts.options_of(keys, group) and not has_code(keys, group):
            raise InputError(f"{group}.* keys need {example}.")
    for group in ("model", *REPLACEABLE, *FACTORIES):
        if {f"{group}._target_", f"{group}.source"} <= keys.keys():
            raise InputError(f"{group}.source needs {group}=custom, without a {group}._target_.")
    if not ("resume" in keys or "model._target_" in keys or {"model.source", "data.path"} <= keys.keys()):
        raise InputError(
            "model=custom needs model.source=file.py:name, data.path=FILE and model.observed=COLUMN."
        )
    if "data.path" in keys and not os.path.exists(os.path.expanduser(app.from_start(keys["data.path"]))):
        raise InputError(f"data.path: there is no file {str(keys['data.path'])!r}.")
