"""torch's global switches and random streams: set for a fit, then put back."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch.distributions import Distribution

CPU = torch.device("cpu")


@contextmanager
def scope(dtype: torch.dtype, device: torch.device = CPU) -> Iterator[None]:
    """Where models run: in the fit's dtype, on its device, without torch's argument checks."""
    before = torch.get_default_dtype(), Distribution._validate_args
    torch.set_default_dtype(dtype)
    Distribution.set_default_validate_args(False)
    try:
        with nullcontext() if device.type == "cpu" else device:
            yield
    finally:
        torch.set_default_dtype(before[0])
        Distribution.set_default_validate_args(before[1])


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
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        reseed(*keys)
        yield


def reseed(*keys: int) -> None:
    """Restart the stream that `seeded` has borrowed."""
    seed, device = derived_seed(*keys), torch.get_default_device()
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
