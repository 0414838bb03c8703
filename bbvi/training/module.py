"""The LightningModule, which holds the model and q."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd
import pytorch_lightning as pl
import torch
from pytorch_lightning.trainer.states import TrainerFn
from torch import Tensor, nn
from torch.optim import Optimizer

from bbvi import distributed
from bbvi.auto import inference
from bbvi.auto.methods import Loop
from bbvi.auto.variance import gradient_variance
from bbvi.core.model import Model
from bbvi.errors import InputError
from bbvi.families.guide import Guide, within
from bbvi.models.glm.columns import listed
from bbvi.results.posterior import Posterior
from bbvi.settings import READING, Settings
from bbvi.torch_state import let_others_run
from bbvi.training import curves, loaders, recipe, saving
from bbvi.training.own_copy import MODEL_KEYWORDS, own_copy, own_guide
from bbvi.training.plain import plain
from bbvi.training.session import Session
from bbvi.training.trainer import ShardStrategy, holds
from bbvi.updates.base import Curves
from bbvi.updates.gradient import Gradient

if TYPE_CHECKING:
    Base = pl.LightningModule
else:
    Base = object

HALVES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Burst:
    """Stands for a batch: as many steps as fit in the time, which spreads Lightning's cost over them."""

    seconds: float
    pause_every: int | None  # it also ends at each multiple of this step


class OwnSteps(Optimizer):
    """Lightning's handle on an update that chooses its own steps: natural, L-BFGS or closed-form.

    The update moves q inside the closure. ``lr`` reports the share of a full step that it takes.
    """

    def __init__(self, guide: Guide) -> None:
        super().__init__([{"params": list(guide.parameters()), "name": "q"}], {"lr": 1.0})

    def step(self, closure: Any = None) -> Any:
        return closure()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The update's state is in the plan's snapshot."""


class Hooks(Base):
    """All of `ELBOModule` but its base class, of which Lightning's two packages each have their own."""

    def __init__(self, model: Any, data: Any = None, *, observed: Any = None, **settings: Any) -> None:
        super().__init__()
        given = {name: value for name, value in settings.items() if value is not None}
        if isinstance(model, dict):  # as `load_from_checkpoint` finds it
            model, given = saving.rebuilt(model, given)
        if isinstance(given.get("optimizer"), dict):
            given["optimizer"] = recipe.rebuild_optimizer(given["optimizer"])
        settings = dict(given)
        reading = {name: settings.pop(name) for name in READING if name in settings}
        keywords = {name: settings.pop(name) for name in MODEL_KEYWORDS if name in settings}
        if "columns" in keywords and not (isinstance(model, Model) and "columns" in model.arguments):
            reading["columns"] = listed(keywords.pop("columns"))  # then they are all that the model is shown
        self.settings = Settings.of(**settings)
        self.model = own_copy(model, observed, **keywords)
        self.guide = own_guide(self.settings)
        self.session = Session(self.model, self.guide, self.settings, reading)
        self.burst: Burst | None = None  # set where no callback is waiting for each step
        self.hparams.update(saving.hyperparameters(self.model, observed, given, self.settings))
        self._configured: Any = None  # the update that the Trainer's optimiser belongs to
        self._met = False  # whether `setup` has told the session of the Trainer
        self._descending = False  # a loss is on its way to that optimiser
        self._predicted: dict[int, int] = {}  # rows so far, by loader
        if data is not None:
            self.session.learn(data)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_configured": None}

    @property
    def steps(self) -> int:
        return self.session.steps

    def posterior(self) -> Posterior:
        """The diagnosed result of the steps so far. With several processes, each one must call it."""
        session = self.session
        if not (session.begun or session.pending or session.concluded):
            raise InputError("There is no posterior yet: call Trainer.fit(module) first.")
        return session.posterior()

    def gradient_variance(self, repeats: int = 200, **settings: Any) -> pd.DataFrame:
        """How noisy a step's gradient is at the present q.

        Args:
            repeats: the number of independent estimates.
            settings: others to measure under, such as ``estimator``, ``objective`` or ``draws``.

        Returns:
            For each parameter, the ``variance`` of its gradient and its ``squared_mean``, summed over its
            elements. The objective is in nats a row.
        """
        problem = self.session.plan.problem
        with self.session.maths():
            return gradient_variance(problem, repeats, settings)

    # Setting up

    def setup(self, stage: str) -> None:
        trainer, session = self.trainer, self.session
        if not holds(trainer, self.model.dtype):
            raise InputError("Apple's GPUs lack this model's float64: set the Trainer's accelerator to cpu.")
        vars(self).pop("val_dataloader", None)
        moves = session.device != trainer.strategy.root_device
        if session.begun and (stage == "fit" or moves):  # a further run goes on
            session.go_on_from(session.so_far())
        session.device, session.processes = trainer.strategy.root_device, trainer.world_size
        session.loggers = trainer.loggers if trainer.is_global_zero else []
        if hasattr(trainer.strategy, "configure_ddp") and not isinstance(trainer.strategy, ShardStrategy):
            # The updates sum over the shards themselves, but DDP insists on a parameter to look after.
            self._ddp_params_and_buffers_to_ignore = [name for name in self.state_dict() if name != "anchor"]
            self.anchor = nn.Parameter(torch.zeros(()))
        if stage == "fit":
            for logger in session.loggers:
                logger.log_hyperparams(curves.flat_settings(self.hparams))
            self._meet_trainer()

    def teardown(self, stage: str) -> None:
        self.session.loggers, self.session.processes, self._configured = [], 1, None
        vars(self).pop("val_dataloader", None)
        if hasattr(self, "anchor"):
            del self.anchor

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """The weights never go to 16 bits: such a precision lowers the networks' products alone."""
        return (
            self if any(each in HALVES for each in (*args, *kwargs.values())) else super().to(*args, **kwargs)
        )

    def configure_optimizers(self) -> Any:
        """Adam, or ``optimizer=``, and its scheduler; or `OwnSteps`. An override takes every step itself."""
        if (update := self._gradient()) is None:
            return OwnSteps(self.guide)
        with self.session.maths():
            optimizer, scheduler = update.optimizer, update.scheduler
        if update.waits_for_plateau:
            return optimizer
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def on_fit_start(self) -> None:
        if self.burst is None:
            self.session.take_early_steps()
            self.session.set_modes()  # or Lightning would warn of those in evaluation mode
            self._follow_plan()

    def train_dataloader(self) -> Iterable[Any]:
        """An epoch's steps, each of which picks its own rows."""
        return loaders.Epoch(self.session) if self.burst is None else loaders.Bursts(self.burst)

    def val_dataloader(self) -> Any:
        """The rows that are held out, if any are."""
        held_out = self.session.plan.problem.held_out
        return [] if held_out is None else loaders.Chunks(held_out)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """Rows move once the model has encoded them."""
        return batch

    # Training

    def training_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        """Minus the objective, in nats a row."""
        session, loss = self.session, torch.zeros(())
        if isinstance(batch, Burst):
            self._take_burst(batch)
        elif not session.done and (rows := self._rows(batch)) is not False:
            update = self._gradient()
            with session.maths():
                if update is None:
                    loss = -torch.as_tensor(self._offer(session.step(rows)).get("train_elbo", 0.0))
                else:
                    session.prepare_step(update.batches - update.steps)
                    loss, self._descending = update.forward(rows), True
        self.trainer.should_stop |= session.done
        return loss + 0 * self.anchor if hasattr(self, "anchor") else loss

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if loss.requires_grad and not (self._descending or self.session.done or hasattr(self, "anchor")):
            raise InputError(
                "These steps use no optimiser, so they cannot heed what training_step adds to the loss. "
                "Put it in objective= or latent.factor, or give an optimizer=."
            )
        if loss.requires_grad:
            loss.backward(*args, **kwargs)

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None
    ) -> None:
        session, update, own = self.session, self._gradient(), self.trainer.optimizers[0]

        def guarded() -> Any:
            loss = optimizer_closure()
            if update and self._descending:
                update.guard(own)
            return loss

        if update is None:
            optimizer.step(closure=optimizer_closure)
            own.param_groups[0]["lr"] = getattr(session.plan.begun, "rate", own.param_groups[0]["lr"])
        elif (self.settings.optimizer or self.settings.scheduler) and own is not update.optimizer:
            raise InputError("Your configure_optimizers replaces optimizer= and scheduler=; leave them out.")
        else:
            with session.maths(), inference.explained(session.plan.problem):
                optimizer.step(closure=guarded)
                if self._descending:
                    self._offer(session.record(session.plan.taken(update.advance(own))))
            self._descending = False
            self.trainer.should_stop |= session.done
        self._follow_plan()

    def lr_scheduler_step(self, scheduler: Any, metric: Any | None) -> None:
        if self.session.plan.problem.stage_steps and not (self.session.done and self._paced):
            super().lr_scheduler_step(scheduler, metric)

    def on_train_end(self) -> None:
        session, posterior = self.session, self.posterior()
        final: Curves = {
            "elbo": posterior.elbo,
            "train_elbo": posterior.elbo / session.plan.problem.total_rows,
        }
        session.history.record(self.steps, self._offer(final), session.loggers, always=True)
        for logger in session.loggers:
            logger.log_metrics(curves.final_figures(posterior), self.steps)

    # New rows

    def validation_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor | None:
        """Logs and returns ``val_elbo``: the rows' mean ELBO under q of the globals, in nats."""
        return self._log_elbo(batch, "val_elbo", "held_out_elbo")

    def test_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor | None:
        return self._log_elbo(batch, "test_elbo")

    def on_predict_start(self) -> None:
        self._predicted = {}

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> pd.DataFrame:
        """`Posterior.predict` of the batch, its rows numbered on from the batches before."""
        frame = self.posterior().predict(loaders.columns(batch, self.model))
        before = self._predicted.get(dataloader_idx, 0)
        self._predicted[dataloader_idx] = before + len(frame)
        return frame.assign(row=frame["row"] + before).set_axis(frame.index + before)

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["bbvi"] = saving.described(self.session)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saving.restore(self.session, checkpoint, resumes=self._fitting)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """q takes on the shapes that it had, and a further fit goes on from it."""
        session, state = self.session, dict(state_dict)
        if not (session.pending and session.pending.pop("from_checkpoint", False)):
            if self._fitting:
                return super().load_state_dict(state, strict, assign)
            if not within(state, "guide"):
                raise InputError("This state dict has no guide.* entries, so it does not hold a fitted q.")
            session.go_on_from(plain({"weights": within(state, "model"), "guide": within(state, "guide")}))
        if session.table is not None:
            self._configured = session.update()
        parts = ("model.", "guide.", "anchor")  # the rest is a subclass's own
        found = super().load_state_dict({k: v for k, v in state.items() if not k.startswith(parts)}, False)
        found.missing_keys[:] = [name for name in found.missing_keys if not name.startswith(parts)]
        if strict and found.missing_keys:
            raise InputError(f"This state dict lacks {', '.join(found.missing_keys)}.")
        return found

    @property
    def _fitting(self) -> bool:
        with suppress(RuntimeError):  # no Trainer
            return self.trainer.state.fn == TrainerFn.FITTING and not self.trainer.state.stopped
        return False

    @property
    def _paced(self) -> bool:
        """Whether the rate follows bbvi's own schedule, which is zero once the fit is done."""
        return not self.settings.scheduler and not self._overrides

    @property
    def _overrides(self) -> bool:
        return type(self).configure_optimizers is not Hooks.configure_optimizers

    @property
    def _accumulates(self) -> bool:
        scheduled = any(hasattr(each, "get_accumulate_grad_batches") for each in self.trainer.callbacks)  # type: ignore[attr-defined]
        return scheduled or self.trainer.accumulate_grad_batches > 1

    def _gradient(self) -> Gradient | None:
        """The present update, if the Trainer is to step its optimiser."""
        if not self._met and self._fitting:
            raise InputError("A subclass's setup must call super().setup(stage).")
        return (
            update if self.burst is None and isinstance(update := self.session.update(), Gradient) else None
        )

    def _follow_plan(self) -> None:
        """Each stage has an optimiser of its own."""
        if self.burst is None and (update := self.session.update()) not in (None, self._configured):
            self._configured = update
            self.trainer.strategy.setup_optimizers(self.trainer)

    def _meet_trainer(self) -> None:
        trainer, session = self.trainer, self.session
        loader = loaders.of(trainer)
        if loader is None and session.table is None:
            raise InputError("Give ELBOModule the data, or give Trainer.fit a DataLoader over it.")
        total = None
        if loader is not None:
            found: Any = loaders.survey(loader, trainer, self.model) if trainer.is_global_zero else None
            rows, total = trainer.strategy.broadcast(found)
            session.take_rows(rows)
            session.replan_for_new_rows()
        optimizes = self._overrides or bool(trainer.gradient_clip_val) or self._accumulates
        loop = Loop(
            loader is not None, total, optimizes, trainer.accumulate_grad_batches, "16" in trainer.precision
        )
        saving.check_same_loop(session.pending, loop)
        session.loop, session.limits = loop, loaders.limits(trainer, loader)
        if session.limits and not trainer.global_step:
            session.count_from_here()
        if trainer.precision == "64-true":
            session.widen()
        if trainer.world_size > 1:
            self._agree_with_first_process()
        self._configured, self._met = session.update(), True
        if session.plan.problem.held_out is None and type(self).val_dataloader is Hooks.val_dataloader:
            vars(self)["val_dataloader"] = None  # or Lightning would warn of an empty one

    def _agree_with_first_process(self) -> None:
        strategy, session = self.trainer.strategy, self.session
        networks = nn.ModuleList([self.model, self.guide])
        own = {
            name: value for name, value in networks.state_dict().items() if not nn.parameter.is_lazy(value)
        }
        data, weights = strategy.broadcast((session.fingerprint, plain(own)))
        if not strategy.reduce_boolean_decision(data == session.fingerprint):
            raise InputError("The processes read different data; give each one the whole of the same file.")
        networks.load_state_dict(weights, strict=False)

    def _rows(self, batch: Any) -> Any:
        """None where the step picks its own rows, and False for a batch with no usable row."""
        if not self.session.plan.problem.batched:
            return None
        return self.session.batch(loaders.columns(batch, self.model)) or False

    def _take_burst(self, burst: Burst) -> None:
        let_others_run()
        session, latest, end = self.session, dict[str, Any](), time.monotonic() + burst.seconds
        with session.maths():
            while not session.done:
                latest |= session.step()
                if time.monotonic() >= end or (burst.pause_every and self.steps % burst.pause_every == 0):
                    break
        self._offer(latest)

    def _offer(self, latest: Curves) -> Curves:
        """To callbacks, in place of `self.log`, which would cost as much as a small step."""
        monitored, kept = self.trainer.callback_metrics, self.session.history.curves
        for name, value in latest.items():
            if not isinstance(value, Tensor):
                monitored[name] = torch.scalar_tensor(value, dtype=torch.float64)
            elif not value.ndim:
                monitored[name] = value.detach()
        for name in ("search_elbo", "elbo"):
            if name in latest and name in kept:
                self.trainer.progress_bar_metrics["elbo"] = next(reversed(kept[name].values()))
        return latest

    def _log_elbo(self, batch: Any, name: str, *aliases: str) -> Tensor | None:
        session = self.session
        if session.table is None and session.pending:  # loaded without its data
            session.take_rows(loaders.columns(batch, self.model))
        problem = session.plan.problem
        rows = (
            batch.batch
            if isinstance(batch, loaders.Chunk)
            else session.batch(loaders.columns(batch, self.model))
        )
        if rows is None:
            return None
        with session.maths(), distributed.among(1):
            value = torch.tensor(inference.elbo_of_rows(problem, rows) / rows.size)
        for each in (name, *aliases):
            self.log(
                each, value, prog_bar=each == name, logger=each == name, batch_size=rows.size, sync_dist=True
            )
        return value


class ELBOModule(Hooks, pl.LightningModule):
    """Maximises the ELBO of ``model`` under any `Trainer`; `posterior` gives the result.

    Args:
        model: a built-in model, or any callable ``(latent, batch) -> Distribution``.
        data: as for `bbvi.fit`. It may be left out if the Trainer has a DataLoader or a LightningDataModule.
        observed: the column that a callable's distribution is over.
        settings: the keywords of `bbvi.fit` that concern the maths and the reading of data.

    Attributes:
        model: p(x, z), with any point estimates as its parameters.
        guide: all of q.
    """
