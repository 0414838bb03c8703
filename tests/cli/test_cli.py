"""The commands, in this process and on the real configs."""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

import bbvi
from bbvi.cli import arguments, predict, train
from tests.cli.commands import CUSTOM, experiment, files, run


@pytest.mark.parametrize(
    "model", sorted({file.stem for file in (arguments.CONF / "model").glob("*.yaml")} - {"custom"})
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
    argument = arguments.override(f"data.path={name}.csv", "config", sweeping=False)
    assert OverridesParser.create().parse_overrides([argument])[0].value() == f"{name}.csv"


@pytest.mark.parametrize("sweeping", [False, True])
@pytest.mark.parametrize(
    "text", ["y ~ poly(x, 2) + (`a b` | g); sigma ~ s(x, k=5)", 'coef[g="a"] ~ Normal(1, 2)']
)
def test_a_formula_arrives_as_typed(text, sweeping):
    argument = arguments.override(f"model.formula={text}", "config", sweeping)
    assert OverridesParser.create().parse_overrides([argument])[0].value() == text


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
        ("model._target_=no.Such", "cannot be imported"),
        ("trainer.callbacks.stop._target_=no.Such", "trainer.callbacks.stop"),
        ("trainer.callbacks.stop.patience=3", "needs a _target_"),
        (f"{CUSTOM} model.source=my.py:Wrapped model.net._target_=torch.nn.Linear", "in_features"),
        (f"{CUSTOM} model.source=my.py:greedy", "Out of memory"),
        ("family=custom", "needs family.source"),
        ("family=flow family.source=my.py:Guide", "not family=flow"),
        ("family=custom family.source=my.py:Guide", "needs family.start"),
        ("objective=custom", "needs objective.source"),
        ("objective.source=my.py:bound", "needs objective=custom"),
        ("objective=custom objective.source=my.py:bound objective.alpha=1", "objective.alpha does not apply"),
        ("objective.alpha=0.5", "renyi"),
        ("objective=renyi objective.alfa=0.5", "objective.alpha"),
        ("scheduler=custom", "needs scheduler.source"),
        ("scheduler=cosine", "needs scheduler.T_max"),
        ("scheduler.gamma=0.5", "need a scheduler"),
        ("scheduler=plateau scheduler.factor=2", "scheduler: Factor"),
        ("scheduler=step inference=cavi", "no effect"),
        ("effort=-1", "effort must be"),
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


def test_predicting_never_overwrites_a_run():
    run("data.path=data.csv inference=cavi")
    with pytest.raises(SystemExit):
        predict.main(["run=run", "data.path=data.csv", "hydra.run.dir=run"])
    assert Path("run/events.out.tfevents.bbvi").exists()


@pytest.mark.parametrize(("argument", "word"), [("--help", "negative_binomial"), ("sede=1", "seed")])
def test_help_and_mistakes_come_before_torch_is_imported(argument, word):
    command = [sys.executable, "-X", "importtime", str(arguments.CONF.parent / "train.py"), argument]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert word in result.stdout + result.stderr.splitlines()[-1]
    assert "| hydra" in result.stderr or " hydra." in result.stderr
    assert " torch\n" not in result.stderr


@pytest.mark.parametrize("flags", ["--cfg job", "seed=1 -c job family=flow", "-sc install=bash", "--version"])
def test_hydras_flags_work_among_the_overrides(flags, capsys):
    with suppress(SystemExit):
        train.main(flags.split())
    printed = capsys.readouterr()
    assert printed.out
    assert not printed.err


def rewrapped():
    try:
        torch.empty(2**50)
    except RuntimeError:
        raise bbvi.InputError("The file is damaged.") from None


@pytest.mark.parametrize(
    "allocate",
    [lambda: np.empty(2**50), lambda: torch.empty(2**50), lambda: pa.allocate_buffer(2**60), rewrapped],
)
@pytest.mark.parametrize(("command", "line"), [(train, ""), (predict, "run=run data.path=data.csv")])
def test_running_out_of_memory_gives_a_message(allocate, command, line, monkeypatch, capsys):
    for name in ("fit", "load"):
        monkeypatch.setattr(bbvi, name, lambda *_, **__: allocate())
    with pytest.raises(SystemExit, match="1"):
        command.main(line.split())
    assert capsys.readouterr().err.startswith("Error: Out of memory.")


def test_a_run_keeps_its_resolved_config_which_repeats_it():
    Path("data.csv").rename("${odd}.csv")
    first = run("data.path=${odd}.csv inference=cavi seed=2 model.components=${seed}")
    kept = OmegaConf.load("run/config.yaml")
    assert OmegaConf.to_container(kept)["model"]["components"] == 2
    assert kept.data.path == "${odd}.csv"
    again = run(
        f"--config-path {Path('run').absolute()} hydra/job_logging=none hydra/hydra_logging=none", "again"
    )
    assert (again["elbo"], again["settings"]) == (first["elbo"], first["settings"])
    run("resume=run", "resumed")
    assert "model" not in OmegaConf.load("resumed/config.yaml")


def test_a_refused_run_leaves_the_earlier_record_alone():
    line = "data.path=data.csv inference=cavi hydra.output_subdir=.hydra"
    run(f"{line} seed=1")
    before = files("run")
    with pytest.raises(SystemExit):
        run(f"{line} seed=2")
    assert files("run") == before


def test_a_loggers_secret_stays_out_of_the_record(call, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    logger = "trainer.logger._target_=pytorch_lightning.loggers.CSVLogger"
    keywords = call(logger, "trainer.logger.save_dir=${oc.env:TOKEN}")[2]
    assert keywords["trainer"]["logger"].save_dir == "hunter2"
    assert "oc.env:TOKEN" in keywords["output_dir"].config
    assert "hunter2" not in keywords["output_dir"].config


def test_relative_paths_survive_a_change_of_directory(capsys):
    code = "model.source=my.py:Wrapped model.net._target_=my.Shift hydra.job.chdir=true"
    run(f"{CUSTOM} {code} max_steps=2", "first")
    assert run(f"resume=first {code} max_steps=3")["resumed_from_step"] == 2
    predict.main(["run=run", "data.path=data.csv", "hydra.run.dir=new", *code.split()])
    assert "Results: run\n" in capsys.readouterr().out
    assert len(pd.read_csv("new/rows.csv")) == 60


def test_a_config_file_speaks_on_resuming_as_the_command_line_does():
    text = "defaults: [{override /model: custom}]\nmodel: {source: 'my.py:Line', observed: y, noise: 2.0}"
    line = f"{experiment(text)} data.path=data.csv"
    run(f"{line} max_steps=2", "first")
    assert run(f"{line} resume=first max_steps=3")["resumed_from_step"] == 2


def test_coords_label_an_axis():
    run(f"{CUSTOM} model.source=my.py:sided coords.side=[low,high] max_steps=1")
    assert pd.read_csv("run/summary.csv")["parameter"].tolist() == ["mean[low]", "mean[high]"]


def test_unseen_groups_are_mentioned_once(capsys, caplog):
    run("model=glm data.path=data.csv model.target=y model.groups=[spread] max_steps=1")
    pd.read_csv("data.csv").assign(spread=9).to_csv("new.csv", index=False)
    capsys.readouterr()
    predict.main(["run=run", "data.path=new.csv"])
    assert "spread" in capsys.readouterr().out.partition("Used")[0]
    assert not caplog.records
