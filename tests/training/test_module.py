"""`ELBOModule` as a Lightning user treats it."""

import copy
import math
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from scipy import stats
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.distributions import Bernoulli, Distribution, Normal
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler, TensorDataset

import bbvi
from bbvi import cores
from bbvi.models import GLM, VAE, GaussianMixture, LinearRegression
from bbvi.training import loaders

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning", "ignore:::lightning_fabric")

RANDOM = np.random.default_rng(0)
X = torch.tensor(RANDOM.normal(size=(200, 2)) @ [[1.0, 0.8], [0.0, 0.6]])
Y = X @ torch.tensor([30.0, -2.0]).double() + torch.tensor(RANDOM.normal(size=200))
PRECISION = X.T @ X + torch.eye(2) / 100**2
MEAN, SD = torch.linalg.solve(PRECISION, X.T @ Y), PRECISION.inverse().diagonal().sqrt()
CELLS = torch.tensor(
    RANDOM.normal(size=(300, 2)) @ RANDOM.normal(size=(2, 6)) + 0.3 * RANDOM.normal(size=(300, 6))
)
BLOBS = X + 8 * (torch.arange(200) % 2)[:, None]
FITS = {
    "natural": lambda **k: bbvi.ELBOModule(line, {"x": X, "y": Y}, observed="y", **k),
    "mean field": lambda **k: bbvi.ELBOModule(line, {"x": X, "y": Y}, observed="y", family="mean_field", **k),
    "groups": lambda **k: bbvi.ELBOModule(GLM("y", groups=["g"]), {"y": Y, "g": np.arange(200) % 20}, **k),
    "cavi": lambda **k: bbvi.ELBOModule(GaussianMixture(2), BLOBS, inference="cavi", **k),
    "encoder": lambda **k: bbvi.ELBOModule(VAE(2, 8), CELLS, max_steps=6, **k),
}


def line(latent, batch):
    return Normal(batch["x"] @ latent("beta", Normal(torch.zeros(2), 100.0)), 1.0)


def trainer(**options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return pl.Trainer(**{"accelerator": "cpu", "enable_model_summary": False, **quiet, **options})


def loader(*tensors, size=50, shuffle=False):
    return DataLoader(TensorDataset(*tensors), size, shuffle, generator=torch.Generator().manual_seed(0))


def fitted(module, *loaders, **options):
    trainer(**options).fit(module, *loaders)
    return module


def assert_right(posterior, tolerance=0.15):
    draws = posterior.sample(2000, seed=0)["beta"]
    assert ((draws.mean(0) - MEAN) / SD).abs().max() < tolerance
    assert (draws.std(0) / SD).log().abs().max() < tolerance


@pytest.mark.parametrize("kind", FITS)
def test_the_state_dict_holds_all_of_q(kind):
    first, second = fitted(FITS[kind]()), FITS[kind]()
    assert all(name.startswith(("guide.", "model.")) for name in first.state_dict())
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert second.posterior().elbo == pytest.approx(
        first.posterior().elbo, abs=4 * first.posterior().elbo_se + 1e-6
    )
    assert second.posterior().converged == first.posterior().converged
    assert fitted(second, max_steps=2).steps > 0


@pytest.mark.parametrize("kind", FITS)
def test_a_checkpoint_gives_the_posterior_with_or_without_the_data(kind, tmp_path):
    (run := trainer()).fit(module := FITS[kind]())
    run.save_checkpoint(path := tmp_path / "a.ckpt")
    code = {"model": line} if kind in ("natural", "mean field") else {}
    loaded = bbvi.ELBOModule.load_from_checkpoint(path, weights_only=True, **code)
    pd.testing.assert_frame_equal(loaded.posterior().summary(), module.posterior().summary())
    if code:
        again = bbvi.ELBOModule.load_from_checkpoint(path, data={"x": X, "y": Y}, **code)
        assert again.posterior().elbo == module.posterior().elbo
        with pytest.raises(bbvi.InputError, match="custom model"):
            bbvi.ELBOModule.load_from_checkpoint(path)


def test_validation_and_test_give_the_rows_expected_log_likelihood():
    module, new = fitted(FITS["natural"]()), loader(X[:70], Y[:70] + 1)
    exact = (
        (Normal(X @ MEAN, 1.0).log_prob(Y + 1) - (X @ PRECISION.inverse() * X).sum(1) / 2)[:70].mean().item()
    )
    assert trainer().validate(module, new, verbose=False)[0]["val_elbo"] == pytest.approx(exact, abs=0.03)
    assert trainer().test(module, new, verbose=False)[0]["test_elbo"] == pytest.approx(exact, abs=0.03)


@pytest.mark.parametrize("kind", ["cavi", "encoder"])
def test_the_validation_elbo_of_the_training_rows_is_near_the_fits(kind):
    module, rows = fitted(FITS[kind](validation=0)), BLOBS if kind == "cavi" else CELLS
    found = trainer().validate(module, loader(rows), verbose=False)[0]["val_elbo"]
    assert 0 < found - module.posterior().elbo / len(rows) < 0.3  # the globals' KL


@pytest.mark.parametrize(("kind", "rows"), [("natural", (X, Y)), ("encoder", (CELLS,))])
def test_predict_gives_what_the_posterior_does(kind, rows):
    module = fitted(FITS[kind]())
    whole = module.posterior().predict(dict(zip("xy", rows, strict=False)))
    pd.testing.assert_frame_equal(pd.concat(trainer().predict(module, loader(*rows))), whole, atol=1e-4)


def test_callbacks_watch_a_datamodules_validation_and_its_best_checkpoint_loads_alone(tmp_path):
    class Cells(pl.LightningDataModule):
        def train_dataloader(self):
            return loader(CELLS[:200], torch.arange(200), shuffle=True)

        def val_dataloader(self):
            return DataLoader(CELLS[200:], 64)

    saver, rates = ModelCheckpoint(tmp_path, monitor="val_elbo", mode="max"), LearningRateMonitor("step")
    callbacks = [saver, rates, EarlyStopping("val_elbo", mode="max", min_delta=1e9, patience=3)]
    options = {"logger": pl.loggers.CSVLogger(tmp_path), "log_every_n_steps": 1, "enable_checkpointing": True}
    trainer(max_epochs=20, callbacks=callbacks, **options).fit(
        module := bbvi.ELBOModule(VAE(2, 8)), datamodule=Cells()
    )
    assert module.steps == 16
    assert all(0 < rates[0] < rates[-1] for rates in rates.lrs.values())
    best = bbvi.ELBOModule.load_from_checkpoint(saver.best_model_path)
    assert best.posterior().encode(CELLS)["z"].shape == (300, 2)
    found = trainer().validate(best, datamodule=Cells(), verbose=False)[0]["val_elbo"]
    assert found == pytest.approx(saver.best_model_score.item())


def test_a_run_on_a_loader_resumes_bit_identically(tmp_path):
    saver = ModelCheckpoint(tmp_path, save_top_k=-1, filename="{epoch}")
    whole = fitted(
        bbvi.ELBOModule(VAE(2, 8)), loader(CELLS), max_epochs=3, callbacks=[saver], enable_checkpointing=True
    )
    trainer(max_epochs=3).fit(
        rest := bbvi.ELBOModule(VAE(2, 8)), loader(CELLS), ckpt_path=tmp_path / "epoch=0.ckpt"
    )
    assert rest.posterior().elbo == whole.posterior().elbo


@pytest.mark.parametrize("options", [{}, {"gradient_clip_val": 100.0}, {"accumulate_grad_batches": 2}])
def test_a_loaders_batches_are_what_is_trained_on(options):
    seen = set()

    def watched(latent, batch):
        seen.add(len(batch["y"]))
        return line(latent, batch)

    module = bbvi.ELBOModule(watched, {"x": X, "y": -Y}, observed="y")
    fitted(module, loader(X, Y, size=40, shuffle=True), max_epochs=100, **options)
    assert 40 in seen
    assert_right(module.posterior())


def sgd_shift(**options):
    """How far one step of plain SGD moves q's mean, in the units of its start."""

    class Mine(bbvi.ELBOModule):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1e-3)

    module = Mine(line, observed="y")
    fitted(module, loader(X, Y, size=options.pop("size", 200)), max_steps=1, **options)
    return torch.cat([parameter.flatten() for parameter in module.guide.adjusted.parameters()])


def test_an_overridden_optimiser_is_obeyed_and_gradients_are_clipped_and_accumulated():
    whole = sgd_shift()
    assert whole.norm() > 1e-4
    assert sgd_shift(gradient_clip_val=0.01).norm().item() == pytest.approx(1e-5, rel=1e-3)
    torch.testing.assert_close(sgd_shift(size=50, accumulate_grad_batches=4)[:2], whole[:2])


def test_the_optimiser_and_scheduler_are_the_real_ones():
    scheduler = partial(torch.optim.lr_scheduler.StepLR, step_size=2, gamma=0.5)
    module = FITS["natural"](optimizer=partial(torch.optim.RMSprop, lr=0.08), scheduler=scheduler)
    (run := trainer(max_steps=6)).fit(module)
    assert isinstance(run.optimizers[0], torch.optim.RMSprop)
    assert list(module.posterior().history["learning_rate"].values()) == [0.08, 0.08, 0.04, 0.04, 0.02, 0.02]
    assert isinstance(FITS["encoder"]().configure_optimizers()["optimizer"], torch.optim.Adam)


def test_closed_forms_refuse_what_needs_an_optimiser():
    with pytest.raises(bbvi.InputError, match="no optimiser"):
        fitted(FITS["cavi"](), gradient_clip_val=1.0)


@pytest.mark.parametrize("precision", ["64-true", "bf16-mixed", "16-mixed", "bf16-true", "16-true"])
def test_every_precision_gives_the_same_fit(precision):
    plain, other = (fitted(FITS["encoder"](), precision=each) for each in ("32-true", precision))
    assert other.posterior().elbo == pytest.approx(plain.posterior().elbo, rel=0.05)
    assert other.posterior().metrics["precision"] == ("float64" if precision == "64-true" else "bfloat16")
    assert other.posterior().reconstruct(CELLS[:3]).isfinite().all()
    assert_right(fitted(FITS["natural"](), precision=precision).posterior())


def test_frozen_layers_stay_frozen():
    fixed = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4)).requires_grad_(False)
    encoder = nn.Sequential(fixed, paused := nn.BatchNorm1d(4).eval(), live := nn.BatchNorm1d(4))
    before = copy.deepcopy(fixed.state_dict())
    module = fitted(FITS["encoder"](encoder=encoder))
    torch.testing.assert_close(fixed.state_dict(), before)
    assert (paused.num_batches_tracked, live.num_batches_tracked) == (0, 6)
    assert any(parameter is live.weight for parameter in module.parameters())


class Endless(IterableDataset):
    def __iter__(self):
        random = np.random.default_rng(0)
        while True:
            yield {"y": random.normal(3.0, 1.0, 100)}


class Vast(Dataset):
    def __len__(self):
        return 10**9

    def __getitem__(self, index):
        return {"y": stats.norm.ppf((index * 0.6180339887 + 0.1) % 1) + 3}


@pytest.mark.parametrize("make", [lambda: DataLoader(Vast(), 100), lambda: DataLoader(Endless(), None)])
def test_a_loader_too_large_for_memory_is_never_read_whole(make, monkeypatch):
    monkeypatch.setattr(loaders, "SAMPLE_ROWS", 320)
    monkeypatch.setattr(loaders, "HELD_ROWS", 1000)
    module = bbvi.ELBOModule(lambda latent, _: Normal(latent("mu", Normal(0.0, 10.0)), 1.0), observed="y")
    posterior = fitted(module, source := make(), max_steps=40).posterior()
    rows = len(source.dataset) if source.batch_size else 4000
    mean, sd = posterior.summary().loc[0, ["mean", "sd"]]
    assert len(posterior.data) <= 1000
    assert (mean, sd, posterior.reliable) == (
        pytest.approx(3, abs=0.08),
        pytest.approx(rows**-0.5, rel=0.15),
        None,
    )
    assert posterior.elbo / rows == pytest.approx(
        -0.5 * math.log(2 * math.pi * math.e), abs=4 * posterior.elbo_se / rows
    )


def test_settings_hold_from_the_first_step():
    fit = partial(bbvi.fit, line, {"x": X, "y": Y}, observed="y")
    still = fit(optimizer=partial(torch.optim.SGD, lr=0.0), max_steps=30)
    assert still.mean["beta"].abs().max() < 0.1
    assert not still.reliable
    assert_right(fit(optimizer=partial(torch.optim.Adam, lr=0.05)))
    for draws in (3, 8):  # too few for a natural step, and enough
        module = fitted(FITS["natural"](draws=draws), max_steps=1)
        update = module.session.plan.update if draws == 3 else None
        assert (update.loss.draws if update else module.session.plan.stages[0].draws) == draws


def test_the_search_among_starts_counts_as_steps_and_the_curve_is_the_asked_familys():
    def mixture(latent, batch):
        means = latent("means", Normal(torch.zeros(2), 10.0))
        return Normal(means[latent.local("k", Bernoulli(0.5)).long()], 1.0)

    mixture.starts = lambda data, generator: ({"means": torch.tensor([0.0, gap])} for gap in (0.1, 9.0))
    module = fitted(
        bbvi.ELBOModule(mixture, {"y": X[:, 0] + 2 * (torch.arange(200) % 2)}, observed="y"), max_steps=1
    )
    assert (module.steps, module.session.plan.stages[0].kind) == (1, "race")
    assert list(module.posterior().history["elbo"]) == [0, 1]
    closed = fitted(FITS["cavi"]()).posterior()
    assert max(closed.history["search_elbo"].values()) == pytest.approx(closed.elbo, abs=1)
    narrow = fitted(FITS["mean field"]()).posterior()
    gap = -0.5 * torch.logdet(PRECISION / PRECISION.diagonal().outer(PRECISION.diagonal()).sqrt())
    assert max(narrow.history["elbo"].values()) < narrow.elbo + gap / 3


def test_tensorboard_gets_hyperparameters_final_figures_and_curves_to_overlay(tmp_path):
    posterior = bbvi.fit(VAE(2, 8), CELLS, max_steps=45, seed=3, output_dir=tmp_path, report=False)
    events = EventAccumulator(str(tmp_path)).Reload()
    assert {"train_elbo", "held_out_elbo", "learning_rate", "gradient_norm"} < set(events.Tags()["scalars"])
    assert events.Scalars("final/elbo")[0].value == pytest.approx(posterior.elbo)
    assert events.Scalars("train_elbo")[-1].value == pytest.approx(
        events.Scalars("held_out_elbo")[-1].value, rel=0.15
    )
    assert b"model.latent_dim" in events.PluginTagToContent("hparams")["_hparams_/session_start_info"]


def test_fits_and_predictions_in_threads_and_under_autocast_are_those_made_alone():
    def job(kind):
        model, data = (GLM("y"), {"x": X, "y": Y}) if kind == "glm" else (VAE(2, 8), CELLS)
        posterior = bbvi.fit(model, data, max_steps=20)
        return posterior.elbo, posterior.predict(data).to_numpy(float).tolist()

    alone, validating = {kind: job(kind) for kind in ("glm", "vae")}, Distribution._validate_args
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(job, 3 * list(alone))) == 3 * list(alone.values())
    with torch.autocast("cpu"):
        assert job("vae") == alone["vae"]
    assert (torch.get_default_dtype(), Distribution._validate_args) == (torch.float32, validating)


def test_a_fit_takes_only_the_cores_that_others_leave(monkeypatch):
    def threads(unused):
        monkeypatch.setattr(cores, "_last", cores.Reading(0.0, 8, 0.0))
        monkeypatch.setattr(cores.Reading, "now", lambda: cores.Reading(1.0, 8, unused))
        return cores.spare(4)

    monkeypatch.setattr(cores, "_taken", 0)
    assert [threads(unused) for unused in (7.9, 5.0, 3.1, 0.2)] == [4, 4, 3, 1]


@pytest.mark.filterwarnings("ignore:::lightning")
def test_the_lightning_packages_trainer_takes_its_own_module():
    import lightning

    from bbvi.lightning import ELBOModule

    module = ELBOModule(line, observed="y")
    run = lightning.Trainer(max_epochs=20, logger=False, enable_checkpointing=False, accelerator="cpu")
    run.fit(module, loader(X, Y, shuffle=True), loader(X, Y))
    assert_right(module.posterior())
    assert "val_elbo" in run.callback_metrics


class Counting(bbvi.ELBOModule):
    def __init__(self):
        super().__init__(line, {"x": X, "y": Y}, observed="y")
        self.register_buffer("seen", torch.zeros(()))

    def training_step(self, batch, batch_idx):
        self.seen += 1
        self.log("seen", self.seen, on_epoch=True)
        return super().training_step(batch, batch_idx)


def subclass(**methods):
    return type("Own", (bbvi.ELBOModule,), methods)


def test_a_subclass_keeps_its_own_state_in_the_last_checkpoint(tmp_path):
    saver = ModelCheckpoint(tmp_path)
    module = fitted(Counting(), callbacks=[saver], enable_checkpointing=True)
    assert Counting.load_from_checkpoint(saver.best_model_path).seen == module.seen > 0
    assert_right(bbvi.ELBOModule.load_from_checkpoint(saver.best_model_path, model=line).posterior())


def penalised(self, batch, batch_idx):
    return bbvi.ELBOModule.training_step(self, batch) + torch.ones((), requires_grad=True)


@pytest.mark.parametrize(
    ("methods", "settings", "message"),
    [
        ({"setup": lambda self, stage: None}, {}, "must call super"),
        ({"training_step": penalised}, {}, "cannot heed"),
        ({"configure_optimizers": lambda self: torch.optim.LBFGS(self.parameters())}, {}, "noisy gradients"),
        (
            {"configure_optimizers": lambda self: torch.optim.SGD(self.parameters())},
            {"optimizer": torch.optim.Adam},
            "leave them out",
        ),
    ],
)
def test_an_override_that_cannot_be_heeded_is_refused(methods, settings, message):
    with pytest.raises(ValueError, match=message):
        fitted(subclass(**methods)(line, {"x": X, "y": Y}, observed="y", **settings), max_steps=3)


def test_an_optimiser_of_some_weights_is_guarded_by_their_gradient_alone():
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.guide.parameters(), 1e-9)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    module = subclass(configure_optimizers=configure_optimizers)(VAE(2, 8))
    norms = fitted(module, loader(CELLS, size=300), max_epochs=12).posterior().history["gradient_norm"]
    assert norms[11] < 2 * norms[0]
    assert module.trainer.optimizers[0].param_groups[0]["lr"] == 1e-9 / 2**12


@pytest.mark.parametrize("with_loader", [True, False])
def test_validating_first_binds_nothing_and_a_new_trainer_takes_its_own_epochs(with_loader):
    module, loaders = bbvi.ELBOModule(VAE(2, 8), CELLS), [loader(CELLS)] * with_loader
    trainer().validate(module, loader(CELLS), verbose=False)
    steps = fitted(module, *loaders, max_epochs=2).steps
    assert fitted(module, *loaders, max_epochs=2).steps == 2 * steps > 0


def test_a_converged_module_is_fitted_anew_to_other_rows():
    module = fitted(bbvi.ELBOModule(line, observed="y", family="full_rank"), loader(X, -Y, size=200))
    assert module.posterior().converged
    assert_right(fitted(module, loader(X, Y, size=200)).posterior())


def test_the_row_of_a_short_last_batch_counts_as_one():
    y = torch.cat([Y[:-1], Y[-1:] + 10])
    module = fitted(bbvi.ELBOModule(line, observed="y", family="full_rank"), loader(X, y, size=199))
    error = module.guide.family.frame.loc - torch.linalg.solve(PRECISION, X.T @ y)
    assert (error / SD).abs().max() < 0.5


@pytest.mark.parametrize("kind", ["natural", "cavi", "encoder"])
def test_a_pickled_module_goes_on_as_the_original_does(kind):
    module = fitted(FITS[kind](), max_steps=1)
    twin = pickle.loads(pickle.dumps(module))
    assert fitted(twin, max_steps=3).posterior().elbo == fitted(module, max_steps=3).posterior().elbo


@pytest.mark.parametrize("model", [GLM("y"), LinearRegression("y")])
def test_a_regression_takes_a_loader_whose_batches_each_lack_a_level(model):
    frame = pd.DataFrame({"y": Y + 50 * (torch.arange(200) < 100), "x": X[:, 0]})
    if isinstance(model, GLM):
        frame["side"] = ["u"] * 100 + ["v"] * 100
    rows = DataLoader(frame.to_dict("records"), 100)
    module, exact = fitted(bbvi.ELBOModule(model), rows), bbvi.fit(model, frame).summary()
    assert ((module.posterior().summary()["mean"] - exact["mean"]) / exact["sd"]).abs().max() < 0.3
    assert math.isfinite(trainer().test(module, rows, verbose=False)[0]["test_elbo"])
    if isinstance(model, GLM):
        with pytest.raises(ValueError, match="not seen in training"):
            trainer().test(module, DataLoader(frame.assign(side="w").to_dict("records"), 100))


def test_sampling_with_replacement_makes_no_more_data():
    rows = TensorDataset(X, Y)
    sampler = RandomSampler(rows, True, 800, torch.Generator().manual_seed(0))
    module = fitted(bbvi.ELBOModule(line, observed="y"), DataLoader(rows, 200, sampler=sampler), max_epochs=5)
    assert_right(module.posterior())


def test_a_weighted_samplers_one_epoch_is_not_taken_for_the_data():
    y, weights = torch.tensor([0.0, 10.0]).repeat(100), torch.tensor([3.0, 1.0]).repeat(100)
    sampler = torch.utils.data.WeightedRandomSampler(weights, 200, generator=torch.Generator().manual_seed(0))
    module = bbvi.ELBOModule(lambda latent, _: Normal(latent("mu", Normal(0.0, 100.0)), 5.0), observed="x")
    posterior = fitted(module, DataLoader(y, 100, sampler=sampler), max_epochs=100).posterior()
    assert posterior.mean["mu"].item() == pytest.approx(2.5, abs=0.3 * 5 / math.sqrt(200))
    assert posterior.reliable is None
