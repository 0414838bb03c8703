"""One's own guide and objective, and the built-in parts in new company, against exact answers."""

import math
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.distributions import (
    Categorical,
    Gamma,
    Independent,
    LogNormal,
    MultivariateNormal,
    Normal,
    Pareto,
    Poisson,
)

import bbvi
from bbvi.training.trainer import build, contained

RANDOM = np.random.default_rng(0)
COUNTS = {"y": [3, 7, 4, 5, 6, 2, 5, 8]}
Y = RANDOM.normal(2.0, math.sqrt(2), 60)


def example(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))


def location(latent, batch):
    return Normal(latent("mu", Normal(0.0, 10.0)), 1.0)


def noisy(latent, batch):
    return Normal(latent.local("z", Normal(latent("mu", Normal(0.0, 10.0)), 1.0)), 1.0)


class Free(nn.Module):
    """A guide of one latent, whose distribution is made from free parameters."""

    def __init__(self, name, make, *start, local=False):
        super().__init__()
        self.name, self.make, self.local = name, make, local
        self.free = nn.ParameterList(torch.as_tensor(value).float() for value in start)

    def forward(self, latent, batch):
        (latent.local if self.local else latent)(self.name, self.make(batch, *self.free))


@pytest.mark.parametrize("estimator", ["auto", "score"])
def test_a_gamma_guide_reaches_the_exact_posterior(estimator, tmp_path):
    code = example("gamma_guide")
    options = {"guide": (guide := code["GammaGuide"]()), "estimator": estimator, "output_dir": tmp_path}
    posterior = bbvi.fit(code["model"], COUNTS, observed="y", **options, report=False)
    evidence = math.lgamma(42) - 42 * math.log(9) - sum(math.lgamma(y + 1) for y in COUNTS["y"])
    assert guide.log_shape.exp().item() == pytest.approx(42, rel=0.03)
    assert posterior.elbo == pytest.approx(evidence, abs=0.01)
    assert (posterior.converged, posterior.reliable, posterior.metrics["family"]) == (True, True, "custom")
    assert bbvi.load(tmp_path, model=code["model"]).mean["rate"].item() == pytest.approx(42 / 9, abs=0.05)


def test_a_guide_without_rsample_takes_the_score_function_and_the_rest_is_automatic():
    def model(latent, batch):
        return Normal(latent("k", Categorical(torch.ones(3))) + latent("mu", Normal(0.0, 0.01)), 1.0)

    guide = Free("k", lambda _, logits: Categorical(logits=logits), [0, 0, 0])
    posterior = bbvi.fit(model, {"y": [1.2]}, observed="y", guide=guide)
    torch.testing.assert_close(
        guide.free[0].softmax(0),
        (-((torch.arange(3.0) - 1.2) ** 2) / 2).softmax(0).double(),
        atol=0.01,
        rtol=0,
    )
    assert posterior.sample(2000)["mu"].std().item() == pytest.approx(0.01, rel=0.1)


@pytest.mark.parametrize("by_index", [False, True])
def test_a_guide_may_have_parameters_for_each_row(by_index):
    def gamma(batch, shape, rate):
        rows = batch.rows if by_index else ...
        return Gamma(shape[rows].exp(), rate[rows].exp())

    guide = Free("rate", gamma, [1] * 8, [0] * 8, local=True)
    posterior = bbvi.fit(
        lambda latent, _: Poisson(latent.local("rate", Gamma(2.0, 1.0))), COUNTS, observed="y", guide=guide
    )
    np.testing.assert_allclose(guide.free[0].exp().detach(), np.add(COUNTS["y"], 2), rtol=0.05)
    assert posterior.elbo == pytest.approx(stats.nbinom.logpmf(COUNTS["y"], 2, 0.5).sum(), abs=0.02)


def test_an_amortized_guide_scores_and_encodes_new_rows_after_loading(tmp_path):
    def model(latent, batch):
        return Normal(latent.local("z", Normal(0.0, 1.0)), 1.0)

    def guide():
        return Free(
            "z", lambda batch, slope, log_sd: Normal(slope * batch["y"], log_sd.exp()), 0, 0, local=True
        )

    bbvi.fit(model, {"y": Y}, observed="y", guide=guide(), max_steps=400, output_dir=tmp_path, report=False)
    loaded, new = bbvi.load(tmp_path, model=model, guide=guide()), np.array([-1.0, 3.0])
    np.testing.assert_allclose(loaded.score({"y": new}), stats.norm.logpdf(new, 0, math.sqrt(2)), atol=0.02)
    np.testing.assert_allclose(loaded.encode({"y": new})["z"], new / 2, atol=0.2)
    with pytest.raises(bbvi.InputError, match="custom guide"):
        bbvi.load(tmp_path, model=model)


def test_a_guide_that_is_too_narrow_is_not_reliable():
    guide = Free("mu", lambda _, loc: Normal(loc, 0.02), 0)
    posterior = bbvi.fit(location, {"y": Y}, observed="y", guide=guide, max_steps=300)
    assert posterior.reliable is False
    assert "'mu'" in " ".join(posterior.advice)


@pytest.mark.parametrize(
    ("guide", "message"),
    [
        (Free("rate", lambda _, loc: Normal(loc, 1.0), 5), "prior rules out"),
        (Free("rat", lambda _, a: Gamma(a, 1.0), 5), "the model's latents are"),
        (Free("rate", lambda _, a: Gamma(a, 1.0), [5, 5]), r"shape \(2,\)"),
        (Free("rate", lambda _, a: Gamma(a, 1.0), 5, local=True), "as the model does"),
        (lambda latent, batch: None, "draws no latent"),
        (lambda latent, batch: latent("rate", Gamma(1.0, 1.0)), "nothing to train"),
    ],
)
def test_a_mistake_in_a_guide_is_named(guide, message):
    with pytest.raises(bbvi.InputError, match=message):
        bbvi.fit(example("gamma_guide")["model"], COUNTS, observed="y", guide=guide)


def test_ones_own_objective_keeps_its_own_optimum():
    def tempered(terms):
        return (terms.log_likelihood.sum(1) / 4 + terms.global_log_ratios).mean()

    posterior = bbvi.fit(location, {"y": Y}, observed="y", objective=tempered)
    assert posterior.sample(2000)["mu"].std().item() == pytest.approx((len(Y) / 4 + 0.01) ** -0.5, rel=0.08)
    assert posterior.reliable is False
    with pytest.raises(bbvi.InputError, match="one element"):
        bbvi.fit(location, {"y": Y}, observed="y", objective=lambda terms: terms.log_ratios)


def test_iwae_and_renyi_widen_a_mean_field_q_toward_the_posteriors_margins():
    precision = torch.tensor([[1.0, 0.9], [0.9, 1.0]], dtype=torch.float64)

    def sd(**settings):
        module = bbvi.ELBOModule(
            lambda latent, _: latent.factor(
                "f", -0.5 * (z := latent("z", bbvi.Flat(shape=2))) @ precision @ z
            ),
            {"row": [0.0]},
            family="mean_field",
            **settings,
        )
        with contained():
            build({}).fit(module)
        return (module.guide.mean_field.log_sd / math.sqrt(2)).exp().mean().item()

    found = [sd(), sd(objective="renyi", alpha=0.5, draws=64), sd(objective="iwae", draws=64)]
    assert found[0] == pytest.approx(1, abs=0.01)
    assert found[0] + 0.2 < found[1] < found[2] - 0.2


@pytest.mark.parametrize("head", ["full_rank", "flow"])
def test_richer_heads_close_the_gap_that_a_diagonal_one_leaves(head):
    covariance = torch.tensor([[1.0, 0.95], [0.95, 1.0]], dtype=torch.float64)

    def model(latent, batch):
        return Independent(Normal(latent.local("z", MultivariateNormal(torch.zeros(2), covariance)), 1.0), 1)

    marginal = stats.multivariate_normal(cov=covariance + torch.eye(2))
    y = marginal.rvs(200, random_state=0)
    posterior = bbvi.fit(model, {"y": y}, observed="y", family="encoder", head=head, max_steps=300)
    assert -0.05 < (posterior.elbo - marginal.logpdf(y).sum()) / 200 < 0.02  # a diagonal one loses 0.88


def test_an_encoders_globals_get_a_verdict():
    def separate(latent, batch):
        latent.local("z", Normal(0.0, 1.0))
        return location(latent, batch)

    right, narrow = (
        bbvi.fit(m, {"y": Y}, observed="y", family="encoder", max_steps=500) for m in (separate, noisy)
    )
    assert (right.reliable, narrow.reliable) == (True, False)


def test_an_encoder_refuses_a_support_that_its_locals_move():
    with pytest.raises(bbvi.InputError, match="which observations are possible"):
        bbvi.fit(
            lambda latent, _: Pareto(latent.local("s", LogNormal(0.0, 0.5), init=0.05), 3.0),
            {"y": 1 + Y**2},
            observed="y",
            family="encoder",
        )


def test_the_gradients_variance_is_that_derived_by_hand():
    """For q = N(m, s²) and one draw, the total derivative in m has the variance (λs)², over the rows²."""
    guide = Free("mu", lambda _, loc: Normal(loc, 0.5), 0)
    module = bbvi.ELBOModule(location, {"y": Y}, observed="y", guide=guide, draws=1)
    own = module.gradient_variance(
        600, objective=lambda t: (t.log_ratios.sum(1) + t.global_log_ratios).mean() / len(Y)
    )
    assert own["variance"].item() == pytest.approx((0.5 * 60.01 / 60) ** 2, rel=0.2)
    path, score = (
        module.gradient_variance(50, draws=4, estimator=e)["variance"].item() for e in ("reparam", "score")
    )
    assert score > 10 * path


def test_the_tcvae_penalty_is_zero_for_independent_units_and_its_example_trains():
    code, seen = example("tcvae"), []

    def watched(terms):
        seen.append(code["total_correlation"](terms).item())
        return code["TCVAE"]()(terms)

    x = RANDOM.normal(size=(200, 2)) @ RANDOM.normal(size=(2, 8))
    bbvi.fit(bbvi.models.VAE(1), x, objective=watched, max_steps=3)
    assert np.abs(seen).max() < 1e-5
    assert math.isfinite(bbvi.fit(bbvi.models.VAE(3), x, objective=watched, max_steps=3).elbo)


def test_the_semi_supervised_example_learns_its_digits():
    with torch.random.fork_rng():
        assert example("semi_supervised")["accuracy"](200) > 0.7


def test_a_guide_of_a_global_may_read_the_rows():
    guide = Free("mu", lambda batch, log_sd: Normal(batch["y"].mean(), log_sd.exp()), -2.0)
    posterior = bbvi.fit(location, {"y": Y}, observed="y", guide=guide, max_steps=5)
    assert posterior.summary().loc[0, "mean"] == pytest.approx(Y.mean(), abs=0.02)


def test_an_edited_guide_is_refused(tmp_path):
    def guide(sign, *more):
        return Free("z", lambda batch, a, *_: Normal(sign * a * batch["y"], 1.0), 0.5, *more, local=True)

    options = {"observed": "y", "max_steps": 4}
    bbvi.fit(noisy, {"y": Y}, guide=guide(1), output_dir=tmp_path, report=False, **options)
    bbvi.load(tmp_path, model=noisy, guide=guide(1))
    with pytest.raises(ValueError, match="guide differs"):
        bbvi.load(tmp_path, model=noisy, guide=guide(-1))
    for edited in (guide(-1), guide(1, 0.0)):
        with pytest.raises(ValueError, match="guide differs"):
            bbvi.fit(noisy, {"y": Y}, guide=edited, resume=tmp_path, **options)


def test_an_objective_that_is_nan_is_refused():
    with pytest.raises(ValueError, match="objective is NaN"):
        bbvi.fit(location, {"y": Y}, observed="y", objective=lambda terms: terms.log_ratios.mean().log())


def test_a_one_cycle_schedule_ends_the_fit():
    def cycle(optimizer):
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=12)

    assert bbvi.fit(location, {"y": Y}, observed="y", scheduler=cycle).metrics["steps"] == 12
