"""The user's own code, named as ``file.py:name``."""

from __future__ import annotations

import runpy
import sys
import traceback
from pathlib import Path
from typing import Any

from bbvi.errors import InputError

_FILES: set[str] = set()  # those run so far, whose lines are the ones to blame


def load(key: str, source: Any, start: str) -> Any:
    """Run the file, found from ``start``, afresh: each run of a sweep then has untrained networks."""
    file, _, name = str(source).rpartition(":")
    if not (file and name.isidentifier()):
        raise InputError(f"{key} must look like file.py:name, not {source!r}.")
    path = Path(start, Path(file).expanduser())
    if not path.is_file():
        raise InputError(f"{key}: there is no file {file!r}.")
    _admit(path)
    import torch

    with torch.random.fork_rng([]):  # a network built on import starts the same in every run
        torch.default_generator.manual_seed(0)
        names = runpy.run_path(str(path), run_name=f"bbvi_source_{path.stem}")
    if not callable(names.get(name)):
        own = [k for k, v in names.items() if getattr(v, "__module__", "").startswith("bbvi_source_")]
        raise InputError(f"{key}: {file} has no function, class or network {name!r}; it defines {own}.")
    return names[name]


def make_importable(target: str, start: str) -> None:
    """Let ``_target_: my.Net`` find ``my.py`` in ``start``, which an installed command does not search."""
    top = Path(start, target.partition(".")[0])
    if top.is_dir() or top.with_suffix(".py").is_file():
        _admit(top.with_suffix(".py"))


def _admit(file: Path) -> None:
    _FILES.add(str(file))
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # for its own imports too


def locate(error: BaseException | None) -> str | None:
    """The error and the line of the user's file that led to it, if one did."""
    while error is not None:
        if isinstance(error, SyntaxError) and error.filename in _FILES:
            return _blame(error.filename, error.lineno, error.text, f"SyntaxError: {error.msg}")
        for frame in reversed(traceback.extract_tb(error.__traceback__)):
            if frame.filename in _FILES:
                kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
                return _blame(frame.filename, frame.lineno, frame.line, kind + str(error))
        error = None if isinstance(error, InputError) and ", line " in str(error) else error.__cause__
    return None


def _blame(file: str, line: int | None, code: str | None, message: str) -> str:
    first_line = message.partition("\n")[0][:400]
    return f"{Path(file).name}, line {line}: {(code or '').strip()}\n  {first_line}"
