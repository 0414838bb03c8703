"""Every model under every choice of method either works, as it was asked to, or is refused in one line."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from torch.distributions import Bernoulli, Normal

import bbvi
from bbvi.models import GLM, LDA, PPCA, VAE, DiscreteVAE, GaussianMixture
from bbvi.settings import CHOICES

KEYS = ("inference", "family", "estimator", "objective")
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(40, 2)) + 4 * (np.arange(40) % 2)[:, None]
COLUMNS = {"x": X[:, 0], "y": X[:, 1]}
COUNTS = RANDOM.poisson(2, (30, 5))


def continuous(latent, batch):
    return Normal(latent.local("z", Normal(latent("mu", Normal(0.0, 5.0)), 1.0)), 1.0)


def discrete(latent, batch):
    return Normal(latent("mu", Normal(0.0, 5.0)) * latent.local("z", Bernoulli(0.5)), 1.0)


GAUSSIANS = {"mean_field", "full_rank", "low_rank", "structured", "flow", "reparam", "score"}
ENCODERS = {"encoder", "iwae", "reparam", "score"}
CLOSED_FORMS = {"cavi", "svi", "em"}
CASES = {  # the model, its data, and the options that it must accept in some combination
    "gmm": (GaussianMixture(2), X, GAUSSIANS | ENCODERS | CLOSED_FORMS),
    "glm": (GLM("y"), COLUMNS, GAUSSIANS),
    "lda": (LDA(topics=2), COUNTS, CLOSED_FORMS),
    "vae": (VAE(2, hidden=4), X, ENCODERS),
    "discrete_vae": (DiscreteVAE(2, hidden=4), X, ENCODERS),
    "ppca": (PPCA(1), X, ENCODERS),
    "continuous": (continuous, COLUMNS, GAUSSIANS | ENCODERS),
    "discrete": (discrete, COLUMNS, GAUSSIANS | ENCODERS),
}


@pytest.mark.parametrize("name", CASES)
def test_each_combination_works_or_is_refused(name):
    model, data, required = CASES[name]
    observed = "y" if model in (continuous, discrete) else None
    accepted, refusals = set(), set()
    for options in itertools.product(*(CHOICES[key] for key in KEYS)):
        asked = {key: option for key, option in zip(KEYS, options, strict=True) if option != "auto"}
        if 1 < len(asked) < len(KEYS) and asked.get("inference", "blackbox") == "blackbox":
            continue  # a partial choice comes to one of the full ones
        try:
            posterior = bbvi.fit(model, data, observed=observed, max_steps=2, **asked)
        except bbvi.InputError as error:
            refusals.add(str(error))
            continue
        assert {key: posterior.metrics[key] for key in asked} == asked
        assert np.isfinite(posterior.elbo), asked
        assert np.isfinite(posterior.summary().loc[:, "mean":"q95"].to_numpy(float)).all(), asked
        assert posterior.predict(data).notna().all(axis=None), asked
        accepted.update(options)
    assert required <= accepted
    for refusal in refusals:
        assert "\n" not in refusal
        assert any(key in refusal for key in KEYS), refusal


def test_a_models_keywords_may_go_to_the_fit():
    data = {"x": X[:30, 0], "spare": X[:30, 1], "y": COUNTS[:, 0]}
    apart = bbvi.fit(GLM(), data, observed="y", likelihood="poisson", columns=["x"], max_steps=2)
    assert apart.elbo == bbvi.fit(GLM("y", ["x"], likelihood="poisson"), data, max_steps=2).elbo
    with pytest.raises(ValueError, match="given both"):
        bbvi.fit(GLM("y", likelihood="normal"), data, likelihood="poisson")
    with pytest.raises(ValueError, match="does not apply to LDA"):
        bbvi.fit(LDA(), COUNTS, likelihood="poisson")


def test_new_rows_may_be_records():
    posterior = bbvi.fit(GLM("y"), COLUMNS, max_steps=2)
    expected = posterior.predict({"x": [1.5, np.nan]})
    pd.testing.assert_frame_equal(posterior.predict([{"x": 1.5}, {}]), expected)
    pd.testing.assert_frame_equal(posterior.predict({"x": 1.5}), expected[:1])


def test_point_estimates_are_in_the_draws_and_the_mean():
    posterior = bbvi.fit(PPCA(1), X, max_steps=2)
    assert posterior.sample(3)["loadings"].shape == (3, 2, 1)
    assert torch.allclose(posterior.mean["mean"].double(), torch.tensor(X.mean(0)), atol=0.2)
    assert posterior.notes[0] == "Used 40 of 40 rows of x (2 values each)."
