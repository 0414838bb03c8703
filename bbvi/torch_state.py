"""torch's global switches and random streams: set for a fit, then put back."""

from __future__ import annotations

import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch.distributions import Distribution

from bbvi import cores

CPU = torch.device("cpu")
LOCK = threading.RLock()  # the switches and the stream belong to the process, so threads take turns
# What torch says when `vmap` loops over an operation, and when a model reads a latent's value.
HARMLESS = "There is a performance drop|.*requires_grad=True to a scalar"
_threads: list[int] = []  # torch's own count when each open scope began


@contextmanager
def scope(dtype: torch.dtype, device: torch.device = CPU) -> Iterator[None]:
    """Where models run: in the fit's dtype, on its device, without autocast or torch's argument checks."""
    with LOCK, ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.callback(Distribution.set_default_validate_args, Distribution._validate_args)
        stack.callback(lambda: _set_threads(_threads.pop()))
        _threads.append(torch.get_num_threads())
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", HARMLESS)
        share_cores()
        torch.set_default_dtype(dtype)
        Distribution.set_default_validate_args(False)
        if torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        if device.type != "cpu":
            stack.enter_context(device)
        yield


def let_others_run() -> None:
    """Between the steps of a fit, which holds `LOCK` throughout, give waiting threads their turn."""
    LOCK.release()
    time.sleep(0)
    LOCK.acquire()


def share_cores() -> None:
    """Inside a `scope`, leave to other processes the cores that they are using. It costs next to nothing."""
    if _threads and _threads[0] > 1:
        _set_threads(cores.spare(_threads[0]))


def _set_threads(count: int) -> None:
    if count != torch.get_num_threads():
        torch.set_num_threads(count)


def derived_seed(*keys: int) -> int:
    """An independent seed for each tuple, such as (seed, step): a resumed run then repeats itself."""
    return int(np.random.SeedSequence([len(keys), *map(int, keys)]).generate_state(1, np.uint64)[0] >> 1)


def generator(*keys: int, device: torch.device | None = None) -> torch.Generator:
    """A private random stream, by default on the device of the enclosing `scope`."""
    return torch.Generator(device or torch.get_default_device()).manual_seed(derived_seed(*keys))


@contextmanager
def seeded(*keys: int) -> Iterator[None]:
    """For what takes no generator, such as `Distribution.sample`: borrow the global stream."""
    device = torch.get_default_device()
    with LOCK, torch.random.fork_rng([device] if device.type == "cuda" else []):
        reseed(*keys)
        yield


def reseed(*keys: int) -> None:
    """Restart the stream that `seeded` has borrowed."""
    seed, device = derived_seed(*keys), torch.get_default_device()
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def resolves(log_density: float, dtype: torch.dtype) -> bool:
    """Whether rounding leaves a log density good to a nat."""
    return abs(log_density) * torch.finfo(dtype).eps < 1
