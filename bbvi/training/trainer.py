"""A quiet Lightning Trainer that leaves the process as it found it."""

from __future__ import annotations

import difflib
import inspect
import logging
import os
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import pytorch_lightning as pl
import torch
from lightning_fabric.utilities.exceptions import MisconfigurationException
from pytorch_lightning.plugins.environments import ClusterEnvironment, LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities import rank_zero_only
from pytorch_lightning.utilities.exceptions import SIGTERMException

from bbvi.errors import InputError
from bbvi.torch_state import LOCK

KEYS = list(inspect.signature(pl.Trainer).parameters)
LIGHTNING = ("pytorch_lightning", "lightning_fabric", "lightning.pytorch", "lightning.fabric")
IDLE = {  # options that would have no effect, unless they switch something off
    **dict.fromkeys(("limit_train_batches", "overfit_batches"), "set max_steps or batch_size"),
    **dict.fromkeys(
        ("val_check_interval", "check_val_every_n_epoch", "limit_val_batches", "num_sanity_val_steps"),
        "data.validation sets what is held out",
    ),
    **dict.fromkeys(
        ("limit_test_batches", "limit_predict_batches", "use_distributed_sampler"),
        "there is no such loader",
    ),
}


class ShardStrategy(DDPStrategy):
    """DDP's ranks and process group without its wrapper: each update sums over the shards itself."""

    @property
    def launcher(self) -> None:
        """The processes are running already, so this works in a notebook too."""

    def configure_ddp(self) -> None:
        pass


def check_options(options: dict[str, Any]) -> None:
    for name in options:
        if name not in KEYS:
            similar = difflib.get_close_matches(name, KEYS)
            raise InputError(
                f"There is no trainer.{name}." + (f" Did you mean one of {similar}?" if similar else "")
            )
        if name in IDLE and options[name]:
            raise InputError(f"trainer.{name} has no effect here: {IDLE[name]}.")
    if not str(options.get("strategy", "auto")).startswith(("auto", "ddp")):
        raise InputError(
            "trainer.strategy must be auto or ddp; trainer.devices sets the number of processes."
        )


def check_precision(options: dict[str, Any], dtype: torch.dtype) -> None:
    if dtype == torch.float64 and not str(options.get("precision", 64)).startswith("64"):
        raise InputError("trainer.precision has no effect here: this model runs in 64 bits.")


def holds(trainer: pl.Trainer, dtype: torch.dtype) -> bool:
    """Apple's GPUs have no float64."""
    return dtype != torch.float64 or trainer.strategy.root_device.type != "mps"


def build(options: dict[str, Any], cluster: ClusterEnvironment | None = None) -> pl.Trainer:
    """A Trainer for this process alone, or for its place in a ``cluster``."""
    saves = any(isinstance(callback, pl.callbacks.Checkpoint) for callback in options.get("callbacks", ()))
    defaults = {"accelerator": "cpu", "devices": 1, "logger": False, "enable_checkpointing": saves}
    defaults |= {"num_sanity_val_steps": 0} | ({} if options.get("callbacks") else {"limit_val_batches": 0})
    fixed = {
        "max_epochs": -1,
        "enable_progress_bar": False,
        "use_distributed_sampler": False,
        "strategy": ShardStrategy() if cluster else "auto",
        "plugins": [cluster or Local(0), *as_list(options.get("plugins"))],
    }
    try:
        return pl.Trainer(**{**defaults, "enable_model_summary": False, **options, **fixed})
    except (MisconfigurationException, ValueError, TypeError) as error:
        given = ", ".join(f"trainer.{k}={v}" for k, v in options.items() if isinstance(v, str | int | float))
        raise InputError(f"Lightning refuses {given}: {' '.join(str(error).split())}") from None


def as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given] if given else []


class Local(LightningEnvironment):
    """A place among processes on this machine that are already running, whatever the environment says."""

    creates_processes_externally = True

    def __init__(self, rank: int) -> None:
        super().__init__()
        self.rank = rank

    def local_rank(self) -> int:
        return self.rank

    def node_rank(self) -> int:
        return 0

    def teardown(self) -> None:
        pass


class _Quiet:
    """Silences Lightning while any thread is fitting, and then undoes what it did to the process."""

    def __init__(self) -> None:
        self.fits, self.undo = 0, ExitStack()

    def __enter__(self) -> None:
        self.fits += 1
        if self.fits > 1:
            return
        undo = self.undo
        for logger in map(logging.getLogger, LIGHTNING):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        undo.callback(setattr, rank_zero_only, "rank", vars(rank_zero_only)["rank"])
        undo.callback(setattr, sys, "excepthook", sys.excepthook)  # a process group prefixes the rank
        undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        undo.callback(_set_determinism, *_determinism())
        # With that seed, DDP would reseed every generator. Lightning sets the other itself.
        undo.enter_context(
            environment(PL_GLOBAL_SEED=None, CUBLAS_WORKSPACE_CONFIG=os.getenv("CUBLAS_WORKSPACE_CONFIG"))
        )
        undo.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module="|".join(LIGHTNING))

    def __exit__(self, *_: Any) -> None:
        self.fits -= 1
        if not self.fits:
            self.undo.close()


_QUIET = _Quiet()


def _determinism() -> tuple[bool, bool]:
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


def _set_determinism(enabled: bool, warn_only: bool) -> None:
    if _determinism() != (enabled, warn_only):  # the call imports torch's compiler
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)


@contextmanager
def environment(**variables: str | None) -> Iterator[None]:
    """With these variables set, or for None unset."""

    def put(values: dict[str, str | None]) -> None:
        for name, value in values.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})

    before = {name: os.environ.get(name) for name in variables}
    put(variables)
    try:
        yield
    finally:
        put(before)


@contextmanager
def contained() -> Iterator[None]:
    """Where a Trainer runs. Lightning too borrows torch's random stream, so this holds `LOCK`."""
    on_interrupt = signal.getsignal(signal.SIGINT)
    try:
        with LOCK, _QUIET, torch.inference_mode(False), torch.enable_grad():
            yield
    except SIGTERMException:
        raise SystemExit(128 + signal.SIGTERM) from None
    except SystemExit as exit:
        if not isinstance(exit.__context__, KeyboardInterrupt):
            raise
        signal.signal(signal.SIGINT, on_interrupt)  # Lightning has switched Ctrl-C off and asked to exit
        raise exit.__context__ from None
    except MisconfigurationException as error:
        raise InputError(" ".join(str(error).split())) from None
