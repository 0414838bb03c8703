"""A run that format 1 stopped goes on, to where it would have ended."""

import pandas as pd
import pytest
import pytorch_lightning as pl

import bbvi
from tests.fixtures.stopped_runs import FOLDER, LINE, QUIET, RUNS

ELBOS = pd.read_csv(FOLDER / "elbos.csv", index_col="run")["elbo"]


@pytest.mark.parametrize("name", RUNS)
def test_a_stopped_run_resumes(name):
    model, data, settings, _ = RUNS[name]
    resumed = bbvi.fit(model, data, observed=settings.get("observed"), resume=FOLDER / f"{name}.ckpt")
    assert 0 < resumed.metrics["resumed_from_step"] < resumed.metrics["steps"]
    assert resumed.elbo == pytest.approx(ELBOS[name], abs=0.05 + 6 * (resumed.elbo_se or 0))


@pytest.mark.filterwarnings("ignore:::pytorch_lightning", "ignore:::lightning_fabric")
def test_a_lightning_checkpoint_resumes_and_loads():
    model, path = bbvi.models.GLM("y"), FOLDER / "lightning.ckpt"
    pl.Trainer(**QUIET).fit(module := bbvi.ELBOModule(model, LINE), ckpt_path=path)
    assert module.posterior().metrics["resumed_from_step"] == 3
    assert module.posterior().elbo == pytest.approx(ELBOS["adam"], abs=0.05)
    loaded = bbvi.ELBOModule.load_from_checkpoint(path, model=model, data=LINE).posterior()
    assert (loaded.metrics["steps"], loaded.converged) == (3, False)
