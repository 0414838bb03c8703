"""What both commands share: Hydra's start, and the folders that it may write to."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from bbvi.cli.arguments import CONF, for_hydra
from bbvi.cli.messages import explained
from bbvi.errors import InputError
from bbvi.training.folder import CLAIM, RESULTS, Folder

SWEEP_RECORDS = ("multirun.yaml", "optimization_results.yaml", "best_config.yaml")  # of the various sweepers


class FolderGuard(Callback):
    """Refuses a used folder before Hydra writes its own records over those that are there."""

    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        with explained():  # an exit, since Hydra turns a callback's exception into a warning
            if is_first_process():
                Folder(config.hydra.run.dir).check_unused()

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        with explained():
            folder = Folder(config.hydra.sweep.dir)
            used = (path for name in (CLAIM, *RESULTS) for path in folder.path.rglob(name))
            if is_first_process() and any(map(folder.holds, SWEEP_RECORDS)) and any(used):
                raise InputError(
                    f"{folder.shown} already holds a sweep, which is never overwritten. "
                    "Name another hydra.sweep.dir."
                )


# An override, so that it holds under a primary config of the user's too.
GUARD_OVERRIDE = f"++hydra.callbacks.bbvi._target_={__name__}.current_guard"
_GUARD: ContextVar[FolderGuard] = ContextVar("guard")


def current_guard() -> FolderGuard:
    """Hydra takes callbacks only as a ``_target_``, and this one hands it the object given to `launch`."""
    return _GUARD.get()


def launch(
    name: str, task: Callable[[DictConfig], Any], arguments: list[str] | None, guard: FolderGuard
) -> None:
    """Run ``task`` on the config ``name``, or on each one of a sweep, whose sweeper gets what it returns."""
    arguments = sys.argv[1:] if arguments is None else arguments

    @hydra.main(config_path=str(CONF), config_name=name, version_base="1.3")
    def application(config: DictConfig) -> Any:
        try:
            with explained():
                return task(config)
        finally:
            with suppress(OSError):
                output_folder().path.rmdir()  # Hydra made it; it goes only if nothing was written

    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names outside the console's encoding
    _GUARD.set(guard)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # errors come here, unprinted
    argv = sys.argv
    try:
        with explained():
            sys.argv = [argv[0], *for_hydra(arguments, name, GUARD_OVERRIDE)]
            application()
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # the reader of the output has left, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    finally:
        sys.argv = argv


def output_folder(config: str | None = None) -> Folder:
    runtime = HydraConfig.get().runtime
    return Folder(runtime.output_dir, config, runtime.cwd)


def from_start(path: Any) -> str:
    """A path as seen from where the command was typed, which ``hydra.job.chdir`` leaves."""
    start = Path(HydraConfig.get().runtime.cwd)
    return str(path) if start == Path.cwd() else str(start / os.path.expanduser(str(path)))


def resolved(config: DictConfig) -> Any:
    return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)


def typed_keys() -> list[str]:
    """The keys and groups named on the command line."""
    return [override.split("=")[0].lstrip("+~") for override in HydraConfig.get().overrides.task]


def is_first_process() -> bool:
    """torchrun and srun start the whole command in each process, and only the first writes results."""
    return os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0"
