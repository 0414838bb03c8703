"""What a model may say, and the errors for what it may not."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import distributions as dist
from torch.distributions import Bernoulli, HalfNormal, Normal, Poisson

import bbvi

Y = np.array([1.0, 0.0, 1.0, 2.0, 0.0, 1.0])


def z(latent):
    return latent("z", Normal(0.0, 1.0))


MISTAKES = {
    r"\(6, 1\).*\(6,\)": lambda latent, batch: Normal(z(latent) + torch.zeros(6, 1), 1.0),
    "Row 4 of 'y' has 2.0": lambda latent, batch: Bernoulli(logits=z(latent)),
    "'z' twice": lambda latent, batch: Normal(z(latent) + z(latent), 1.0),
    "must be a Distribution": lambda latent, batch: Normal(latent("z", 1.0), 1.0),
    "Independent": lambda latent, batch: Normal(latent.local("z", Normal(torch.zeros(2), 1.0))[:, 0], 1.0),
    "neither continuous nor finite": lambda latent, batch: Normal(latent("count", Poisson(3.0)), 1.0),
    "distribution or None": lambda latent, batch: z(latent),
    "prior of latent 'z'.*'scale'": lambda latent, batch: Normal(latent("z", Normal(0.0, -1.0)), 1.0),
    "nan at latent 's'": lambda latent, batch: Normal(0.0, -latent("s", HalfNormal(1.0))),
    "start given for latent 's'": lambda latent, batch: Normal(0.0, latent("s", HalfNormal(1.0), init=-1.0)),
    "one value a row": lambda latent, batch: latent.local_factor("weights", z(latent)),
    "improper.*'free'": lambda latent, batch: Normal(z(latent) + 0 * latent("free", bbvi.Flat()), 1.0),
    "no column 'w'": lambda latent, batch: Normal(z(latent), batch["w"]),
    r"\.long\(\)": lambda latent, batch: Normal(latent("z", bbvi.Flat(shape=3))[batch["y"]], 1.0),
    "rounds the parameter 1.5": lambda latent, batch: Normal(
        latent.local("z", dist.Categorical(torch.ones(2))), 1.5
    ),
    "Row 4 of 'y'.*Categorical": lambda latent, batch: dist.Categorical(logits=z(latent).expand(2)),
    "has no levels": lambda latent, batch: Normal(z(latent), len(batch.levels["y"])),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_in_a_model_is_named(message):
    with pytest.raises(ValueError, match=message):
        bbvi.fit(MISTAKES[message], {"y": Y}, observed="y")


def test_a_logit_given_as_a_probability_is_refused():
    def model(latent, batch):
        return Bernoulli(z(latent) * batch["x"])

    with pytest.raises(ValueError, match="'probs'"):
        bbvi.fit(model, {"x": 3 * Y - 2, "y": Y.clip(0, 1)}, observed="y")


@pytest.mark.parametrize(
    "prior",
    [
        Bernoulli,
        lambda p: dist.Binomial(1, p),
        lambda p: dist.Categorical(torch.stack([1 - p, p], -1)),
    ],
)
def test_a_logit_given_as_a_probability_in_a_prior_is_refused(prior):
    def model(latent, batch):
        return Normal(latent.local("on", prior(0.5 + z(latent) * batch["x"])).double(), 0.3)

    x = np.linspace(-4, 4, 40)
    with pytest.raises(ValueError, match=r"prior of latent 'on'.*'probs'.*logits="):
        bbvi.fit(model, {"x": x, "y": 1.0 * (x > 0)}, observed="y")


def test_a_logit_given_as_a_probability_inside_a_factor_is_refused():
    def model(latent, batch):
        latent.factor("y", Bernoulli(0.5 + z(latent) * batch["x"]).log_prob(batch["y"]))

    x = np.linspace(-4, 4, 40)
    with pytest.raises(ValueError, match=r"inside the model.*logits="):
        bbvi.fit(model, {"x": x, "y": 1.0 * (x > 0)})


@pytest.mark.parametrize(("prior", "warned"), [(Normal(0.5, 3.0), True), (Normal(0.5, 0.1), False)])
def test_a_logit_that_settles_inside_the_unit_interval_is_pointed_out(prior, warned):
    def model(latent, batch):
        return Bernoulli(latent("chance", prior))

    advice = bbvi.fit(model, {"y": np.tile([0.0, 1.0], 50)}, observed="y").advice
    assert any("logits=" in line for line in advice) == warned


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"estimator": "reparam"}, "discrete latent 'on'"),
        ({"estimator": "score", "family": "flow"}, "needs reparameterization"),
        ({"kl_weight": 2}, "kl_weight has no effect"),
        ({"rank": 2}, "low_rank"),
        ({"famly": "flow"}, "family"),
        ({"batch_size": 0}, "at least 1"),
    ],
)
def test_an_impossible_choice_is_refused(settings, message):
    def model(latent, batch):
        return Normal(z(latent) * latent("on", Bernoulli(0.5)), 1.0)

    with pytest.raises(ValueError, match=message):
        bbvi.fit(model, {"y": Y}, observed="y", **settings)


def test_a_family_too_large_is_refused_with_one_that_fits():
    with pytest.raises(ValueError, match=r"50,000.*GB.*family=auto"):
        bbvi.fit_density(lambda z: -z.square().sum(), 50_000, family="full_rank")


COUPLED = {
    "lag": lambda latent, batch: Normal(z(latent) * batch["y"].roll(1), 1.0),
    "mean": lambda latent, batch: Normal(z(latent) + batch["y"].mean(), 1.0),
    "factor": lambda latent, batch: latent.factor("all", -(z(latent) - batch["y"]).square().sum()),
    "joint": lambda latent, batch: dist.MultivariateNormal(z(latent).expand(6), torch.eye(6) + 1),
}


@pytest.mark.parametrize("name", COUPLED)
def test_coupled_rows_are_never_split_or_dropped(name):
    assert bbvi.fit(COUPLED[name], {"y": Y}, observed="y").metrics["batch_size"] == 6
    with pytest.raises(ValueError, match="depend on each other"):
        bbvi.fit(COUPLED[name], {"y": Y}, observed="y", batch_size=2)
    with pytest.raises(ValueError, match="Row 3 has a missing cell"):
        bbvi.fit(COUPLED[name], {"y": np.insert(Y, 2, np.nan)}, observed="y")


def test_a_local_factor_equals_the_same_likelihood_returned():
    def returned(latent, batch):
        return Normal(z(latent), 1.0)

    def added(latent, batch):
        latent.local_factor("y", returned(latent, batch).log_prob(batch["y"]))

    expected = bbvi.fit(returned, {"y": Y}, observed="y").elbo
    assert bbvi.fit(added, {"y": Y}, batch_size=4).elbo == pytest.approx(expected, abs=1e-9)


def test_only_a_log_prob_is_needed():
    class Kernel:
        def __init__(self, centre):
            self.centre = centre

        def log_prob(self, value):
            return -0.5 * (value - self.centre) ** 2

    posterior = bbvi.fit(lambda latent, batch: Kernel(z(latent)), {"y": Y}, observed="y")
    assert posterior.mean["z"].item() == pytest.approx(Y.sum() / 7, abs=1e-6)


def test_columns_arrive_typed_and_a_gap_in_an_unused_one_costs_no_row():
    frame = pd.DataFrame(
        {"y": [1, 2, 3, 10], "kind": ["b", "a", "b", None], "x": 1, "unused": [np.nan] * 3 + [1.0]}
    )

    def model(latent, batch):
        assert (batch["x"].dtype, batch["kind"].dtype) == (torch.float64, torch.int64)
        means = latent("means", bbvi.Flat(shape=len(batch.levels["kind"])))
        return Normal(means[batch["kind"]], torch.ones(()))

    posterior = bbvi.fit(model, frame, observed="y")
    assert posterior.mean["means"].tolist() == pytest.approx([2, 2], abs=1e-6)
    assert posterior.predict(pd.DataFrame({"kind": ["b"], "x": 1}))["prediction"][0] == pytest.approx(
        2, abs=0.05
    )
    with pytest.raises(ValueError, match="not seen in training"):
        posterior.predict(pd.DataFrame({"kind": ["c"], "x": 1}))


def test_a_models_starts_are_weighted_by_their_evidence():
    class TwoModes:
        def __call__(self, latent, batch):
            value = latent("z", bbvi.Flat())
            narrow, wide = Normal(-30.0, 0.01).log_prob(value) - 3, Normal(30.0, 2.0).log_prob(value)
            latent.factor("modes", torch.logaddexp(narrow, wide))

        def starts(self, data, generator):
            yield from ({"z": -30.0}, {"z": 33.0})

    exact = 30 * np.tanh(3 / 2)  # the masses are 1 and exp(−3)
    assert bbvi.fit(TwoModes(), {"y": Y}).mean["z"].item() == pytest.approx(exact, abs=0.1)


@pytest.mark.parametrize("seed", range(4))
def test_factors_that_start_at_zero_leave_their_saddle(seed):
    def model(latent, batch):
        left, right = (latent(name, Normal(torch.zeros(2), 3.0)) for name in ("left", "right"))
        return Normal(left * right, 0.1)

    draws = bbvi.fit(model, {"y": np.full((5, 2), 4.0)}, observed="y", family="full_rank", seed=seed).sample(
        500
    )
    assert (draws["left"] * draws["right"]).mean(0).tolist() == pytest.approx([4, 4], abs=0.1)


def test_a_model_that_cannot_be_vmapped_still_runs():
    def model(latent, batch):
        value = z(latent)
        return Normal(value if value.item() > -100 else -value, 1.0)

    assert bbvi.fit(model, {"y": Y}, observed="y").mean["z"].item() == pytest.approx(Y.sum() / 7, abs=1e-6)


def test_a_nan_near_the_start_is_recovered_from():
    posterior = bbvi.fit_density(lambda z: 29 * z[0].log() - z[0], 1)
    assert posterior.mean["z"].item() == pytest.approx(30, abs=0.3)


def test_a_probability_stuck_on_torchs_clamp_is_refused():
    def model(latent, batch):
        return Bernoulli(torch.sigmoid(latent("slope", Normal(1.0, 0.3)) * batch["x"]))

    with pytest.raises(ValueError, match="logits="):
        bbvi.fit(model, {"x": 1000 + Y, "y": Y.clip(0, 1)}, observed="y")


def test_a_support_that_a_latent_moves_is_enforced():
    def model(latent, batch):
        shift = dist.AffineTransform(latent("start", bbvi.Flat()), 1.0)
        return dist.TransformedDistribution(dist.Exponential(1.0), shift)

    draws = bbvi.fit(model, {"y": Y + 3}, observed="y").sample(2000)["start"]
    assert draws.max() <= 3
    assert draws.mean().item() == pytest.approx(3 - 1 / 6, abs=0.03)


def test_a_label_may_make_an_observation_impossible():
    def model(latent, batch):
        return Poisson(latent.local("on", Bernoulli(0.5)) * latent("rate", dist.Exponential(1.0)))

    rates = np.linspace(0.001, 12, 3000)
    density = rates**5 * np.exp(-5 * rates) * (1 + np.exp(-rates)) ** 2
    found = bbvi.fit(model, {"y": Y}, observed="y").mean["rate"].item()
    assert found == pytest.approx(np.average(rates, weights=density), abs=0.04)


def test_a_factor_over_all_rows_labels_is_not_summed_row_by_row():
    def model(latent, batch):
        on = latent.local("on", Bernoulli(0.01))
        latent.factor("some", torch.where(on.sum() > 0, 0.0, -30.0))
        return Normal(on, 1.0)

    posterior = bbvi.fit(model, {"y": np.tile(Y, 4)}, observed="y", max_steps=1)
    assert posterior.metrics["estimators"] == {"on": "score"}


def test_a_gradient_lost_in_a_list_is_noticed():
    def model(latent, batch):
        return Normal(torch.tensor([z(latent), 0.0]).sum(), 1.0)

    assert bbvi.fit(model, {"y": Y}, observed="y").mean["z"].item() == pytest.approx(Y.sum() / 7, abs=0.02)
