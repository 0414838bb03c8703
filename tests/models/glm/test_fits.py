"""Whole regression fits: exact posteriors, simulated truth, units, and awkward data."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import bbvi
from bbvi.models import GLM
from examples.likelihoods import censored, laplace, zero_inflated

ROWS = 800


def fitted(data, **keywords):
    posterior = bbvi.fit(GLM("y", **keywords), data)
    assert posterior.converged
    return posterior.summary().set_index("parameter")


def error(found, mean, sd):
    return max(np.max(np.abs(found["mean"] - mean) / sd), np.max(np.abs(np.log(found["sd"] / sd))))


def on_grid(log_density, *axes):
    """Exact means and sds by quadrature."""
    grids = np.meshgrid(*axes, indexing="ij")
    weights = special.softmax(log_density(*(grid[..., None] for grid in grids))[..., 0])
    mean = np.array([(weights * grid).sum() for grid in grids])
    return mean, np.sqrt([(weights * grid**2).sum() for grid in grids] - mean**2)


def simulated(kind, random, eta):
    """The columns beside x, the keywords and the true value of the likelihood's latents."""
    mean, trials = np.exp(eta), random.integers(1, 30, ROWS)
    match kind:
        case "student_t":
            return {"y": eta + 0.5 * random.standard_t(3, ROWS)}, kind, {"sigma": 0.5, "df": 3}
        case "binomial":
            return {"y": random.binomial(trials, special.expit(eta)), "trials": trials}, kind, {}
        case "negative_binomial":
            return {"y": random.negative_binomial(2, 2 / (2 + mean))}, kind, {"concentration": 2}
        case "gamma":
            return {"y": random.gamma(4, mean / 4)}, kind, {"concentration": 4}
        case "censored":
            y = np.minimum(eta + 0.5 * random.normal(size=ROWS), 1.0)
            return {"y": y, "limit": np.ones(ROWS)}, censored, {"scale": 0.5}
        case "zero_inflated":
            return (
                {"y": random.poisson(mean) * (random.random(ROWS) > 0.3)},
                zero_inflated,
                {"zero_share": 0.3},
            )


@pytest.mark.parametrize(
    "kind", ["student_t", "binomial", "negative_binomial", "gamma", "censored", "zero_inflated"]
)
def test_simulated_truth_is_recovered_and_intervals_cover_the_rows(kind):
    random = np.random.default_rng(0)
    x = random.normal(size=ROWS)
    columns, likelihood, truth = simulated(kind, random, 1 + 0.7 * x)
    truth = pd.Series({"intercept": 1, "coef[x]": 0.7, **truth})
    posterior = bbvi.fit(GLM("y", likelihood=likelihood), {"x": x, **columns})
    found = posterior.summary().set_index("parameter").loc[truth.index]
    assert posterior.reliable
    assert ((found["mean"] - truth).abs() < 3.5 * found["sd"]).all()
    assert (found["sd"] < 0.2 * truth).all()
    rows = posterior.predict({"x": x, **columns})
    closed = ((rows.q05 <= columns["y"]) & (columns["y"] <= rows.q95)).mean()
    opened = ((rows.q05 < columns["y"]) & (columns["y"] < rows.q95)).mean()
    assert opened - 0.035 < 0.9 < closed + 0.035


@pytest.mark.parametrize("likelihood", ["normal", laplace, censored])
def test_results_follow_the_units_of_the_target(likelihood):
    random = np.random.default_rng(1)
    x, site = random.normal(size=300), random.integers(20, size=300)
    y = np.minimum(x + random.normal(size=20)[site] + random.normal(size=300), 1.5)

    def fit(unit, offset):
        data = {"y": unit * y + offset, "x": x, "site": site, "limit": np.full(300, unit * 1.5 + offset)}
        found = fitted(data, features="x", groups="site", likelihood=likelihood)[:4]
        found.loc["intercept", "mean"] -= offset
        return found / unit

    plain = fit(1, 0)
    for unit, offset in [(1e4, 0), (1e-4, 0), (1, 1e6)]:
        assert error(fit(unit, offset), plain["mean"], plain["sd"]) < 0.1


def test_nested_group_sds_have_their_exact_posterior():
    random = np.random.default_rng(6)
    school, room = np.arange(480) // 16, np.arange(480) // 8
    y = stats.zscore(
        0.8 * random.normal(size=30)[school] + random.normal(size=60)[room] + random.normal(size=480)
    )
    rooms, schools = y.reshape(60, 8).mean(1), y.reshape(30, 16).mean(1)
    squares = [
        np.sum((y - rooms[room]) ** 2),
        np.sum((rooms[room] - schools[school]) ** 2),
        16 * schools @ schools,
    ]

    def log_density(outer, inner, sigma):  # a balanced design's strata, with the effects integrated out
        variances = np.cumsum([sigma**2, 8 * inner**2, 16 * outer**2], 0)
        strata = zip([420, 30, 29], squares, variances, strict=True)
        fit = sum(-df / 2 * np.log(variance) - total / 2 / variance for df, total, variance in strata)
        return fit - np.log(variances[2] + 480 * 25) / 2 - (outer**2 + inner**2 + sigma**2) / 2 / 2.5**2

    exact = on_grid(
        log_density, np.linspace(0.01, 1.5, 75), np.linspace(0.2, 1.3, 50), np.linspace(0.4, 0.9, 50)
    )
    assert (
        error(fitted({"y": y, "school": school, "room": room % 2}, groups="school/room")[1:4], *exact) < 0.25
    )


def test_results_follow_the_origin_of_a_feature_and_the_units_of_the_exposure():
    random = np.random.default_rng(2)
    x, days = random.normal(size=200), random.uniform(1, 5, 200)
    y = random.poisson(days * np.exp(0.5 * x))
    plain = fitted({"y": y, "x": x, "days": days}, likelihood="poisson", exposure="days")[1:]
    moved = fitted({"y": y, "x": x + 1000, "days": days * 1e9}, likelihood="poisson", exposure="days")[1:]
    assert error(moved, plain["mean"], plain["sd"]) < 0.01


def test_separable_data_has_its_exact_posterior():
    x = stats.zscore(np.arange(30.0))

    def log_density(a, b):
        fit = special.log_expit(np.sign(x) * (a + b * x)).sum(-1, keepdims=True)
        return fit + stats.norm.logpdf(a, 0, 5) + stats.norm.logpdf(b, 0, 2.5)

    exact = on_grid(log_density, np.linspace(-6, 6, 100), np.linspace(-1, 18, 100))
    assert error(fitted({"x": x, "y": np.where(x > 0, "yes", "no")}), *exact) < 0.1


def test_seven_rows_have_their_exact_posterior():
    x, y = stats.zscore(np.arange(7.0)), stats.zscore([1.0, 0.2, 2.9, 2.1, 5.0, 3.1, 4.4])

    def log_density(a, b, sigma):
        fit = stats.norm.logpdf(y, a + b * x, sigma).sum(-1, keepdims=True)
        return (
            fit + stats.norm.logpdf(a, 0, 5) + stats.norm.logpdf(b, 0, 2.5) + stats.norm.logpdf(sigma, 0, 2.5)
        )

    exact = on_grid(log_density, np.linspace(-5, 5, 81), np.linspace(-4, 6, 81), np.linspace(0.1, 8, 100))
    assert error(fitted({"x": x, "y": y}), *exact) < 0.25


def test_collinear_columns_share_what_one_would_get():
    random = np.random.default_rng(3)
    x = random.normal(size=100)
    y = 2 * x + random.normal(size=100)
    alone = fitted({"y": y, "x": x}).loc["coef[x]"]
    coef = bbvi.fit(GLM("y"), {"y": y, "x": x, "copy": x}).sample(4000)["coef"].numpy()
    assert error({"mean": coef.sum(1).mean(), "sd": coef.sum(1).std()}, alone["mean"], alone["sd"]) < 0.1
    assert (coef[:, 0] - coef[:, 1]).std() == pytest.approx(2.5 * np.sqrt(2) * y.std() / x.std(), rel=0.1)


def test_three_classes_recover_their_log_odds():
    random = np.random.default_rng(4)
    x = random.normal(size=ROWS)
    logits = np.column_stack([0 * x, 0.5 + x, -x])
    y = np.array(["a", "b", "c"])[(logits + random.gumbel(size=logits.shape)).argmax(1)]
    found = fitted({"x": x, "y": y}, likelihood="categorical")
    truth = pd.Series({"intercept[b]": 0.5, "intercept[c]": 0, "coef[b,x]": 1, "coef[c,x]": -1})
    assert ((found["mean"] - truth).abs() < 3.5 * found["sd"]).all()


def test_a_saved_run_predicts_as_the_fit_did(tmp_path):
    random = np.random.default_rng(5)
    site = random.integers(20, size=300)
    y = np.minimum(random.normal(size=20)[site] + random.normal(size=300), 1)
    data = pd.DataFrame({"y": y, "site": site, "limit": 1.0, "kind": random.choice(["p", "q"], 300)})
    posterior = bbvi.fit(GLM("y", groups="site", likelihood=censored), data, output_dir=tmp_path / "run")
    new = pd.DataFrame({"kind": ["q", "q"], "limit": 9.0, "site": [3, 99]})
    pd.testing.assert_frame_equal(
        bbvi.load(tmp_path / "run", likelihood=censored).predict(new), posterior.predict(new)
    )
