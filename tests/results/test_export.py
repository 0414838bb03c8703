"""posterior.nc and `Posterior.to_arviz`, against exact answers."""

import io
import warnings

import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from torch.distributions import Bernoulli, LogNormal, Normal

import bbvi
from bbvi.core.approximation import Pool
from bbvi.core.result import Result
from bbvi.models import GLM, LDA, VAE, GaussianMixture
from bbvi.results.export import tree
from bbvi.results.export.names import Names, labels
from bbvi.results.export.quadrature import log_integrals

with warnings.catch_warnings():
    warnings.simplefilter("ignore", FutureWarning)
    import arviz as az

Y = np.random.default_rng(0).normal(1.0, 1.0, 30)


def unknown_mean(latent, batch):
    return Normal(latent("mu", Normal(0.0, 10.0)), 1.0)


def flat(group, name):
    return group[name].values.reshape(-1, *group[name].shape[2:])


def terms(data):
    return flat(data.log_likelihood, next(iter(data.log_likelihood.data_vars)))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return bbvi.fit(unknown_mean, {"y": np.insert(Y, 2, np.nan)}, observed="y", output_dir=folder), folder


def test_loo_is_the_exact_leave_one_out_density(run):
    variance = 1 / (len(Y) - 1 + 0.01)
    exact = stats.norm.logpdf(Y, variance * (Y.sum() - Y), np.sqrt(1 + variance)).sum()
    for data in (run[0].to_arviz(), az.from_netcdf(run[1] / "posterior.nc")):
        loo = az.loo(data)
        assert (loo.elpd if hasattr(loo, "elpd") else loo.elpd_loo) == pytest.approx(exact, abs=0.15)
        assert list(az.summary(data).index) == ["mu"]


def test_rows_have_their_numbers_in_the_file(run):
    data = run[0].to_arviz()
    assert data.log_likelihood["row"].values.tolist() == [1, 2, *range(4, 32)]
    np.testing.assert_array_equal(data.observed_data["y"], Y)


def test_a_loaded_run_has_the_same_draws_with_or_without_its_file(run, tmp_path):
    posterior, folder = run
    assert tree.restored(bbvi.load(folder, model=unknown_mean)).equals(tree.build(posterior))
    (tmp_path / "checkpoints").symlink_to(folder / "checkpoints")
    (tmp_path / "posterior.nc").write_bytes((folder / "posterior.nc").read_bytes()[:900])
    alone = tree.restored(bbvi.load(tmp_path, model=unknown_mean))
    assert alone["posterior"].equals(tree.build(posterior)["posterior"])
    assert "needs the training data" in alone["posterior"].attrs["no_log_likelihood"]


@pytest.mark.parametrize("inference", ["cavi", "blackbox"])
def test_a_mixtures_log_likelihood_is_in_the_datas_units(inference):
    x = 1000 * np.r_[Y, Y + 9]
    data = bbvi.fit(GaussianMixture(2), {"mass": x}, inference=inference).to_arviz()
    weights, means = flat(data.posterior, "weights")[..., None], flat(data.posterior, "means")
    sds = np.sqrt(flat(data.posterior, "covariances"))[..., 0]
    exact = special.logsumexp(np.log(weights) + stats.norm.logpdf(x, means, sds), 1)
    np.testing.assert_allclose(terms(data), exact, rtol=1e-6)
    np.testing.assert_allclose(data.observed_data["x"].sel(column="mass"), x)


def test_rows_held_out_are_not_in_the_log_likelihood():
    data = bbvi.fit(GaussianMixture(1), {"y": Y}, inference="cavi", validation=0.2).to_arviz()
    assert terms(data).shape[1] == 24


def test_a_regression_keeps_odd_names():
    level = np.array(["<a/b>", "é"])[np.arange(30) % 2]
    posterior = bbvi.fit(GLM("kg/m"), {"kg/m": 50 * Y, "x/y": level})
    with xr.open_datatree(io.BytesIO(tree.as_bytes(tree.build(posterior))), engine="h5netcdf") as data:
        assert data.posterior["feature"].values.tolist() == ["x/y=é"]
        mean = flat(data.posterior, "intercept")[:, None] + flat(data.posterior, "coef") * (level == "é")
        exact = stats.norm.logpdf(50 * Y, mean, flat(data.posterior, "sigma")[:, None])
        np.testing.assert_allclose(flat(data.log_likelihood, "kg_m"), exact, rtol=1e-6)


def test_discrete_locals_are_summed_out():
    def outliers(latent, batch):
        return Normal(latent("mu", Normal(0.0, 10.0)), 1 + 4 * latent.local("wild", Bernoulli(0.1)))

    data = bbvi.fit(outliers, {"y": Y}, observed="y").to_arviz()
    mu = flat(data.posterior, "mu")[:, None]
    exact = np.log(0.9 * stats.norm.pdf(Y, mu, 1) + 0.1 * stats.norm.pdf(Y, mu, 5))
    np.testing.assert_allclose(terms(data), exact, rtol=1e-6)


@pytest.mark.parametrize("settings", [{}, {"family": "encoder", "max_steps": 50, "validation": 0.2}])
def test_a_continuous_local_is_integrated_out(settings):
    def effects(latent, batch):
        mu, tau = latent("mu", Normal(0.0, 1e4)), latent("tau", LogNormal(6.0, 1.0))
        return Normal(latent.local("effect", Normal(mu, tau)), 50.0)

    data = bbvi.fit(effects, {"y": 500 * Y}, observed="y", **settings).to_arviz()
    mu, tau = (flat(data.posterior, name)[:, None] for name in ("mu", "tau"))
    exact = stats.norm.logpdf(data.observed_data["y"], mu, np.hypot(tau, 50))
    np.testing.assert_allclose(terms(data), exact, rtol=1e-6, atol=1e-4)


@given(st.floats(-300, 300), st.floats(-4, 4))
def test_the_grid_finds_a_peak_anywhere(centre, log_sd):
    normal = Normal(torch.tensor([centre, 0.0]).double(), torch.tensor([log_sd, 0.0]).double().exp())
    assert log_integrals(normal.log_prob, torch.zeros(2).double()).abs().max() < 1e-4


def test_the_grid_gives_up_on_heavy_tails():
    assert log_integrals(lambda x: -x.square().log1p(), torch.full((1,), 0.3)) is None


def test_several_continuous_locals_stay_at_their_draws():
    def effects(latent, batch):
        prior = Normal(latent("mu", Normal(0.0, 10.0)), 0.5)
        return Normal(latent.local("a", prior) + latent.local("b", prior), 2.0)

    data = bbvi.fit(effects, {"y": Y[:5]}, observed="y").to_arviz()
    assert data.posterior["a"].dims == ("chain", "draw", "row")
    exact = stats.norm.logpdf(Y[:5], flat(data.posterior, "a") + flat(data.posterior, "b"), 2)
    np.testing.assert_allclose(terms(data), exact, rtol=1e-6)


def test_an_autoencoder_without_globals_gives_its_first_rows_codes():
    bits = np.random.default_rng(0).integers(2, size=(40, 6)).astype(float)
    bits[0, 0] = np.nan
    data = bbvi.fit(VAE(2), bits, max_steps=2, validation=0).to_arviz(store_data=True)
    assert len(az.summary(data)) == 2 * tree.CODED_ROWS
    np.testing.assert_array_equal(data.observed_data["x"], bits)
    assert "point estimates" in data.posterior.attrs["no_log_likelihood"]


def test_what_leave_one_out_cannot_use_is_left_out_with_a_reason(run, monkeypatch):
    def lagged(latent, batch):
        return Normal(latent("phi", Normal(0.0, 1.0)) * batch["y"].roll(1), 1.0)

    monkeypatch.setattr(tree, "POINTWISE_CELLS", 1000)
    trees = {"too many rows": tree.build(run[0])}
    monkeypatch.undo()
    trees["enters other terms"] = tree.build(bbvi.fit(lagged, {"y": Y}, observed="y"))
    trees["point estimates"] = tree.build(bbvi.fit(GaussianMixture(1), {"y": Y}, inference="em"))
    trees["no term for each row"] = tree.build(bbvi.fit_density(lambda z: -z @ z, 2))
    for reason, data in trees.items():
        assert "log_likelihood" not in data
        assert reason in data["posterior"].attrs["no_log_likelihood"]


def test_topics_keep_their_top_words_under_the_summarys_labels():
    posterior = bbvi.fit(LDA(2), np.random.default_rng(0).poisson(1, (20, 500)))
    topics, summary = posterior.to_arviz().posterior["topics"], posterior.summary()
    assert [f"topics[{label}]" for label in topics["topics_element"].values] == summary["parameter"].tolist()
    np.testing.assert_allclose(topics.mean(("chain", "draw")), summary["mean"])


def of_draws(model, draws):
    count = len(next(iter(draws.values())))
    return bbvi.Posterior(model, Result(Pool(draws, torch.full((count,), 1 / count)), 0.0, True))


def test_a_latent_too_large_for_the_file_is_named(run, monkeypatch):
    monkeypatch.setattr(tree, "POSTERIOR_CELLS", 1000)
    data = tree.build(of_draws(run[0].model, {"wide": torch.randn(800, 50), "mu": torch.randn(800)}))
    assert dict(data["posterior"].sizes) == {"chain": 4, "draw": 100}
    assert "wide" in data["posterior"].attrs["left_out"]


def test_latents_may_clash_with_dimensions_and_each_other(run):
    names = ["chain", "draw", "a/b", "a_b", "a_b_dim_0", "", ".", "x" * 300, "nul\0"]
    draws = {name: torch.rand(8, 2) + index for index, name in enumerate(names)}
    file = io.BytesIO(tree.as_bytes(tree.build(of_draws(run[0].model, draws))))
    with xr.open_datatree(file, engine="h5netcdf") as data:
        assert [int(value.min()) for value in data["posterior"].data_vars.values()] == list(range(len(names)))


@given(st.lists(st.text(st.characters(), max_size=4), min_size=1, max_size=3, unique=True))
def test_any_text_is_a_name_and_a_label(wanted):
    names = Names()
    variables = {
        names("variable", name): (names("axis", wanted[0]), np.zeros(len(wanted))) for name in wanted
    }
    data = xr.Dataset(variables, {names("axis", wanted[0]): labels(wanted)})
    with xr.open_datatree(io.BytesIO(tree.as_bytes(xr.DataTree(data))), engine="h5netcdf") as read:
        assert len(read.data_vars) == len(wanted)


SERIES = np.random.default_rng(0).normal(size=12).cumsum()
WALK = np.minimum.outer(np.arange(1, 13), np.arange(1, 13)) / 25 + 4 * np.eye(12)


def walk_of_steps(latent, batch):
    return Normal(latent("steps", Normal(torch.zeros(12), 0.2)).cumsum(0), 2.0)


def walk_of_locals(latent, batch):
    return Normal(latent.local("steps", Normal(0.0, 0.2)).cumsum(0), 2.0)


def walk_by_a_factor(latent, batch):
    level = latent("level", bbvi.Flat(shape=12))
    latent.factor("walk", Normal(0.0, 0.2).log_prob(level.diff(prepend=torch.zeros(1))))
    return Normal(level + 0 * batch["y"].mean(), 2.0)


def walk_summed_out(latent, batch):
    first = latent("first", Normal(0.0, 0.2))
    return torch.distributions.MultivariateNormal(first.expand(12), torch.tensor(WALK) - 0.04)


@pytest.mark.parametrize("model", [walk_of_steps, walk_of_locals, walk_by_a_factor, walk_summed_out])
def test_rows_that_are_independent_given_the_latents_can_be_left_out(model):
    precision = np.linalg.inv(WALK)
    own = precision.diagonal()
    exact = stats.norm.logpdf(precision @ SERIES / own, 0, own**-0.5)
    terms = bbvi.fit(model, {"y": SERIES}, observed="y").to_arviz().log_likelihood["y"].values
    np.testing.assert_allclose(-np.log(np.exp(-terms).mean((0, 1))), exact, atol=0.03)
