"""The conditional family, chosen by `auto`, against quadrature over the scales of linear Gaussian models."""

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.special import logsumexp
from torch.distributions import HalfCauchy, HalfNormal, Normal, constraints

import bbvi
from bbvi.auto import structure
from bbvi.families.gaussian import Gaussian, Structure
from bbvi.families.marginal import Marginal
from bbvi.torch_state import generator, scope

EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
SCHOOLS = {"y": EFFECTS, "error": ERRORS}
LOG_SCALES = np.linspace(-9, 6, 1501)
LENGTH = 400
WALK = np.cumsum(0.1 * np.random.default_rng(0).normal(size=LENGTH)) + np.random.default_rng(1).normal(
    size=LENGTH
)


def centred(latent, batch):
    prior = Normal(latent("mu", Normal(0.0, 5.0)), latent("tau", HalfCauchy(5.0)))
    return Normal(latent.local("theta", prior), batch["error"])


def by_factor(latent, batch):
    theta = latent("theta", bbvi.Flat(constraints.real, (8,)))
    prior = Normal(latent("mu", Normal(0.0, 5.0)), latent("tau", HalfCauchy(5.0)))
    latent.factor("prior", prior.log_prob(theta).sum())
    return Normal(theta, batch["error"])


def walk_with_soft_sum(latent, batch):
    """A level, and a random walk that sums to about zero. The scale is a log, with no bound to show it."""
    scale, path = (
        latent("log_scale", Normal(-2.0, 1.0)).exp(),
        latent("path", bbvi.Flat(constraints.real, (LENGTH,))),
    )
    latent.factor(
        "steps", Normal(0.0, scale).log_prob(path.diff()).sum() + Normal(0.0, 0.01).log_prob(path.sum())
    )
    return Normal(latent("level", bbvi.Flat(constraints.real, ())) + path, 1.0)


def walk_by_steps(latent, batch):
    scale, steps = (
        latent("log_scale", Normal(-2.0, 1.0)).exp(),
        latent("z", Normal(torch.zeros(LENGTH - 1), 1.0)),
    )
    path = torch.nn.functional.pad(scale * steps.cumsum(0), (1, 0))
    return Normal(latent("level", bbvi.Flat(constraints.real, ())) + path, 1.0)


def check(posterior, log_scales, log_joint):
    """``log_joint`` is log p(y, log scale) on the grid."""
    assert posterior.metrics["family"] == "conditional"
    assert posterior.reliable
    evidence = logsumexp(log_joint) + np.log(LOG_SCALES[1] - LOG_SCALES[0])
    assert posterior.log_evidence == pytest.approx(evidence, abs=0.05)
    assert evidence - 0.25 < posterior.elbo < evidence + 0.05
    levels = [0.05, 0.16, 0.5, 0.84, 0.95]
    shares = np.interp(
        np.quantile(log_scales, levels), LOG_SCALES, np.exp(log_joint - logsumexp(log_joint)).cumsum()
    )
    np.testing.assert_allclose(shares, levels, atol=0.04)


@pytest.mark.parametrize("model", [centred, by_factor])
def test_a_hierarchy_however_it_is_written(model):
    posterior = bbvi.fit(model, SCHOOLS, observed="y", seed=0)
    scales = np.exp(LOG_SCALES)
    likelihood = [
        stats.multivariate_normal(cov=25 + np.diag(ERRORS**2 + s**2)).logpdf(EFFECTS) for s in scales
    ]
    log_joint = likelihood + stats.halfcauchy(scale=5).logpdf(scales) + LOG_SCALES
    check(posterior, np.log(np.asarray(posterior.sample(2000)["tau"])), log_joint)


@pytest.mark.parametrize("model", [walk_with_soft_sum, walk_by_steps])
def test_a_random_walk_however_it_is_written(model):
    """With a flat level only the differences of y count, and their covariance is s²I + DDᵀ."""
    posterior = bbvi.fit(model, {"y": WALK}, observed="y", seed=0)
    differences = np.diff(np.eye(LENGTH), axis=0)
    values, vectors = np.linalg.eigh(differences @ differences.T)
    sds = np.sqrt(values + np.exp(2 * LOG_SCALES)[:, None])
    log_joint = stats.norm(0, sds).logpdf(np.diff(WALK) @ vectors).sum(1) + stats.norm(-2, 1).logpdf(
        LOG_SCALES
    )
    shifts = np.log(LENGTH) if model is walk_with_soft_sum else 0.0  # the sum's density, over that of a shift
    check(posterior, np.asarray(posterior.sample(2000)["log_scale"]), log_joint - shifts)


def test_the_map_has_the_log_determinant_that_it_states(monkeypatch):
    made, nested = [], structure.nested
    monkeypatch.setattr(structure, "nested", lambda *given: made.append(nested(*given)) or made[-1])
    bbvi.fit(walk_with_soft_sum, {"y": WALK}, observed="y", seed=0)
    family = made[-1].family.continuous  # it is made again if the search for modes moves q
    assert family.basis.ties.shape[1] == 1
    assert len(family.levels.rows) < 4 * LENGTH
    with scope(torch.float64), torch.enable_grad():
        noise = torch.randn(LENGTH + 2, generator=generator(0)).repeat(LENGTH + 2, 1).requires_grad_()
        points, log_det = family.transport(noise)
        jacobian = torch.autograd.grad(points.trace(), noise)[0]
    torch.testing.assert_close(jacobian.slogdet()[1], log_det[0])


def test_a_run_stopped_before_or_while_nesting_resumes_to_the_same_draws(tmp_path):
    whole = bbvi.fit(centred, SCHOOLS, observed="y", seed=0)
    steps = whole.metrics["steps"]
    for stop in (steps - 4, steps - 1):
        folder = tmp_path / str(stop)
        bbvi.fit(centred, SCHOOLS, observed="y", seed=0, max_steps=stop, output_dir=folder, report=False)
        resumed = bbvi.fit(centred, SCHOOLS, resume=folder, max_steps=1000, report=False)
        assert resumed.elbo == whole.elbo


def test_a_long_vector_of_correlated_coefficients_is_exact():
    random, count = np.random.default_rng(0), 320
    x = random.normal(size=(400, count)) + random.normal(size=(400, 1))
    y = x @ random.normal(size=count) + random.normal(size=400)

    def model(latent, batch):
        return Normal(batch["x"] @ latent("beta", Normal(torch.zeros(count), 1.0)), 1.0)

    posterior = bbvi.fit(model, {"x": x, "y": y}, observed="y", seed=0)
    assert posterior.elbo == pytest.approx(
        stats.multivariate_normal(cov=x @ x.T + np.eye(400)).logpdf(y), abs=1e-3
    )
    assert posterior.metrics["steps"] < 20


def test_local_scales_are_left_to_the_pulls():
    def model(latent, batch):
        scale = latent("tau", HalfNormal(1.0)) * latent.local("own", HalfCauchy(1.0))
        return Normal(latent.local("theta", Normal(0.0, scale)), 1.0)

    y = np.random.default_rng(0).normal(size=60) + 6.0 * (np.arange(60) < 5)
    assert bbvi.fit(model, {"y": y}, observed="y", seed=0, max_steps=14).metrics["family"] == "structured"


def test_a_failed_factorisation_leaves_the_model_to_a_gaussian(monkeypatch):
    def fail(*_):
        raise torch.linalg.LinAlgError

    monkeypatch.setattr(Marginal, "matching", fail)
    posterior = bbvi.fit(centred, SCHOOLS, observed="y", seed=0)
    assert posterior.metrics["family"] == "full_rank"
    assert posterior.converged


def test_a_gaussian_gives_its_conditional_sds_and_widens_unchanged():
    with scope(torch.float64):
        shapes, random = [(11,), (3, 3), (8, 3), (2, 2, 2), (4, 1, 1)], generator(0)
        loc, scale, coupling, *blocks = (torch.randn(shape, generator=random) for shape in shapes)
        gaussian = Gaussian(loc, scale, coupling, blocks)
        root = gaussian.times(torch.eye(11)).T
        torch.testing.assert_close(gaussian.conditional_sd(), (root @ root.T).inverse().diagonal().rsqrt())
        wider = gaussian.widened(Structure(7, [(4, 1)]))
        assert wider.structure == (7, [(4, 1)])
        torch.testing.assert_close(wider.times(torch.eye(11)).T, root)
