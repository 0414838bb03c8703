"""A run's folder: claimed by one run, and written a whole file at a time."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bbvi.errors import InputError

CHECKPOINT = "checkpoints/last.ckpt"
EVENTS = "events.out.tfevents.bbvi"
CONFIG = "config.yaml"
CLAIM = ".in-use"
RESULTS = (CHECKPOINT, EVENTS, "metrics.json", "summary.csv", "rows.csv", "report.html", "posterior.nc")
ADVICE = "Name another folder (hydra.run.dir or output_dir); resume= continues a run in a new one."


class Folder(os.PathLike):
    """A path, which may be handed to `fit` as its ``output_dir``.

    Args:
        path: the folder, or another `Folder` to copy.
        config: the text of ``config.yaml``, written once the folder is claimed.
        start: the working directory that the user knows, from which the path is shown.
    """

    path: Path
    shown: str
    config: str | None

    def __init__(self, path: str | os.PathLike, config: str | None = None, start: str = "") -> None:
        if isinstance(path, Folder):
            self.path, self.shown, self.config = path.path, path.shown, path.config
            return
        self.path, self.config, base = Path(path).expanduser().absolute(), config, Path(start).absolute()
        self.shown = str(self.path.relative_to(base) if self.path.is_relative_to(base) else self.path)

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def resume_argument(self) -> str:
        """``resume=`` and this folder, quoted for the user's shell."""
        argument = f"resume={self.shown}"
        return f'"{argument}"' if sys.platform == "win32" else shlex.quote(argument)

    def holds(self, name: str) -> bool:
        return (self.path / name).exists()

    def check_unused(self) -> None:
        names = (*RESULTS, CONFIG) if self.config else RESULTS
        if name := next(filter(self.holds, names), None):
            raise InputError(f"{self.shown} already holds {name}, which is never overwritten. {ADVICE}")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Own the folder. One that another run has, or that holds results, is refused."""
        with self.explained(""):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                (self.path / CLAIM).touch(exist_ok=False)
            except FileExistsError:
                raise InputError(
                    f"{self.shown} belongs to a run that is going on or was killed. {ADVICE}"
                ) from None
        try:
            self.check_unused()
            try:
                if self.config:
                    self.write(CONFIG, self.config)
                yield
            finally:
                if not self.holds(CHECKPOINT):  # nothing was kept, so the folder is free for the next try
                    for name in (EVENTS, CONFIG) if self.config else (EVENTS,):
                        (self.path / name).unlink(missing_ok=True)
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
                f" The last checkpoint is intact: {self.resume_argument}"
                if name and self.holds(CHECKPOINT)
                else ""
            )
            raise InputError(
                f"Cannot write {Path(self.shown, name)}: {error.strerror or error}.{kept}"
            ) from error
