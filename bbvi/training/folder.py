"""A run's folder: claimed by one run, and written a whole file at a time."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bbvi.errors import InputError

CHECKPOINT = "checkpoints/last.ckpt"
EVENTS = "events.out.tfevents.bbvi"
CLAIM = ".in-use"
RESULTS = (CHECKPOINT, EVENTS, "metrics.json", "summary.csv", "rows.csv", "report.html", "posterior.nc")


class Folder:
    def __init__(self, path: str | os.PathLike) -> None:
        self.path = Path(path).expanduser().absolute()
        self.shown = os.path.relpath(self.path) if self.path.is_relative_to(Path.cwd()) else str(self.path)

    def holds(self, name: str) -> bool:
        return (self.path / name).exists()

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Own the folder. One that another run has, or that holds results, is refused."""
        advice = "Name another folder (hydra.run.dir or output_dir); resume= continues a run in a new one."
        with self.explained(""):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                (self.path / CLAIM).touch(exist_ok=False)
            except FileExistsError:
                raise InputError(
                    f"{self.shown} belongs to a run that is going on or was killed. {advice}"
                ) from None
        try:
            for name in filter(self.holds, RESULTS):
                raise InputError(f"{self.shown} already holds {name}, which is never overwritten. {advice}")
            try:
                yield
            finally:
                if not self.holds(CHECKPOINT):  # nothing was kept, so the folder is free for the next try
                    (self.path / EVENTS).unlink(missing_ok=True)
        finally:
            (self.path / CLAIM).unlink(missing_ok=True)

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """A temporary path that becomes ``name`` once it is complete and on disk."""
        target = self.path / name
        if name != CHECKPOINT and target.exists():
            raise InputError(f"{self.shown} already holds {name}, which is never overwritten.")
        partial = target.with_name(f".partial-{target.name}")
        try:
            with self.explained(name):
                target.parent.mkdir(exist_ok=True)
                yield partial
                with partial.open("rb+") as file:
                    os.fsync(file.fileno())
                partial.replace(target)
        finally:
            with suppress(OSError):
                partial.unlink()

    def write(self, name: str, content: str | bytes) -> None:
        with self.writing(name) as path:
            path.write_bytes(content.encode() if isinstance(content, str) else content)

    @contextmanager
    def explained(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            kept = (
                f" The last checkpoint is intact: resume={self.shown}"
                if name and self.holds(CHECKPOINT)
                else ""
            )
            raise InputError(
                f"Cannot write {Path(self.shown, name)}: {error.strerror or error}.{kept}"
            ) from error
