"""The one LightningModule, which runs every kind of update."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities import move_data_to_device
from torch import nn

from bbvi import distributed
from bbvi.choose import choose
from bbvi.core.model import Model
from bbvi.data.dataset import Dataset
from bbvi.data.fingerprint import fingerprint
from bbvi.data.table import Table
from bbvi.errors import InputError
from bbvi.inference import Curves, Inference
from bbvi.models.glm.columns import listed
from bbvi.results.posterior import Posterior
from bbvi.settings import READING, Settings
from bbvi.torch_state import reseed, scope, seeded
from bbvi.training import loaders, probes
from bbvi.training.curves import History
from bbvi.training.own_copy import MODEL_KEYWORDS, own_copy
from bbvi.training.plain import plain

UNSET_MAX_EPOCHS = 1000  # what a Trainer with no limit reports
MODEL_STREAM = 0x6D6F64  # keeps a model's own randomness, such as dropout, apart from q's


@dataclass(frozen=True)
class Burst:
    """Stands for a batch: as many steps as fit in the time, which spreads Lightning's cost over them."""

    seconds: float
    pause_every: int | None  # it also ends at each multiple of this step


class ELBOModule(pl.LightningModule):
    """Maximises the ELBO of ``model`` under any `Trainer`; `posterior` gives the result.

    The keywords are those of `bbvi.fit`. Without ``data`` the rows come from the Trainer's DataLoader,
    whose batches are dicts of columns. Callbacks can monitor ``elbo``, with ``mode="max"``.
    """

    def __init__(
        self, model: Callable[..., Any], data: Any = None, *, observed: str | None = None, **settings: Any
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.strict_loading = False  # `snapshot` carries the weights
        self.reading = {name: value for name in READING if (value := settings.pop(name, None)) is not None}
        keywords = {name: value for name in MODEL_KEYWORDS if (value := settings.pop(name, None)) is not None}
        chooses = isinstance(model, Model) and "columns" in model.arguments
        if "columns" in keywords and not chooses:  # then they are all that the model is shown
            self.reading["columns"] = listed(keywords.pop("columns"))
        self.settings = Settings.of(**settings)
        self.model = own_copy(model, observed, **keywords)
        self.anchor = nn.Parameter(torch.zeros(()))  # DDP insists on a parameter to look after
        self.steps, self.history = 0, History()
        self.resumed_from_step: int | None = None
        self.began_in_format_1 = False
        self.table: Table | None = None
        self.inference: Inference
        self._restored: dict[str, Any] | None = None
        self._posterior: Posterior | None = None
        self._processes, self._where = 1, torch.device("cpu")
        if data is not None:
            self._learn(data)

    def posterior(self) -> Posterior:
        """The diagnosed result of the steps so far. With several processes, each one must call it."""
        if not hasattr(self, "inference"):
            raise InputError("There is no posterior yet: call Trainer.fit(module) first.")
        if self._posterior is None:
            self.model.to(self._where)
            self._posterior = self._conclude()
            self.model.cpu()
        return self._posterior

    @property
    def done(self) -> bool:
        return self.inference.finished or self._capped

    @cached_property
    def fingerprint(self) -> str:
        assert self.table is not None
        return fingerprint(self.table)

    def snapshot(self) -> dict[str, Any]:
        """All that the next step depends on. With several processes, each one must call it."""
        with self._maths():
            state: dict[str, Any] = {
                "weights": self.model.state_dict(),
                "inference": self.inference.snapshot(),
            }
            assert self.table is not None
            state["probes"] = probes.record(self.model, self.table, self._encoder)
        state["began_in_format_1"] = self.began_in_format_1
        return plain({**state, "steps": self.steps, "history": self.history.curves, "data": self.fingerprint})

    def restore(self, snapshot: dict[str, Any]) -> None:
        """Make the next fit continue from a `snapshot`."""
        if snapshot["data"] != self.fingerprint:
            raise InputError("The data has changed since the checkpoint, so the run cannot be resumed on it.")
        self.began_in_format_1 = snapshot.get("began_in_format_1", True)
        if self.began_in_format_1 and self.table is not None:
            with self._maths():
                self.model.adopt_format_1(self.table)
        self._restored = snapshot
        self.steps = self.resumed_from_step = snapshot["steps"]
        self.history.curves = snapshot["history"]

    # Lightning's hooks, in the order that it calls them

    def setup(self, stage: str) -> None:
        if self.table is None:
            self._learn(loaders.all_rows(self.trainer))
        # Each inference sums over the shards itself, so DDP must leave the model alone.
        self._ddp_params_and_buffers_to_ignore = [f"model.{name}" for name in self.model.state_dict()]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.restore(checkpoint["bbvi"])

    def configure_optimizers(self) -> Any:
        return []

    def on_fit_start(self) -> None:
        if hasattr(self, "inference") and self._restored is None:  # a further Trainer.fit goes on
            self._restored = self.snapshot()
        self._processes, self._where = self.trainer.world_size, self.device
        if self._processes > 1:
            self._agree_with_first_process()
        assert self.table is not None
        self.data = Dataset(self.table, self.model, self.device)
        if not len(self.data):
            raise InputError("No row can be used: each one has a missing cell.")
        with self._maths():
            self.inference = self._choose()
            if self._restored is None:
                self.inference.begin()
            else:
                probes.restore_weights(self.model, self._restored["weights"], self._restored.get("probes"))
                self.inference.restore(move_data_to_device(self._restored["inference"], self.device))
                probes.check_encoder(self._encoder, self._restored.get("probes"))
        self._restored = None

    def train_dataloader(self) -> range:
        """An epoch's steps: the inference picks the rows of each."""
        size = getattr(self.inference, "batch_size", self.settings.batch_size)
        return range(self.inference.data.steps_per_epoch(size or len(self.data)))

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch

    def training_step(self, batch: int | Burst | Mapping[str, Any]) -> None:
        trainer, self._posterior = self.trainer, None
        rows = None if isinstance(batch, int | Burst) else loaders.as_batch(batch, self.model, self.device)
        burst = batch if isinstance(batch, Burst) else Burst(0.0, 1)
        latest: Curves = {}
        loggers, end = self._loggers(), time.monotonic() + burst.seconds
        with self._maths():
            while not self.done:
                curves = self.inference.step(self.steps, rows)
                self.history.record(self.steps, curves, loggers)
                latest |= curves
                self.steps += 1
                if time.monotonic() >= end or (burst.pause_every and self.steps % burst.pause_every == 0):
                    break
                reseed(self.settings.seed, MODEL_STREAM, self.steps)
        self._offer_to_callbacks(latest)
        # Lightning counts optimiser steps, and most updates here have no optimiser.
        trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.increment_completed()
        trainer.should_stop |= self.done

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["bbvi"] = self.snapshot()

    def on_train_end(self) -> None:
        final: Curves = {"elbo": self.posterior().elbo}
        self.history.record(self.steps, final, self._loggers(), always=True)
        self._offer_to_callbacks(final)

    @contextmanager
    def _maths(self) -> Iterator[None]:
        with (
            scope(self.model.dtype, self._where),
            seeded(self.settings.seed, MODEL_STREAM, self.steps),
            distributed.among(self._processes),
        ):
            yield

    def _learn(self, data: Any) -> None:
        options = dict(self.reading)
        columns = options.pop("columns", None)
        table = self.model.read(data, **options)
        if columns is not None:
            table = table.select([table.find(name) for name in (*listed(self.model.observed), *columns)])
        self.started = time.perf_counter()
        with self._maths():
            self.table = replace(self.model.prepare(table), index=table.index)

    def _agree_with_first_process(self) -> None:
        strategy = self.trainer.strategy
        networks = nn.ModuleList(n for n in (self.model, self.settings.encoder) if isinstance(n, nn.Module))
        own = {
            name: value for name, value in networks.state_dict().items() if not nn.parameter.is_lazy(value)
        }
        data, weights = strategy.broadcast((self.fingerprint, plain(own)))
        if not strategy.reduce_boolean_decision(data == self.fingerprint):
            raise InputError("The processes read different data; give each one the whole of the same file.")
        networks.load_state_dict(weights, strict=False)

    def _choose(self) -> Inference:
        """The inference, told of the Trainer's limits so that its schedule can fit them."""
        steps, epochs = self.trainer.max_steps, self.trainer.max_epochs or -1
        epochs = -1 if epochs == UNSET_MAX_EPOCHS else epochs
        caps = [self.settings.max_steps or -1, steps, epochs * loaders.length(self.trainer)]
        self._cap = min((cap for cap in caps if cap > 0), default=None)
        settings = replace(self.settings, max_steps=self._cap)
        inference = choose(self.model, self.data, settings)
        if epochs > 0 and not (self._cap or settings.max_epochs) and "max_epochs" in inference.accepts:
            return choose(self.model, self.data, replace(settings, max_epochs=epochs))
        return inference

    @property
    def _encoder(self) -> Any:
        return getattr(getattr(self.inference, "guide", None), "encoder", None)

    @property
    def _capped(self) -> bool:
        return self._cap is not None and self.steps >= self._cap

    def _loggers(self) -> list[Any]:
        return self.trainer.loggers if self.trainer.is_global_zero else []

    def _offer_to_callbacks(self, curves: Curves) -> None:
        """In place of `self.log`, which would cost as much as a small step."""
        trainer = self.trainer
        monitored = trainer.callback_metrics
        for name, value in curves.items():
            if not isinstance(value, torch.Tensor):
                monitored[name] = torch.scalar_tensor(value, dtype=torch.float64)
            elif not value.ndim:
                monitored[name] = value.detach()
        if "elbo" in curves:
            trainer.progress_bar_metrics["elbo"] = next(reversed(self.history.curves["elbo"].values()))

    def _conclude(self) -> Posterior:
        with self._maths():
            result = self.inference.conclude()
        if result.converged and (self._capped or not self.inference.finished):
            result.converged = False
            result.advice.insert(0, f"The run was stopped after {self.steps} steps; allow it more.")
        if (gain := self.model.log_labellings) is not None:  # these compare across numbers of components
            figures = {"elbo": result.elbo, "log_evidence": result.log_evidence}
            result.metrics |= {f"{k}_all_labellings": v + gain for k, v in figures.items() if v is not None}
        result.metrics = {
            "objective": self.settings.objective,
            "batch_size": None,
            **result.metrics,
            "steps": self.steps,
            "resumed_from_step": self.resumed_from_step,
            "processes": self._processes,
            "fit_seconds": time.perf_counter() - self.started,
        }
        posterior = Posterior(self.model, result, self.data.on_cpu(), self.settings.seed)
        posterior.fitted_rows = self.inference.data.on_cpu()
        posterior.history = plain(self.history.curves)
        posterior.history.setdefault("elbo", {})[self.steps] = result.elbo
        posterior.reading = {name: value for name, value in self.reading.items() if name == "missing"}
        return posterior
