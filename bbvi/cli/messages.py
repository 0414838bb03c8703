"""Errors that end a command in a line or two."""

from __future__ import annotations

import errno
import os
import re
import sys
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager

from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import OmegaConfBaseException

from bbvi.cli import sources
from bbvi.errors import InputError

# torch's allocators and the loader of libraries have no exception of their own for it.
NO_MEMORY = re.compile(
    r"can't allocate memory|not enough memory|out of memory|bad_alloc|failed to map segment", re.IGNORECASE
)
LESS_MEMORY = "Try a smaller model, fewer rows or columns, or a lower batch_size or draws."


@contextmanager
def explained() -> Iterator[None]:
    """End a user's mistake with a message and exit status 1. BBVI_TRACEBACK=1 keeps the traceback."""
    try:
        yield
    except Exception as error:
        message = None if os.environ.get("BBVI_TRACEBACK") else _explain(error)
        if message is None:
            raise
        print(f"Error: {message}", file=sys.stderr)
        sys.exit(1)


def _explain(error: Exception) -> str | None:
    if failure := _failed_allocation(error):
        detail = (sources.locate(failure) or str(failure).strip() or repr(failure)).partition("\n")[0]
        return f"Out of memory. {LESS_MEMORY}\n  {detail:.400}"
    if located := sources.locate(error):
        return located
    if isinstance(error, BrokenExecutor):
        return "A process of the sweep was killed, as happens when memory runs out. Run fewer at a time."
    if isinstance(error, MissingConfigException) and error.options:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        return f"There is no {group}={option}. Choose from {', '.join(error.options)}."
    if isinstance(error, OverrideParseException):
        return f'Cannot understand {error.override!r}. Write KEY=VALUE, and quote it: "data.columns=[a,b]".'
    if isinstance(error, HydraException | OmegaConfBaseException):
        return " ".join(filter(None, map(str.strip, str(error).splitlines()[:3])))
    if isinstance(error, OSError) and error.filename:
        return f"Cannot use {error.filename}: {error.strerror}."
    return str(error) if isinstance(error, InputError) else None


def _failed_allocation(error: BaseException | None) -> BaseException | None:
    """The one behind this error, which may have been taken for a damaged file or a faulty model."""
    innermost = None
    while error is not None:
        if (
            isinstance(error, MemoryError)  # NumPy's and Arrow's too
            or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
            or (isinstance(error, RuntimeError | OSError | ImportError) and NO_MEMORY.search(str(error)))
        ):
            innermost = error
        error = error.__cause__ or error.__context__
    return innermost
