"""Resuming, loading, and all that can go wrong with a folder."""

import errno
import os
import shutil
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributions import Laplace, Normal

import bbvi
from bbvi import models
from bbvi.data.fingerprint import fingerprint
from bbvi.data.table import Table
from bbvi.training import checkpoint
from bbvi.training.folder import CHECKPOINT, Folder
from tests.fixtures import make_run

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=90)
TABLE = {"x": X + 2.5 * (np.arange(90) % 2), "y": 2 * X + RANDOM.normal(size=90)}
COUNTS = RANDOM.poisson(RANDOM.gamma(0.5, 2, (3, 12))[np.arange(90) % 3])
MIXTURE, REGRESSION = partial(models.GaussianMixture, components=2), partial(models.GLM, target="y")
ADAM = partial(torch.optim.Adam, lr=0.03)
SIX_EPOCHS = {"max_epochs": 6, "early_stopping": False}
UPDATES = {
    "natural": (REGRESSION, TABLE, {}),
    "adam": (REGRESSION, TABLE, {"optimizer": ADAM, "max_steps": 12}),
    "score": (REGRESSION, TABLE, {"estimator": "score", "max_steps": 12}),
    "minibatch": (REGRESSION, TABLE, {"batch_size": 20, "max_steps": 12}),
    "flow": (REGRESSION, TABLE, {"family": "flow", "max_steps": 30}),
    "cavi": (MIXTURE, TABLE, {"inference": "cavi", **SIX_EPOCHS}),
    "svi": (MIXTURE, TABLE, {"inference": "svi", "batch_size": 20, "max_steps": 12}),
    "em": (MIXTURE, TABLE, {"inference": "em", **SIX_EPOCHS}),
    "topics": (lambda: models.LDA(topics=3), COUNTS, SIX_EPOCHS),
    "encoder": (lambda: models.VAE(latent_dim=1), TABLE, {"batch_size": 20, "max_epochs": 4}),
}


class Killed(BaseException):
    """Like SIGKILL, it gives the run no chance to save."""


class At(pl.Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_train_batch_start(self, trainer, module, *_):
        if module.steps == self.step:
            self.action()


def kill():
    raise Killed


def at(step, action):
    return {"trainer": {"callbacks": [At(step, action)]}}


def assert_same(first, second, data):
    assert (first.elbo, first.converged, first.history) == (second.elbo, second.converged, second.history)
    pd.testing.assert_frame_equal(first.summary(), second.summary(), check_exact=True)
    pd.testing.assert_frame_equal(first.predict(data), second.predict(data), check_exact=True)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    bbvi.fit(MIXTURE(), TABLE, inference="cavi", seed=3, output_dir=folder, report=False)
    return folder


@pytest.mark.parametrize("update", UPDATES)
def test_a_killed_run_resumes_bit_identically_and_loads(update, tmp_path):
    model, data, settings = UPDATES[update]
    whole = bbvi.fit(model(), data, **settings)
    half = (whole.metrics["steps"] + 1) // 2
    with pytest.raises(Killed):
        bbvi.fit(
            model(),
            data,
            **settings,
            output_dir=tmp_path / "a",
            checkpoint_every_steps=half,
            **at(half, kill),
        )
    resumed = bbvi.fit(model(), data, resume=tmp_path / "a", output_dir=tmp_path / "b", report=False)
    assert (resumed.metrics["resumed_from_step"], resumed.metrics["steps"]) == (half, whole.metrics["steps"])
    assert_same(resumed, whole, data)
    assert_same(bbvi.load(tmp_path / "b"), whole, data)
    assert_same(bbvi.fit(model(), data, resume=tmp_path / "b"), whole, data)


@pytest.mark.parametrize(
    ("number", "ending"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_saves_and_says_how_to_resume(number, ending, tmp_path, capsys):
    handler = signal.getsignal(number)
    with pytest.raises(ending) as stop:
        bbvi.fit(
            REGRESSION(),
            TABLE,
            optimizer=ADAM,
            output_dir=tmp_path,
            **at(4, partial(signal.raise_signal, number)),
        )
    assert getattr(stop.value, "code", 143) == 143
    assert f"resume={tmp_path}" in capsys.readouterr().err
    assert signal.getsignal(number) == handler
    assert checkpoint.read(tmp_path)["training"]["steps"] == 5
    with pytest.raises(ValueError, match="did not finish"):
        bbvi.load(tmp_path)


def test_checkpoints_are_periodic_by_default(tmp_path, monkeypatch):
    monkeypatch.setattr("bbvi.training.callbacks.CHECKPOINT_SECONDS", 0)
    with pytest.raises(Killed):
        bbvi.fit(REGRESSION(), TABLE, optimizer=ADAM, output_dir=tmp_path, **at(3, kill))
    assert checkpoint.read(tmp_path)["training"]["steps"] >= 1


def test_a_capped_run_goes_on_under_a_higher_cap(tmp_path):
    capped = bbvi.fit(REGRESSION(), TABLE, max_steps=2, output_dir=tmp_path, report=False)
    resumed = bbvi.fit(REGRESSION(), TABLE, resume=tmp_path, max_steps=1000)
    assert (capped.converged, resumed.converged) == (False, True)
    assert resumed.elbo == bbvi.fit(REGRESSION(), TABLE).elbo


@pytest.mark.parametrize(
    ("model", "data", "settings", "message"),
    [
        (MIXTURE(), {**TABLE, "x": np.r_[TABLE["x"][:-1], 0.0]}, {}, "data has changed"),
        (MIXTURE(components=3), TABLE, {}, "components=2, not 3"),
        (REGRESSION(), TABLE, {}, "model='gmm', not 'glm'"),
        (MIXTURE(), TABLE, {"seed": 0}, "seed=3, not 0"),
    ],
)
def test_resuming_something_else_is_refused(finished, model, data, settings, message):
    with pytest.raises(ValueError, match=message):
        bbvi.fit(model, data, resume=finished, **settings)


@given(st.lists(st.floats(allow_nan=False), min_size=2, unique=True), st.data())
def test_a_fingerprint_sees_cells_order_and_names_but_not_layout(cells, choices):
    def of(column, name="x"):
        return fingerprint(Table({name: column}))

    column = np.array(cells)
    changed, row = column.copy(), choices.draw(st.integers(0, len(cells) - 1))
    changed[row] = np.nan
    assert of(column) == of(np.column_stack([column, column])[:, 0])
    assert len({of(column), of(changed), of(column[::-1]), of(column, "y")}) == 4


def test_custom_code_is_passed_again(tmp_path):
    class Line(nn.Module):
        def __init__(self):
            super().__init__()
            self.slope = nn.Parameter(torch.zeros(()))

        def forward(self, latent, batch):
            return Normal(latent("shift", Normal(0.0, 5.0)) + self.slope * batch["x"], 1.0)

    def laplace(latent, predictor):
        return Laplace(predictor, 1.0)

    line = bbvi.fit(Line(), TABLE, observed="y", max_steps=20, output_dir=tmp_path / "model", report=False)
    noise = bbvi.fit(REGRESSION(likelihood=laplace), TABLE, output_dir=tmp_path / "likelihood", report=False)
    for name, code, posterior in [("model", Line(), line), ("likelihood", laplace, noise)]:
        with pytest.raises(ValueError, match=f"Pass it again: {name}="):
            bbvi.load(tmp_path / name)
        assert_same(bbvi.load(tmp_path / name, **{name: code}), posterior, TABLE)
    with pytest.raises(ValueError, match="differs from the run's"):
        bbvi.load(tmp_path / "model", model=lambda latent, batch: None)


def test_a_density_loads(tmp_path):
    def log_density(z):
        return -(z - 3).square().sum()

    fitted = bbvi.fit_density(log_density, 2, output_dir=tmp_path, report=False)
    assert bbvi.load(tmp_path, model=log_density).mean["z"].equal(fitted.mean["z"])


def test_a_fixed_interval_is_kept_exactly(tmp_path, monkeypatch):
    saved = []
    monkeypatch.setattr(
        checkpoint, "save", lambda folder, content: saved.append(content["training"]["steps"])
    )
    settings = {"optimizer": ADAM, "max_steps": 10, "report": False, "trainer": {"log_every_n_steps": 4}}
    posterior = bbvi.fit(REGRESSION(), TABLE, **settings, output_dir=tmp_path, checkpoint_every_steps=3)
    assert sorted(set(saved)) == [3, 6, 9, 10]
    assert list(posterior.history["elbo"]) == [0, 4, 8, 10]


def test_words_for_missing_hold_for_new_rows(tmp_path):
    (file := tmp_path / "rows.csv").write_text(pd.DataFrame(TABLE).to_csv(index=False) + "-999,1\n")
    bbvi.fit(MIXTURE(), file, inference="cavi", missing=-999, output_dir=tmp_path / "run", report=False)
    assert bbvi.load(tmp_path / "run").predict(file)["cluster"].isna().tolist() == [False] * 90 + [True]


@pytest.mark.parametrize("version", range(1, checkpoint.FORMAT + 1))
def test_a_folder_of_each_format_opens_and_resumes(version):
    folder = Path(make_run.__file__).parent / f"format_{version}"
    posterior = bbvi.load(folder)
    pd.testing.assert_frame_equal(
        posterior.predict(make_run.DATA), pd.read_csv(folder / "rows.csv"), check_dtype=False, atol=1e-6
    )
    assert (
        posterior.summary()["parameter"].tolist() == pd.read_csv(folder / "summary.csv")["parameter"].tolist()
    )
    assert bbvi.fit(MIXTURE(), make_run.DATA, resume=folder).elbo == pytest.approx(posterior.elbo)


def test_an_older_format_is_migrated(finished, monkeypatch):
    monkeypatch.setitem(checkpoint.MIGRATIONS, checkpoint.FORMAT, lambda old: {**old, "added": 1})
    monkeypatch.setattr(checkpoint, "FORMAT", checkpoint.FORMAT + 1)
    assert checkpoint.read(finished)["added"] == 1


def test_a_bad_checkpoint_is_named_and_runs_nothing(finished, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    def refused(message):
        with pytest.raises(ValueError, match=message):
            bbvi.load(tmp_path)

    refused("no checkpoint")
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    file = tmp_path / CHECKPOINT
    content, stored = file.read_bytes(), torch.load(file, weights_only=True)
    for damaged in (b"", content[: len(content) // 2], content.replace(b"components", b"componentz")):
        file.write_bytes(damaged)
        refused("truncated or damaged")
    for change, message in [
        ({"bbvi_format": checkpoint.FORMAT + 1}, "newer format"),
        ({"bbvi_format": None}, "not the checkpoint of a bbvi run"),
        ({"training": None}, "parts of it are missing"),
        ({"model": {**stored["model"], "name": "os.mkdir"}}, "no model 'os.mkdir'"),
        ({"posterior": {**stored["posterior"], "kind": "os.mkdir"}}, "damaged"),
        ({"extra": Payload()}, "could run code"),
    ]:
        torch.save({**stored, **change}, file)
        refused(message)
    assert not (tmp_path / "ran").exists()


def test_a_full_disk_spares_the_previous_checkpoint(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    fill = at(2, lambda: monkeypatch.setattr(os, "fsync", full))
    with pytest.raises(ValueError, match=r"No space left.*resume="):
        bbvi.fit(REGRESSION(), TABLE, optimizer=ADAM, output_dir=tmp_path, checkpoint_every_steps=2, **fill)
    assert checkpoint.read(tmp_path)["training"]["steps"] == 2
    assert os.listdir(tmp_path / "checkpoints") == ["last.ckpt"]


def test_a_folder_is_never_shared_or_overwritten(finished, tmp_path):
    def refused(folder, message):
        before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        with pytest.raises(ValueError, match=message):
            bbvi.fit(MIXTURE(), TABLE, output_dir=folder)
        assert before == {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    refused(finished, "never overwritten")
    refused(finished / "rows.csv" / "run", "Cannot write")
    with Folder(tmp_path).claimed():
        refused(tmp_path, "going on")
    (tmp_path / "rows.csv").write_text("the user's own")
    refused(tmp_path, "already holds rows.csv")


def test_a_refused_fit_leaves_its_folder_free(tmp_path):
    with pytest.raises(ValueError, match="no column"):
        bbvi.fit(models.GLM(target="z"), TABLE, output_dir=tmp_path)
    assert not os.listdir(tmp_path)
