"""Time and memory of one job, and whether a peer is there to run it."""

import importlib
import importlib.util
import multiprocessing
import re
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

OUTPUTS = Path("outputs/benchmarks")
_PROCESS_STATUS = Path("/proc/self/status")


class Measurement(NamedTuple):
    result: Any
    seconds: float
    memory_mb: float | None
    """Peak resident memory above what the imports took; None outside Linux."""


def timed(job: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, float]:
    """Return the job's result and its wall-clock seconds."""
    start = time.perf_counter()
    result = job(*args, **kwargs)
    return result, time.perf_counter() - start


def in_fresh_process(job: Callable[..., Any], *args: Any, imports: Iterable[str] = ()) -> Measurement:
    """Measure `job(*args)` in a new interpreter. The job, its arguments and its result must pickle.

    The job's own module and `imports` are loaded first, and count toward neither time nor memory.
    """
    with spawned(1) as pool:
        return pool.submit(_measure, job, args, tuple(imports)).result()


def spawned(workers: int, initializer: Callable[..., Any] | None = None, *args: Any) -> ProcessPoolExecutor:
    """New interpreters, each of which first calls `initializer(*args)`."""
    return ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), initializer, args)


def with_anonymous_peak(job: Callable[..., Any], *args: Any) -> tuple[Any, float | None]:
    """The job's result, and the most megabytes that no file backed, which Linux leaves us to poll."""
    if not _PROCESS_STATUS.exists():
        return job(*args), None
    done = threading.Event()

    def watch() -> float:
        peak = 0.0
        while not done.wait(0.01):
            peak = max(peak, _status_mb("RssAnon"))
        return max(peak, _status_mb("RssAnon"))

    with ThreadPoolExecutor(1) as pool:
        watcher = pool.submit(watch)
        try:
            result = job(*args)
        finally:
            done.set()
        return result, watcher.result()


def installed(package: str) -> bool:
    """Whether a peer can be imported; says so in one line when it cannot."""
    if importlib.util.find_spec(package) is None:
        print(f"Skipped {package}: it is not installed.", flush=True)
        return False
    return True


def _measure(job: Callable[..., Any], args: tuple, imports: tuple[str, ...]) -> Measurement:
    for module in imports:
        importlib.import_module(module)
    if not _PROCESS_STATUS.exists():
        return Measurement(*timed(job, *args), None)
    before = _status_mb("VmRSS")
    result, seconds = timed(job, *args)
    # getrusage will not do: a child inherits its parent's peak.
    return Measurement(result, seconds, _status_mb("VmHWM") - before)


def _status_mb(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+) kB", _PROCESS_STATUS.read_text())[0]) / 1024
