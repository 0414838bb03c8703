"""The closed-form updates against exact answers, each model's callable and scikit-learn."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.special import multigammaln
from sklearn.mixture import BayesianGaussianMixture
from torch import distributions as td
from torch.testing import assert_close

import bbvi
from bbvi import conjugate as cj
from bbvi.conjugate.engine import Engine, Rows, flat
from bbvi.conjugate.updates import StochasticCoordinate
from bbvi.core.latent import Given
from bbvi.data.dataset import Dataset
from bbvi.models import GaussianMixture, LinearRegression
from bbvi.models.custom.model import Custom
from bbvi.settings import Settings
from bbvi.torch_state import scope, seeded
from examples.poisson_mixture import PoissonMixture

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(151, 2)) @ [[1, 0.5], [0, 2]] + RANDOM.integers(3, size=(151, 1)) * [3, -1]
MIXTURES = {
    **{kind: {"covariance": kind} for kind in ("full", "tied", "diagonal", "spherical")},
    "process": {"prior": "dirichlet_process"},
}


class SemiConjugateNormal:
    """The mean and the precision are separate factors, so the statement multiplies their statistics."""

    def __call__(self, latent, batch):
        return td.Normal(latent("mean", td.Normal(0.0, 1.0)), latent("precision", td.Gamma(2.0, 2.0)).rsqrt())

    def conjugate(self):
        def coefficients(mean, precision):
            constant = precision.log - precision.value * mean.square - math.log(2 * math.pi)
            return torch.stack([constant / 2, precision.value * mean.value, -precision.value / 2])[None]

        priors = {"mean": cj.Normal(0.0, 1.0), "precision": cj.Gamma(2.0, 2.0)}
        return cj.Conjugate(priors, coefficients, lambda batch: batch["y"] ** torch.arange(3)[:, None])


MODELS = {
    **{name: (lambda options=options: (GaussianMixture(**options), X)) for name, options in MIXTURES.items()},
    "regression": lambda: (LinearRegression(), {"y": X[:, 0], "x": X[:, 1]}),
    "poisson": lambda: (Custom(PoissonMixture(), "y"), {"y": np.abs(X[:, 0]).round()}),
    "coupled": lambda: (Custom(SemiConjugateNormal(), "y"), {"y": X[:5, 0] + 4}),
}


class Problem:
    """A model on its data, from a random start."""

    def __init__(self, name, point=False):
        self.model, source = MODELS[name]()
        table = self.model.read(source)
        self.model.adopt(self.model.learn(table))
        self.batch = Dataset(self.model.select(table, training=True), self.model).whole()
        self.engine = Engine(self.model.conjugate(), point=point)
        self.features = self.engine.features(self.batch)
        self.rows = Rows([self.features])
        self.labels = (2 * torch.randn(self.engine.shape[0], self.batch.size)).softmax(0)
        self.start = self.engine.assigned(self.labels, self.features)

    def sweeps(self, count):
        found = [self.engine.sweep(self.start, self.rows)]
        while len(found) < count:
            found.append(self.engine.sweep(found[-1].target, self.rows))
        return found

    def log_joints(self, values):
        """log p(k, x | values) by the model's callable, (K, rows)."""
        self.model.explicit_locals, tables = True, []
        for k in range(self.engine.shape[0]):
            latent = Scored(values | {"cluster": torch.full((self.batch.size,), k)})
            tables.append(
                self.model(latent, self.batch).log_prob(self.batch[self.model.observed]) + latent.rows
            )
        return torch.stack(tables)


class Scored(Given):
    def __init__(self, values):
        super().__init__(values)
        self.rows = self.prior = 0

    def __call__(self, name, prior, init=None):
        self.prior += prior.log_prob(self.values[name]).sum()
        return self.values[name]

    def local(self, name, prior, init=None):
        self.rows += prior.log_prob(self.values[name])
        return self.values[name]


@pytest.fixture(autouse=True)
def _in_float64():
    with scope(torch.float64), seeded(0):
        yield


@pytest.mark.parametrize("point", [False, True], ids=["cavi", "em"])
@pytest.mark.parametrize("name", MODELS)
@given(st.integers(0, 10**6))
@settings(max_examples=3)
def test_a_sweep_never_lowers_the_bound(name, point, seed):
    with seeded(seed):
        bounds = [sweep.bound for sweep in Problem(name, point).sweeps(15)]
    assert np.diff(bounds).min() > -1e-9


@pytest.mark.parametrize("name", MODELS)
def test_the_statement_agrees_with_the_callable(name):
    problem = Problem(name)
    engine = problem.engine
    values = engine.named([x[0] for x in factor.sample(1)] for factor in engine.factors(problem.start))
    scores = problem.features.scores(engine.statement.coefficients(*engine.statistics(values)))
    assert_close(scores, problem.log_joints(values))


@pytest.mark.parametrize("name", MODELS)
def test_ems_bound_touches_the_log_likelihood(name):
    problem = Problem(name, point=True)
    sweep = problem.sweeps(2)[-1]
    log_likelihood = problem.log_joints(problem.engine.mode(sweep.natural)).logsumexp(0).sum()
    assert sweep.rows_term == pytest.approx(float(log_likelihood), abs=1e-8)


@pytest.mark.parametrize("name", MODELS)
def test_the_closed_form_elbo_equals_a_monte_carlo_estimate(name):
    problem, count = Problem(name), 4000
    engine, sweep = problem.engine, problem.sweeps(2)[-1]
    factors = engine.factors(sweep.natural)
    labels = cj.Labels().memberships(engine.coefficients(sweep.natural), problem.features)

    def log_ratio(values):
        rows = (labels * (problem.log_joints(values) - labels.log())).sum()
        return rows + flat(engine.statistics(values)) @ (engine.prior - sweep.natural)

    ratios = torch.func.vmap(log_ratio)(engine.named(factor.sample(count) for factor in factors))
    ratios += sum(
        q.log_normalizer() - p.log_normalizer() for q, p in zip(factors, engine.priors, strict=True)
    )
    assert abs(ratios.mean() - sweep.bound) < 4 * ratios.std() / count**0.5 + 1e-8


@pytest.mark.parametrize("name", MODELS)
def test_the_elbos_gradient_vanishes_at_the_fixed_point(name):
    problem = Problem(name)
    engine = problem.engine

    def gradient(natural):
        factors = engine.factors(natural := natural.clone().requires_grad_())
        expected = engine.expected(factors)
        rows = problem.features.scores(engine.statement.coefficients(*expected)).logsumexp(0).sum()
        elbo = rows + (engine.prior - natural) @ flat(expected) + sum(q.log_normalizer() for q in factors)
        return torch.autograd.grad(elbo, natural)[0].abs().max()

    sweep = engine.sweep(problem.start, problem.rows)
    while (sweep.target - sweep.natural).abs().max() > 1e-10:
        sweep = engine.sweep(sweep.target, problem.rows)
    assert gradient(sweep.natural) < 1e-6
    assert gradient(engine.prior.lerp(sweep.natural, 0.5)) > 1e-3


def test_a_stochastic_step_of_size_one_on_all_rows_is_a_sweep():
    problem = Problem("full")
    data = Dataset(problem.model.select(problem.model.read(X), training=True), problem.model)
    svi = StochasticCoordinate(problem.engine, data, Settings(batch_size=len(X)), problem.start, 1.0)
    svi.step()  # its first exact pass is a sweep too
    assert_close(svi.natural, problem.sweeps(2)[1].target)


@pytest.mark.parametrize("name", [*MIXTURES, "regression"])
def test_exact_means_agree_with_draws(name):
    posterior = bbvi.fit(*MODELS[name](), inference="cavi")
    for latent, draws in posterior.sample(20_000).items():
        assert ((draws.mean(0) - posterior.mean[latent]).abs() < 4.5 * draws.std(0) / 20_000**0.5).all()


def test_one_component_gives_the_exact_evidence_under_both_inferences():
    posterior = bbvi.fit(GaussianMixture(1, prior_variance=0.3), X, inference="cavi")
    (n, d), count, df = X.shape, 0.15, 4
    prior = df * 0.3 * np.diag(X.var(0))  # the prior's mean is the data's
    evidence = multigammaln((df + n) / 2, d) - multigammaln(df / 2, d) - n * d / 2 * np.log(np.pi)
    evidence += df / 2 * np.linalg.slogdet(prior)[1] + d / 2 * np.log(count / (count + n))
    evidence -= (df + n) / 2 * np.linalg.slogdet(prior + n * np.cov(X.T, bias=True))[1]
    assert (posterior.elbo, posterior.log_evidence) == pytest.approx((evidence, evidence), abs=1e-8)
    assert posterior.reliable
    black_box = bbvi.fit(GaussianMixture(1, prior_variance=0.3), X, inference="blackbox")
    assert black_box.log_evidence == pytest.approx(evidence, abs=0.03)


def test_conjugate_regression_is_exact():
    x, y = X[:, 1], X[:, 0] * 1e3 + 1e6
    posterior = bbvi.fit(LinearRegression(prior_scale=0.2), {"x": x, "y": y})
    design = np.c_[np.ones(len(x)), stats.zscore(x)]
    shape = 1e-6 * (np.eye(len(x)) + 0.2**2 * design @ design.T)
    evidence = stats.multivariate_t(shape=shape, df=1).logpdf(stats.zscore(y)) - len(y) * np.log(y.std())
    ridge = np.linalg.solve(design.T @ design + np.eye(2) / 0.2**2, design.T @ stats.zscore(y))
    assert posterior.elbo == pytest.approx(evidence, abs=1e-6)
    assert float(posterior.mean["coef"]) == pytest.approx(ridge[1] * y.std() / x.std())
    rows = posterior.predict({"x": x})
    assert 0.83 < ((rows["q05"] < y) & (y < rows["q95"])).mean() < 0.97


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_the_fixed_point_is_scikit_learns():
    problem = Problem("full")

    class Started(BayesianGaussianMixture):
        def _initialize_parameters(self, x, *_, **__):
            self._initialize(x, problem.labels.T.numpy())

    prior = problem.engine.priors[1]
    peer = Started(
        n_components=3,
        weight_concentration_prior_type="dirichlet_distribution",
        weight_concentration_prior=1.0,
        mean_prior=np.zeros(2),
        mean_precision_prior=float(prior.count[0]),
        degrees_of_freedom_prior=float(prior.df[0]),
        covariance_prior=prior.scatter[0].numpy(),
        reg_covar=0,
        tol=0,
        max_iter=400,
    ).fit(problem.batch["x"].numpy())
    weights, normal = problem.engine.factors(problem.sweeps(400)[-1].target)
    np.testing.assert_allclose(weights.concentration, peer.weight_concentration_, rtol=1e-7)
    np.testing.assert_allclose(normal.loc, peer.means_, rtol=1e-7)
    np.testing.assert_allclose(normal.expected().precision, peer.precisions_, rtol=1e-7)


def test_a_users_mixture_reaches_one_evidence_under_every_inference():
    data = {"y": RANDOM.poisson(np.repeat([2.0, 15.0], [210, 90]))}
    fits = {
        name: bbvi.fit(PoissonMixture(), data, observed="y", inference=name)
        for name in ("blackbox", "cavi", "svi", "em")
    }
    for name, posterior in fits.items():
        assert posterior.converged
        assert posterior.metrics["inference"] == name
        assert sorted(posterior.mean["rates"].tolist()) == pytest.approx([2, 15], rel=0.12)
    for name in ("cavi", "svi"):
        assert fits[name].elbo == pytest.approx(fits["blackbox"].elbo, abs=0.05)
        assert fits[name].log_evidence == pytest.approx(fits["blackbox"].log_evidence, abs=0.05)


def test_closed_forms_need_a_statement():
    with pytest.raises(ValueError, match="conditionally conjugate"):
        bbvi.fit(SemiConjugateNormal().__call__, {"y": X[:, 0]}, observed="y", inference="cavi")
