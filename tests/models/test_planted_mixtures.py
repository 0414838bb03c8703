"""`GaussianMixture` on awkward tables whose clusters are known."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import multivariate_normal
from sklearn.datasets import load_iris

import bbvi
from bbvi.core.latent import Given
from bbvi.models import GaussianMixture
from bbvi.models.gmm.distributions import PrecisionNormal
from bbvi.models.gmm.scales import steps_and_fences
from bbvi.torch_state import scope, seeded
from benchmarks import planted
from tests.fixtures import make_run

RANDOM = np.random.default_rng(0)
LABELS = np.arange(300) % 3
THREE = RANDOM.normal(size=(300, 2)) + 6 * np.array([[0, 0], [1, 0], [0, 1]])[LABELS]
SUMMED = np.c_[THREE, THREE.sum(1)]


def found(x, count, covariance="full", inference="cavi"):
    return planted.our_clusters(x, count, covariance, inference=inference)


@pytest.mark.parametrize("covariance", ["full", "diagonal"])
@pytest.mark.parametrize("kind", planted.TABLES)
def test_planted_clusters_are_found(kind, covariance):
    for seed, inference in enumerate(["cavi", "svi", "em"]):
        x, labels, count = planted.table(kind, seed, rows=900)
        assert planted.agreement(labels, found(x, count, covariance, inference)) > 0.93


@pytest.mark.parametrize("x", [SUMMED, THREE.round(), np.c_[THREE.round(), THREE.round().sum(1)]])
def test_black_box_fits_the_same_model_of_awkward_columns(x):
    exact, closed = (bbvi.fit(GaussianMixture(3), x, inference=i) for i in ("blackbox", "cavi"))
    assert exact.reliable
    assert exact.log_evidence == pytest.approx(closed.log_evidence, abs=0.3)
    assert planted.agreement(LABELS, exact.predict(x)["cluster"].to_numpy(int)) > 0.95


def test_a_redundant_column_is_reported_in_the_datas_units():
    plain, summed = (bbvi.fit(GaussianMixture(3), x, inference="cavi").mean for x in (THREE, SUMMED))
    order, lift = (
        torch.cdist(plain["means"], summed["means"][:, :2]).argmin(1),
        np.array([[1, 0, 1], [0, 1, 1]]),
    )
    np.testing.assert_allclose(summed["means"][order], plain["means"].numpy() @ lift, atol=0.01)
    np.testing.assert_allclose(
        summed["covariances"][order], lift.T @ plain["covariances"].numpy() @ lift, atol=0.1
    )


def test_the_density_is_in_the_datas_units_and_averages_over_each_rows_interval():
    x = np.c_[THREE, THREE.sum(1) + 0.05 * RANDOM.normal(size=300)].round(2)
    posterior = bbvi.fit(GaussianMixture(1), x, inference="em")
    model, batch = posterior.model, posterior.data.whole()
    assert model.learned["stretch"] is not None
    with scope(torch.float64):
        draw = {name: value[0] for name, value in posterior.approximation.sample(1, 0).items()}
        total = float(model(Given(draw), batch).log_prob(batch["x"]).sum())
    normal = multivariate_normal(posterior.mean["means"][0], posterior.mean["covariances"][0])
    nodes = 0.01 / 12**0.5 * (2 * np.indices((2, 2, 2)).reshape(3, -1).T - 1)  # Gauss's rule, exact here
    assert total == pytest.approx(normal.logpdf(x[:, None] + nodes).mean(1).sum(), abs=0.2)
    assert total == pytest.approx(posterior.metrics["log_likelihood"], abs=1e-6)


@pytest.mark.parametrize(("sd", "step"), [(1.2, 1), (0.6, 1), (2, 10), (1, 0.254)])
def test_a_rounded_normal_is_one_cluster(sd, step):
    x = step * np.random.default_rng(1).normal(3, sd, (1500, 1)).round()
    fits = [bbvi.fit(GaussianMixture(k), x, inference="cavi") for k in (1, 2, 5, 8)]
    assert np.argmax([fit.metrics["elbo_all_labellings"] for fit in fits]) == 0
    assert float(fits[0].mean["covariances"]) == pytest.approx(x.var() + step**2 / 12, rel=0.01)
    assert f"x1 ({step})" in " ".join(fits[0].data.table.notes)


@given(st.integers(0, 10**6), st.floats(0.01, 100), st.floats(0.6, 20))
@settings(max_examples=25)
def test_a_step_is_seen_through_a_sentinel_imputed_means_and_roundoff(seed, step, sd):
    random = np.random.default_rng(seed)
    before = step * random.integers(50, size=600)
    x = (before + step * random.normal(0, sd, 600).round()) - before
    x[:10], x[10:30] = x.mean(), 1e9
    steps, fence = steps_and_fences(torch.tensor(np.c_[x, random.normal(size=600)]))
    assert steps.tolist() == [pytest.approx(step), 0]
    assert fence[0, 0] < x.min() < x[30:].max() < fence[1, 0] < 1e9


@pytest.mark.parametrize("sentinel", [9999, -9999999, 3.4e38])
def test_a_sentinel_that_samples_miss_leaves_the_clusters_as_they_are(sentinel):
    x = np.tile(THREE, (100, 1)) + 1e-3 * RANDOM.normal(size=(30_000, 2))
    x[12_346, 0] = sentinel
    posterior = bbvi.fit(GaussianMixture(4), x)
    np.testing.assert_allclose(posterior.mean["covariances"][:3], [np.eye(2)] * 3, atol=0.35)
    assert float(posterior.mean["means"][3, 0]) == pytest.approx(sentinel, rel=0.01)
    assert f"x1 ({sentinel:g})" in " ".join(posterior.data.table.notes)


@pytest.mark.parametrize(("x", "sentinel"), [(THREE, 99_999_999), (THREE, 3.4e38), (SUMMED, 999_999)])
def test_sentinels_stay_out_of_a_tied_covariance(x, sentinel, tmp_path):
    far = x[:3].copy()
    far[0, 0], far[1, 0], far[2, 1] = sentinel, 10 * sentinel, -sentinel
    rows = np.r_[x, far]
    batch = bbvi.fit(GaussianMixture(6, "tied"), rows, output_dir=tmp_path, report=False).data.whole()
    posterior = bbvi.load(tmp_path)
    clusters = posterior.predict(rows)["cluster"].to_numpy(int) - 1
    within = np.cov((x - np.array([x[k == LABELS].mean(0) for k in range(3)])[LABELS]).T)
    assert planted.agreement(LABELS, clusters[:300]) > 0.95
    np.testing.assert_allclose(posterior.mean["covariances"][0], within, atol=0.1)
    np.testing.assert_allclose(posterior.mean["means"][clusters[300:]], far, rtol=1e-3, atol=0.01)
    np.testing.assert_allclose(posterior.model.report_observed(batch["x"], batch)[0], rows, atol=1e-6)


def test_a_tied_covariance_refuses_a_sentinel_that_was_summed_into_many_values():
    x = THREE.copy()
    x[:12, 0] = 99_999_999
    with pytest.raises(bbvi.InputError, match=r"use full.*x1 \(1e\+08\)"):
        bbvi.fit(GaussianMixture(4, "tied"), np.c_[x, x.sum(1)])


@pytest.mark.parametrize("levels", [2, 3, 4])
def test_evenly_spaced_values_are_clusters_if_as_many_are_asked_for(levels):
    labels = np.arange(300) % levels
    x = np.c_[10 * labels, np.random.default_rng(levels).normal(size=(300, 2))]
    assert planted.agreement(labels, found(x, levels)) > 0.98


def test_two_close_values_are_told_apart_beside_a_wider_column():
    for seed in range(3):
        x = np.c_[np.array([1.9, 3.2, 6.7])[LABELS], np.random.default_rng(seed).normal(size=300)]
        assert planted.agreement(LABELS, found(x, 3)) > 0.98


def test_overlapping_answers_on_a_scale_of_five_are_not_merged():
    for seed in range(5):
        random = np.random.default_rng(seed)
        labels, centres = random.integers(3, size=600), random.uniform(1, 5, (3, 8))
        x = (centres[labels] + 0.7 * random.normal(size=(600, 8))).round().clip(1, 5)
        best = np.linalg.norm(x[:, None] - centres, axis=2).argmin(1)
        assert planted.agreement(labels, found(x, 3)) > planted.agreement(labels, best) - 0.05


@pytest.mark.parametrize("x", [THREE, THREE.round()])
def test_a_spare_component_stays_empty(x):
    assert len(set(found(x, 4))) == 3


def test_a_value_too_far_to_compute_with_is_named():
    with pytest.raises(bbvi.InputError, match=r"x2 \(1e\+99\).*data.missing"):
        bbvi.fit(GaussianMixture(), np.r_[THREE, [[0, 1e99]]])


def test_tight_clusters_keep_their_width_beside_a_broad_one():
    sds = np.array([1, 1e-4, 1e-4])
    x = RANDOM.normal(size=(300, 2)) * sds[LABELS, None] + np.array([0, 5, 5.001])[LABELS, None]
    posterior = bbvi.fit(GaussianMixture(3, "diagonal"), x, inference="cavi")
    variances = posterior.mean["variances"]
    assert posterior.reliable
    np.testing.assert_allclose(np.sort(variances.mean(1).sqrt()), np.sort(sds), rtol=0.2)


def test_the_loose_bound_does_not_merge_two_species_of_iris():
    x, species = load_iris(return_X_y=True)
    assert planted.agreement(species, found(x, 3)) > 0.9


@pytest.mark.parametrize("matrices", [1, 2])
def test_rows_are_drawn_with_their_own_components_covariance(matrices, in_float64):
    root = torch.tensor([[[1.0, 0], [2, 1]], [[2, 0], [-1, 3]]])[:matrices]
    with seeded(0):
        rows = PrecisionNormal(torch.eye(2), root).expand((200, 2)).sample((200,)).flatten(0, 1)
    for k, covariance in enumerate((root @ root.mT).inverse().expand(2, 2, 2)):
        np.testing.assert_allclose(rows[:, k].T.cov(), covariance, rtol=0.05)
        np.testing.assert_allclose(rows[:, k].mean(0), torch.eye(2)[k], atol=0.05)


@pytest.mark.parametrize("covariance", ["full", "diagonal"])
def test_simulated_rows_are_in_the_datas_units(covariance):
    x = SUMMED + 1000
    posterior = bbvi.fit(GaussianMixture(3, covariance), x, inference="cavi")
    rows = np.asarray(posterior.sample_predictive(x, 50)).reshape(-1, 3)
    np.testing.assert_allclose(rows.std(0), x.std(0), rtol=0.05)
    for means in (rows.mean(0), posterior.expected(x, 50).mean((0, 1))):
        np.testing.assert_allclose(means, x.mean(0), atol=0.2)


def test_a_format_1_run_resumes_with_the_prior_that_it_had(tmp_path):
    old = bbvi.load(shutil.copytree(Path(make_run.__file__).parent / "format_1", tmp_path / "run"))
    resumed = bbvi.fit(GaussianMixture(2), make_run.DATA, resume=old.folder, report=False)
    fresh = bbvi.fit(GaussianMixture(2), make_run.DATA, inference="cavi")
    assert resumed.metrics["mean_field_elbo"] == pytest.approx(old.metrics["mean_field_elbo"], abs=1e-6)
    torch.testing.assert_close(resumed.mean["covariances"], old.mean["covariances"])
    assert not torch.allclose(fresh.mean["covariances"], old.mean["covariances"])
