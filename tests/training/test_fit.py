"""`bbvi.fit` as a guest in someone's process, its folder, and `ELBOModule` under someone's Trainer."""

import json
import logging
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.distributions import Distribution, Normal
from torch.utils.data import DataLoader

import bbvi
from bbvi.conjugate.updates import StochasticCoordinate as Stochastic
from bbvi.models import GaussianMixture
from bbvi.training.curves import EventLogger, History
from bbvi.training.folder import Folder

Y = np.random.default_rng(0).normal(3.0, 1.0, 50)
EXACT_MEAN, EXACT_SD = Y.sum() / (len(Y) + 0.01), (len(Y) + 0.01) ** -0.5
ADAM = {"optimizer": torch.optim.Adam, "observed": "y"}

lightning_chatter = pytest.mark.filterwarnings("ignore:::pytorch_lightning", "ignore:::lightning_fabric")


def location(latent, batch):
    return Normal(latent("mu", Normal(0.0, 10.0)), 1.0)


def blobs(shift=0.0):
    return np.random.default_rng(1).normal(size=(60, 2)) + 8 * (np.arange(60) % 2)[:, None] + shift


def own_trainer(**options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return pl.Trainer(**{"accelerator": "cpu", "enable_model_summary": False, **quiet, **options})


def process_state():
    return (
        torch.get_default_dtype(),
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        random.getstate(),
        torch.get_num_threads(),
        torch.is_grad_enabled(),
        Distribution._validate_args,
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        [logging.getLogger(name).level for name in ("", "pytorch_lightning", "lightning_fabric")],
        dict(os.environ),
    )


@pytest.mark.parametrize("writes", [False, True])
def test_a_fit_is_silent_and_leaves_the_process_as_it_was(writes, tmp_path, monkeypatch, capfd, caplog):
    def noisy(latent, batch):
        torch.rand(())
        return location(latent, batch)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PL_GLOBAL_SEED", "5")
    bbvi.fit(location, {"y": Y}, observed="y")  # imports may set what they like
    before = process_state()
    bbvi.fit(noisy if writes else location, {"y": Y}, observed="y", output_dir="run" if writes else None)
    assert process_state() == before
    assert os.listdir() == ["run"] * writes
    assert capfd.readouterr() == ("", "")
    assert not caplog.records


def test_a_fit_works_without_gradients_enabled_and_off_the_main_thread(tmp_path):
    with torch.no_grad():
        first = bbvi.fit(location, {"y": Y}, observed="y")
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(bbvi.fit, location, {"y": Y}, observed="y", output_dir=tmp_path).result()
    assert first.elbo == second.elbo


def test_ctrl_c_without_a_folder_is_an_ordinary_keyboard_interrupt():
    class Presses(pl.Callback):
        def on_train_batch_end(self, *_):
            raise KeyboardInterrupt

    before = process_state()
    with pytest.raises(KeyboardInterrupt):
        bbvi.fit(location, {"y": Y}, observed="y", trainer={"callbacks": [Presses()]})
    assert process_state() == before


def test_fitting_a_model_again_spares_the_first_posterior():
    model = GaussianMixture(components=2)
    first = bbvi.fit(model, blobs(), inference="cavi")
    rows = first.predict(blobs())
    bbvi.fit(model, blobs(100.0), inference="cavi")
    pd.testing.assert_frame_equal(first.predict(blobs()), rows)
    assert not model.learned


@pytest.mark.parametrize("cap", [{"max_steps": 3}, {"trainer": {"max_steps": 3}}])
def test_a_capped_run_is_not_converged(cap):
    posterior = bbvi.fit(location, {"y": Y}, **ADAM, **cap)
    assert (posterior.metrics["steps"], posterior.converged) == (3, False)
    assert posterior.advice


def test_the_folder_of_a_ten_step_run(tmp_path, capsys):
    y = np.where(np.arange(50) == 6, np.nan, Y)
    posterior = bbvi.fit(location, {"y": y}, **ADAM, max_steps=10, output_dir=tmp_path, verbose=True)
    metrics = json.loads((tmp_path / "metrics.json").read_text(), parse_constant=pytest.fail)
    expected = {
        "elbo": posterior.elbo,
        "steps": 10,
        "resumed_from_step": None,
        "processes": 1,
        "rows_left_out": 1,
    }
    assert expected.items() <= metrics.items()
    assert {"elbo_se", "log_evidence", "khat", "converged", "reliable", "batch_size", "fit_seconds"} < set(
        metrics
    )
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "summary.csv"), posterior.summary())
    rows = pd.read_csv(tmp_path / "rows.csv", index_col="row")
    assert rows.index[rows.isna().all(axis=1)].tolist() == [7]
    assert len(rows) == 50
    events = EventAccumulator(str(tmp_path)).Reload()
    curve = events.Scalars("elbo")
    assert [point.step for point in curve] == list(posterior.history["elbo"])
    assert len(curve) > 1
    assert curve[-1].value == pytest.approx(posterior.elbo)
    assert len(events.Tags()["scalars"]) > 1
    said = capsys.readouterr().out
    assert all(part in said for part in ("49 of 50 rows", "row 7", "Converged: NO", str(tmp_path)))


def test_images_reach_tensorboard(tmp_path):
    logger = EventLogger(Folder(tmp_path))
    History().record(4, {"samples": torch.rand(3, 5, 6), "elbo": torch.tensor(-2.0)}, [logger])
    logger.save()
    events = EventAccumulator(str(tmp_path)).Reload()
    assert [(image.step, image.height, image.width) for image in events.Images("samples")] == [(4, 5, 6)]
    assert events.Scalars("elbo")[0].value == -2.0


@given(st.integers(1, 3000), st.integers(1, 50))
def test_thinned_curves_keep_their_start_and_leave_no_wide_gap(steps, every):
    history = History()
    for step in range(0, steps, every):
        history.record(step, {"elbo": 0.0}, [])
    kept = np.array(list(history.curves["elbo"]))
    assert kept[0] == 0
    assert len(kept) < 450
    assert (np.diff(kept) <= every + 0.01 * kept[:-1]).all()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"trainer": {"devises": 2}}, "Did you mean"),
        ({"trainer": {"precision": 32}}, "no effect"),
        ({"trainer": {"val_check_interval": 5}}, "no effect"),
        ({"trainer": {"accelerator": "abacus"}}, "abacus"),
        ({"trainer": {"devices": 10**6}}, "more than this machine"),
        ({"trainer": {"num_nodes": 2}}, "torchrun"),
        ({"checkpoint_every_steps": 5}, "needs output_dir"),
    ],
)
def test_options_that_cannot_be_heeded_are_refused(keywords, message):
    with pytest.raises(ValueError, match=message):
        bbvi.fit(location, {"y": Y}, observed="y", **keywords)


@lightning_chatter
def test_ones_own_trainer_gives_the_same_fit():
    module = bbvi.ELBOModule(location, {"y": Y}, observed="y")
    own_trainer().fit(module)
    assert module.posterior().converged
    assert module.posterior().elbo == bbvi.fit(location, {"y": Y}, observed="y").elbo


@lightning_chatter
@pytest.mark.parametrize(("limit", "steps"), [({"max_steps": 7}, 7), ({"max_epochs": 4}, 4)])
def test_the_trainers_limits_hold(limit, steps):
    module, trainer = bbvi.ELBOModule(location, {"y": Y}, **ADAM), own_trainer(**limit)
    trainer.fit(module)
    assert trainer.global_step == module.posterior().metrics["steps"] == steps
    assert not module.posterior().converged


@lightning_chatter
def test_lightnings_callbacks_monitor_the_elbo_and_its_checkpoints_resume(tmp_path):
    saver = pl.callbacks.ModelCheckpoint(tmp_path, monitor="elbo", mode="max")
    stopper = pl.callbacks.EarlyStopping("elbo", mode="max", min_delta=1e9, patience=3)
    first, second, whole = (bbvi.ELBOModule(location, {"y": Y}, **ADAM) for _ in range(3))
    own_trainer(callbacks=[saver, stopper], enable_checkpointing=True, max_steps=9).fit(first)
    assert first.steps == 4
    own_trainer(max_steps=9).fit(second, ckpt_path=saver.best_model_path, weights_only=True)
    own_trainer(max_steps=9).fit(whole)
    assert second.session.resumed_from_step > 0
    assert second.posterior().elbo == whole.posterior().elbo


@lightning_chatter
def test_ones_own_loader_stands_for_the_data():
    loader = DataLoader(
        [{"y": y} for y in Y],
        batch_size=16,
        shuffle=True,
        drop_last=True,
        generator=torch.Generator().manual_seed(0),
    )
    module = bbvi.ELBOModule(location, observed="y")
    own_trainer(max_epochs=100).fit(module, loader)
    assert len(module.session.data) == len(Y)
    mean, sd = module.posterior().summary().loc[0, ["mean", "sd"]]
    assert mean == pytest.approx(EXACT_MEAN, abs=0.3 * EXACT_SD)
    assert sd == pytest.approx(EXACT_SD, rel=0.2)


@lightning_chatter
def test_each_batch_of_a_loader_reaches_the_inference_encoded(monkeypatch):
    seen, step = [], Stochastic.step
    monkeypatch.setattr(Stochastic, "step", lambda self, batch: seen.append(batch) or step(self, batch))
    module = bbvi.ELBOModule(GaussianMixture(components=2), inference="svi")
    own_trainer(max_epochs=1).fit(module, DataLoader([{"x": row} for row in blobs()], batch_size=25))
    assert [batch.size for batch in seen] == [25, 25, 10]
    assert torch.cat([batch["x"] for batch in seen]).equal(module.session.data.whole()["x"])


@lightning_chatter
def test_a_module_says_what_it_lacks():
    module = bbvi.ELBOModule(location, observed="y")
    with pytest.raises(ValueError, match="no posterior yet"):
        module.posterior()
    with pytest.raises(ValueError, match="Give ELBOModule the data"):
        own_trainer().fit(module)
    with pytest.raises(ValueError, match="dicts of columns"):
        own_trainer().fit(module, DataLoader(list("abcd")))
