"""`Posterior` and the summary table."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.distributions import Bernoulli, Beta

import bbvi
from bbvi.core.summary import statistics, summarise
from bbvi.models import GaussianMixture, LinearRegression


@pytest.fixture(scope="module")
def line():
    x = np.linspace(-1, 1, 50)
    return bbvi.fit(LinearRegression("y"), {"x": x, "y": 2 * x + np.cos(40 * x)})


@given(st.integers(0, 10**6), st.integers(1, 60), st.booleans())
def test_statistics_are_numpys(seed, count, even):
    random = np.random.default_rng(seed)
    values = random.normal(size=(count, 3))
    weights = np.full(count, 1 / count) if even else random.dirichlet(np.ones(count))
    found = statistics(torch.tensor(values), torch.tensor(weights))
    mean = np.average(values, 0, weights)
    np.testing.assert_allclose(found[:, 0], mean, atol=1e-12)
    np.testing.assert_allclose(found[:, 1] ** 2, np.average((values - mean) ** 2, 0, weights), atol=1e-12)
    shares, given_weights = [0.05, 0.5, 0.95], None if even else weights
    expected = np.quantile(values, shares, 0, weights=given_weights, method="inverted_cdf")
    np.testing.assert_array_equal(found[:, 2:], expected.T)


def test_a_summary_labels_each_element_and_skips_an_empty_latent():
    draws = {"none": torch.zeros(4, 0), "m": torch.arange(4.0).reshape(1, 2, 2).expand(4, 2, 2)}
    table = summarise(draws, torch.full((4,), 0.25), {"m": ["i", "j"]}, {"i": ["a", "b"], "j": [1, 2]})
    assert table["parameter"].tolist() == ["m[a,1]", "m[a,2]", "m[b,1]", "m[b,2]"]
    assert table["mean"].tolist() == [0, 1, 2, 3]


def test_changing_a_summary_leaves_the_next_one_alone(line):
    table = line.summary()
    table["mean"] = 0.0
    assert line.summary()["mean"].abs().min() > 0


def test_the_repr_has_the_verdicts_and_the_parameters(line):
    text = repr(line)
    assert "on 50 of 50 rows" in text
    assert "Converged: yes. Reliable: yes." in text
    assert "coef[x]" in text


@pytest.mark.parametrize("n", [0, -1, 2.5, "10", None, True, (3,)])
def test_sample_refuses_what_is_no_count(line, n):
    with pytest.raises(bbvi.InputError, match="n must be a whole number"):
        line.sample(n)


def test_samples_differ_unless_they_share_a_seed(line):
    seeds = [None, None, 0, 1, 2, 3, np.int64(3)]
    draws = [line.sample(np.int64(1), seed)["sigma"].item() for seed in seeds]
    assert len(set(draws)) == 6
    assert draws[-1] == draws[-2]
    with pytest.raises(bbvi.InputError, match="seed"):
        line.sample(1, seed=-1)


def test_predicting_no_usable_row_names_the_cause(line):
    with pytest.raises(bbvi.InputError, match="'x'"):
        line.predict({"x": [np.nan, np.nan]})
    with pytest.raises(bbvi.InputError, match="row"):
        line.predict(pd.DataFrame({"x": np.zeros(0)}))


def test_hundreds_of_predicted_columns_keep_their_rows():
    x = np.random.default_rng(0).normal(size=(30, 1))
    posterior = bbvi.fit(GaussianMixture(120), x, inference="em", max_steps=1)
    rows = posterior.predict(np.array([[np.nan], [0.0], [np.nan]]))
    assert rows.shape == (3, 122)
    assert rows["row"].tolist() == [1, 2, 3]
    assert rows["cluster"].isna().tolist() == [True, False, True]


def test_the_draws_of_two_fits_are_independent_and_those_of_one_repeat(tmp_path):
    def rate(latent, batch):
        return Bernoulli(latent("p", Beta(1.0, 1.0)))

    def fit(hits, **options):
        return bbvi.fit(rate, {"y": 1.0 * (np.arange(500) < hits)}, observed="y", report=False, **options)

    fits = [fit(hits, output_dir=tmp_path / str(hits)) for hits in (50, 55)]
    loaded = [bbvi.load(tmp_path / str(hits), model=rate) for hits in (50, 55)]
    grid = np.linspace(0, 1, 4001)
    exact = np.mean(stats.beta.pdf(grid, 56, 446) * stats.beta.cdf(grid, 51, 451))
    ways = [
        lambda posterior: posterior.sample(1000)["p"].numpy(),
        lambda posterior: posterior.sample(1000, seed=1)["p"].numpy(),
        lambda posterior: posterior.to_arviz()["posterior"]["p"].values.ravel(),
    ]
    again = fit(50)
    for draw in ways:
        first, second = map(draw, fits)
        assert np.mean(second > first) == pytest.approx(exact, abs=0.05)
        assert abs(np.corrcoef(first, second)[0, 1]) < 0.12
        np.testing.assert_array_equal([draw(again), *map(draw, loaded)], [first, first, second])


def test_exact_fits_that_differ_only_in_their_seed_draw_independently():
    data = {"x": np.arange(9.0), "y": np.cos(np.arange(9))}
    first, second = (bbvi.fit(LinearRegression("y"), data, seed=s).sample(1000)["sigma"] for s in (1, 2))
    assert abs(stats.spearmanr(first, second).statistic) < 0.12


@pytest.mark.parametrize(
    "index",
    [
        pd.Index([7, 3, 3, 0]),
        pd.Index(list("dcba"), name="row"),
        pd.period_range("2020", periods=4, freq="Y"),
        pd.MultiIndex.from_product([["b", "a"], [2, 1]], names=["site", None]),
    ],
)
def test_every_row_keeps_its_index(line, index):
    frame = pd.DataFrame({"x": [1.0, np.nan, -1.0, 0.0]}, index)
    rows = line.predict(frame)
    pd.testing.assert_index_equal(rows.index, index)
    np.testing.assert_allclose(rows["prediction"], 2 * frame["x"], atol=0.2)


def test_a_runs_files_name_the_frames_rows(tmp_path):
    frame = pd.DataFrame(
        {"x": [1, np.nan, 3, 4, 5], "y": [2, 4, 5, 9, 9]}, pd.Index(list("edcba"), name="id")
    )
    posterior = bbvi.fit(LinearRegression("y"), frame, output_dir=tmp_path, report=False)
    assert pd.read_csv(tmp_path / "rows.csv")["id"].tolist() == list("edcba")
    assert posterior.to_arviz()["observed_data"]["id"].values.tolist() == list("ecba")


def test_only_a_single_observed_column_is_stored_unless_asked(line, tmp_path):
    def stores(posterior, **options):
        return hasattr(posterior.to_arviz(**options), "observed_data")

    assert stores(line)
    assert not stores(line, store_data=False)
    cells = np.random.default_rng(0).normal(size=(40, 2))
    for asked in (None, True):
        folder = tmp_path / str(asked)
        posterior = bbvi.fit(GaussianMixture(1), cells, output_dir=folder, report=False, store_data=asked)
        assert stores(posterior) == stores(bbvi.load(folder)) == bool(asked)
        assert stores(posterior, store_data=True)
        assert not stores(bbvi.load(folder), store_data=False)
    with pytest.raises(bbvi.InputError, match="did not store"):
        bbvi.load(tmp_path / "None").to_arviz(store_data=True)
    with pytest.raises(bbvi.InputError, match="true or false"):
        line.to_arviz(store_data="no")


def test_a_resumed_run_keeps_its_data_out_too(tmp_path):
    model, data = LinearRegression("y"), {"x": np.arange(9.0), "y": np.cos(np.arange(9))}
    bbvi.fit(model, data, output_dir=tmp_path, report=False, store_data=False)
    assert not hasattr(bbvi.fit(model, data, resume=tmp_path).to_arviz(), "observed_data")
