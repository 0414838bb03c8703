"""The checkpoint file. docs/runs.md describes its format."""

from __future__ import annotations

import io
import os
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from bbvi.errors import InputError
from bbvi.training.folder import CHECKPOINT, Folder
from bbvi.training.migrations import MIGRATIONS, Checkpoint

FORMAT = 2
SECTIONS = ("model", "settings", "source", "trainer", "training")


def save(folder: Folder, checkpoint: Checkpoint) -> None:
    content = io.BytesIO()  # torch's own writer would hide the reason for a failed write
    torch.save({"bbvi_format": FORMAT, **checkpoint}, content)
    folder.write(CHECKPOINT, content.getvalue())


def read(run: str | os.PathLike) -> Checkpoint:
    """The checkpoint of a run's folder, or the file itself, in the current format."""
    path = Path(run).expanduser()
    path = path if path.is_file() else path / CHECKPOINT
    checkpoint = _load(path)
    version = checkpoint.get("bbvi_format") if isinstance(checkpoint, dict) else None
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{path} is not the checkpoint of a bbvi run.")
    if version > FORMAT:
        raise InputError(
            f"{path} has the newer format {version}, and this bbvi reads up to {FORMAT}: upgrade bbvi."
        )
    for older in range(version, FORMAT):
        checkpoint = MIGRATIONS[older](checkpoint)
    if not all(isinstance(checkpoint.get(section), dict) for section in SECTIONS):
        raise InputError(f"{path} is damaged: parts of it are missing.")
    return checkpoint


def _load(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            with zipfile.ZipFile(file) as archive:
                # torch neither compresses nor checks its checksums.
                if any(entry.compress_type for entry in archive.infolist()) or archive.testzip():
                    raise zipfile.BadZipFile
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"There is no checkpoint at {path}.") from None
    except PermissionError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except pickle.UnpicklingError:
        raise InputError(f"{path} holds Python objects, which could run code and are never loaded.") from None
    except (zipfile.BadZipFile, OSError, RuntimeError, EOFError, ValueError):
        raise InputError(f"{path} is truncated or damaged.") from None
