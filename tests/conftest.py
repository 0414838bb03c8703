"""Every test runs on one thread, and every property test on the same examples each time."""

import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from bbvi.torch_state import scope

os.environ["OMP_NUM_THREADS"] = "1"  # for the processes that tests start
torch.set_num_threads(1)

settings.register_profile(
    "bbvi", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("bbvi")


@pytest.fixture
def in_float64():
    with scope(torch.float64):
        yield
