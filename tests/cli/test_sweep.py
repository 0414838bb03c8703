"""Sweeps: their table, their record, and what a sweeper is given."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from omegaconf import OmegaConf

from bbvi.cli import arguments, figures, train
from tests.cli.commands import CUSTOM, experiment, files

UNLIKE = "different rows or columns"
LISTENER = """
from hydra.experimental.callback import Callback

class Listener(Callback):
    def on_job_end(self, config, job_return, **_):
        print("returned", job_return.return_value)
"""


def sweep(line, folder="sweep"):
    train.main(["-m", "data.path=data.csv", "report=false", *line.split(), f"hydra.sweep.dir={folder}"])
    return [json.loads(file.read_text()) for file in sorted(Path(folder).glob("*/metrics.json"))]


def test_a_sweep_compares_a_custom_likelihood_with_a_built_in_one(capsys):
    line = "-m model=glm model.target=y data.path=data.csv max_steps=2 report=false likelihood=custom,normal"
    train.main([*line.split(), "likelihood.source=my.py:laplace", "likelihood.columns=[spread]"])
    printed = capsys.readouterr().out
    assert "likelihood laplace" in printed
    assert "likelihood normal" in printed


def test_a_sweep_outlives_a_bad_run_and_ends_with_a_table(capsys):
    line = "-m data.path=data.csv data.columns=[x] inference=cavi report=false model.components=0,1,2"
    with pytest.raises(SystemExit):
        train.main(line.split())
    table = [
        row.split() for row in capsys.readouterr().out.splitlines() if row.startswith("model.components=")
    ]
    assert table[0][-1] == "failed"
    one, two = (json.loads(Path(row[-1], "metrics.json").read_text()) for row in table[1:])
    assert all(row[-1].startswith(f"outputs{os.sep}") for row in table[1:])
    assert f"{two['elbo'] + np.log(2):,.2f}" in table[2]
    assert two["elbo"] > one["elbo"]


@pytest.mark.parametrize(
    ("line", "unlike"),
    [
        ("model=glm model.target=y model.features=[x],[x,spread]", False),
        ("model=glm model.target=y model.features=[x],[x,patchy]", True),
        ("model=glm model.target=y,x model.features=[spread]", True),
        ("inference=cavi data.columns=[x],[x,y]", True),
        ("inference=cavi data.columns=[x] seed=0,1", False),
        ("inference=cavi data.columns=[x] seed=0,1 data.validation=0.2", True),
    ],
)
def test_the_table_keeps_apart_runs_that_scored_different_cells(line, unlike, capsys):
    pd.read_csv("data.csv").assign(patchy=[None] * 5 + [*np.arange(55) ** 2 % 7]).to_csv(
        "data.csv", index=False
    )
    sweep(f"{line} max_steps=1")
    table = capsys.readouterr().out.rpartition("\nrun ")[2]
    assert (UNLIKE in table) == ("elbo_per_row" in table) == unlike


def test_a_linear_model_and_a_network_hold_out_the_same_rows(capsys):
    linear, network = sweep("model=vae data.columns=[x,y] model.hidden=[],[4] max_steps=2")
    assert linear["validation_rows"] == network["validation_rows"] == 6
    table = capsys.readouterr().out.rpartition("\nrun ")[2]
    assert f"{linear['held_out_elbo']:,.4f}" in table
    assert UNLIKE not in table


@pytest.mark.parametrize(
    ("text", "method"),
    [
        ("seed: 1", "cavi"),
        ("batch_size: 30", "svi"),
        ("defaults: [{override /inference: em}]", "em"),
        ("inference: {name: em}", "em"),
        ("defaults: [{override /family: mean_field}]", "blackbox"),
    ],
)
def test_sizes_are_compared_under_cavi_unless_a_config_file_has_a_say(text, method):
    text += "\nhydra: {sweeper: {params: {model.components: '1,2'}}}"
    runs = sweep(f"{experiment(text)} data.columns=[x] max_steps=1")
    assert [run["inference"] for run in runs] == [method] * 2


def test_a_key_goes_to_the_swept_option_that_has_it(capsys):
    line = f"{CUSTOM} model.source=my.py:line max_steps=1 family=mean_field,low_rank"
    assert [run["settings"].get("rank") for run in sweep(f"{line} family.rank=1")] == [None, 1]
    with pytest.raises(SystemExit):
        sweep(f"{line} family.rnak=1", "other")
    assert capsys.readouterr().err.count("no key family.rnak") == 2


def test_a_sweeps_folder_is_free_until_it_holds_results(capsys):
    with pytest.raises(SystemExit):
        sweep("model.components=0,-1")
    assert len(sweep("model.components=1,2")) == 2
    before = files("sweep")
    with pytest.raises(SystemExit, match="1"):
        sweep("model.components=3,4")
    assert "already holds a sweep" in capsys.readouterr().err
    assert files("sweep") == before
    assert sorted(path.name for path in Path("sweep").iterdir()) == ["0", "1", "multirun.yaml"]


def test_a_job_returns_its_figure(capsys):
    Path("listener.py").write_text(LISTENER)
    sys.path.append(str(Path.cwd()))

    def returned(line, folder):
        runs = sweep(f"+hydra.callbacks.own._target_=listener.Listener {line}", folder)
        lines = capsys.readouterr().out.splitlines()
        return runs, [json.loads(line.partition(" ")[2]) for line in lines if line.startswith("returned")]

    runs, values = returned("model.components=1,2", "plain")
    assert values == pytest.approx([runs[0]["elbo"] / 60, (runs[1]["elbo"] + math.log(2)) / 60])
    runs, values = returned("inference=cavi data.validation=0.2", "held")
    assert values == [runs[0]["held_out_log_likelihood"]]
    runs, values = returned("inference=cavi optimized_metric=[elbo,steps]", "named")
    assert values == [[runs[0]["elbo"], runs[0]["steps"]]]
    with pytest.raises(SystemExit):
        returned("inference=cavi optimized_metric=elbow", "mistaken")
    printed = capsys.readouterr()
    assert "no optimized_metric=elbow. It has elbo," in printed.err
    assert "returned None" in printed.out


@pytest.mark.parametrize(
    ("sweeper", "values"),
    [
        ({}, [-5, 7]),
        ({"direction": "maximize"}, [-5, 7]),
        ({"direction": "minimize"}, [5, 7]),
        ({"direction": ["maximize", "minimize"]}, [-5, 7]),
        ({"optim": {"maximize": False}}, [5, 7]),
        ({"ax_config": {"experiment": {"minimize": True}}}, [5, 7]),
    ],
)
def test_no_sweeper_is_sent_after_the_worst_elbo(sweeper, values, monkeypatch):
    monkeypatch.setattr(
        figures.HydraConfig, "get", lambda: SimpleNamespace(sweeper=OmegaConf.create(sweeper))
    )
    assert list(figures.optimized({"elbo": -5.0, "steps": 7}, ["elbo", "steps"]).values()) == values


def test_parallel_jobs_share_the_cores_and_end_with_the_table_and_status():
    with Path("my.py").open("a") as file:
        file.write("print('threads', torch.get_num_threads())")
    line = f"-m {CUSTOM} model.source=my.py:line,my.py:absent max_steps=1 report=false hydra.job.chdir=true"
    command = [sys.executable, str(arguments.CONF.parent / "train.py"), *line.split()]
    command += ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
    unlimited = {name: value for name, value in os.environ.items() if not name.endswith("NUM_THREADS")}
    result = subprocess.run(command, capture_output=True, text=True, check=False, env=unlimited)
    assert result.returncode == 1
    threads = [int(row.split()[1]) for row in result.stdout.splitlines() if row.startswith("threads")]
    assert len(threads) == 2
    assert sum(threads) <= max(2, os.cpu_count())
    good, bad = (row.split()[-1] for row in result.stdout.splitlines() if row.startswith("model.source="))
    assert Path(good, "metrics.json").exists()
    assert bad == "failed"
