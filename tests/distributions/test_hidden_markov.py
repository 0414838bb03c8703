"""The scan, against a sum over every path."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions as dist

import bbvi
from bbvi.distributions import HiddenMarkov, MarkovChain
from bbvi.torch_state import seeded

pytestmark = pytest.mark.usefixtures("in_float64")


@given(steps=st.integers(1, 6), restart=st.integers(0, 6), varying=st.booleans(), seed=st.integers(0, 99))
def test_the_likelihood_and_the_states_equal_enumeration(steps, restart, varying, seed):
    random = np.random.default_rng(seed)
    initial, moves = random.dirichlet(np.ones(3)), random.dirichlet(np.ones(3), (steps, 3))
    moves[:, 2] = [0, 0, 1]  # a state that is never left
    moves = moves if varying else moves[[0] * steps]
    y = np.where(random.random(steps) < 0.2, np.nan, random.normal(size=steps))
    y[0] = 0.3
    means = torch.tensor([-1.0, 0.0, 2.0], requires_grad=True)
    emitted = (
        dist.Normal(means, 1.0).log_prob(torch.tensor(y).nan_to_num()[:, None])
        * torch.tensor(y == y)[:, None]
    )
    paths = torch.tensor(list(itertools.product(range(3), repeat=steps)))
    chances = torch.tensor(
        [
            math.prod(
                initial[k] if t in (0, restart) else moves[t, path[t - 1], k] for t, k in enumerate(path)
            )
            for path in paths.tolist()
        ]
    )
    joint = chances * emitted[torch.arange(steps), paths].sum(1).exp()
    chain = MarkovChain(np.arange(steps) >= restart, initial, moves if varying else moves[0])
    series = HiddenMarkov(chain, dist.Normal(means, 1.0))
    found, exact = series.log_prob(torch.tensor(y)), joint.sum().log()
    torch.testing.assert_close(found, exact)
    torch.testing.assert_close(torch.autograd.grad(found, means), torch.autograd.grad(exact, means))
    states = torch.einsum("p,ptk->tk", joint / joint.sum(), torch.eye(3)[paths])
    torch.testing.assert_close(series.states(torch.tensor(y)), states)
    torch.testing.assert_close(chain.log_prob(paths).exp(), chances)
    without = series.log_prob(torch.tensor(np.r_[np.nan, y[1:]])) if np.isfinite(y[1:]).any() else 0
    given_others = series.each_given_others(torch.tensor(y)).log_prob(torch.tensor(y))[0]
    torch.testing.assert_close(given_others, found - without)


def test_draws_follow_the_chain():
    chain = MarkovChain(3, [0.8, 0.2], [[0.6, 0.4], [0.0, 1.0]])
    emission = dist.Independent(dist.Normal(torch.tensor([[0.0, 5.0], [1.0, 5.0]]), 1e-3), 1)
    with seeded(0):
        paths = HiddenMarkov(chain, emission).sample((5000,))[..., 0].round()
    kinds, counts = paths.unique(dim=0, return_counts=True)
    torch.testing.assert_close(counts / 5000, chain.log_prob(kinds).exp(), atol=0.02, rtol=0)


def test_a_long_series_does_not_underflow_and_an_impossible_one_is_minus_infinity():
    chain = MarkovChain(4001, [0.0, 1.0], torch.eye(2))
    emitted = torch.tensor([0.0, -50.0]).expand(4001, 2)
    assert chain.log_marginal(emitted).item() == pytest.approx(-50 * 4001)
    assert chain.log_marginal(torch.tensor([0.0, -math.inf]).expand(4001, 2)) == -math.inf


def test_a_fit_with_gaps_gives_what_quadrature_gives():
    def series(rate):
        chain = MarkovChain(9, [0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]])
        return HiddenMarkov(chain, dist.Poisson(torch.stack([torch.ones(()), 1 + rate])))

    y, grid = np.array([0, 1, np.nan, 6, 8, np.nan, 5, 1, 0]), torch.linspace(0.01, 25, 500)
    density = torch.func.vmap(lambda rate: series(rate).log_prob(torch.tensor(y)))(grid) - grid / 5
    posterior = bbvi.fit(
        lambda latent, batch: series(latent("rate", dist.Exponential(0.2))), {"y": y}, observed="y"
    )
    assert posterior.mean["rate"].item() == pytest.approx((density.softmax(0) @ grid).item(), abs=0.1)
    assert posterior.predict({"y": y})["prediction"][5] > 5


@pytest.mark.parametrize(
    ("steps", "transition", "means", "message"),
    [
        (4, [[0.9, 0.2], [0.1, 0.8]], [1.0, 2.0], "'transition' breaks its rule"),
        (4, [[0.9, 0.1], [0.2, 0.8]], [1.0, 2.0, 3.0], "batch shape"),
        ([0, 1, 0, 1], [[0.9, 0.1], [0.2, 0.8]], [1.0, 2.0], "Sort the rows"),
        (3, [[0.9, 0.1], [0.2, 0.8]], [1.0, 2.0], r"shape \(3,\)"),
    ],
)
def test_a_mistake_is_named(steps, transition, means, message):
    def model(latent, batch):
        emission = dist.Normal(torch.tensor(means), latent("sd", dist.HalfNormal(1.0)))
        return HiddenMarkov(MarkovChain(steps, [0.5, 0.5], transition), emission)

    with pytest.raises(bbvi.InputError, match=message):
        bbvi.fit(model, {"y": [1.0, 2.0, 1.0, 2.0]}, observed="y")
