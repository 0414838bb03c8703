"""The objects that a config names."""

from pathlib import Path

import pandas as pd
import pytest
import pytorch_lightning as pl
import torch

from bbvi.cli import predict
from tests.cli.commands import CUSTOM, run

LINEAR = "{_target_:torch.nn.Linear,in_features:1,out_features:1}"
STOPPER = "{_target_:pytorch_lightning.callbacks.EarlyStopping,monitor:elbo,mode:max}"


def test_nested_targets_are_built_from_the_seed(call):
    def model(seed):
        line = f"{CUSTOM} model.source=my.py:Wrapped model.net={LINEAR} model.others=[{{a:{LINEAR}}}]"
        return call(*line.split(), f"seed={seed}")[0]

    first, same, other = model(1), model(1), model(2)
    assert first.net.weight == same.net.weight != other.net.weight
    assert first.net.weight != first.others[0]["a"].weight


@pytest.mark.parametrize(
    "line", [f"trainer.callbacks=[{STOPPER}]", f"trainer.callbacks.stop={STOPPER} trainer.callbacks.off=null"]
)
def test_callbacks_come_as_a_list_or_by_name(line, call):
    (stopper,) = call(*line.split())[2]["trainer"]["callbacks"]
    assert (type(stopper), stopper.mode) == (pl.callbacks.EarlyStopping, "max")


@pytest.mark.parametrize(
    "line",
    [
        "optimizer._target_=my.Descent optimizer._partial_=true",
        "optimizer=custom optimizer.source=my.py:Descent",
    ],
)
def test_an_optimiser_may_be_ones_own(line, call):
    optimizer = call(*line.split(), "optimizer.lr=0.3")[2]["optimizer"]([torch.zeros(1)])
    assert (type(optimizer).__name__, optimizer.defaults["lr"]) == ("Descent", 0.3)


def test_networks_may_be_targets(call):
    line = f"model=vae model.decoder={LINEAR} family._target_=torch.nn.Linear"
    model, _, keywords = call(*line.split(), "family.in_features=3", "family.out_features=4")
    assert isinstance(model.arguments["decoder"], torch.nn.Linear)
    assert keywords["encoder"].weight.shape == (4, 3)


def test_targets_are_given_again_and_never_taken_from_the_run(capsys):
    code = "model._target_=my.Wrapped model.net._target_=my.Shift"
    run(f"{CUSTOM} {code} seed=3 max_steps=2", "first")
    assert "my.Shift" in Path("first/config.yaml").read_text()
    with pytest.raises(SystemExit):
        run("resume=first")
    assert "Pass it again" in capsys.readouterr().err
    assert run(f"resume=first {code} max_steps=3")["resumed_from_step"] == 2
    predict.main(["run=run", "data.path=data.csv", "hydra.run.dir=new", *code.split()])
    pd.testing.assert_frame_equal(pd.read_csv("new/rows.csv"), pd.read_csv("run/rows.csv"))  # the same Shift


def test_the_engines_keys_become_keywords(call):
    keywords = call(
        "objective=renyi", "objective.alpha=0.3", "effort=2", "family=encoder", "family.head=flow"
    )[2]
    assert {"objective": "renyi", "alpha": 0.3, "effort": 2, "head": "flow"}.items() <= keywords.items()
    keywords = call("family=encoder", "family.head=flow", "family.source=my.py:encoder")[2]
    assert (keywords["family"], keywords["head"], keywords["encoder"].__name__) == (
        "encoder",
        "flow",
        "encoder",
    )


def test_a_guide_and_an_objective_are_built_from_their_groups_keys(call):
    line = f"family=custom family.source=my.py:Guide family.start=1.5 family.net={LINEAR}"
    keywords = call(
        *line.split(), "objective=custom", "objective.source=my.py:Tempered", "objective.alpha=3"
    )[2]
    assert (keywords["guide"].loc, type(keywords["guide"].net)) == (1.5, torch.nn.Linear)
    assert keywords["objective"].alpha == 3
    assert keywords.keys().isdisjoint({"alpha", "encoder"})


@pytest.mark.parametrize(
    ("line", "rate"),
    [
        ("scheduler=cosine max_steps=8", 0.5),
        ("scheduler=exponential scheduler.gamma=0.5", 1 / 16),
        ("scheduler=step scheduler.step_size=2", 1 / 4),
        ("scheduler._target_=torch.optim.lr_scheduler.PolynomialLR scheduler.total_iters=16", 3 / 4),
        ("scheduler=custom scheduler.source=my.py:halving scheduler.every=3", 1 / 2),
    ],
)
def test_the_rate_after_four_steps(line, rate, call):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler = call(*line.split())[2]["scheduler"](optimizer)
    for _ in range(4):
        optimizer.step()
        scheduler.step()
    assert optimizer.param_groups[0]["lr"] == pytest.approx(rate)


@pytest.mark.parametrize(
    ("group", "code"),
    [
        ("family=custom", "family.source=my.py:Guide family.start=1.5"),
        ("objective=custom", "objective.source=my.py:bound"),
        ("scheduler=custom", "scheduler.source=my.py:halving scheduler.every=3"),
    ],
)
def test_resuming_asks_for_a_part_again(group, code, capsys):
    model = "model.source=my.py:line"
    run(f"{CUSTOM} {model} {group} {code} max_steps=3", "first")
    with pytest.raises(SystemExit):
        run(f"resume=first {model}")
    assert code.partition("=")[0] in capsys.readouterr().err
    assert run(f"resume=first {model} {code} max_steps=6")["resumed_from_step"] == 3
