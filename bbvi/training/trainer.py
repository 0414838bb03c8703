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
from contextlib import contextmanager
from typing import Any

import pytorch_lightning as pl
import torch
from lightning_fabric.utilities.exceptions import MisconfigurationException
from pytorch_lightning.plugins.environments import ClusterEnvironment, LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities import rank_zero_only

from bbvi.errors import InputError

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
    """DDP's ranks and process group without its wrapper: each inference sums over the shards itself."""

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
    own = str(8 * dtype.itemsize)
    if str(options.get("precision", own)).removesuffix("-true") != own:
        raise InputError(f"trainer.precision has no effect here: this model runs in {own} bits.")


def build(options: dict[str, Any], cluster: ClusterEnvironment | None = None) -> pl.Trainer:
    """A Trainer for this process alone, or for its place in a ``cluster``."""
    saves = any(isinstance(callback, pl.callbacks.Checkpoint) for callback in options.get("callbacks", ()))
    defaults = {"accelerator": "cpu", "devices": 1, "logger": False, "enable_checkpointing": saves}
    fixed = {
        "max_epochs": -1,
        "enable_progress_bar": False,
        "use_distributed_sampler": False,
        "strategy": ShardStrategy() if cluster else "auto",
        "plugins": [cluster or Local(0), *as_list(options.get("plugins"))],
    }
    try:
        trainer = pl.Trainer(**{**defaults, "enable_model_summary": False, **options, **fixed})
    except (MisconfigurationException, ValueError, TypeError) as error:
        given = ", ".join(f"trainer.{k}={v}" for k, v in options.items() if isinstance(v, str | int | float))
        raise InputError(f"Lightning refuses {given}: {' '.join(str(error).split())}") from None
    # Lightning's handler would end a terminated run with exit status 0 and nothing saved.
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    return trainer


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


@contextmanager
def contained() -> Iterator[None]:
    """Silence Lightning, and undo what it does to the process."""
    levels = {logger: logger.level for logger in map(logging.getLogger, LIGHTNING)}
    rank, on_interrupt = vars(rank_zero_only)["rank"], signal.getsignal(signal.SIGINT)
    excepthook = sys.excepthook  # a process group prefixes tracebacks with the rank
    global_seed = os.environ.pop("PL_GLOBAL_SEED", None)  # or DDP would reseed every generator from it
    try:
        for logger in levels:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(), torch.inference_mode(False), torch.enable_grad():
            warnings.filterwarnings("ignore", module="|".join(LIGHTNING))
            yield
    except SystemExit as exit:
        if not isinstance(exit.__context__, KeyboardInterrupt):
            raise
        signal.signal(signal.SIGINT, on_interrupt)  # Lightning has switched Ctrl-C off and asked to exit
        raise exit.__context__ from None
    except MisconfigurationException as error:
        raise InputError(" ".join(str(error).split())) from None
    finally:
        vars(rank_zero_only)["rank"], sys.excepthook = rank, excepthook
        for logger, level in levels.items():
            logger.setLevel(level)
        if global_seed is not None:
            os.environ["PL_GLOBAL_SEED"] = global_seed
