"""Memory checks see every limit that the process runs under."""

import psutil
import pytest

from bbvi import memory
from bbvi.errors import InputError

ROOM = 50_000_000


@pytest.mark.parametrize(
    ("membership", "file"),
    [
        ("0::/job/step", "job/step/memory.max"),
        ("0::/job/step", "job/memory.max"),
        ("5:cpu:/\n4:memory:/job", "memory/job/memory.limit_in_bytes"),
        ("4:memory:/docker/unseen", "memory/memory.limit_in_bytes"),
    ],
)
def test_a_cgroup_limits_memory(tmp_path, monkeypatch, membership, file):
    monkeypatch.setattr(memory, "MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    memory.MEMBERSHIP.write_text(membership)
    (tmp_path / "memory.max").write_text("max\n")
    assert memory.available() > 2 * ROOM
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text(f"{psutil.Process().memory_info().rss + ROOM}\n")
    assert memory.available() == pytest.approx(ROOM, rel=0.2)


@pytest.mark.skipif(not psutil.LINUX, reason="Only Linux enforces the limit")
def test_ulimit_limits_memory():
    process = psutil.Process()
    before = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + ROOM, before[1]))
    try:
        left = memory.available()
    finally:
        process.rlimit(psutil.RLIMIT_AS, before)
    assert left == pytest.approx(ROOM, rel=0.2)


def test_a_refusal_gives_both_sizes_and_the_remedy():
    memory.require(1000, "It", "Do less.")
    with pytest.raises(InputError, match=r"It needs about 2\.5 GB of memory, and 300 MB is free\. Do less\."):
        memory.require(2.5e9, "It", "Do less.", free=300_000_000)
