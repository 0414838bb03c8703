"""A prior that the data contradicts is named, and no other."""

import re

import numpy as np
import pytest
import torch
from torch import distributions as dist
from torch.distributions import HalfCauchy, HalfNormal, Normal, Uniform

import bbvi
from bbvi.core.conflict import _contradicted
from bbvi.core.densities import sample
from bbvi.torch_state import seeded

NOISE = np.random.default_rng(0).normal(size=50)


def named(posterior):
    return [found[1] for line in posterior.advice if (found := re.search(r"conflicts.*latent '(\w+)'", line))]


@pytest.mark.parametrize(
    ("mean", "sd", "y", "expected"),
    [
        pytest.param(
            lambda: Normal(0.0, 1.0), lambda: HalfCauchy(1.0), 8 + 0.9 * NOISE, ["mean"], id="overcome"
        ),
        pytest.param(lambda: Normal(0.0, 1.0), lambda: HalfCauchy(1.0), 300 + NOISE, ["mean"], id="absorbed"),
        pytest.param(lambda: Normal(0.0, 0.02), lambda: HalfNormal(5.0), 1.2 + NOISE, ["mean"], id="tight"),
        pytest.param(lambda: Normal(0.0, 99.0), lambda: HalfNormal(1.0), 40 * NOISE, ["sd"], id="scale"),
        pytest.param(lambda: Normal(0.0, 99.0), lambda: Uniform(0.0, 10.0), 40 * NOISE, ["sd"], id="bound"),
        pytest.param(lambda: Normal(0.0, 1.0), lambda: HalfNormal(1.0), 2.5 + NOISE, [], id="unusual"),
        pytest.param(lambda: Normal(0.0, 0.02), lambda: HalfNormal(1.0), 0.1 + NOISE, [], id="firm"),
        pytest.param(lambda: dist.Cauchy(0.0, 1.0), lambda: HalfCauchy(1.0), 30 + 9 * NOISE, [], id="heavy"),
        pytest.param(lambda: Normal(0.0, 1e6), lambda: HalfNormal(1e3), 1e-4 * NOISE[:8], [], id="vague"),
        pytest.param(lambda: bbvi.Flat(), lambda: Uniform(0.0, 100.0), 1e4 + 1e-3 * NOISE, [], id="flat"),
    ],
)
def test_only_a_contradicted_prior_is_named(mean, sd, y, expected):
    def model(latent, batch):
        return Normal(latent("mean", mean()), latent("sd", sd()))

    assert named(bbvi.fit(model, {"y": y}, observed="y")) == expected


def test_a_prior_on_the_mean_of_a_hierarchy_is_named_and_not_the_effects():
    def model(latent, batch):
        mean, sd = latent("mean", Normal(0.0, 1.0)), latent("sd", HalfCauchy(5.0))
        return Normal(latent("effects", Normal(mean, sd).expand([50])), 1.0)

    assert named(bbvi.fit(model, {"y": 100 + 3 * NOISE}, observed="y")) == ["mean"]


def test_a_probability_at_its_natural_bound_is_no_conflict():
    def model(latent, batch):
        share = latent("share", Uniform(0.0, 1.0))
        near, far = (Normal(centre, 1.0).log_prob(batch["y"]).exp() for centre in (0.0, 5.0))
        latent.local_factor("y", (share * near + (1 - share) * far).log())

    assert named(bbvi.fit(model, {"y": NOISE})) == []


def test_one_coefficient_of_several_can_conflict():
    x = np.random.default_rng(1).normal(size=(50, 4))

    def model(latent, batch):
        return Normal(batch["x"] @ latent("coef", Normal(torch.zeros(4), 1.0)), latent("sd", HalfCauchy(1.0)))

    assert named(bbvi.fit(model, {"x": x, "y": 80 * x[:, 2] + NOISE}, observed="y")) == ["coef"]


def test_a_conflict_is_named_under_an_encoder_too():
    def model(latent, batch):
        return Normal(latent("mean", Normal(0.0, 0.2)) + latent.local("own", Normal(0.0, 1.0)), 1.0)

    assert named(bbvi.fit(model, {"y": 5 + NOISE}, observed="y", family="encoder")) == ["mean"]


SHAPES = {
    "normal": lambda: Normal(torch.zeros(300), 1.0),
    "cauchy": lambda: dist.Cauchy(torch.zeros(300), 1.0),
    "laplace": lambda: dist.Laplace(torch.zeros(300), 1.0),
    "sparse simplex": lambda: dist.Dirichlet(torch.full((300,), 0.3)),
    "spike": lambda: dist.MixtureSameFamily(
        dist.Categorical(torch.ones(2)), Normal(torch.zeros(300, 2), torch.tensor([1e-3, 1.0]))
    ),
}


@pytest.mark.usefixtures("in_float64")
@pytest.mark.parametrize("name", SHAPES)
def test_a_priors_own_draws_never_contradict_it(name):
    with seeded(0):
        assert not any(
            _contradicted(SHAPES[name](), sample(SHAPES[name](), (64,)), None, True) for _ in range(10)
        )
