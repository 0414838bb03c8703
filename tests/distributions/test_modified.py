"""Tails, censoring, truncation, zero inflation and the half-t, against SciPy."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch import distributions as dist

import bbvi
from bbvi.distributions import Censored, HalfStudentT, Truncated, ZeroInflated
from bbvi.distributions.tails import log_cdf, log_survival
from bbvi.torch_state import seeded

pytestmark = pytest.mark.usefixtures("in_float64")

# Each takes a positive parameter.
BASES = {
    "normal": (lambda a: dist.Normal(a, 2.0), lambda a: stats.norm(a, 2)),
    "t": (lambda a: dist.StudentT(a, 1.0, 2.0), lambda a: stats.t(a, 1, 2)),
    "cauchy": (lambda a: dist.Cauchy(a, 2.0), lambda a: stats.cauchy(a, 2)),
    "gamma": (lambda a: dist.Gamma(a, 0.5), lambda a: stats.gamma(a, scale=2)),
    "inverse gamma": (lambda a: dist.InverseGamma(a, 9.0), lambda a: stats.invgamma(a, scale=9)),
    "exponential": (lambda a: dist.Exponential(1 / a), lambda a: stats.expon(scale=a)),
    "half-normal": (dist.HalfNormal, lambda a: stats.halfnorm(scale=a)),
    "log-normal": (lambda a: dist.LogNormal(1.0, a), lambda a: stats.lognorm(a, scale=np.e)),
    "weibull": (lambda a: dist.Weibull(a, 0.8), lambda a: stats.weibull_min(0.8, scale=a)),
    "poisson": (dist.Poisson, stats.poisson),
    "geometric": (lambda a: dist.Geometric(1 / (1 + a)), lambda a: stats.geom(1 / (1 + a), loc=-1)),
    "negative binomial": (lambda a: dist.NegativeBinomial(a, 0.6), lambda a: stats.nbinom(a, 0.4)),
    "binomial": (lambda a: dist.Binomial(30, a / (a + 9)), lambda a: stats.binom(30, a / (a + 9))),
}
POINTS = np.array([1.0, 2.0, 5.0, 20.0])


def both(name, a):
    return BASES[name][0](torch.as_tensor(a)), BASES[name][1](a)


def log_density(reference, x):
    return reference.logpmf(x) if hasattr(reference, "pmf") else reference.logpdf(x)


@pytest.mark.parametrize("name", BASES)
@pytest.mark.parametrize("a", [0.6, 3.0, 40.0])
def test_tails_and_their_gradients_equal_scipys(name, a):
    for tail, method in ((log_cdf, "logcdf"), (log_survival, "logsf")):
        parameter = torch.full((4,), a, requires_grad=True)
        found = tail(BASES[name][0](parameter), torch.tensor(POINTS))
        exact, lower, higher = (getattr(BASES[name][1](a + h), method)(POINTS) for h in (0, -1e-5, 1e-5))
        assert found.tolist() == pytest.approx(exact, rel=1e-6, abs=1e-6)
        slope = torch.autograd.grad(found.sum(), parameter)[0]
        assert slope.tolist() == pytest.approx((higher - lower) / 2e-5, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize(("a", "b"), [(0.05, 0.3), (2.0, 5.0), (3000.0, 1000.0), (1.0, 1e4)])
def test_the_betas_tails_hold_for_extreme_shapes(a, b):
    points = stats.beta.ppf([1e-9, 0.2, 0.5, 0.9], a, b)
    assert log_cdf(dist.Beta(a, b), torch.tensor(points)).exp().tolist() == pytest.approx(
        [1e-9, 0.2, 0.5, 0.9], rel=1e-5
    )


@pytest.mark.parametrize("name", BASES)
def test_a_censored_value_has_the_chance_of_its_bound(name):
    base, reference = both(name, 3.0)
    at_least = reference.logsf(POINTS - hasattr(reference, "pmf"))
    expected = [reference.logcdf(1), log_density(reference, 2), at_least[2]]
    flagged = Censored(base, right=[0, 0, 1], left=[1, 0, 0])
    assert flagged.log_prob(torch.tensor(POINTS[:3])).tolist() == pytest.approx(expected, abs=1e-6)
    limited = Censored(base, low=1, high=5)
    assert limited.log_prob(torch.tensor([1.0, 2, 20])).tolist() == pytest.approx(expected, abs=1e-6)
    with seeded(0):
        share = (limited.sample((4000,)) == 5).double().mean().item()
    assert share == pytest.approx(np.exp(at_least[2]), abs=0.03)


@pytest.mark.parametrize("name", BASES)
@pytest.mark.parametrize(("low", "high"), [(2, None), (None, 5), (2, 5), (19, 21)])
def test_a_truncated_distribution_has_the_right_density_draws_and_mean(name, low, high):
    base, reference = both(name, 3.0)
    truncated, inside = Truncated(base, low, high), 20.0 if low == 19 else 3.0
    start = reference.sf(-np.inf if low is None else low - hasattr(reference, "pmf"))
    mass = start - reference.sf(np.inf if high is None else high)
    found = truncated.log_prob(torch.tensor([inside, 1.0 if low else 6.0])).tolist()
    assert found == pytest.approx([log_density(reference, inside) - np.log(mass), -np.inf], abs=1e-5)
    with seeded(0):
        draws = truncated.sample((600,))
    assert truncated.support.check(draws).all()
    below = (start - reference.sf(inside)) / mass
    assert (draws <= inside).double().mean().item() == pytest.approx(below, abs=0.07)
    if name == "normal" or hasattr(reference, "pmf"):
        assert truncated.mean.item() == pytest.approx(draws.mean().item(), abs=draws.std().item() / 6)


@pytest.mark.parametrize("name", BASES)
def test_zero_inflation_adds_to_the_chance_of_zero(name):
    base, reference = both(name, 3.0)
    inflated, usual = ZeroInflated(base, 0.3), reference.pmf(0) if hasattr(reference, "pmf") else 0
    expected = [0.3 + 0.7 * usual, 0.7 * np.exp(log_density(reference, 2))]
    assert inflated.log_prob(torch.tensor([0.0, 2.0])).exp().tolist() == pytest.approx(expected)
    with seeded(0):
        draws = inflated.expand((4000,)).sample()
    assert (draws == 0).double().mean().item() == pytest.approx(expected[0], abs=0.03)
    assert inflated.support.check(draws).all()


def test_the_half_t_is_twice_the_t():
    half = HalfStudentT(3.0, 2.5)
    assert half.log_prob(torch.tensor(POINTS)).exp().tolist() == pytest.approx(
        2 * stats.t.pdf(POINTS, 3, 0, 2.5)
    )
    assert half.mean.item() == pytest.approx(stats.t(3, 0, 2.5).expect(abs))
    assert log_survival(half, torch.tensor(4.0)).exp().item() == pytest.approx(2 * stats.t.sf(4, 3, 0, 2.5))


PRIORS = {
    "half-t": lambda: HalfStudentT(torch.tensor([3.0, 7.0]), 2.0),
    "normal": lambda: Truncated(dist.Normal(0.0, 1.0), low=1.0),
    "gamma": lambda: Truncated(dist.Gamma(2.0, 1.0), high=3.0),
}


@pytest.mark.parametrize("name", PRIORS)
def test_as_a_prior_it_has_evidence_one_and_its_own_median(name):
    def model(latent, batch):
        latent("z", PRIORS[name]())

    posterior = bbvi.fit(model, {"row": [0.0]})
    assert posterior.log_evidence == pytest.approx(0, abs=0.05)
    with seeded(0):
        expected = PRIORS[name]().sample((4000,)).median(0).values
    torch.testing.assert_close(
        posterior.sample(4000, seed=0)["z"].median(0).values, expected, rtol=0.1, atol=0
    )


def test_a_count_with_an_upper_bound_can_be_a_latent():
    def model(latent, batch):
        return dist.Normal(latent("count", Truncated(dist.Poisson(3.0), low=1, high=8)), 2.0)

    counts = np.arange(1, 9)
    expected = np.average(counts, weights=stats.poisson.pmf(counts, 3) * stats.norm.pdf(6, counts, 2))
    assert bbvi.fit(model, {"y": [6.0]}, observed="y").mean["count"].item() == pytest.approx(
        expected, abs=0.1
    )


Y, FLAGS = np.array([0.0, 0, 1, 2, 4, 4, 0, 3]), np.array([0, 0, 1, 0, 1, 0, 0, 1.0])
LIKELIHOODS = {
    "tobit": lambda z, flags: Censored(dist.StudentT(4.0, z, 2.0), low=0.0, high=4.0),
    "survival": lambda z, flags: Censored(dist.Exponential(z.exp()), flags),
    "inflated": lambda z, flags: ZeroInflated(dist.Poisson(z.exp()), logits=-z),
    "hurdle": lambda z, flags: ZeroInflated(Truncated(dist.NegativeBinomial(z.exp(), 0.5), low=1), 0.4),
    "semi-continuous": lambda z, flags: ZeroInflated(dist.LogNormal(z, 1.0), 0.4),
    "truncated": lambda z, flags: Truncated(dist.Normal(z, 2.0), low=0.0),
}


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_as_a_likelihood_it_fits_and_predicts(name):
    likelihood, grid = LIKELIHOODS[name], torch.linspace(-5, 5, 401)
    density = likelihood(grid[:, None], torch.tensor(FLAGS)).log_prob(torch.tensor(Y)).sum(1) - grid**2 / 2
    data = {"y": Y, "flags": FLAGS}
    posterior = bbvi.fit(
        lambda latent, batch: likelihood(latent("z", dist.Normal(0.0, 1.0)), batch["flags"]),
        data,
        observed="y",
    )
    assert posterior.reliable
    assert posterior.mean["z"].item() == pytest.approx((density.softmax(0) @ grid).item(), abs=0.03)
    predicted = posterior.predict(data)
    assert ((predicted["q05"] >= 0) & (predicted["q05"] < predicted["prediction"])).all()


@pytest.mark.parametrize(
    ("likelihood", "message"),
    [
        (lambda z: Censored(dist.Normal(z, 1.0), torch.tensor(FLAGS + 1)), "'right' breaks its rule"),
        (lambda z: Censored(dist.VonMises(z, 1.0), high=4), "no cdf"),
        (lambda z: Truncated(dist.Poisson(z.exp()), low=1), "Row 1 of 'y'"),
        (lambda z: Truncated(dist.Normal(z, 1.0), 5, 0), "low below high"),
        (lambda z: ZeroInflated(dist.Binomial(3, logits=z), 0.5), "Row 5 of 'y'.*or zero"),
        (lambda z: ZeroInflated(dist.Poisson(2.0), z - 20), "'probs'.*logits="),
    ],
)
def test_a_mistake_is_named(likelihood, message):
    with pytest.raises(bbvi.InputError, match=message):
        bbvi.fit(lambda latent, batch: likelihood(latent("z", dist.Normal(0.0, 1.0))), {"y": Y}, observed="y")
