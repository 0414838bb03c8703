"""A replayed evaluation has the bits of the model's own, or the model is run."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import distributions as D
from torch import nn

from bbvi.core import target as targets
from bbvi.core.centring import Pull
from bbvi.core.joint import Joint
from bbvi.core.replay import replayer
from bbvi.core.replay.replayer import Replayer
from bbvi.core.target import Request, Target
from bbvi.data.dataset import Dataset
from bbvi.models.custom.model import Custom
from bbvi.torch_state import generator, scope

pytestmark = pytest.mark.usefixtures("in_float64")

RANDOM = np.random.default_rng(0)
DATA = {"x": RANDOM.normal(size=24), "g": np.arange(24) % 5, "y": RANDOM.normal(size=24)}


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr(targets, "RUNS_A_RECORDING", 0)


def target_of(function, batch_size=None, summed=True):
    model = Custom(function, "y")
    table = model.read(DATA)
    model.adopt(model.learn(table))
    joint = Joint(model, Dataset(model.select(table, training=True), model))
    target = Target(joint, joint.data, joint.summable() if summed else [], batch_size)
    target.runs = []
    model.register_forward_pre_hook(lambda *_: target.runs.append(None))
    return target


def evaluated(target, seed, draws=4, record=False, nudge=False, scale=0.5, minibatch=0, **asked):
    """Every tensor of one evaluation, and the state in which it leaves the random stream."""
    random = generator(seed)
    points, nudges = scale * torch.randn(2, draws, target.layout.size, generator=random)
    labels = {
        s.name: torch.randint(s.categories, (draws, *[24][: s.local], *s.shape), generator=random)
        for s in target.discrete
    }
    target.joint.model.zero_grad()
    request = Request(record=random if record else None, nudges=nudges if nudge else None, **asked)
    found = vars(
        target(points, labels, request, target.data.minibatch(seed, minibatch, 0) if minibatch else None)
    )
    return {**found, "random": random.get_state(), "grads": [p.grad for p in target.parameters]}


def replays(target, seeds=range(6), **asked):
    """Whether the last evaluation did without the model. Each must equal that of a target with no history."""
    for seed in seeds:
        fresh = Target(target.joint, target.data, target.summed, target.batch_size)
        fresh._replayable = False
        expected, before = evaluated(fresh, seed, **asked), len(target.runs)
        torch.testing.assert_close(evaluated(target, seed, **asked), expected, rtol=0, atol=0, equal_nan=True)
    return len(target.runs) == before


def hierarchy(latent, batch):
    effects = latent(
        "a", D.Normal(latent("m", D.Normal(0.0, 1.0)), latent("t", D.HalfNormal(1.0))).expand([5])
    )
    return D.Normal(effects[batch["g"].long()] + latent("b", D.Normal(0.0, 1.0)) * batch["x"], 1.0)


def with_locals(latent, batch):
    return D.Normal(latent.local("u", D.Normal(batch["x"], latent("t", D.HalfCauchy(1.0)))), 0.5)


def mixture(latent, batch):
    label = latent.local("z", D.Categorical(latent("w", D.Dirichlet(torch.ones(3)))))
    return D.Normal(latent("m", D.Normal(torch.zeros(3), 2.0))[label], 1.0)


def recursion(latent, batch):
    rate, level = latent("r", D.Beta(2.0, 2.0)), torch.zeros(batch.size)
    for t in range(1, batch.size):
        level[t] = rate * level[t - 1] + batch["x"][t]
    return D.Normal(level, 1.0)


def process(latent, batch):
    kernel = (-(batch["x"][:, None] - batch["x"]).square() / latent("l", D.Gamma(2.0, 1.0))).exp()
    return D.MultivariateNormal(torch.zeros(batch.size), kernel + torch.eye(batch.size))


def correlated(latent, batch):
    root = latent("L", D.LKJCholesky(3, 2.0))
    pair = latent("v", D.MultivariateNormal(torch.zeros(3), scale_tril=root).expand([5]))[batch["g"].long()]
    return D.StudentT(4.0, pair[:, 0] + pair[:, 1] * batch["x"], pair[:, 2].exp())


def linear(latent, batch):
    return D.Normal(latent("w", D.Normal(torch.zeros(24, 24), 1.0)) @ batch["x"], 1.0)


def spectral(latent, batch):
    return D.Normal(torch.fft.irfft(torch.fft.rfft(latent("f", D.Normal(torch.zeros(24), 1.0))) * 0.5j), 1.0)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 1)

    def forward(self, latent, batch):
        return D.Normal(self.layer(batch["x"][:, None]).tanh()[:, 0] * latent("b", D.Normal(0.0, 1.0)), 1.0)


@pytest.mark.parametrize(
    "model", [hierarchy, with_locals, mixture, recursion, process, correlated, linear, spectral]
)
def test_every_kind_of_request_is_replayed_exactly(model):
    target = target_of(model)
    assert replays(target, range(4), gradient=True)
    assert replays(target, range(3), record=True, isolate=True)
    assert replays(target, range(3), gradient=True, nudge=True, rows=True, draws=1)


def test_labels_and_chunks_are_replayed():
    assert replays(target_of(mixture, summed=False), gradient=True, rows=True, record=True)
    assert replays(target_of(with_locals, batch_size=10), gradient=True, rows=True, record=True)


def test_a_model_whose_only_latents_are_summed_out_has_a_result_for_each_draw():
    target = target_of(lambda latent, batch: D.Normal(latent.local("k", D.Bernoulli(0.3)), 1.0))
    found, y = evaluated(target, 0, draws=6, record=True), torch.tensor(DATA["y"])
    exact = (0.3 * D.Normal(1.0, 1.0).log_prob(y).exp() + 0.7 * D.Normal(0.0, 1.0).log_prob(y).exp()).log()
    torch.testing.assert_close(found["likelihood"], exact.sum().expand(6))
    assert len(found["values"]["k"].unique(dim=0)) == 6


def test_chunks_and_blocks_of_draws_add_up_to_the_whole(monkeypatch):
    asked = {"gradient": True, "rows": True, "record": True, "draws": 7}
    whole = evaluated(target_of(with_locals), 0, **asked)
    monkeypatch.setitem(targets.CHUNK_ELEMENTS, "cpu", 1000)
    pieces = target_of(with_locals, batch_size=10)
    torch.testing.assert_close(evaluated(pieces, 0, **asked), whole)
    assert len(pieces.runs) > 3


def test_the_replayed_gradient_is_the_one_derived_by_hand():
    target = target_of(lambda latent, batch: D.Normal(latent("b", D.Normal(0.0, 2.0)) * batch["x"], 1.0))
    assert replays(target, gradient=True)
    b, x, y = torch.linspace(-1, 2, 4)[:, None], torch.tensor(DATA["x"]), torch.tensor(DATA["y"])
    expected = -b / 4 + ((y - b * x) * x).sum(1, keepdim=True)
    torch.testing.assert_close(target(b, {}, Request(gradient=True)).gradient, expected)


def test_a_recording_follows_the_pulls():
    target = target_of(hierarchy)
    assert replays(target, gradient=True)
    target.joint.pulls = {"a": Pull(torch.ones(5), torch.ones(5), {})}
    assert replays(target, gradient=True)
    target.joint.pulls = {"a": Pull(torch.arange(5.0), torch.zeros(5), {})}
    assert replays(target, [7], gradient=True)


def test_a_recording_follows_the_parameters():
    target = target_of(network := Network())
    assert replays(target, gradient=True, parameters=True)
    network.layer.weight.data.add_(1.0)
    assert replays(target, [7], gradient=True, parameters=True)
    network.layer.weight.data = torch.ones(1, 1)
    assert replays(target, gradient=True, parameters=True)


def test_a_recording_follows_the_attributes_of_a_module():
    class Tempered(nn.Module):
        temperature = 1.0

        def forward(self, latent, batch):
            return D.Normal(latent("m", D.Normal(0.0, 1.0)), self.temperature if self.training else 5.0)

    target = target_of(model := Tempered())
    for change in (lambda: None, lambda: setattr(model, "temperature", 2.0), model.eval):
        change()
        assert replays(target)


def test_minibatches_are_replayed_unless_the_model_asks_for_their_rows():
    assert replays(target_of(Network()), gradient=True, parameters=True, minibatch=8)
    assert replays(target_of(hierarchy), gradient=True, minibatch=8)
    x = torch.tensor(DATA["x"])
    by_position = target_of(
        lambda latent, batch: D.Normal(latent("b", D.Normal(0.0, 1.0)) * x[batch.rows], 1.0)
    )
    assert not replays(by_position, gradient=True, minibatch=8)


def test_padding_lets_nearby_numbers_of_draws_share_a_recording():
    target, asked = target_of(with_locals), {"gradient": True, "record": True}
    assert replays(target, draws=23, padded=True, **asked)
    assert replays(target, [7], draws=17, padded=True, **asked)
    torch.testing.assert_close(*(evaluated(target, 0, 17, padded=p, **asked) for p in (True, False)))


def test_a_tensor_changed_in_place_is_noticed():
    scale = torch.ones(())
    target = target_of(lambda latent, batch: D.Normal(latent("m", D.Normal(0.0, 1.0)), scale.sqrt()))
    assert replays(target)
    scale.mul_(4)
    assert replays(target)


def test_a_model_that_reads_a_latent_is_run():
    def branching(latent, batch):
        m = latent("m", D.Normal(0.0, 1.0))
        return D.Normal(m if m < 1 else 2 * m, 1.0)

    target = target_of(branching)
    assert not replays(target, scale=0.1)
    assert not replays(target, scale=3.0, draws=1)


@pytest.mark.parametrize("read", [torch.Tensor.item, torch.Tensor.tolist, lambda x: x.numpy().item()])
def test_a_model_that_reads_a_parameter_is_run(read):
    class Reading(Network):
        def forward(self, latent, batch):
            return D.Normal(
                latent("m", D.Normal(0.0, 1.0)), 2.0 if read(self.layer.bias.detach()[0]) > 5 else 1.0
            )

    target = target_of(network := Reading())
    assert not replays(target)
    network.layer.bias.data.fill_(10.0)
    assert not replays(target)


def test_a_draw_at_which_the_model_raises_is_isolated():
    def fragile(latent, batch):
        root = torch.linalg.cholesky(3.0 + latent("v", D.Normal(0.0, 1.0)).reshape(1, 1))
        return D.Normal(0.0, root[0, 0])

    target = target_of(fragile)
    assert replays(target, isolate=True)
    found = target(torch.tensor([[0.0], [-4.0], [1.0], [2.0]]), {}, Request(isolate=True))
    assert found.likelihood.isnan().tolist() == [False, True, False, False]
    assert replays(target, [7], isolate=True)


def test_a_model_that_catches_an_error_gets_to_catch_it():
    def careful(latent, batch):
        variance = 3.0 + latent("v", D.Normal(0.0, 1.0)).reshape(1, 1)
        try:
            return D.Normal(0.0, torch.linalg.cholesky(variance)[0, 0])
        except torch.linalg.LinAlgError:
            return D.Normal(0.0, 1.0)

    target = target_of(careful)
    assert replays(target)
    assert not replays(target, scale=30.0)
    assert not replays(target_of(careful), scale=30.0)


def calls_of(function, count=6, size=3, player=None):
    """The results of calling ``function`` through a replayer, and whether the last call ran it."""
    player, runs, results = player or Replayer(), [], []

    def named(inputs, random):
        runs.append(None)
        return {"y": function(inputs["x"])}

    for seed in range(count):
        before = len(runs)
        results.append(player(named, {"x": torch.randn(size, generator=generator(seed))}, None, 0, 1)["y"])
    return results, len(runs) > before


def test_a_random_function_is_run_and_draws_no_more_than_it_would():
    torch.manual_seed(0)
    results, ran = calls_of(lambda x: torch.randn(3))
    torch.manual_seed(0)
    assert ran
    torch.testing.assert_close(results, [torch.randn(3) for _ in results])


def test_a_function_with_a_side_effect_has_it_once_a_call():
    counter = torch.zeros(())
    assert calls_of(lambda x: x + counter.add_(1))[1]
    assert counter == 6


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + np.random.default_rng().normal(),
        lambda x: x * x.tolist()[0],
        lambda x: x[x > -100].sum(),
        lambda x: x.nonzero().sum() + x,
    ],
)
def test_what_the_kernels_do_not_show_is_run(function):
    assert calls_of(function)[1]


def test_a_late_change_is_caught_by_the_next_check(monkeypatch):
    monkeypatch.setattr(replayer, "CHECK_EVERY", 4)
    player, factor = Replayer(), [1.0]
    assert not calls_of(lambda x: x * 0 + factor[0], count=3, player=player)[1]
    factor[0] = 2.0
    with pytest.warns(UserWarning, match="no longer gives"):
        results, ran = calls_of(lambda x: x * 0 + factor[0], player=player)
    assert ran
    assert results[-1].tolist() == [2.0] * 3


def test_recordings_keep_within_their_room(monkeypatch):
    monkeypatch.setattr(replayer, "MOST_BYTES", 100_000)
    players, held = [Replayer() for _ in range(4)], []
    for size in [*range(1000, 1040), 100_000]:
        player = players[size % 4]
        calls_of(lambda x: x.exp() * x.sin() + torch.arange(len(x)), size=size, player=player)
        held.append(sum(player.nbytes for player in players))
    assert 0 < max(held) <= 100_000


STEPS = [
    lambda a, b: a * b,
    lambda a, b: a + 1,
    lambda a, b: a * 1.0,
    lambda a, b: a.T,
    lambda a, b: a.clone().mul_(b),
    lambda a, b: a.tanh_(),
    lambda a, b: a.copy_(b.clone()),
    lambda a, b: a[1].add_(b[2].clone()).expand(3, 3).clone(),
    lambda a, b: torch.zeros(3, 3),
    lambda a, b: torch.eye(3) + 2,
    lambda a, b: (a @ b).cos(),
    lambda a, b: a[:, [2, 0, 2]],
    lambda a, b: a[[-1, 0, 0]] / torch.ones_like(b),
    lambda a, b: a.sum(0) - b.logsumexp(1, keepdim=True),
    lambda a, b: a.where(b > 0, -math.pi),
    lambda a, b: a.sort(1).values,
]


@settings(max_examples=150)
@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 99), st.integers(0, 99)), max_size=12))
def test_any_mix_of_views_constants_and_changes_in_place_is_replayed(steps):
    def function(x):
        made = [x.view(3, 3) * 2, torch.ones(3, 3)]
        for step, first, second in steps:
            made.append(step(made[first % len(made)], made[second % len(made)]))
        return torch.stack(made[::-2])

    with scope(torch.float64):
        results, ran = calls_of(function, count=4, size=9)
        assert not ran
        assert torch.equal(results[-1], function(torch.randn(9, generator=generator(3))))
