"""`GaussianMixture` as users meet it."""

import warnings
from importlib.resources import files

import numpy as np
import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import adjusted_rand_score
from torch.distributions import Laplace, LogNormal

import bbvi
from bbvi.conjugate import engine, passes
from bbvi.data import dataset
from bbvi.models import GaussianMixture

PENGUINS = pd.read_csv(files("bbvi") / "datasets/penguins.csv")
MEASUREMENTS = PENGUINS.iloc[:, 2:6]


def blobs(sizes, centres, seed=0):
    """Rows sorted by cluster, and their labels."""
    labels, centres = np.repeat(np.arange(len(sizes)), sizes), np.asarray(centres, float)
    return centres[labels] + np.random.default_rng(seed).normal(size=(len(labels), centres.shape[1])), labels


def agreement(posterior, data, truth):
    found = posterior.predict(data)["cluster"]
    return adjusted_rand_score(np.asarray(truth)[found.notna()], found.dropna().astype(int))


def cavi(model, data, **options):
    return bbvi.fit(model, data, inference="cavi", **options)


APART, LABELS = blobs([250, 151], [[0, 0], [9, 7]])
TOUCHING, _ = blobs([3000, 2001], [[0, 0], [2, 1]])


@pytest.mark.parametrize("seed", range(10))
def test_penguins_fall_into_species(seed):
    assert (
        agreement(cavi(GaussianMixture(), MEASUREMENTS, seed=seed), MEASUREMENTS, PENGUINS["species"]) > 0.9
    )


def test_ten_unequal_clusters_are_found_on_nineteen_of_twenty_seeds():
    grid, found = np.indices((5, 5)).reshape(2, -1).T * 10, 0
    for seed in range(20):
        centres = np.random.default_rng(seed).permutation(grid)[:10]
        x, labels = blobs(np.geomspace(15, 500, 10).astype(int), centres, seed)
        found += agreement(cavi(GaussianMixture(10), x, seed=seed), x, labels) > 0.995
    assert found >= 19


def test_a_cluster_too_rare_for_the_first_sample_is_found():
    x, labels = blobs([30_000, 20_000, 25], [[0, 0, 0], [9, 0, 0], [0, 14, 0]])
    assert agreement(bbvi.fit(GaussianMixture(3), x), x, labels) > 0.9995


@pytest.mark.parametrize("covariance", ["full", "tied", "diagonal", "spherical"])
def test_every_inference_fits_the_same_model(covariance):
    fits = [bbvi.fit(GaussianMixture(2, covariance), APART, inference=i) for i in ("blackbox", "cavi", "svi")]
    for posterior in fits:
        assert posterior.reliable
        assert posterior.log_evidence == pytest.approx(fits[1].elbo, abs=0.05)
        np.testing.assert_allclose(posterior.mean["means"], [[0, 0], [9, 7]], atol=0.25)
        assert posterior.predict(APART)["cluster"].tolist() == (LABELS + 1).tolist()
    assert fits[1].metrics["elbo_all_labellings"] == pytest.approx(fits[1].elbo + np.log(2))


@given(st.floats(-4, 4), st.floats(-1e6, 1e6))
@settings(max_examples=5)
def test_results_follow_the_datas_units(log_scale, offset):
    scale = np.array([10**log_scale, 1.0])
    plain, moved = (cavi(GaussianMixture(2), x) for x in (APART, (APART + offset) * scale))
    assert moved.elbo == pytest.approx(plain.elbo - len(APART) * np.log(scale[0]), abs=1e-3)
    np.testing.assert_allclose(moved.mean["means"].numpy() / scale - offset, plain.mean["means"], atol=1e-5)
    np.testing.assert_allclose(
        moved.mean["covariances"].numpy() / np.outer(scale, scale), plain.mean["covariances"], atol=1e-5
    )


def test_the_prior_does_not_widen_tight_clusters():
    x, _ = blobs([200, 200], [[0, 0], [3000, 0]])
    np.testing.assert_allclose(cavi(GaussianMixture(2), x).mean["covariances"], [np.eye(2)] * 2, atol=0.3)


def test_the_dirichlet_process_empties_spare_components_and_the_elbo_picks_the_size():
    posterior = bbvi.fit(GaussianMixture(10, prior="dirichlet_process"), MEASUREMENTS)
    assert posterior.predict(MEASUREMENTS)["cluster"].nunique() == 3
    assert posterior.mean["weights"][:3].sum() > 0.99
    elbos = [cavi(GaussianMixture(k), MEASUREMENTS).metrics["elbo_all_labellings"] for k in range(1, 6)]
    assert np.argmax(elbos) + 1 == 3


def test_overlap_is_reported_and_the_verdict_is_right():
    closed, exact = (bbvi.fit(GaussianMixture(2), TOUCHING, inference=i) for i in ("cavi", "blackbox"))
    assert closed.converged
    assert not closed.reliable
    assert "blackbox" in closed.advice[0]
    assert closed.summary()["sd"][0] < 0.6 * exact.summary()["sd"][0]
    assert closed.metrics["mean_field_elbo"] < closed.elbo < exact.log_evidence


def test_stochastic_steps_reach_the_optimum_on_a_sorted_file():
    x, _ = blobs([12_000, 8_001], [[0, 0], [3, 2]])
    whole, stochastic = cavi(GaussianMixture(2), x), bbvi.fit(GaussianMixture(2), x, batch_size=1000)
    assert (stochastic.metrics["inference"], stochastic.metrics["batch_size"]) == ("svi", 1000)
    assert stochastic.converged
    assert stochastic.metrics["mean_field_elbo"] == pytest.approx(whole.metrics["mean_field_elbo"], abs=0.05)


def test_stochastic_steps_take_a_users_dataloader():
    loader = torch.utils.data.DataLoader([{"x": row} for row in APART], batch_size=64)
    module = bbvi.ELBOModule(GaussianMixture(2), inference="svi")
    with warnings.catch_warnings(action="ignore"):  # Lightning's tips
        pl.Trainer(max_epochs=20, accelerator="cpu", barebones=True).fit(module, loader)
    assert module.posterior().converged
    assert module.posterior().elbo == pytest.approx(cavi(GaussianMixture(2), APART).elbo, abs=0.01)


def test_streaming_in_small_chunks_changes_nothing(tmp_path, monkeypatch):
    np.save(tmp_path / "x.npy", TOUCHING)
    held = cavi(GaussianMixture(2), TOUCHING)
    for module, name in ((dataset, "HELD_CELLS"), (passes, "KEPT_CELLS"), (engine, "CHUNK_CELLS")):
        monkeypatch.setattr(module, name, 0)
    streamed = cavi(GaussianMixture(2), tmp_path / "x.npy")
    pd.testing.assert_frame_equal(streamed.summary(), held.summary(), rtol=1e-8)


@pytest.mark.parametrize("inference", ["cavi", "em"])
def test_the_logged_bound_never_falls_and_a_cap_is_not_convergence(inference):
    x, _ = blobs([20_000, 20_000], [[0], [1.5]])
    posterior = bbvi.fit(GaussianMixture(2), x, inference=inference)
    curve = list(posterior.history["elbo"].values())
    assert posterior.converged
    assert len(curve) > 3
    assert np.diff(curve).min() >= 0
    assert ("log_likelihood" in posterior.history) == (inference == "em")
    for cap in ("max_steps", "max_epochs"):
        capped = bbvi.fit(GaussianMixture(2), x, inference=inference, **{cap: 1})
        assert (capped.converged, capped.metrics["steps"]) == (False, 1)


@pytest.mark.parametrize("options", [{"inference": "em"}, {"inference": "svi", "batch_size": 2000}])
def test_a_resumed_run_is_bit_identical(options, tmp_path):
    class Stop(pl.Callback):
        def on_train_batch_start(self, trainer, module, *_):
            if module.steps == 4:
                raise ZeroDivisionError

    options = {**options, "max_epochs": 6, "early_stopping": False}
    whole, saving = bbvi.fit(GaussianMixture(), TOUCHING, **options), {"checkpoint_every_steps": 2}
    with pytest.raises(ZeroDivisionError):
        bbvi.fit(
            GaussianMixture(),
            TOUCHING,
            **options,
            **saving,
            output_dir=tmp_path,
            trainer={"callbacks": [Stop()]},
        )
    resumed = bbvi.fit(GaussianMixture(), TOUCHING, resume=tmp_path)
    assert resumed.metrics["resumed_from_step"] == 4
    assert resumed.history == whole.history
    assert torch.equal(resumed.approximation.natural, whole.approximation.natural)


def test_auto_weighs_size_and_settings():
    def chosen(x, **options):
        return bbvi.fit(GaussianMixture(2), x, **options).metrics["inference"]

    assert chosen(APART) == "blackbox"
    assert chosen(APART[:250]) == "cavi"  # one cluster, so the other component is empty
    assert chosen(np.tile(APART, (100, 1))) == "cavi"
    assert chosen(blobs([200, 200], [[0] * 20, [3] * 20])[0]) == "cavi"
    assert chosen(APART[::80], family="mean_field", max_steps=2) == "blackbox"


def test_held_out_rows_are_scored():
    score = bbvi.fit(GaussianMixture(2), APART, validation=0.5).metrics["held_out_log_likelihood"]
    assert score == pytest.approx(-np.log(2 * np.pi * np.e) - 0.66, abs=0.25)


def laplace(latent, predictor):
    return Laplace(predictor, latent("scale", LogNormal(0.0, 10.0)))


@pytest.mark.parametrize("likelihood", ["poisson", laplace])
def test_any_likelihood_is_a_component(likelihood):
    x = np.random.default_rng(0).poisson(np.array([[20, 90], [70, 30]])[LABELS])
    posterior = bbvi.fit(GaussianMixture(2, likelihood=likelihood), x)
    centres = posterior.mean["locations"]
    np.testing.assert_allclose(
        centres.exp() if likelihood == "poisson" else centres, [[20, 90], [70, 30]], rtol=0.06
    )
    assert agreement(posterior, x, LABELS) == 1


def test_default_columns_and_new_rows():
    table = PENGUINS.drop(columns="year").assign(one=1.0, number=np.arange(len(PENGUINS)), nothing=np.nan)
    posterior = cavi(GaussianMixture(), table)
    assert posterior.coords["column"] == list(MEASUREMENTS)
    assert "one (constant)" in " ".join(posterior.data.table.notes)
    rows = posterior.predict(MEASUREMENTS.iloc[:, ::-1])
    pd.testing.assert_frame_equal(rows, posterior.predict(table))
    assert rows["cluster"].isna().tolist() == MEASUREMENTS.isna().any(axis=1).tolist()
    np.testing.assert_allclose(rows.dropna().filter(like="probability").sum(axis=1), 1)
    with pytest.raises(ValueError, match="body_mass_g"):
        posterior.predict(MEASUREMENTS.iloc[:, :3])


@pytest.mark.parametrize("inference", ["cavi", "svi", "em"])
@pytest.mark.parametrize("x", [np.repeat(APART[:2], 40, 0), APART[:3], np.c_[APART, APART.sum(1)]])
def test_degenerate_data_gives_a_finite_fit(x, inference):
    posterior = bbvi.fit(GaussianMixture(5), x, inference=inference)
    assert np.isfinite(posterior.elbo)
    assert np.isfinite(posterior.summary().loc[:, "mean":"q95"]).all(axis=None)


@pytest.mark.parametrize(
    ("arguments", "data", "options", "message"),
    [
        ({"components": 0}, APART, {}, "components"),
        ({"covariance": "diag"}, APART, {}, "diagonal"),
        ({"columns": ["species"]}, PENGUINS, {}, "'species' is text"),
        ({}, np.ones((9, 2)), {}, "constant"),
        ({}, APART[:1], {}, "two rows"),
        ({"components": 1000}, np.arange(20_000.0).reshape(2, -1), {}, "GB.*diagonal"),
        ({"likelihood": "poisson"}, APART, {}, "row 1.*whole number"),
        ({"likelihood": "student_t"}, APART, {"inference": "em"}, "blackbox"),
        ({}, APART, {"inference": "cavi", "batch_size": 10}, "batch_size"),
    ],
)
def test_mistakes_are_named(arguments, data, options, message):
    with pytest.raises(ValueError, match=message):
        bbvi.fit(GaussianMixture(**arguments), data, **options)
