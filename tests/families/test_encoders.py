"""Whole fits with an encoder."""

import importlib.resources
import math

import numpy as np
import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
from scipy import linalg, sparse, stats
from torch import nn
from torch.distributions import Bernoulli, Dirichlet, Gamma, Laplace, LogNormal, Multinomial, Normal, Poisson
from torch.utils.data import DataLoader

import bbvi
from bbvi.auto import encoders
from bbvi.models import PPCA, VAE, DiscreteVAE, GaussianMixture
from bbvi.torch_state import scope
from bbvi.training.trainer import build, contained

RANDOM = np.random.default_rng(0)
LOADINGS = RANDOM.normal(size=(3, 12))
SIGNAL = RANDOM.normal(size=(600, 3)) @ LOADINGS
X = SIGNAL + 0.5 * RANDOM.normal(size=SIGNAL.shape) + 10
COUNTS = RANDOM.poisson(np.exp(1 + SIGNAL / 2))
GAPS = RANDOM.random(X.shape) < 0.2
DATASETS = importlib.resources.files("bbvi") / "datasets"
INK = np.load(DATASETS / "digits.npz")["ink"][:600]


@pytest.fixture(scope="module")
def ppca():
    return bbvi.fit(PPCA(10), X, max_steps=1000)


def laplace(latent, predictor):
    return Laplace(predictor, latent("scale", LogNormal(0.0, 10.0)))


def hierarchy(latent, batch):
    return Normal(latent.local("effect", Normal(latent("mu", Normal(0.0, 1000.0)), 10.0)), 10.0)


def plan_of(model, data, **settings):
    """One step in, so that the networks are not at their start."""
    module = bbvi.ELBOModule(model, data, max_steps=1, **settings)
    with contained():
        build({}).fit(module)
    return module.session.plan


def test_a_linear_vae_reaches_ppcas_likelihood_and_directions(ppca):
    variances, directions = np.linalg.eigh(np.cov(X.T, bias=True))
    variances[:2] = variances[:2].mean()
    exact = stats.multivariate_normal(X.mean(0), directions * variances @ directions.T).logpdf(X).sum()
    assert ppca.model.exact_log_likelihood(ppca.data) == pytest.approx(exact)
    assert 1.005 * exact < ppca.elbo < exact + 4 * ppca.elbo_se
    assert linalg.subspace_angles(ppca.model.loadings[:, :3], directions[:, -3:]).max() < 0.05
    assert ppca.reliable is None


def test_scores_are_log_likelihoods_and_find_an_outlier(ppca):
    table = ppca.summary().set_index("parameter")["mean"]
    weights = ppca.model.loadings.double().numpy()
    fitted = stats.multivariate_normal(
        table.filter(like="mean["), weights @ weights.T + table["sigma"] ** 2 * np.eye(12)
    )
    np.testing.assert_allclose(ppca.score(X[:20], draws=4000), fitted.logpdf(X[:20]), atol=0.1)
    assert ppca.score(np.vstack([X[:50], X[0, ::-1]])).argmin() == 50
    np.testing.assert_allclose(np.cov(ppca.generate(20_000, seed=0).T), fitted.cov, atol=0.25)


def test_gaps_unseen_in_training_are_filled_and_scored_exactly(ppca):
    rows, missing = X[:30].copy(), np.arange(12) % 3 == 0
    rows[:, missing] = np.nan
    weights = ppca.model.loadings.double().numpy()
    covariance = weights @ weights.T + ppca.model.sigma.item() ** 2 * np.eye(12)
    mean = ppca.summary().set_index("parameter")["mean"].filter(like="mean[").to_numpy()
    seen = covariance[~missing][:, ~missing]
    exact = mean[missing] + (X[:30] - mean)[:, ~missing] @ np.linalg.solve(
        seen, covariance[~missing][:, missing]
    )
    filled = ppca.impute(rows).numpy()
    assert np.sqrt(np.mean((filled[:, missing] - exact) ** 2)) < 0.1
    np.testing.assert_allclose(filled[:, ~missing], X[:30, ~missing], rtol=1e-6)
    marginal = stats.multivariate_normal(mean[~missing], seen).logpdf(X[:30, ~missing])
    np.testing.assert_allclose(ppca.score(rows, draws=2000), marginal, atol=0.25)


def test_a_rows_result_does_not_depend_on_the_other_rows(ppca):
    rows = np.vstack([X[:7], np.full(12, np.nan)])
    for method in (ppca.score, ppca.reconstruct, lambda x: ppca.encode(x)["z"]):
        together = method(rows)
        torch.testing.assert_close(together[3:4], method(rows[3:4]), atol=1e-4, rtol=1e-4)
        assert together[7].isnan().all()


def test_missing_cells_are_imputed_and_what_fills_them_changes_nothing():
    fits = [
        bbvi.fit(VAE(), np.ma.array(np.where(GAPS, fill, X), mask=GAPS), max_steps=n)
        for fill, n in ((0, 300), (1e9, 5), (0, 5))
    ]
    assert fits[1].elbo == fits[2].elbo
    data = np.where(GAPS, np.nan, X)
    assert (
        np.sqrt(np.mean((fits[0].impute(data).numpy() - X)[GAPS] ** 2)) < 0.8
    )  # the noise is 0.5, the sd 1.7
    assert {"z_1", "log_likelihood", "reconstructed_x1", "imputed_x1"} <= set(fits[0].predict(data[:40]))
    before = fits[0].score(data[:9], draws=2000)
    fits[0].model.learned["fill"] += 1000
    torch.testing.assert_close(fits[0].score(data[:9], draws=2000), before)


@pytest.mark.parametrize(("rows", "batch_size"), [(129, 128), (1, 128), (20, 1000), (7, 2)])
def test_minibatch_weights_add_up_to_the_whole_elbo(rows, batch_size):
    def mixture(latent, batch):  # its locals are summed out and it has no global, so its ELBO has no noise
        return Normal(3 * latent.local("z", Bernoulli(0.5)), 1.0)

    y = X[:rows, 0] - 9
    exact = np.log(stats.norm.pdf(y) / 2 + stats.norm.pdf(y, 3) / 2)
    fitted = bbvi.fit(mixture, {"y": y}, observed="y", family="encoder", batch_size=batch_size, max_epochs=1)
    steps = math.ceil(rows / batch_size)
    sizes = np.diff([rows * k // steps for k in range(steps + 1)])
    assert fitted.metrics["steps"] == steps
    assert fitted.elbo == pytest.approx(exact.sum())
    assert sizes @ [fitted.history["elbo"][k] for k in range(steps)] / rows == pytest.approx(exact.sum())
    assert math.isfinite(bbvi.fit(VAE(), X[:rows], batch_size=batch_size, max_epochs=2).elbo)


def test_bayesian_globals_beside_an_encoder_match_the_exact_mean_field_answer(tmp_path):
    y = 500 + math.sqrt(200) * np.random.default_rng(1).normal(size=1500)
    settings = {"observed": "y", "family": "encoder", "max_steps": 500, "report": False}
    fitted = bbvi.fit(hierarchy, {"y": y}, **settings, output_dir=tmp_path)
    mu = fitted.sample(2000, seed=0)["mu"]
    assert mu.mean().item() == pytest.approx(y.mean(), abs=0.1)
    assert mu.std().item() == pytest.approx(10 / math.sqrt(len(y)), rel=0.15)
    np.testing.assert_allclose(fitted.mean["effect"], (y + y.mean()) / 2, atol=1.5)
    loaded, new = bbvi.load(tmp_path, model=hierarchy), np.array([480.0, 520.0])
    found = loaded.predict({"y": new})
    np.testing.assert_allclose(found["effect"], (new + y.mean()) / 2, atol=1.5)
    np.testing.assert_allclose(found["effect_sd"], math.sqrt(50), rtol=0.15)
    np.testing.assert_allclose(loaded.encode({"y": new})["effect"], (new + y.mean()) / 2, atol=2)


def test_heads_follow_each_locals_support():
    def model(latent, batch):
        rate, shares = (
            latent.local("rate", Gamma(4.0, 0.2)),
            latent.local("shares", Dirichlet(torch.full((3,), 3.0))),
        )
        latent.local_factor("split", Multinomial(10, shares).log_prob(batch["split"]))
        return Poisson(rate)

    random = np.random.default_rng(2)
    data = {
        "y": random.poisson(random.gamma(4, 5, 200)),
        "split": random.multinomial(10, random.dirichlet([3] * 3, 200)),
    }
    fitted = bbvi.fit(model, data, observed="y", family="encoder", max_steps=300)
    exact = stats.nbinom.logpmf(data["y"], 4, 0.2 / 1.2) + stats.dirichlet_multinomial.logpmf(
        data["split"], [3] * 3, 10
    )
    assert exact.sum() - 200 * 0.1 < fitted.elbo < exact.sum() + 4 * fitted.elbo_se
    assert np.abs(fitted.mean["shares"].numpy() - (data["split"] + 3) / 19).mean() < 0.02


def test_a_jump_in_a_local_takes_the_score_function():
    def stepped(latent, batch):
        return Normal(4.0 * (latent.local("z", Normal(0.0, 1.0)) > 0), 1.0)

    fitted = bbvi.fit(stepped, {"y": np.tile([0.0, 4.0], 30)}, observed="y", family="encoder", max_steps=150)
    assert (fitted.mean["z"] * torch.tensor([-1, 1]).repeat(30) > 0.5).all()


@pytest.mark.parametrize("estimator", ["auto", "score"])
def test_a_mixtures_encoder_finds_the_clusters(estimator):
    labels = np.arange(200) % 2
    x = np.random.default_rng(3).normal(size=(200, 2)) + 6 * labels[:, None]
    fitted = bbvi.fit(GaussianMixture(2), x, family="encoder", estimator=estimator, max_steps=200)
    assert fitted.elbo == pytest.approx(bbvi.fit(GaussianMixture(2), x, inference="cavi").elbo, abs=2)
    for found in (fitted.predict(x)["cluster"], fitted.encode(x)["cluster"]):
        assert abs(np.corrcoef(found, labels)[0, 1]) > 0.98


@pytest.mark.parametrize(
    ("model", "data", "settings"),
    [
        (VAE(likelihood="poisson"), sparse.csr_array(COUNTS), {}),
        (VAE(likelihood="negative_binomial"), COUNTS, {"objective": "iwae", "draws": 3}),
        (VAE(likelihood=laplace), 1e6 + 1e-3 * X, {"kl_warmup": 50}),
        (VAE(likelihood="categorical"), pd.DataFrame(np.array(list("abc"))[np.digitize(X, [9, 11])]), {}),
        (VAE(network="conv"), INK, {"free_bits": 0.05}),
        (DiscreteVAE(), INK, {}),
        (DiscreteVAE(3), X, {}),
        (DiscreteVAE(4, categories=5), INK, {"objective": "iwae", "draws": 4}),
    ],
)
def test_each_kind_of_autoencoder_learns(model, data, settings):
    first, later = (bbvi.fit(model, data, max_steps=steps, **settings) for steps in (1, 150))
    assert later.metrics["held_out_log_likelihood"] > later.metrics["held_out_elbo"]
    assert later.metrics["held_out_log_likelihood"] > first.metrics["held_out_log_likelihood"] + 2
    assert later.generate(3).shape == later.reconstruct(data[:3]).shape == (3, *data.shape[1:])


@pytest.mark.parametrize("shape", [(13, 12, 3), (3, 13, 12)])
def test_colour_images_are_convolved_and_drawn(shape, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    np.save(
        path := tmp_path / "x.npy", np.random.default_rng(0).integers(256, size=(20, *shape), dtype=np.uint8)
    )
    fitted = bbvi.fit(VAE(2), path, max_steps=2, output_dir=tmp_path / "run", report=False)
    assert fitted.model.learned["image"] == [3, 13, 12]
    assert set(EventAccumulator(str(tmp_path / "run")).Reload().Tags()["images"]) == {
        "reconstructions",
        "samples",
    }


def test_a_small_discrete_code_is_reconstructed_exactly():
    fitted = bbvi.fit(DiscreteVAE(2), ink := INK.reshape(-1, 64), max_steps=30)
    with torch.no_grad():
        logits = fitted.model.origin + fitted.model.decoder(
            torch.cartesian_prod(*[torch.tensor([-1.0, 1])] * 2)
        )
    joint = Bernoulli(logits=logits).log_prob(torch.tensor(ink[:5, None]).float()).sum(2) - math.log(4)
    torch.testing.assert_close(fitted.score(ink[:5]), joint.logsumexp(1))
    torch.testing.assert_close(fitted.reconstruct(ink[:5]), joint.softmax(1) @ logits.sigmoid())


def test_the_logged_elbo_is_the_true_bound_whatever_is_trained():
    plain, *others = (
        bbvi.fit(VAE(2), X, max_steps=1, **s)
        for s in ({}, {"kl_weight": 9}, {"free_bits": 5}, {"kl_warmup": 9})
    )
    assert all(other.history["elbo"][0] == plain.history["elbo"][0] for other in others)
    assert all(other.elbo != plain.elbo for other in others)


def test_collapse_is_named_and_free_bits_prevent_it():
    collapsed, kept = (bbvi.fit(VAE(2), X, kl_weight=100, free_bits=free, max_steps=200) for free in (0, 1))
    assert (collapsed.metrics["active_units"], kept.metrics["active_units"]) == (0, 2)
    assert "collapsed" in collapsed.advice[0]


def test_early_stopping_ends_a_run_and_keeps_the_best_state():
    stopped, capped = (bbvi.fit(VAE(), INK[:60], validation=0.5, max_steps=cap) for cap in (None, 160))
    curve = list(capped.history["held_out_elbo"].values())
    assert (stopped.converged, capped.converged) == (True, False)
    assert curve[-1] < max(curve) - 1  # it went on to overfit
    assert capped.metrics["held_out_elbo"] == pytest.approx(max(curve), abs=0.5)


def test_an_outlier_among_the_held_out_rows_does_not_end_the_run():
    held_out = plan_of(VAE(3), X).problem.held_out.kept
    spoiled = X.copy()
    spoiled[held_out[0]] += 8 * (-1) ** np.arange(12)
    clean, fitted = (bbvi.fit(VAE(3), x, max_steps=240).score(X).mean() for x in (X, spoiled))
    assert fitted > clean - 0.3


def test_own_networks_train_and_load(tmp_path):
    def networks():
        decoder = nn.Sequential(nn.Linear(2, 9), nn.BatchNorm1d(9), nn.Linear(9, 12))
        return nn.Sequential(nn.LazyLinear(8), nn.Dropout(0.1)), decoder

    encoder, decoder = networks()
    fitted = bbvi.fit(
        VAE(2, decoder=decoder), X, encoder=encoder, max_steps=20, output_dir=tmp_path, report=False
    )
    encoder, decoder = networks()
    assert bbvi.load(tmp_path, encoder=encoder, decoder=decoder).predict(X[:5]).equals(fitted.predict(X[:5]))
    with pytest.raises(ValueError, match="custom encoder"):
        bbvi.load(tmp_path, decoder=decoder)


@pytest.mark.parametrize(
    ("model", "data", "settings"),
    [
        (VAE(hidden=512), INK[:60], {"validation": 0.5}),
        (hierarchy, {"y": X[:30, 0]}, {"observed": "y", "max_steps": 260}),
    ],
)
def test_a_run_killed_after_its_checks_began_resumes_bit_identically(model, data, settings, tmp_path):
    class Kill(pl.Callback):
        def on_train_batch_start(self, trainer, module, *_):
            if module.steps == 255:
                raise TimeoutError

    settings = {**settings, "family": "encoder", "report": False}
    whole = bbvi.fit(model, data, **settings)
    with pytest.raises(TimeoutError):
        bbvi.fit(
            model,
            data,
            **settings,
            output_dir=tmp_path / "a",
            checkpoint_every_steps=250,
            trainer={"callbacks": [Kill()]},
        )
    resumed = bbvi.fit(model, data, **settings, resume=tmp_path / "a")
    assert resumed.metrics["resumed_from_step"] == 250
    assert (resumed.elbo, resumed.history) == (whole.elbo, whole.history)


def test_a_users_loader_picks_the_rows():
    module = bbvi.ELBOModule(VAE(2), max_steps=3)
    with contained():
        build({}).fit(module, DataLoader([{"x": row} for row in X], batch_size=50))
    posterior = module.posterior()
    assert posterior.metrics["training_rows"] == len(X)
    assert posterior.history["elbo"][2] == pytest.approx(posterior.elbo, rel=0.2)


def test_two_processes_take_the_steps_of_one():
    class Means(nn.Module):  # its label is summed out, so no noise tells the runs apart
        def __init__(self):
            super().__init__()
            self.gap = nn.Parameter(torch.ones(()))

        def forward(self, latent, batch):
            return Normal(self.gap * latent.local("z", Bernoulli(0.5)), 1.0)

    settings = {
        "observed": "y",
        "family": "encoder",
        "batch_size": 2,
        "max_steps": 12,
    }  # some shards are empty
    one, two = (bbvi.fit(Means(), {"y": X[:7, 0]}, **settings, trainer={"devices": n}) for n in (1, 2))
    assert two.history["elbo"] == pytest.approx(one.history["elbo"])


def test_bfloat16_is_dropped_where_it_harms_the_bound(monkeypatch):
    monkeypatch.setattr(encoders, "has_bfloat16", lambda device: True)
    update = plan_of(VAE(64, []), np.random.default_rng(0).normal(size=(50, 600))).update
    assert update.loss.reduced
    update.guide.adjusted.loc.data -= 8  # a tiny σ magnifies the rounding
    with scope(torch.float32), torch.no_grad():
        update.loss.watch(pictures=False)
    assert not update.loss.reduced


def test_a_step_never_reads_a_value_from_the_device():
    from torch.utils._python_dispatch import TorchDispatchMode

    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            assert not any(name in str(function) for name in ("_local_scalar_dense", "nonzero", "is_nonzero"))
            return function(*arguments, **keywords or {})

    update = plan_of(VAE(), np.where(GAPS, np.nan, X), free_bits=0.1).update
    update.schedule.horizon = 100
    with scope(torch.float32), Reads():
        assert "elbo" in update.step()


@pytest.mark.parametrize(
    ("model", "data", "settings", "message"),
    [
        (VAE(), X, {"family": "structured"}, "takes family=encoder"),
        (VAE(), X, {"inference": "cavi"}, "no closed-form"),
        (VAE(), X, {"rank": 2}, "no effect"),
        (VAE(), X, {"objective": "iwae", "kl_weight": 2}, "no KL term"),
        (VAE(), X, {"precision": "bfloat16"}, "bfloat16"),
        (VAE(), X, {"objective": "iwae", "draws": 10**9}, "Lower draws"),
        (VAE(), X, {"encoder": nn.Linear(3, 3)}, r"cannot take rows of shape \(12,\)"),
        (VAE(2, decoder=nn.Linear(2, 5)), X, {}, "gives 5 values"),
        (VAE(network="conv"), X, {}, "needs images"),
        (VAE(likelihood="bernoulli"), COUNTS, {}, "needs 0 or 1"),
        (VAE(likelihood="poisson"), np.array([[0, 1.0], [1, 1.5], [2, 2.0]]), {}, "1.5 in row 2"),
        (DiscreteVAE(), X, {"estimator": "reparam"}, "cannot differentiate"),
        (DiscreteVAE(), X, {"draws": 1}, "at least 2"),
        (bbvi.models.GLM(target="x1"), X, {"family": "encoder"}, "declares none"),
        (bbvi.models.LDA(2), COUNTS, {"family": "encoder"}, "sparse rows"),
        (GaussianMixture(), X, {"free_bits": 1}, "no effect"),
    ],
)
def test_what_cannot_apply_is_refused(model, data, settings, message):
    with pytest.raises(bbvi.InputError, match=message):
        bbvi.fit(model, data, **settings)


def test_other_fits_say_that_they_have_no_encoder(ppca):
    fitted = bbvi.fit(GaussianMixture(1), X, inference="cavi")
    with pytest.raises(bbvi.InputError, match="family=encoder"):
        fitted.encode(X)
    with pytest.raises(bbvi.InputError, match="Only autoencoders"):
        fitted.generate(1)
    with pytest.raises(bbvi.InputError, match="shape"):
        ppca.encode(X[:, :5])
