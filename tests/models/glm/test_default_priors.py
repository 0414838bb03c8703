"""Default priors give way to strong data, and stay as they are where they do no harm."""

import numpy as np
import pytest
import torch
from scipy import special, stats

import bbvi
from bbvi.models import GLM, LinearRegression
from bbvi.models.least_squares import least_squares
from bbvi.torch_state import scope
from bbvi.training.migrations import _with_fixed_priors

ROWS = 400
FLAT = {"intercept_prior": 1e9, "coef_prior": 1e9}


def learned(data, **keywords):
    model = GLM("y", **keywords)
    with scope(torch.float64):
        model.prepare(model.read(data))
    return model


def scale(model, name):
    return float(model.predictors[""].parameters[name].scale)


def summary(model, data, **settings):
    return bbvi.fit(model, data, **settings).summary().set_index("parameter")


def strong_data(kind):
    random = np.random.default_rng(0)
    skewed, x, year = random.lognormal(0, 2.5, ROWS), random.normal(size=ROWS), random.uniform(-15, 15, ROWS)
    powers = {f"year{k}": (2005 + year) ** k for k in (1, 2, 3)}
    match kind:
        case "skewed":
            return {"x": skewed, "y": random.binomial(1, special.expit(skewed - 2))}, "bernoulli"
        case "skewed counts":
            return {"x": skewed, "y": random.poisson(np.exp(2 - skewed))}, "poisson"
        case "skewed classes":
            logits = np.column_stack([0 * x, skewed - 2, 1 - skewed]) + random.gumbel(size=(ROWS, 3))
            return {"x": skewed, "y": logits.argmax(1)}, "categorical"
        case "steep":
            return {"x": x, "y": random.binomial(1, special.expit(10 * x - 8))}, "bernoulli"
        case "cubic counts":
            return powers | {"y": random.poisson(np.exp(1 + 0.0005 * year**3))}, "poisson"


@pytest.mark.parametrize("kind", ["skewed", "skewed counts", "skewed classes", "steep", "cubic counts"])
def test_strong_data_gives_what_flat_priors_give(kind):
    data, likelihood = strong_data(kind)
    found, flat = (summary(GLM("y", likelihood=likelihood, **priors), data) for priors in ({}, FLAT))
    assert ((found["mean"] - flat["mean"]).abs() < 0.2 * flat["sd"]).all()
    np.testing.assert_allclose(found["sd"], flat["sd"], rtol=0.1)


@pytest.mark.parametrize("model", [GLM, LinearRegression])
@pytest.mark.parametrize(("degree", "noise", "size"), [(2, 1.0, 1), (2, 1.0, 0), (3, 1.0, 1), (1, 1e-4, 1)])
def test_a_polynomial_in_the_year_is_that_of_least_squares(model, degree, noise, size):
    random = np.random.default_rng(1)
    since = random.uniform(-15, 15, ROWS)
    y = size * 10 * (since / 15) ** degree + noise * random.normal(size=ROWS)
    coef, covariance = np.polyfit(since, y, degree, cov=True)
    found = summary(model("y"), {f"x{k}": (2005 + since) ** k for k in range(1, degree + 1)} | {"y": y})
    top, error = found.loc[f"coef[x{degree}]"], covariance[0, 0] ** 0.5
    assert top["mean"] == pytest.approx(coef[0], abs=0.1 * error)
    assert top["sd"] == pytest.approx(error, rel=0.06)
    assert found["mean"]["sigma"] == pytest.approx(np.std(y - np.polyval(coef, since)), rel=0.015)


def test_a_precise_gamma_keeps_its_concentration():
    y = np.random.default_rng(2).gamma(1e6, 1e-6, 20)
    found = summary(GLM("y", likelihood="gamma"), {"y": y}).loc["concentration"]
    assert found["q50"] == pytest.approx(stats.chi2.median(19) / (20 * y.var()) * y.mean() ** 2, rel=0.05)


def test_large_counts_and_group_sds_get_room():
    random = np.random.default_rng(3)
    site, effects = np.arange(ROWS) % 20, 6 * random.normal(size=20)
    model = learned(
        {"site": site, "y": random.poisson(np.exp(16 + effects[site]))}, groups="site", likelihood="poisson"
    )
    assert scale(model, "group_sd") > 2.5 * effects.std()
    assert scale(model, "intercept") > 2.5 * 14


def test_ordinary_data_and_given_scales_are_left_alone():
    random = np.random.default_rng(4)
    x, site = random.lognormal(0, 1, ROWS), random.integers(20, size=ROWS)
    data = {
        "x": x,
        "site": site,
        "y": random.binomial(1, special.expit(0.3 * x + random.normal(size=20)[site])),
    }
    model = learned(data, groups="site", likelihood="bernoulli")
    assert [float(scale(model, name)) for name in ("intercept", "coef", "group_sd")] == [5, 2.5, 2.5]
    assert model.own_priors() == set()
    model = learned(strong_data("skewed")[0], likelihood="bernoulli", coef_prior=2.5)
    assert (scale(model, "coef"), model.own_priors()) == (2.5, {"coef"})


def test_a_resumed_run_keeps_the_priors_that_it_had(tmp_path):
    data, likelihood = strong_data("skewed")
    narrow = GLM("y", likelihood=likelihood, intercept_prior=5, coef_prior=2.5)
    bbvi.fit(narrow, data, output_dir=tmp_path, max_steps=1, report=False)
    resumed = summary(GLM("y", likelihood=likelihood), data, resume=tmp_path, max_steps=1000)
    np.testing.assert_allclose(resumed["mean"], summary(narrow, data)["mean"], rtol=0.02)


def test_inflation_is_the_root_of_the_variance_inflation_factor():
    random = np.random.default_rng(5)
    columns = stats.zscore(random.normal(size=(3, 3)) @ random.normal(size=(3, 50)), axis=1)
    fit = least_squares(np.vstack([columns, np.ones((2, 50))]), columns[0])
    np.testing.assert_allclose(
        fit.inflation[:3] ** 2, np.linalg.inv(np.corrcoef(columns)).diagonal() * 46 / 50
    )
    assert fit.tied.tolist() == [False] * 3 + [True] * 2


def test_a_run_of_format_1_keeps_its_prior_of_the_concentration():
    arguments = {"likelihood": "gamma", "concentration_prior": None}
    _with_fixed_priors({"name": "glm", "arguments": arguments})
    assert arguments["concentration_prior"] == 2


def test_a_conflict_is_reported_for_a_given_prior_and_not_for_the_default():
    data, likelihood = strong_data("skewed")

    def conflicts(**keywords):
        advice = bbvi.fit(GLM("y", likelihood=likelihood, **keywords), data).advice
        return " ".join(line for line in advice if "conflicts" in line)

    assert "'coef'" in conflicts(coef_prior=2.5)
    assert "'coef[x]'" in conflicts(priors={"coef[x]": "Normal(0, 0.05)"})
    assert not conflicts()


def test_heavy_censoring_and_skewed_grades_give_what_flat_priors_give():
    random = np.random.default_rng(6)
    x, skewed = random.normal(size=2000), random.lognormal(0, 2.5, ROWS)
    y = x + random.normal(size=2000)
    capped = {"x": x, "y": y.clip(max=-2.3), "above": y > -2.3}
    graded = {"x": skewed, "y": np.digitize(skewed + random.logistic(size=ROWS), [1, 3, 6])}
    for data, keywords, priors in [
        (capped, {"censored": "above"}, {**FLAT, "sigma_prior": 1e3}),
        (graded, {"likelihood": "ordinal"}, {"priors": "coef ~ Normal(0, 100); cutpoints ~ Normal(0, 100)"}),
    ]:
        found, flat = summary(GLM("y", **keywords), data), summary(GLM("y", **keywords, **priors), data)
        assert ((found["q50"] - flat["q50"]).abs() < 0.2 * flat["sd"]).all()


@pytest.mark.parametrize("between", [8, 100])
def test_a_slope_within_groups_is_found_though_their_effects_must_undo_it(between):
    random = np.random.default_rng(7)
    site, within, offsets = np.arange(ROWS) % 20, random.normal(size=ROWS), between * random.normal(size=20)
    data = {"site": site, "x": offsets[site] + within, "y": 5 * within + random.normal(size=ROWS)}
    found = summary(GLM("y", groups="site"), data)
    assert found["mean"]["coef[x]"] == pytest.approx(5, abs=0.15)
    flat = 5 * offsets.std() * np.sqrt(20 / stats.chi2.median(18))  # the sd's median under a flat prior
    assert found["q50"]["group_sd[site]"] == pytest.approx(flat, rel=0.04)
