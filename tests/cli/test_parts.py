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
