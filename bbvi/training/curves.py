"""Training curves: which points are kept, and TensorBoard's event file."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

from pytorch_lightning.loggers import Logger
from torch import Tensor

from bbvi.core.result import FIGURES
from bbvi.results.posterior import Posterior
from bbvi.training.folder import EVENTS, Folder
from bbvi.updates.base import Curves

SPACING = 0.01  # kept points lie this share of the steps so far apart, so a long run costs no more to log
FLUSH_SECONDS = 2.0
FINAL = (*FIGURES, "held_out_elbo", "held_out_log_likelihood", "steps", "fit_seconds")
OVERLAID = {"ELBO": {"nats a row": ["Multiline", ["train_elbo", "held_out_elbo", "val_elbo"]]}}


def flat_settings(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Hyperparameters as loggers take them: numbers and text, under dotted names."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, Mapping):
            flat |= flat_settings(value, prefix if name == "arguments" else f"{prefix}{name}.")
        elif value is not None and value != [] and name != "built_in":
            flat[f"{prefix}{name}"] = value if isinstance(value, int | float | str) else str(value)
    return flat


def final_figures(posterior: Posterior) -> dict[str, float]:
    """``hp_metric`` is the figure that Lightning's TensorBoard logger shows beside the hyperparameters."""
    figures = {name: getattr(posterior, name, posterior.metrics.get(name)) for name in FINAL}
    return {f"final/{k}": float(v) for k, v in figures.items() if v is not None} | {
        "hp_metric": posterior.elbo
    }


class History:
    """The kept points of each scalar curve, by step."""

    def __init__(self) -> None:
        self.curves: dict[str, dict[int, float]] = {}
        self.every: int | None = None  # a fixed spacing, in steps

    @staticmethod
    def is_sparsely_due(step: int) -> bool:
        """For a curve that costs as much as a step: every step at first, then eight for each doubling."""
        return step % 2 ** max(0, step.bit_length() - 4) == 0

    def record(self, step: int, curves: Curves, loggers: list[Logger], *, always: bool = False) -> None:
        """Keep and log the points that are due. Only those are fetched from the device."""
        scalars = {}
        for name, value in curves.items():
            if isinstance(value, Tensor) and value.ndim == 3:
                for logger in loggers:
                    if add_image := getattr(getattr(logger, "experiment", None), "add_image", None):
                        add_image(name, value.detach().float().cpu(), step)
                continue
            curve = self.curves.setdefault(name, {})
            last = next(reversed(curve), None)
            if always or last is None or step - last >= (self.every or SPACING * last):
                scalars[name] = curve[step] = value.item() if isinstance(value, Tensor) else float(value)
        for logger in loggers if scalars else ():
            logger.log_metrics(scalars, step)


class EventLogger(Logger):
    """Writes events every few seconds, in the caller's thread, where a full disk is a clear error."""

    name, version = "bbvi", ""

    def __init__(self, folder: Folder) -> None:
        self.folder, self.flushed, self.hyperparameters = folder, time.time(), dict[str, Any]()
        self.pending: list[tuple[float, int | None, Mapping[str, Any]]] = []

    @property
    def experiment(self) -> EventLogger:
        return self

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self.pending.append((now := time.time(), step, metrics))
        if now > self.flushed + FLUSH_SECONDS:
            self.save()

    def replay(self, history: History) -> None:
        """Start with the curves of the run that this one continues."""
        for name, curve in history.curves.items():
            self.pending += [(self.flushed, step, {name: value}) for step, value in curve.items()]

    def finalize(self, status: str) -> None:
        if status == "success":
            self.save()

    def add_image(self, name: str, image: Tensor, step: int) -> None:
        self.log_metrics({name: image}, step)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        self.hyperparameters = flat_settings(params)

    def save(self) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter
        from torch.utils.tensorboard import summary

        pending, self.pending, self.flushed = self.pending, [], time.time()
        with self.folder.explained(EVENTS), (self.folder.path / EVENTS).open("ab") as file:
            records = RecordWriter(file)
            if not file.tell():
                records.write(Event(wall_time=self.flushed, file_version="brain.Event:2").SerializeToString())
                described = summary.hparams(
                    dict(self.hyperparameters), {f"final/{name}": 0 for name in FINAL}
                )
                for each in (*described, summary.custom_scalars(OVERLAID)):
                    records.write(Event(wall_time=self.flushed, summary=each).SerializeToString())
            for when, step, points in pending:
                event = Event(wall_time=when, step=step)
                for name, value in points.items():
                    if isinstance(value, Tensor) and value.ndim == 3:
                        event.summary.MergeFrom(summary.image(name, value, dataformats="CHW"))
                    else:
                        event.summary.value.add(tag=name, simple_value=value)
                records.write(event.SerializeToString())
