"""Predictive draws, derived quantities and named axes, against a conjugate model's exact answers."""

import arviz as az
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from torch.distributions import Categorical, Dirichlet, MultivariateNormal, Normal, Poisson

import bbvi
from bbvi.models import GLM, LDA, VAE, GaussianMixture, LinearRegression, latent_figures
from bbvi.results.export import tree
from bbvi.results.report import statement

RANDOM = np.random.default_rng(0)
X, SITES = RANDOM.normal(size=30), np.tile(["c", "a", "b"], 10)
TABLE = pd.DataFrame({"x": X, "site": SITES, "y": 2 * X + (SITES == "a") + RANDOM.normal(size=30)})
DESIGN = np.column_stack([X, *(site == SITES for site in "abc")])
COVARIANCE = np.linalg.inv(DESIGN.T @ DESIGN + np.eye(4) / 9)
MEAN = COVARIANCE @ DESIGN.T @ TABLE["y"]


def sites(latent, batch):
    slope = latent("slope", Normal(0.0, 3.0))
    level = latent("level", Normal(torch.zeros(3), 3.0), dims="site")
    latent.record("gap", level[0] - level[1])
    latent.record("ahead", level[0] > level[1])
    latent.record("line", level[:, None] + slope * torch.tensor([0.0, 1.5]), dims=("site", "dose"))
    return Normal(level[batch["site"]] + slope * batch["x"], 1.0)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sites")
    return bbvi.fit(sites, TABLE, observed="y", coords={"dose": [0, 1.5]}, output_dir=folder), folder


@pytest.fixture(params=["fitted", "loaded"])
def posterior(request, run):
    return run[0] if request.param == "fitted" else bbvi.load(run[1], model=sites)


def test_expected_responses_and_their_contrasts(posterior):
    found = posterior.expected({"x": [1.0, np.nan], "site": ["b", "b"]}, 2000)
    row = np.array([1, 0, 1, 0])
    assert found.shape == (2000, 2)
    assert found[:, 1].isnan().all()
    assert found[:, 0].mean() == pytest.approx(row @ MEAN, abs=0.03)
    assert found[:, 0].var() == pytest.approx(row @ COVARIANCE @ row, rel=0.1)
    contrast = found[:, 0] - posterior.expected({"x": 0.0, "site": "b"}, 2000)[:, 0]
    torch.testing.assert_close(contrast, posterior.sample(2000, seed=0)["slope"])


def test_new_observations_share_their_latents_and_not_their_noise(posterior):
    new, rows = {"x": [5.0, 5.0], "site": ["a", "c"]}, np.array([[5, 1, 0, 0], [5, 0, 0, 1]])
    found = posterior.sample_predictive(new, 2000)
    np.testing.assert_allclose(found.mean(0), rows @ MEAN, atol=0.15)
    np.testing.assert_allclose(np.cov(found.T), rows @ COVARIANCE @ rows.T + np.eye(2), atol=0.25)
    assert not posterior.sample_predictive(new, 5).equal(posterior.sample_predictive(new, 5))
    assert posterior.sample_predictive(new, 5, seed=1).equal(posterior.sample_predictive(new, 5, seed=1))


def test_derived_quantities_appear_wherever_latents_do(posterior):
    gap = np.array([0, 1, -1, 0])
    chance = stats.norm.cdf(gap @ MEAN / np.sqrt(gap @ COVARIANCE @ gap))
    for count in (10, 9000):  # more than the fit keeps
        draws = posterior.sample(count)
        torch.testing.assert_close(draws["gap"], draws["level"][:, 0] - draws["level"][:, 1])
    assert posterior.mean["ahead"] == pytest.approx(chance, abs=0.02)
    assert posterior.reliable
    table = posterior.summary().set_index("parameter")
    assert table.loc["line[b,1.5]", "mean"] == pytest.approx(MEAN[2] + 1.5 * MEAN[0], abs=0.03)
    assert posterior.coords == {"site": ["a", "b", "c"], "dose": [0, 1.5]}
    assert posterior.to_arviz().posterior["line"].sel(site="a", dose=1.5).dims == ("chain", "draw")


def test_a_fit_with_an_encoder_records_too():
    def noisy(latent, batch):
        mu = latent("mu", Normal(0.0, 5.0))
        latent.record("twice", 2 * mu)
        return Normal(latent.local("z", Normal(mu, 1.0)), 1.0)

    posterior = bbvi.fit(noisy, TABLE, observed="y", family="encoder", max_steps=5)
    assert posterior.mean["twice"] == 2 * posterior.mean["mu"]
    assert posterior.score({"y": [0.0]}).isfinite().all()


def test_a_resumed_run_keeps_its_labels(run):
    assert bbvi.fit(sites, TABLE, observed="y", resume=run[1]).coords["dose"] == [0, 1.5]


def test_an_axis_along_the_rows_takes_the_rows_own_labels():
    def schools(latent, batch):
        latent.local("pair", MultivariateNormal(torch.zeros(2), torch.eye(2)), dims="half")
        return Normal(latent.local("effect", Normal(0.0, 100.0), dims="school"), 0.1)

    data = {"school": ["z", "m", "q", "a"], "y": [1.0, 2.0, np.nan, 3.0]}
    posterior = bbvi.fit(schools, data, observed="y")
    means = posterior.summary().set_index("parameter")["mean"]
    np.testing.assert_allclose(means[["effect[z]", "effect[m]", "effect[a]"]], [1, 2, 3], atol=0.02)
    assert posterior.to_arviz().posterior["pair"].coords["row"].values.tolist() == [1, 2, 4]
    np.testing.assert_allclose(posterior.expected({"y": [7.0]}, 1), [[7]], atol=0.5)


@pytest.mark.parametrize(
    ("dims", "coords", "message"),
    [
        (("a", "b"), None, "a different name for each axis"),
        ("site", None, "3 labels, but in 'u' it has length 2"),
        ("k", {"k": "ab"}, "list of labels"),
        ("k", {"j": [1, 2]}, "no latent has"),
    ],
)
def test_a_mistake_in_the_axes_is_named(dims, coords, message):
    def model(latent, batch):
        return Normal(latent("u", Normal(torch.zeros(2), 1.0), dims=dims).sum(), 1.0)

    with pytest.raises(bbvi.InputError, match=message):
        bbvi.fit(model, TABLE, observed="y", coords=coords)


def test_the_prior_predictive_has_the_priors_moments():
    draws = bbvi.prior_predictive(sites, TABLE[["x", "site"]][:4], 20_000, observed="y")
    assert list(draws) == ["slope", "level", "gap", "ahead", "line", "y"]
    np.testing.assert_allclose(np.cov(draws["y"].T), 9 * DESIGN[:4] @ DESIGN[:4].T + np.eye(4), atol=0.5)


def test_a_vague_prior_gives_no_negative_counts():
    def counts(latent, batch):
        return Poisson(latent("a", Normal(0.0, 100.0)).exp())

    assert bbvi.prior_predictive(counts, {"y": [1]}, 50, "y")["y"].min() == 0


def test_a_prior_that_cannot_be_drawn_from_is_refused():
    def weighted(latent, batch):
        latent.factor("pull", -(latent("a", Normal(0.0, 1.0)) ** 2))

    with pytest.raises(bbvi.InputError, match="'pull'"):
        bbvi.prior_predictive(weighted, TABLE)
    with pytest.raises(bbvi.InputError, match="'a', a Flat"):
        bbvi.prior_predictive(
            lambda latent, batch: Normal(latent("a", bbvi.Flat()), 1.0), TABLE, observed="y"
        )


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (GLM("y", ["x"]), {}),
        (LinearRegression("y", ["x"]), {}),
        (GaussianMixture(2), {}),
        (VAE(1), {"max_steps": 30}),
    ],
)
def test_built_in_models_simulate_in_the_datas_units(model, options):
    data = TABLE[["x", "y"]] + 1000
    posterior = bbvi.fit(model, data, **options)
    shape = (50, 30) if posterior.model.observed == "y" else (50, 30, 2)
    prior = bbvi.prior_predictive(model, data, 50)[posterior.model.observed]
    assert prior.shape == shape
    assert abs(prior.median() - 1000) < 100
    for found in (posterior.expected(n=50), posterior.sample_predictive(data, 50)):
        assert found.shape == shape
        assert abs(found.mean() - 1000) < 2


def test_new_documents_are_as_long_as_the_given_ones_on_average():
    counts = RANDOM.poisson(3, (20, 8))
    posterior = bbvi.fit(LDA(2), counts)
    np.testing.assert_allclose(posterior.expected(counts, 3).sum(2), np.tile(counts.sum(1), (3, 1)))
    assert posterior.sample_predictive(counts, 3).shape == (3, 20, 8)


def test_a_class_has_its_probabilities_as_its_expected_response():
    def classes(latent, batch):
        return Categorical(latent("p", Dirichlet(torch.ones(3))))

    found = bbvi.fit(classes, {"y": list("aabaac")}, observed="y").expected()
    np.testing.assert_allclose(found.mean(0), np.tile([5, 2, 2], (6, 1)) / 9, atol=0.02)


def test_the_file_has_what_predictive_plots_need(run, monkeypatch):
    data = az.from_netcdf(run[1] / "posterior.nc")
    mean = data.posterior["level"].values[..., [2, 0, 1] * 10] + data.posterior["slope"].values[..., None] * X
    assert (data.posterior_predictive["y"].values - mean).std() == pytest.approx(1, abs=0.02)
    assert data.prior["slope"].std() == pytest.approx(3, rel=0.2)
    assert data.prior_predictive["y"].dims == ("chain", "draw", "row")
    assert len(az.loo_pit(data, y="y")) == 30
    assert set(run[0].to_arviz(store_data=False).groups()) == {"posterior", "prior", "log_likelihood"}
    monkeypatch.setattr(tree, "SIMULATED_CELLS", 30 * 24)
    assert run[0].to_arviz().posterior_predictive["y"].shape == (4, 6, 30)


def test_the_report_states_the_model(run):
    page = (run[1] / "report.html").read_text("utf-8")
    assert (
        "y ~ Normal(loc=f(slope, level, site, x), scale=1)\nslope ~ Normal(loc=0, scale=3)\nlevel[3] ~"
        in page
    )


def test_a_locals_prior_is_stated_by_its_parents():
    def schools(latent, batch):
        return Normal(latent.local("effect", Normal(latent("mu", Normal(0.0, 5.0)), 2.0)), batch["sd"])

    posterior = bbvi.fit(schools, {"y": [1, 5, 3], "sd": [1, 2, 3]}, observed="y")
    with posterior.predicting():
        lines = statement.lines(posterior.model, posterior.sample(9), posterior.data, independent=True)
    assert lines[::2] == ["y ~ Normal(loc=effect, scale=sd)", "effect[rows] ~ Normal(loc=mu, scale=2)"]


def test_a_series_is_drawn_along_its_axis_and_effects_are_not():
    def walk(latent, batch):
        steps = latent("steps", Normal(torch.zeros(40), 1.0))
        return Normal(latent.record("level", steps.cumsum(0), dims="day"), 0.1)

    days, y = pd.date_range("2020-01-01", periods=40), RANDOM.normal(size=40).cumsum()
    posterior = bbvi.fit(walk, {"y": y}, observed="y", coords={"day": days})
    steps, level = latent_figures.figures(posterior.model, posterior.approximation)
    assert "by rank" in steps.x_label
    assert level.x_ticks[5 * 86400] == "2020-01-06"
    np.testing.assert_allclose(level.marks[1].y, y, atol=0.1)


def test_a_notebook_gets_a_table_in_which_text_stays_text():
    def model(latent, batch):
        return Normal(latent("u", Normal(torch.zeros(2), 1.0), dims="g")[batch["g"]], 1.0)

    html = bbvi.fit(model, {"g": ["<b>", "a"], "y": [0.0, 1.0]}, observed="y")._repr_html_()
    assert "<th>u[&lt;b&gt;]</th>" in html
    assert "Reliable: <strong>yes" in html
