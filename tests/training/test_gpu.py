"""Every model and kind of update on a GPU gives what it gives on the CPU."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from torch.distributions import Bernoulli, Categorical, Dirichlet, HalfCauchy, LogNormal, Normal, Poisson

import bbvi
from bbvi.models import GLM, LDA, PPCA, VAE, DiscreteVAE, GaussianMixture, LinearRegression

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU = {"accelerator": "gpu"}

RANDOM = np.random.default_rng(0)
PENGUINS = pd.read_csv(Path(bbvi.__file__).parent / "datasets" / "penguins.csv").dropna()
SIZES = PENGUINS.iloc[:, 2:6]
GROUP = RANDOM.integers(80, size=2000)
COUNTS = {
    "x": (x := RANDOM.normal(size=2000)),
    "g": GROUP,
    "y": RANDOM.poisson(np.exp(x / 2 + np.sin(GROUP))),
}
WORDS = sparse.csr_array(RANDOM.poisson(RANDOM.dirichlet([0.2] * 3, 300) @ RANDOM.gamma(0.2, 5, (3, 60))))
FACTORS = RANDOM.normal(size=(600, 2)) @ RANDOM.normal(size=(2, 8)) + RANDOM.normal(0, 0.3, (600, 8))
SCHOOLS = {"y": [28.0, 8, -3, 7, -1, 1, 18, 12], "sigma": [15.0, 10, 16, 11, 9, 11, 10, 18]}


def schools(latent, batch):
    prior = Normal(latent("mu", Normal(0.0, 5.0)), latent("tau", HalfCauchy(5.0)))
    return Normal(latent.local("effect", prior), batch["sigma"])


def labelled(latent, batch):
    label = latent.local("label", Categorical(latent("weights", Dirichlet(torch.ones(2)))))
    return Normal(latent("means", bbvi.Ordered(Normal(torch.zeros(2), 10.0)))[label], 5.0)


def switch(latent, batch):
    return Normal(latent("on", Bernoulli(0.5)) * latent("mu", Normal(0.0, 10.0)), batch["sigma"])


def rates(latent, batch):
    return Poisson(latent.local("rate", LogNormal(latent("centre", Normal(0.0, 2.0)), 0.7)))


def laplace(latent, predictor):
    return torch.distributions.Laplace(predictor, latent("scale", LogNormal(0.0, 10.0)))


Y = {"observed": "y"}
FITS = {
    "gmm": (GaussianMixture(3), SIZES, {}),
    "gmm score": (GaussianMixture(2), SIZES.iloc[:, :2], {"estimator": "score"}),
    "gmm cavi": (GaussianMixture(3), SIZES, {"inference": "cavi"}),
    "gmm svi": (GaussianMixture(3, "diagonal"), SIZES, {"inference": "svi", "batch_size": 64}),
    "gmm em": (GaussianMixture(3, "tied"), SIZES, {"inference": "em"}),
    "gmm likelihood": (GaussianMixture(2, likelihood=laplace), SIZES, {}),
    "gmm encoder": (GaussianMixture(3), SIZES, {"family": "encoder"}),
    "glm": (GLM("body_mass_g", ["species", "sex", "bill_length_mm"]), PENGUINS, {}),
    "glm classes": (GLM("species", ["bill_length_mm"], likelihood="categorical"), PENGUINS, {}),
    "glm groups": (GLM("y", groups=["g"], likelihood="poisson"), COUNTS, {}),
    "glm custom": (GLM("y", ["x"], likelihood=laplace), COUNTS, {"batch_size": 700}),
    "linear": (LinearRegression("y", ["x"]), COUNTS, {}),
    "lda": (LDA(3), WORDS, {}),
    "lda svi": (LDA(3), WORDS, {"inference": "svi", "batch_size": 100}),
    "vae": (VAE(latent_dim=2), FACTORS, {}),
    "vae iwae": (VAE(latent_dim=2), FACTORS, {"objective": "iwae", "max_epochs": 40}),
    "discrete vae": (DiscreteVAE(latent_dim=8), FACTORS, {"max_epochs": 40}),
    "ppca": (PPCA(latent_dim=2), FACTORS, {}),
    "schools": (schools, SCHOOLS, Y),
    "mean field": (schools, SCHOOLS, {**Y, "family": "mean_field"}),
    "low rank": (schools, SCHOOLS, {**Y, "family": "low_rank"}),
    "flow": (schools, SCHOOLS, {**Y, "family": "flow"}),
    "adam": (schools, SCHOOLS, {**Y, "optimizer": partial(torch.optim.Adam, lr=0.05)}),
    "summed labels": (labelled, SCHOOLS, Y),
    "discrete global": (switch, SCHOOLS, Y),
    "custom encoder": (rates, COUNTS, {**Y, "family": "encoder", "max_epochs": 20}),
}
NETWORKS = ("vae", "discrete", "ppca", "encoder")  # their random streams differ between devices


@pytest.mark.parametrize("name", FITS)
def test_a_fit_on_the_gpu_matches_the_cpus(name, tmp_path, caplog):
    model, data, settings = FITS[name]
    expected = bbvi.fit(model, data, **settings)
    found = bbvi.fit(model, data, **settings, trainer=GPU, output_dir=tmp_path)
    slack = 0.1 if any(word in name for word in NETWORKS) else 0.002
    assert found.elbo == pytest.approx(expected.elbo, rel=slack, abs=0.5)
    assert all(value.device.type == "cpu" for value in found.sample(5000).values())
    assert len(found.predict(data)) == len(pd.read_csv(tmp_path / "rows.csv"))
    assert {"report.html", "posterior.nc"} <= {path.name for path in tmp_path.iterdir()}, caplog.text


@pytest.mark.parametrize("name", ["glm groups", "gmm svi", "vae"])
def test_a_run_stopped_on_the_gpu_resumes_there_and_loads_on_the_cpu(name, tmp_path):
    model, data, settings = FITS[name]
    bbvi.fit(model, data, **settings, trainer=GPU, output_dir=tmp_path / "first", max_steps=3)
    resumed = bbvi.fit(model, data, resume=tmp_path / "first", output_dir=tmp_path / "second", max_steps=40)
    assert resumed.metrics["resumed_from_step"] == 3
    pd.testing.assert_frame_equal(bbvi.load(tmp_path / "second").predict(data), resumed.predict(data))


def test_a_density_is_fitted_on_the_gpu():
    def log_density(z):
        assert z.is_cuda
        return -0.5 * (z - torch.ones(3)).square().sum()

    assert bbvi.fit_density(log_density, 3, trainer=GPU).mean["z"].tolist() == pytest.approx([1, 1, 1])
