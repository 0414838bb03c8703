"""Training curves: which points are kept, and TensorBoard's event file."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

from pytorch_lightning.loggers import Logger
from torch import Tensor

from bbvi.inference import Curves
from bbvi.training.folder import EVENTS, Folder

SPACING = 0.01  # kept points lie this share of the steps so far apart, so a long run costs no more to log
FLUSH_SECONDS = 2.0


class History:
    """The kept points of each scalar curve, by step."""

    def __init__(self) -> None:
        self.curves: dict[str, dict[int, float]] = {}
        self.every: int | None = None  # a fixed spacing, in steps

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
        self.folder, self.flushed = folder, time.time()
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

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """The settings are in the checkpoint."""

    def save(self) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter
        from torch.utils.tensorboard import summary

        pending, self.pending, self.flushed = self.pending, [], time.time()
        with self.folder.explained(EVENTS), (self.folder.path / EVENTS).open("ab") as file:
            records = RecordWriter(file)
            if not file.tell():
                records.write(Event(wall_time=self.flushed, file_version="brain.Event:2").SerializeToString())
            for when, step, points in pending:
                event = Event(wall_time=when, step=step)
                for name, value in points.items():
                    if isinstance(value, Tensor) and value.ndim == 3:
                        event.summary.MergeFrom(summary.image(name, value, dataformats="CHW"))
                    else:
                        event.summary.value.add(tag=name, simple_value=value)
                records.write(event.SerializeToString())
