"""How much more memory this process may take: the one place that asks the system."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from bbvi.errors import InputError

MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # by controller: versions 2 and 1


def available() -> int:
    """The bytes left under the tightest of free memory, ``ulimit -v``, ``ulimit -d`` and the cgroups."""
    process = psutil.Process()
    used = process.memory_info()
    left = [psutil.virtual_memory().available, *(limit - used.rss for limit in _cgroup_limits())]
    if psutil.LINUX:
        for resource, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                left.append(limit - taken)
    return max(0, min(left))


def require(needed: float, what: str, remedy: str, free: int | None = None) -> None:
    """Refuse a job that cannot fit in memory.

    Args:
        needed: the bytes that the job will add to those in use.
        what: the job, as the subject of a sentence.
        remedy: a sentence on how to make it fit.
        free: the bytes to be had, where the job is not in main memory.
    """
    free = available() if free is None else free
    if needed > free:
        raise InputError(f"{what} needs about {_size(needed)} of memory, and {_size(free)} is free. {remedy}")


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.0f} MB"


def _cgroup_limits() -> Iterator[int]:
    """The limits of this process's control groups and of those above them, as in containers and Slurm."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []:
        _, controller, group = line.split(":", 2)
        if controller in LIMIT_FILES:
            own = Path(group.lstrip("/"))
            for folder in (own, *own.parents):
                with suppress(OSError, ValueError):  # a container sees only its own group; "max" is no limit
                    yield int((CGROUPS / controller / folder / LIMIT_FILES[controller]).read_text())
