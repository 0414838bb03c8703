"""Several processes: those that torchrun or SLURM started, or workers started here.

The caller is the first process, so it gets the result itself. Workers are fresh interpreters that are sent
their job, so a script needs no main guard and a notebook's functions work.
"""

from __future__ import annotations

import atexit
import io
import mmap
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from pytorch_lightning.plugins.environments import (
    ClusterEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from bbvi.errors import InputError
from bbvi.training.trainer import Local, build, contained, environment

T = TypeVar("T")
Job = Callable[[dict[str, Any], ClusterEnvironment | None], T]

LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
WORKER = """
import pickle, sys
sys.path[:], *job = pickle.load(sys.stdin.buffer)
from bbvi.training.processes import serve
serve(job.pop(), sys.argv[1], int(sys.argv[2]))
"""
GRACE_SECONDS = 2


def run(job: Job[T], options: dict[str, Any]) -> T:
    """Call ``job(options, cluster)`` in each process that the Trainer's options or the launcher ask for."""
    if under_torchrun() and int(os.environ["WORLD_SIZE"]) > 1:
        devices = int(os.environ["LOCAL_WORLD_SIZE"])
        shape = {"devices": devices, "num_nodes": int(os.environ["WORLD_SIZE"]) // devices}
        return _join(job, {**shape, **options}, TorchElasticEnvironment())
    if options.get("devices", 1) == options.get("num_nodes", 1) == 1:
        return job(options, None)
    if SLURMEnvironment.detect() and int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        return _join(job, options, SLURMEnvironment(auto_requeue=False))
    if options.get("num_nodes", 1) != 1:
        raise InputError("trainer.num_nodes needs a launcher on each machine: use torchrun or srun.")
    probe = build({name: options[name] for name in ("accelerator", "devices") if name in options})
    if probe.num_devices == 1:
        return job(options, None)
    if probe.num_devices > (limit := max(8, os.cpu_count() or 1)):
        raise InputError(
            f"trainer.devices={probe.num_devices} is more than this machine can use; try {limit}."
        )
    backend = "nccl" if probe.strategy.root_device.type == "cuda" else "gloo"
    return _lead(partial(job, options), probe.num_devices, backend)


def under_torchrun() -> bool:
    """It then decides how many processes there are."""
    return TorchElasticEnvironment.detect()


def _join(job: Job[T], options: dict[str, Any], cluster: ClusterEnvironment) -> T:
    atexit.register(_leave)  # the group stays up for a script's next fit
    return job(options, cluster)


def _lead(job: Callable[[ClusterEnvironment], T], count: int, backend: str) -> T:
    if dist.is_initialized():
        raise InputError("This process is already in a process group; start the whole job with torchrun.")
    threads = max(1, torch.get_num_threads() // count)
    with ExitStack() as stack:
        meeting = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bbvi-")))
        member = partial(_take_part, job, meeting, count, backend, threads)
        message = _pickled(member)
        workers = [stack.enter_context(_worker(message, meeting, rank)) for rank in range(1, count)]
        del message
        try:
            for worker in workers:
                if not worker.stdout or not worker.stdout.read(1):
                    raise RuntimeError("A worker did not start.")
            return member(0)
        except RuntimeError as error:  # how torch reports a lost peer
            for rank, worker in enumerate(workers, 1):
                with suppress(subprocess.TimeoutExpired):
                    if status := worker.wait(GRACE_SECONDS / len(workers)):
                        note = meeting / f"error-{rank}"
                        reason = note.read_text() if note.exists() else f"exit status {status}"
                        raise InputError(
                            f"Process {rank} died ({reason}); resume= continues from the last checkpoint."
                        ) from error
            raise


def _take_part(
    job: Callable[[ClusterEnvironment], T], meeting: Path, count: int, backend: str, threads: int, rank: int
) -> T:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with environment(GLOO_SOCKET_IFNAME=LOOPBACK):
            store = dist.FileStore(str(meeting / "store"), count)
            dist.init_process_group(backend, store=store, rank=rank, world_size=count)
        return job(Local(rank))
    finally:
        torch.set_num_threads(before)


@contextmanager
def _worker(job: bytes, meeting: Path, rank: int) -> Iterator[subprocess.Popen]:
    command = [sys.executable, "-P", "-c", WORKER, str(meeting), str(rank)]
    # In a session of its own, a worker hears of Ctrl-C only from the first process, at the end of a step.
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
    ) as worker:
        try:
            assert worker.stdin
            pickle.dump((sys.path, job), worker.stdin)
            worker.stdin.flush()
            del job
            yield worker
        finally:
            worker.kill()
            _leave()


def serve(job: bytes, meeting: str, rank: int) -> None:
    """A worker's whole life. The first process reports its errors, and its end ends the worker."""

    def end_with_parent() -> None:
        os.read(0, 1)
        shutil.rmtree(meeting, ignore_errors=True)
        os._exit(1)

    ready = os.dup(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    threading.Thread(target=end_with_parent, daemon=True).start()
    try:
        member = pickle.loads(job)
        del job
        os.write(ready, b"!")
        with contained():
            member(rank)
    except BaseException as error:
        with suppress(OSError):
            Path(meeting, f"error-{rank}").write_text(f"{type(error).__name__}: {error}")
        os._exit(1)
    os._exit(0)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _pickled(job: Callable[..., Any]) -> bytes:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, np.memmap) and isinstance(value.base, mmap.mmap) and value.filename:
                order = "F" if np.isfortran(value) else "C"  # a mapped file is mapped again, not copied
                return np.memmap, (value.filename, value.dtype, "r", value.offset, value.shape, order)
            return super().reducer_override(value)

    try:
        Pickler(content := io.BytesIO()).dump(job)
        return content.getvalue()
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(f"The model cannot be sent to other processes ({error}); use torchrun.") from None
