"""How many threads the machine has room for.

torch's threads spin while they wait for each other, so one that has to share its core makes every operation
last a whole time slice. Beside other busy processes, fewer threads are many times faster.
"""

from __future__ import annotations

import os
import time
from typing import NamedTuple

import psutil

WINDOW = 0.1  # seconds; the system counts in ticks of a tenth of that


class Reading(NamedTuple):
    time: float
    cores: int  # that this process may run on
    unused: float  # their seconds so far, idle or spent by this process

    @classmethod
    def now(cls) -> Reading:
        times = psutil.cpu_times(percpu=True)
        if hasattr(os, "sched_getaffinity"):
            allowed = os.sched_getaffinity(0)
            times = [each for core, each in enumerate(times) if core in allowed] or times
        idle = sum(each.idle + getattr(each, "iowait", 0.0) + getattr(each, "steal", 0.0) for each in times)
        return cls(time.monotonic(), len(times), idle + time.process_time())


_last = Reading.now()
_taken = 0


def spare(wanted: int) -> int:
    """``wanted``, or as many cores as other processes have lately left free if that is fewer."""
    global _last, _taken
    if time.monotonic() > _last.time + WINDOW:
        before, _last = _last, Reading.now()
        _taken = round(_last.cores - (_last.unused - before.unused) / (_last.time - before.time))
    return min(wanted, max(1, _last.cores - _taken)) if _taken > 0 else wanted
