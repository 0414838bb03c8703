"""Lets a fit follow the search for a start, which is not made of steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_LISTENER: ContextVar[Callable[[float], None] | None] = ContextVar("listener", default=None)


@contextmanager
def followed(listener: Callable[[float], None]) -> Iterator[None]:
    token = _LISTENER.set(listener)
    try:
        yield
    finally:
        _LISTENER.reset(token)


def report(bound: float, rows: int) -> None:
    """Of the leading start so far, on so many rows. The listener gets it in nats a row."""
    if listener := _LISTENER.get():
        listener(bound / rows)
