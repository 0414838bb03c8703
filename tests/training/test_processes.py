"""Real processes, which meet on loopback only."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import pytorch_lightning as pl
import torch

import bbvi
from bbvi.cli import train
from bbvi.models import GaussianMixture
from bbvi.training.processes import LOOPBACK

TRAIN = str(Path(__file__).parents[2] / "train.py")
X = np.random.default_rng(0).normal(size=(101, 2)) + 3 * (np.arange(101) < 40)[:, None]


def test_a_worker_that_dies_ends_the_job_and_the_resumed_job_matches_one_process(tmp_path):
    class WorkerDies(pl.Callback):
        def on_train_batch_start(self, trainer, module, *_):
            if module.steps == 2 and trainer.global_rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)

    np.save(tmp_path / "x.npy", X)
    data, model = np.load(tmp_path / "x.npy", mmap_mode="r"), GaussianMixture(components=2)
    settings = {"inference": "cavi", "max_epochs": 5, "early_stopping": False}
    excepthook = sys.excepthook
    children, trainer = psutil.Process().children(), {"devices": 2, "callbacks": [WorkerDies()]}
    with pytest.raises(ValueError, match="Process 1 died"):
        bbvi.fit(
            model,
            data,
            **settings,
            output_dir=tmp_path / "a",
            checkpoint_every_steps=1,
            trainer=trainer,
        )
    two = bbvi.fit(model, data, resume=tmp_path / "a", output_dir=tmp_path / "b", report=False)
    one = bbvi.fit(model, data, **settings)
    assert (two.metrics["processes"], two.metrics["resumed_from_step"]) == (2, 2)
    assert two.elbo == pytest.approx(one.elbo, rel=1e-10)
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "b/rows.csv"), one.predict(X), check_dtype=False)
    assert psutil.Process().children() == children
    assert sys.excepthook is excepthook
    assert not torch.distributed.is_initialized()


def test_a_launchers_processes_share_the_rows_and_one_writes(tmp_path):
    np.save(tmp_path / "x.npy", X)
    # The test plays torchrun's agent, because the real one listens on every interface.
    listener = socket.create_server(("127.0.0.1", 0))
    address, port = listener.getsockname()
    store = torch.distributed.TCPStore(address, port, is_master=True, master_listen_fd=listener.detach())
    job = {"TORCHELASTIC_RUN_ID": "0", "TORCHELASTIC_USE_AGENT_STORE": "True", "GLOO_SOCKET_IFNAME": LOOPBACK}
    job |= {"MASTER_ADDR": store.host, "MASTER_PORT": str(port), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    command = [sys.executable, TRAIN, "model=glm", "model.target=x2", "data.path=x.npy", "report=false"]
    ranks = [
        subprocess.Popen(command, cwd=tmp_path, env=os.environ | job | {"RANK": n, "LOCAL_RANK": n})
        for n in "01"
    ]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    (folder,) = (tmp_path / "outputs").iterdir()
    assert json.loads((folder / "metrics.json").read_text())["processes"] == 2
    assert pd.read_csv(folder / "rows.csv").notna().all(axis=1).sum() == len(X)
    one = bbvi.fit(bbvi.models.GLM(target="x2"), X)
    pd.testing.assert_frame_equal(pd.read_csv(folder / "summary.csv"), one.summary(), atol=0.01)


def test_a_command_killed_outright_resumes_bit_identically(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    line = ["model=glm", "optimizer=adam", "max_steps=200", "report=false"]
    command = [sys.executable, TRAIN, *line, "checkpoint.every_steps=3", "hydra.run.dir=killed"]
    with subprocess.Popen(command) as process:
        while process.poll() is None and not Path("killed/checkpoints/last.ckpt").exists():
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    train.main(["resume=killed", "report=false", "hydra.run.dir=resumed"])
    train.main([*line, "hydra.run.dir=whole"])
    assert 0 < json.loads(Path("resumed/metrics.json").read_text())["resumed_from_step"] < 200
    for name in ("summary.csv", "rows.csv"):
        assert Path("resumed", name).read_bytes() == Path("whole", name).read_bytes()
