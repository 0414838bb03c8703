"""A Hydra sweep: runs that can be compared, and their results gathered from wherever they ran."""

from __future__ import annotations

import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig

from bbvi.cli import app
from bbvi.cli.figures import figures_of, for_sweeper, optimized, scored_data
from bbvi.cli.keys import Config, packaged
from bbvi.cli.messages import explained
from bbvi.cli.table import SweptRun, table
from bbvi.settings import READING, is_open

if TYPE_CHECKING:
    from bbvi.results.posterior import Posterior

METHOD_KEYS = (
    "inference",
    "family",
    "estimator",
    "objective",
    "optimizer",
    "scheduler",
    "likelihood",
    "draws",
)
AUTOENCODERS = ("vae", "discrete_vae", "ppca")
HELD_OUT_SHARE = 0.1  # what a network holds out by default
GROUPS_WITH_KEYS = ("likelihood", "family", "objective", "optimizer", "scheduler")


class Multirun(app.FolderGuard):
    """A launcher may run each job in another process or on another machine, so jobs report through files."""

    def __init__(self) -> None:
        self.reports: Path | None = None
        self.swept: dict[str, list[str]] = {}  # each key that varies, and its values if they are listed
        self.searching = False  # whether the sweeper heeds what a job returns

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        super().on_multirun_start(config)
        with explained():
            sweeper = config.hydra.sweeper
            lines = [f"{key}={value}" for key, value in (sweeper.get("params") or {}).items()]
            for override in OverridesParser.create().parse_overrides([*lines, *config.hydra.overrides.task]):
                if override.is_sweep_override():
                    listed = override.sweep_string_iterator() if override.is_choice_sweep() else ()
                    self.swept[override.key_or_group] = list(listed)
            self.searching = not sweeper._target_.endswith(".BasicSweeper")
            folder = Path(config.hydra.sweep.dir).absolute()
            folder.mkdir(parents=True, exist_ok=True)
            self.reports = Path(tempfile.mkdtemp(prefix=".reports-", dir=folder))

    def run(self, train: Callable[[Config], Posterior], config: Config) -> float | list[float] | None:
        """One job. A mistake in it is shown, and the others go on."""
        hydra, metric = HydraConfig.get(), config.get("optimized_metric")
        overrides = [override.lstrip("+") for override in hydra.overrides.task]
        trial = SweptRun(int(hydra.job.num), overrides, app.output_folder().shown)
        print(f"\nRun {trial.number}: {' '.join(overrides)}", flush=True)
        try:
            with explained():
                posterior = train(self.comparable(config))
                figures, data = figures_of(posterior), config.get("data", {})
                trial.optimized = optimized(figures, metric)
                file = [config.get("resume"), *map(data.get, ("path", *READING))]
                trial.data = repr([file, scored_data(posterior)])
                trial.figures = figures
        except SystemExit as exit:
            if exit.code != 1:
                raise
        assert self.reports is not None
        if app.is_first_process() or trial.figures.get("processes", 1) == 1:
            (self.reports / f"{trial.number}.json").write_text(json.dumps(asdict(trial), default=str))
        return for_sweeper(trial.optimized)

    @contextmanager
    def reported(self) -> Iterator[None]:
        """End with the table of the runs so far, and with exit status 1 if one was refused."""
        trials: list[SweptRun] = []
        try:
            try:
                yield
            finally:
                if self.reports:
                    trials = [SweptRun(**json.loads(file.read_text())) for file in self.reports.iterdir()]
                    shutil.rmtree(self.reports)
                if trials:
                    print(table(sorted(trials, key=lambda t: t.number), with_optimized=self.searching))
        except ValueError:  # Optuna's, when it has no best trial to name
            if not trials or any(trial.figures for trial in trials):
                raise
        if not all(trial.figures for trial in trials):
            raise SystemExit(1)

    def comparable(self, config: Config) -> Config:
        """The config of one run among several."""
        config = {**config, **{g: self._own_keys(g, config[g]) for g in GROUPS_WITH_KEYS if g in self.swept}}
        model, data = config.get("model", {}).get("_target_"), config.get("data", {})
        if config.get("resume"):
            return config
        # `auto` would change method as the mixture grows.
        is_mixture = model == packaged("model", "gmm")["_target_"]
        if is_mixture and "model.components" in self.swept and _leaves_method_open(config):
            config["inference"] = {"name": "cavi" if is_open(config.get("batch_size")) else "svi"}
        # By default a network holds rows out and a linear model does not.
        is_autoencoder = model in [packaged("model", name)["_target_"] for name in AUTOENCODERS]
        model_varies = any(key.partition(".")[0] == "model" for key in self.swept)
        if is_autoencoder and model_varies and is_open(data.get("validation")):
            config["data"] = {**data, "validation": HELD_OUT_SHARE}
        return config

    def _own_keys(self, group: str, keys: Config) -> Config:
        """In ``family=low_rank,flow family.rank=2`` the rank is for the option that has such a key."""
        option, options = HydraConfig.get().runtime.choices[group], self.swept[group]
        declared = {key for other in options for key in packaged(group, other)}
        own = packaged(group, option) or keys
        # A key that no option declares is for the custom one, or else a mistake for each run to refuse.
        takes_others = option == "custom" or "custom" not in options
        return {k: v for k, v in keys.items() if k in own or (takes_others and k not in declared)}


def _leaves_method_open(config: Config) -> bool:
    """Whether neither the command line nor a config file has a say in the method."""
    typed = {key.partition(".")[0] for key in app.typed_keys()}
    values = (config.get(key) for key in METHOD_KEYS)
    chosen = (v for value in values for v in (value.values() if isinstance(value, dict) else [value]))
    return typed.isdisjoint(METHOD_KEYS) and all(value in (None, "auto", "elbo") for value in chosen)
