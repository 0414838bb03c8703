"""The commands, in this process and on the real configs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st

import bbvi
from bbvi.cli import app, predict, train

CODE = """\
import torch
from torch.distributions import Laplace, Normal

def line(latent, batch):
    return Normal(latent("slope", Normal(0.0, 5.0)) * batch["x"], 1.0)

def laplace(latent, predictor, batch):
    return Laplace(predictor, batch["spread"])

def broken(latent, batch):
    return Normal(latent("slope", Normal(0.0, 5.0)) * undefined, 1.0)

def measured(latent, predictor, batch):
    return Normal(predictor, batch["spread"])

class Decoder(torch.nn.Linear):
    def __init__(self, code, row):
        super().__init__(code, row)

def encoder():
    return torch.nn.Linear(3, 4)

class Line(torch.nn.Module):
    def __init__(self, noise):
        super().__init__()
        self.noise = noise

    def forward(self, latent, batch):
        return Normal(latent("slope", Normal(0.0, 5.0)) * batch["x"], self.noise)
"""
CUSTOM = "model=custom model.observed=y data.path=data.csv"


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    x, noise = np.random.default_rng(0).normal(size=(2, 60))
    x += 8 * (np.arange(60) % 2)
    pd.DataFrame({"x": x, "y": 2 * x + noise, "spread": 1 + np.arange(60) % 3}).to_csv(
        "data.csv", index=False
    )
    Path("my.py").write_text(CODE)
    Path("unfinished.py").write_text("x = 1\ndef model(:\n")
    Path("failing.py").write_text("x = 1\nimport no_such_module\n")


@pytest.fixture
def call(monkeypatch):
    """The arguments that a command line gives to `bbvi.fit`."""

    def of(*arguments):
        calls = []
        monkeypatch.setattr(bbvi, "fit", lambda model, data, **more: calls.append((model, data, more)))
        train.main(list(arguments))
        return calls[0]

    return of


def run(line, folder="run"):
    train.main([*line.split(), f"hydra.run.dir={folder}", "report=false"])
    return json.loads(Path(folder, "metrics.json").read_text())


@pytest.mark.parametrize(
    "model", sorted({file.stem for file in (app.CONF / "model").glob("*.yaml")} - {"custom"})
)
def test_each_model_runs_on_its_example_and_predicts(model, call, capsys):
    metrics = run(f"model={model} max_steps=3")
    assert np.isfinite(metrics["elbo"])
    assert "Results: run" in capsys.readouterr().out
    predict.main(["run=run", f"data.path={call(f'model={model}')[1]}", "hydra.run.dir=new"])
    assert pd.read_csv("new/rows.csv").shape == pd.read_csv("run/rows.csv").shape


def test_keys_become_keywords(call):
    line = "family=low_rank family.rank=2 optimizer=sgd optimizer.momentum=0.5 data.validation=0.2 seed=4"
    more = "data.decimal=comma trainer.devices=2 trainer.max_time=00:00:01:00 checkpoint.every_steps=9"
    keywords = call(*line.split(), *more.split())[2]
    expected = {"rank": 2, "validation": 0.2, "seed": 4, "decimal": "comma", "checkpoint_every_steps": 9}
    assert expected.items() <= keywords.items()
    assert keywords["trainer"] == {"devices": 2, "max_time": "00:00:01:00"}
    optimizer = keywords["optimizer"]([torch.zeros(1)])
    assert (type(optimizer), optimizer.defaults["momentum"]) == (torch.optim.SGD, 0.5)


def test_the_example_stays_out_of_a_users_run(call):
    assert call("model=glm")[0].arguments["target"]
    arguments = call("model=glm", "data.path=data.csv")[0].arguments
    assert arguments["target"] is arguments["columns"] is arguments["likelihood"] is None


@pytest.mark.parametrize("columns", ["[Größe (cm), a b]", "Größe (cm),a b", "['Größe (cm)','a b']"])
def test_names_need_no_inner_quotes(columns, call):
    Path(file := "Maße, [alt] ${x} (1).csv").touch()
    model, path, _ = call(f"data.path={file}", f"data.columns={columns}")
    assert (path, model.arguments["columns"]) == (file, ["Größe (cm)", "a b"])


def test_names_that_look_like_numbers_stay_as_typed(call):
    line = "model=glm data.path=data.csv model.target=1.10 model.features=[1e3,007,true] model.groups=1_000"
    arguments = call(*line.split())[0].arguments
    assert (arguments["target"], arguments["groups"]) == ("1.10", ["1_000"])
    assert arguments["features"] == ["1e3", "007", "true"]


def test_topics_come_from_the_chosen_columns():
    pd.DataFrame(np.arange(60).reshape(20, 3) % 4, columns=["cat", "dog", "year"]).to_csv(
        "n.csv", index=False
    )
    run("model=lda model.topics=2 data.path=n.csv data.columns=[cat,dog] max_steps=2")
    assert bbvi.load("run").coords["word"] == ["cat", "dog"]
    assert (
        bbvi.load("run")
        .predict("n.csv")
        .equals(bbvi.load("run").predict(pd.read_csv("n.csv")[["dog", "cat"]]))
    )


@given(
    st.text(st.characters(min_codepoint=32, codec="utf-8"), min_size=1).filter(lambda t: t[0] not in "'\"")
)
def test_any_path_survives_hydras_grammar(name):
    argument = app._override(f"data.path={name}.csv", "config", sweeping=False)
    assert OverridesParser.create().parse_overrides([argument])[0].value() == f"{name}.csv"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("model=gnm", "Choose from"),
        ("modle=gmm", "Did you mean model"),
        ("components=4", "no key components"),
        ("+data.colums=[a]", "data.columns"),
        ("model.component=4", "model.components"),
        ("model.components=2,3", "add -m"),
        ("model.components=zero", "components"),
        ("seed=-1", "seed must be"),
        ("seed=${nowhere}", "nowhere"),
        ("report=maybe", "report must be"),
        ("gmm", "KEY=VALUE"),
        ("data.path=absent.csv", "no file 'absent.csv'"),
        ("model=glm data.text=review", "data.text does not apply to model=glm"),
        ("model=lda likelihood=poisson", "likelihood does not apply to model=lda"),
        ("family.rank=2", "family=low_rank"),
        ("family.source=my.py:line", "encoder"),
        ("optimizer.lr=0.1", "need an optimiser"),
        ("optimizer=adam optimizer.speed=1", "speed"),
        ("inference=cavi optimizer=adam", "no effect"),
        ("likelihood=custom", "needs likelihood.source"),
        ("model.source=my.py:line", "needs model=custom"),
        ("model=custom", "needs model.source"),
        ("resume=absent", "no checkpoint"),
        ("hydra.run.dir=data.csv/run", "Not a directory"),
        (f"{CUSTOM} model.source=my.py", "file.py:name"),
        (f"{CUSTOM} model.source=my.py:lime", "'line'"),
        (f"{CUSTOM} model.source=my.py:Line", "needs model.noise"),
        (f"{CUSTOM} model.source=my.py:line model.noise=2", "does not apply"),
        (f"{CUSTOM} model.source=my.py:broken", "my.py, line 11"),
        (f"{CUSTOM} model.source=unfinished.py:model", "unfinished.py, line 2"),
        (f"{CUSTOM} model.source=failing.py:model", "failing.py, line 2"),
    ],
)
def test_a_mistake_ends_in_a_line_or_two_and_leaves_nothing(line, message, capsys):
    with pytest.raises(SystemExit) as stop:
        train.main(line.split())
    error = capsys.readouterr().err
    assert stop.value.code == 1
    assert message in error
    assert len(error.splitlines()) <= 2
    assert not list(Path().glob("outputs/*"))


@pytest.mark.parametrize(
    ("line", "code"),
    [
        (CUSTOM, "model.source=my.py:line"),
        (CUSTOM, "model.source=my.py:Line model.noise=2.0"),
        (
            "model=glm model.target=y data.path=data.csv",
            "likelihood.source=my.py:laplace likelihood.columns=[spread]",
        ),
    ],
)
def test_custom_code_is_passed_again_to_resume_and_predict(line, code, capsys):
    run(f"{line} {code} max_steps=2", "first")
    with pytest.raises(SystemExit):
        run("resume=first")
    assert code.partition("=")[0] in capsys.readouterr().err
    assert run(f"resume=first {code} max_steps=500")["resumed_from_step"] == 2
    assert pd.read_csv("run/summary.csv").query("parameter in ['slope', 'coef[x]']")[
        "mean"
    ].item() == pytest.approx(2, abs=0.1)
    predict.main(["run=run", "data.path=data.csv", "hydra.run.dir=new", *code.split()])
    assert Path("new/rows.csv").read_text() == Path("run/rows.csv").read_text()


def test_a_resumed_command_may_repeat_its_keys_but_not_change_them(capsys):
    line = "model=gmm data.path=data.csv model.components=2 inference=cavi seed=2"
    elbo = run(line, "first")["elbo"]
    assert run("resume=first", "bare")["elbo"] == run(f"{line} resume=first", "repeated")["elbo"] == elbo
    for change in ("model.components=3", "seed=0", "inference=em", "model=glm"):
        with pytest.raises(SystemExit):
            run(f"resume=first {change}")
        assert "keeps its own settings" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "first_only", "code"),
    [
        ("", "data.columns=[x]", "model=custom model.observed=y model.source=my.py:line"),
        (
            "model.components=2",
            "likelihood.columns=spread",
            "likelihood=custom likelihood.source=my.py:measured",
        ),
        ("model=vae", "likelihood.columns=spread", "likelihood=custom likelihood.source=my.py:laplace"),
        ("model=vae", "", "family=encoder family.source=my.py:encoder model.decoder=my.py:Decoder"),
    ],
)
def test_sources_may_come_with_their_groups_and_without_their_columns(line, first_only, code, capsys):
    run(f"{line} {first_only} {code.replace('family=encoder', '')} data.path=data.csv max_steps=2", "first")
    assert run(f"resume=first {code} max_steps=3")["resumed_from_step"] == 2
    new = ["run=run", "data.path=data.csv", "hydra.run.dir=new", *code.split()]
    with pytest.raises(SystemExit):
        predict.main([*new, "family=flow"])
    assert "not flow" in capsys.readouterr().err
    predict.main(new)
    pd.testing.assert_frame_equal(pd.read_csv("new/rows.csv"), pd.read_csv("run/rows.csv"))


def test_a_custom_model_is_shown_only_the_chosen_columns(capsys):
    with pytest.raises(SystemExit):
        run(f"{CUSTOM} model.source=my.py:line data.columns=[spread]")
    assert "'x'" in capsys.readouterr().err


def test_auto_and_exponents_are_understood():
    line = "inference=cavi batch_size=auto checkpoint.every_steps=auto early_stopping=false max_steps=1e1"
    assert run(f"{line} data.path=data.csv")["steps"] == 10


def test_a_sweep_compares_a_custom_likelihood_with_a_built_in_one(capsys):
    line = "-m model=glm model.target=y data.path=data.csv max_steps=2 report=false likelihood=custom,normal"
    train.main([*line.split(), "likelihood.source=my.py:laplace", "likelihood.columns=[spread]"])
    printed = capsys.readouterr().out
    assert "likelihood laplace" in printed
    assert "likelihood normal" in printed


def test_predicting_never_overwrites_a_run():
    run("data.path=data.csv inference=cavi")
    with pytest.raises(SystemExit):
        predict.main(["run=run", "data.path=data.csv", "hydra.run.dir=run"])
    assert Path("run/events.out.tfevents.bbvi").exists()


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


@pytest.mark.parametrize(("argument", "word"), [("--help", "negative_binomial"), ("sede=1", "seed")])
def test_help_and_mistakes_come_before_torch_is_imported(argument, word):
    command = [sys.executable, "-X", "importtime", str(app.CONF.parent / "train.py"), argument]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert word in result.stdout + result.stderr.splitlines()[-1]
    assert "| hydra" in result.stderr or " hydra." in result.stderr
    assert " torch\n" not in result.stderr
