"""`Posterior` and the summary table."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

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
