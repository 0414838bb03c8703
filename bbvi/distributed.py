"""The little that the maths needs to know about other processes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
import torch.distributed as dist
from torch import Tensor

_PROCESSES = ContextVar("processes", default=1)


@contextmanager
def among(count: int) -> Iterator[None]:
    """Share the rows among the process group's ``count`` members. Outside this, each is alone."""
    token = _PROCESSES.set(count)
    try:
        yield
    finally:
        _PROCESSES.reset(token)


def processes() -> int:
    return _PROCESSES.get()


def rank() -> int:
    return dist.get_rank() if processes() > 1 else 0


def shard(rows: int) -> slice:
    """This process's share of so many rows: shares differ by one row at most, and none is padded."""
    return slice(rows * rank() // processes(), rows * (rank() + 1) // processes())


def total(*tensors: Tensor) -> list[Tensor]:
    """Each tensor summed over the processes, in one message."""
    if processes() == 1:
        return list(tensors)
    message = torch.cat([tensor.detach().reshape(-1) for tensor in tensors])
    dist.all_reduce(message)
    parts = message.split([tensor.numel() for tensor in tensors])
    return [part.view_as(tensor).to(tensor.dtype) for part, tensor in zip(parts, tensors, strict=True)]
