"""A formula's density, and its results in the data's units, against the model written out by hand."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special, stats
from torch.distributions import Gamma, Normal

import bbvi
from bbvi.core.latent import Given
from bbvi.data.dataset import Dataset
from bbvi.models import GLM
from bbvi.torch_state import seeded
from examples.likelihoods import laplace

pytestmark = pytest.mark.usefixtures("in_float64")
ROWS = 90


@pytest.fixture
def frame():
    random = np.random.default_rng(0)
    g, x = np.arange(ROWS) % 9, random.normal(4, 2, ROWS)
    y = 100 + 3 * x + random.normal(0, 5, 9)[g] + random.normal(0, 2, ROWS)
    counts = {"n": random.integers(1, 4, ROWS), "ended": random.integers(2, size=ROWS), "grade": g % 4}
    return pd.DataFrame({"y": y, "x": x, "year": 2000 + random.normal(0, 3, ROWS), "g": g, **counts})


class Somewhere(Given):
    """Latents a little way from where they start, and their priors' log densities."""

    def __init__(self):
        super().__init__({})
        self.log_priors = {}

    def __call__(self, name, prior, init=None):
        transform = bbvi.core.bijections.bijection(prior)
        shape = prior.batch_shape + prior.event_shape
        free = (
            torch.zeros(transform.inverse_shape(shape))
            if init is None
            else transform.inv(torch.as_tensor(init).expand(shape))
        )
        self.values[name] = transform(free + 0.2 * torch.randn(free.shape))
        self.log_priors[name] = float(prior.log_prob(self.values[name]).sum())
        return self.values[name]


class Point:
    def __init__(self, formula, data, **keywords):
        self.model = model = GLM(formula=formula, **keywords)
        batch, self.latent = Dataset(model.prepare(model.read(data)), model).whole(), Somewhere()
        with seeded(0):
            self.log_likelihood = model(self.latent, batch).log_prob(batch[model.observed]).numpy()
        self.draws = {name: value[None] for name, value in self.latent.values.items()}
        self.found = {name: value[0].numpy() for name, value in model.report(self.draws).items()}


@pytest.mark.parametrize("slope", ["x", "year"])
@pytest.mark.parametrize("bar", ["|", "||"])
def test_varying_slopes_are_normal_with_the_reported_sds_and_correlation(frame, bar, slope):
    point = Point(f"y ~ {slope} + ({slope} {bar} g)", frame)
    found, x = point.found, frame[slope]
    effects = np.column_stack([found["g_effect"], found[f"{slope}|g_effect"]])
    mean = found["intercept"] + effects[frame.g, 0] + (found["coef"][0] + effects[frame.g, 1]) * x
    np.testing.assert_allclose(point.log_likelihood, stats.norm.logpdf(frame.y, mean, found["sigma"]))
    (cor,), sds = found.get("group_cor", [0]), found["group_sd"]
    expected = (
        stats.multivariate_normal([0, 0], [[1, cor], [cor, 1]]).logpdf(effects / sds) - np.log(sds).sum()
    )
    jacobian = np.log(frame.y.var(ddof=0) / x.std(ddof=0))
    ours = sum(value for name, value in point.latent.log_priors.items() if "effect" in name)
    assert ours == pytest.approx((expected + jacobian).sum())


def test_new_groups_are_independent_draws_from_the_population_and_no_groups_is_zero(frame):
    point = Point("y ~ x + (x | g)", frame)
    model, found = point.model, point.found
    draws = {name: value.expand(4000, *value.shape[1:]) for name, value in point.draws.items()}

    def means(table):
        rows = Dataset(model.select(table, training=False), model)
        one = torch.func.vmap(lambda draw: model.response(Given(draw), rows.whole()).mean)
        return one(model.for_new_rows(draws, rows)).numpy() - found["intercept"] - found["coef"] * [0, 5, 0]

    (first, second), (cor,) = found["group_sd"], found["group_cor"]
    covariance = np.array([[first**2, cor * first * second], [cor * first * second, second**2]])
    design = np.array([[1, 0], [1, 5], [1, 0]])
    expected = design @ covariance @ design.T * [[1, 1, 0], [1, 1, 0], [0, 0, 1]]
    ours = np.cov(means(model.read({"x": [0, 5, 0], "g": ["a", "a", "b"]})).T)
    np.testing.assert_allclose(ours, expected, atol=0.06 * expected.max())
    np.testing.assert_allclose(means(model.without_groups(model.read({"x": [0, 5, 0]}))), 0, atol=1e-10)


@pytest.mark.parametrize(
    ("likelihood", "name", "law"), [("normal", "sigma", stats.norm), (laplace, "scale", stats.laplace)]
)
def test_a_likelihood_s_own_latent_can_have_a_predictor(frame, likelihood, name, law):
    point = Point(f"y ~ 0 + x + offset(2 * n); {name} ~ x + (1 | g)", frame, likelihood=likelihood)
    found = point.found
    log_scale = (
        found[f"{name}_intercept"] + found[f"{name}_coef"] * frame.x + found[f"{name}_g_effect"][frame.g]
    )
    expected = law.logpdf(frame.y, found["coef"] * frame.x + 2 * frame.n, np.exp(log_scale))
    np.testing.assert_allclose(point.log_likelihood, expected)
    assert name not in found


@pytest.mark.parametrize("priors", [None, {"cutpoints": Normal(0, 9)}])
def test_reported_cutpoints_are_on_the_raw_columns(frame, priors):
    point = Point("grade ~ x + offset(n)", frame, likelihood="ordinal", priors=priors)
    cutpoints, predictor = point.found["cutpoints"], (point.found["coef"] * frame.x + frame.n).to_numpy()
    chances = np.diff(special.expit(np.r_[-np.inf, cutpoints, np.inf] - predictor[:, None]))
    np.testing.assert_allclose(np.exp(point.log_likelihood), chances[frame.index, frame.grade])
    assert point.model.coords()["threshold"] == ["0|1", "1|2", "2|3"]
    if priors:
        assert point.latent.log_priors["cutpoints"] == pytest.approx(
            stats.norm.logpdf(cutpoints, 0, 9).sum() + np.log(6)
        )


def test_a_censored_row_has_the_chance_of_lasting_longer(frame):
    point = Point("y ~ x", frame, likelihood="weibull", censored="ended", weights="n")
    found = point.found
    law = stats.weibull_min(found["shape"], scale=np.exp(found["intercept"] + found["coef"] * frame.x))
    expected = frame.n * np.where(frame.ended, law.logsf(frame.y), law.logpdf(frame.y))
    np.testing.assert_allclose(point.log_likelihood, expected)


def test_weights_are_repeated_rows(frame):
    formula = "y ~ x * factor(grade) + offset(x) + (x | g)"
    weighted, repeated = (
        Point(formula, frame, weights="n"),
        Point(formula, frame.loc[frame.index.repeat(frame.n)]),
    )
    assert weighted.log_likelihood.sum() == pytest.approx(repeated.log_likelihood.sum())
    np.testing.assert_allclose(weighted.found["coef"], repeated.found["coef"])


def test_priors_are_in_the_data_s_units_under_the_summary_s_names(frame):
    priors = {
        "intercept": Normal(90, 0.1),
        "coef[year]": Gamma(2, 30),
        "coef": "student_t(3, 0, 7)",
        "group_sd[x | g]": "Normal(0, 4)",
        "group_sd[g]": "Normal(3, 4)",
        "group_cor": "LKJ(2)",
        "sigma": "Uniform(0.5, 3)",
    }
    point = Point("y ~ x + year + n + (x | g)", frame, priors=priors)
    found, ours = point.found, point.latent.log_priors
    expected = {
        "intercept": stats.norm.logpdf(found["intercept"], 90, 0.1),
        "coef[year]": stats.gamma.logpdf(found["coef"][1], 2, scale=1 / 30),
        "coef": stats.t.logpdf(found["coef"][::2], 3, 0, 7).sum(),
        "group_sd[g]": stats.truncnorm.logpdf(found["group_sd"][0], -3 / 4, np.inf, 3, 4),
        "group_sd[x|g]": stats.halfnorm.logpdf(found["group_sd"][1], 0, 4),
        "g_correlation": stats.beta.logpdf(found["group_cor"][0], 2, 2, -1, 2),
        "sigma": -np.log(2.5),
    }
    assert {name: ours[name] for name in expected} == pytest.approx(expected)
    assert point.model.own_priors() == set(expected)
    mean = found["intercept"] + frame[["x", "year", "n"]] @ found["coef"]
    mean += found["g_effect"][frame.g] + found["x|g_effect"][frame.g] * frame.x
    np.testing.assert_allclose(point.log_likelihood, stats.norm.logpdf(frame.y, mean, found["sigma"]))
    assert "group_sd[x|g] ~ HalfNormal(4)" in point.model.statement()


def test_a_fit_with_given_priors_has_its_exact_posterior_and_evidence(frame):
    priors = "intercept ~ Normal(104, 2); coef[x] ~ Normal(2, 0.5); sigma ~ LogNormal(1.6094379, 0.001)"
    posterior = bbvi.fit(GLM(formula="y ~ x", priors=priors), frame)
    design, centre, spread = np.vander(frame.x, 2, increasing=True), np.array([104, 2]), np.diag([4, 0.25])
    covariance = np.linalg.inv(np.linalg.inv(spread) + design.T @ design / 25)
    mean, sd = (
        centre + covariance @ design.T @ (frame.y - design @ centre) / 25,
        np.sqrt(covariance.diagonal()),
    )
    found = posterior.summary()[:2]
    assert (np.abs(found["mean"] - mean) < 0.05 * sd).all()
    np.testing.assert_allclose(found["sd"], sd, rtol=0.05)
    marginal = stats.multivariate_normal(design @ centre, design @ spread @ design.T + 25 * np.eye(ROWS))
    assert posterior.log_evidence == pytest.approx(marginal.logpdf(frame.y), abs=0.05)


def test_a_smooth_follows_a_curve_is_drawn_along_its_axis_and_predicts_alike_when_loaded(tmp_path):
    random = np.random.default_rng(1)
    x = random.uniform(100, 110, 300)
    data = {"x": x, "y": 50 * np.sin(x) + random.normal(0, 10, 300)}
    posterior = bbvi.fit(GLM(formula="y ~ s(x, k = 12)"), data, output_dir=tmp_path)
    grid = np.linspace(100.5, 109.5, 30)
    rows = posterior.predict({"x": grid})
    assert np.abs(rows.prediction - 50 * np.sin(grid)).max() < 6
    pd.testing.assert_frame_equal(bbvi.load(tmp_path).predict({"x": grid}), rows)
    (plot,) = (
        each
        for each in posterior.model.figures(posterior.approximation, posterior.data)
        if each.title == "s(x)"
    )
    curve = np.interp(grid, plot.marks[1].x, plot.marks[1].y) + float(posterior.mean["intercept"])
    np.testing.assert_allclose(curve, rows.prediction, atol=0.3)


def test_a_positive_prior_far_wider_than_its_coefficient_starts_near_zero():
    random = np.random.default_rng(2)
    x = random.normal(5e6, 1e6, 300)
    data = {"x": x, "y": random.poisson(np.exp(x / 1e6 - 3))}
    given, default = (
        bbvi.fit(GLM(formula="y ~ x", likelihood="poisson", priors=priors), data).summary()
        for priors in ("coef ~ HalfNormal(1)", None)
    )
    assert ((given["mean"] - default["mean"]).abs() < 0.1 * default["sd"]).all()
