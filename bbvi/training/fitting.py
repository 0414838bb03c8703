"""`fit` and `fit_density`."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.plugins.environments import ClusterEnvironment
from torch import Tensor

from bbvi.errors import InputError
from bbvi.models.custom.density import Density
from bbvi.results.fitted import check_store_data
from bbvi.results.posterior import Posterior
from bbvi.settings import READING, Settings, is_open
from bbvi.training import checkpoint, processes, recipe, results
from bbvi.training.callbacks import Checkpoints, Progress
from bbvi.training.curves import EventLogger
from bbvi.training.folder import Folder
from bbvi.training.load import describe_posterior
from bbvi.training.module import Burst, ELBOModule
from bbvi.training.own_copy import MODEL_KEYWORDS
from bbvi.training.plain import plain
from bbvi.training.trainer import as_list, build, check_options, check_precision, contained, holds

BURST_SECONDS = 0.05
STEPWISE = {"callbacks", "min_epochs", "min_steps", "gradient_clip_val", "accumulate_grad_batches"}
HARDWARE = ("accelerator", "devices")  # the Trainer's options that a resumed run inherits


def fit(
    model: Callable[..., Any],
    data: Any,
    *,
    observed: str | list[str] | None = None,
    output_dir: str | os.PathLike | None = None,
    resume: str | os.PathLike | None = None,
    checkpoint_every_steps: int | None = None,
    report: bool = True,
    store_data: bool | None = None,
    verbose: bool = False,
    trainer: dict[str, Any] | None = None,
    **settings: Any,
) -> Posterior:
    """Fit ``model`` to ``data`` and diagnose the result.

    Args:
        model: a built-in model, or any callable ``(latent, batch) -> Distribution``.
        data: a path, a frame, a dict of columns, an array or a sparse matrix.
        observed: the column that a callable's distribution is over; or a list, for a dict of distributions.
        output_dir: the run's folder. Without one, nothing is written.
        resume: the folder of a run to continue, with its own settings; only the caps may change.
        checkpoint_every_steps: by default a checkpoint is written about every ten seconds.
        report: whether the folder gets ``report.html``.
        store_data: whether ``posterior.nc`` holds the observed values; by default, only a single column's.
        verbose: show a progress bar and a closing summary.
        trainer: arguments of Lightning's Trainer, such as ``devices`` and ``accelerator``.
        settings: those of `bbvi.settings.Settings` (``seed``, ``family``, ``batch_size``, ...) and the
            reading options ``encoding``, ``delimiter``, ``decimal``, ``header``, ``sheet`` and ``missing``.
            ``likelihood``, ``columns`` and ``text`` may be given here in place of a built-in's constructor.
    """
    if data is None:
        raise InputError("There is no data to fit.")
    every = None if is_open(checkpoint_every_steps) else checkpoint_every_steps
    if every is not None and (type(every) is not int or every < 1 or not output_dir):
        raise InputError("checkpoint_every_steps must be a whole number of at least 1, and needs output_dir.")
    if not isinstance(report, bool):
        raise InputError(f"report must be true or false, not {report!r}.")
    options = {name: value for name, value in (trainer or {}).items() if value is not None}
    check_options(options)
    for cap in options.keys() & set(recipe.CAPS):
        if (limit := options.pop(cap)) != -1:
            settings[cap] = min(limit, settings[cap]) if not is_open(settings.get(cap)) else limit
    reading = {k: v for k in (*READING, *MODEL_KEYWORDS) if (v := settings.pop(k, None)) is not None}
    stored = None if resume is None else checkpoint.read(resume)
    store_data = check_store_data(store_data)
    if stored:
        store_data = stored["source"].get("store_data") if store_data is None else store_data
        observed = observed or stored["model"]["observed"]
        family = "encoder" if "encoder" in settings else getattr(model, "family", "auto")
        settings = recipe.resumed_settings(stored["settings"], settings, family)
        reading = {**stored["source"]["reading"], **reading}
        inherited = ["accelerator"] if processes.under_torchrun() else HARDWARE
        options = {**{k: v for k, v in stored["trainer"].items() if k in inherited}, **options}
    Settings.of(**settings)
    folder = None if output_dir is None else Folder(output_dir)
    job = Job(model, data, observed, settings | reading, stored, folder, every, report, store_data, verbose)
    with contained():
        return processes.run(job, options)


def fit_density(
    log_density: Callable[[Tensor], Tensor], dim: int, *, init: Any = None, **settings: Any
) -> Posterior:
    """Fit an unnormalised log density of a float64 vector of length ``dim``. Draws are named ``"z"``."""
    return fit(Density(log_density, dim, init), {"row": [0.0]}, **settings)


@dataclass
class Job:
    """A fit, as each of its processes runs it."""

    model: Callable[..., Any]
    data: Any
    observed: str | list[str] | None
    keywords: dict[str, Any]
    resumed: checkpoint.Checkpoint | None
    folder: Folder | None
    checkpoint_every_steps: int | None
    report: bool
    store_data: bool | None
    verbose: bool

    def __call__(self, options: dict[str, Any], cluster: ClusterEnvironment | None) -> Posterior:
        def built(**changes: str) -> pl.Trainer:
            return build({**options, "callbacks": as_list(options.get("callbacks")), **changes}, cluster)

        trainer = built()
        leads, folder = trainer.is_global_zero, self.folder
        with ExitStack() as stack:
            if folder and leads:
                stack.enter_context(folder.claimed())
            module = self._module()
            check_precision(options, module.model.dtype)
            if options.get("accelerator") == "auto" and not holds(trainer, module.model.dtype):
                logging.getLogger("bbvi").warning("Fitting on the CPU: Apple's GPUs have no float64.")
                trainer = built(accelerator="cpu")
            callbacks = trainer.callbacks  # type: ignore[attr-defined]
            module.session.history.every = options.get("log_every_n_steps")
            if folder:
                saver = Checkpoints(
                    module, folder, self._header(module, options), self.checkpoint_every_steps
                )
                stack.enter_context(saver.catching_signals(speaks=leads))
                callbacks.append(saver)
            if folder and leads and options.get("logger") is not False:
                trainer.loggers.append(events := EventLogger(folder))
                events.replay(module.session.history)
            if leads and options.get("enable_progress_bar", self.verbose):
                callbacks.append(Progress(module))
            module.burst = self._burst(options, trainer.world_size)
            trainer.fit(module)
            posterior = module.posterior()
            posterior.store_data = self.store_data
            if folder and leads:
                checkpoint.save(folder, {**saver.last, "posterior": describe_posterior(posterior)})
                results.write(posterior, folder, saver.header, report=self.report)
        if leads and self.verbose:
            print(results.closing_summary(posterior, folder))
        return posterior

    def _burst(self, options: dict[str, Any], processes: int) -> Burst | None:
        """One endless epoch of bursts, unless the user's options have a part in each step."""
        if options.keys() & STEPWISE:
            return None
        seconds = BURST_SECONDS if processes == 1 else 0.0  # their clocks would disagree
        return Burst(seconds, self.checkpoint_every_steps)

    def _module(self) -> ELBOModule:
        module = ELBOModule(self.model, self.data, observed=self.observed, **self.keywords)
        if self.resumed:
            recipe.check_same_model(self.resumed["model"], module.model)
            module.session.restore(self.resumed["training"])
        return module

    def _header(self, module: ELBOModule, options: dict[str, Any]) -> checkpoint.Checkpoint:
        """The parts of a checkpoint that no step changes."""
        path = Path(self.data).expanduser().absolute() if isinstance(self.data, str | os.PathLike) else None
        return {
            "model": recipe.describe_model(module.model),
            "settings": recipe.describe_settings(module.settings),
            "source": plain({"path": path, "reading": module.session.reading, "store_data": self.store_data}),
            "trainer": {
                k: v for k, v in options.items() if k in HARDWARE and isinstance(v, str | int | list)
            },
        }
