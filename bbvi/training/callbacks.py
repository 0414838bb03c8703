"""The progress bar, and checkpoints: periodic, and on Ctrl-C or SIGTERM."""

from __future__ import annotations

import shutil
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import pytorch_lightning as pl
import torch

from bbvi.training import checkpoint
from bbvi.training.folder import CHECKPOINT, Folder

if TYPE_CHECKING:
    from bbvi.training.module import ELBOModule

CHECKPOINT_SECONDS = 10.0
CHECKPOINT_SHARE = 0.01  # of the run's time, at most
SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Progress(pl.Callback):
    """One line on a terminal, redrawn a few times a second."""

    def __init__(self, module: ELBOModule) -> None:
        from tqdm import tqdm

        columns, lines = shutil.get_terminal_size()  # tqdm alone draws nothing on a terminal of unknown size
        layout = {"desc": "Fitting", "unit": " steps", "ncols": columns - 1, "nrows": lines, "leave": False}
        self.bar = tqdm(initial=module.steps, total=module.settings.max_steps, disable=None, **layout)
        module.session.on_search = lambda elbo: self.bar.set_postfix_str(f"trying starts: ELBO {elbo:,.1f}")

    def on_train_batch_end(self, trainer: pl.Trainer, module: Any, *_: Any) -> None:
        if self.bar.update(module.steps - self.bar.n) and "elbo" in trainer.progress_bar_metrics:
            self.bar.set_postfix_str(f"ELBO {trainer.progress_bar_metrics['elbo']:,.1f}")

    def teardown(self, *_: Any, **__: Any) -> None:
        self.bar.close()

    on_exception = teardown


class Stopped(BaseException):
    """A signal ended the run. Lightning lets this through, where it turns KeyboardInterrupt into an exit."""

    def __init__(self, number: int) -> None:
        self.number = number


class Checkpoints(pl.Callback):
    """Every process takes the snapshot at the same step, and the first one writes it."""

    def __init__(self, module: ELBOModule, folder: Folder, header: dict[str, Any], every: int | None) -> None:
        self.module, self.folder, self.header, self.every = module, folder, header, every
        self.last: checkpoint.Checkpoint = {}
        self.due = time.monotonic() + CHECKPOINT_SECONDS
        self.stepping, self.signal, self.handlers = False, 0, dict[signal.Signals, Any]()

    def on_train_start(self, *_: Any) -> None:
        self.stepping = True
        for number, handler in self.handlers.items():  # in place of Lightning's, which would save nothing
            signal.signal(number, handler)

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        number = self.signal
        due = self.module.steps % self.every == 0 if self.every else time.monotonic() > self.due
        if trainer.world_size > 1:
            flags = torch.tensor([number, due], device=self.module.device)
            torch.distributed.all_reduce(flags, torch.distributed.ReduceOp.MAX)
            number, due = flags.tolist()
        if number or due:
            self.save(trainer)
        if number:
            trainer.strategy.barrier()  # a launcher may kill the writer as soon as one process ends
            raise Stopped(number)

    def on_train_end(self, trainer: pl.Trainer, *_: Any) -> None:
        self.save(trainer)  # the diagnostics come next, and can take a while
        self.stepping = False
        if self.signal:
            raise Stopped(self.signal)

    def save(self, trainer: pl.Trainer) -> None:
        start = time.monotonic()
        self.last = {**self.header, "training": self.module.session.snapshot()}
        if trainer.is_global_zero:
            checkpoint.save(self.folder, self.last)
            for logger in trainer.loggers:
                logger.save()
        self.due = time.monotonic() + max(CHECKPOINT_SECONDS, (time.monotonic() - start) / CHECKPOINT_SHARE)

    @contextmanager
    def catching_signals(self, *, speaks: bool) -> Iterator[None]:
        """A signal lets the step end, and saves. Outside the steps, or on a second Ctrl-C, stop at once."""

        def handle(number: int, _: Any) -> None:
            if not self.stepping or (self.signal and number == signal.SIGINT):
                raise Stopped(number)
            self.signal = number

        on_main_thread = threading.current_thread() is threading.main_thread()
        self.handlers = dict.fromkeys(SIGNALS if on_main_thread else (), handle)
        before = {number: signal.signal(number, handle) for number in self.handlers}
        try:
            yield
        except Stopped as stop:
            if speaks:
                print(self._farewell(), file=sys.stderr)
            raise (
                KeyboardInterrupt if stop.number == signal.SIGINT else SystemExit(128 + stop.number)
            ) from None
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _farewell(self) -> str:
        if not self.folder.holds(CHECKPOINT):
            return "Stopped before there was anything to save."
        has_code = (
            self.header["model"]["code"]
            or self.header["settings"]["code"]
            or not self.header["model"]["built_in"]
        )
        again = ", and pass your own code again" if has_code else ""
        return f"Stopped and saved. To continue, run with {self.folder.resume_argument}{again}"
