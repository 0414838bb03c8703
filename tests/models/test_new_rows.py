"""Predictions of a user's model for other rows are right, or refused."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.distributions import MultivariateNormal, Normal

import bbvi
from bbvi.distributions import RandomWalk
from bbvi.models.custom import rows
from bbvi.training import checkpoint

RANDOM = np.random.default_rng(0)
X, T = RANDOM.normal(50, 10, 24), np.arange(24)
TABLE = pd.DataFrame({"x": X, "t": T, "g": T % 4, "y": 1 + 0.5 * X + T % 4 + RANDOM.normal(size=24)})
WIDE = Normal(0.0, 1000.0)


def fit(model, folder=None, **options):
    return bbvi.fit(model, TABLE, observed="y", output_dir=folder, report=False, **options)


def both(model, folder, **options):
    """The fit, and the same loaded without its rows."""
    return fit(model, folder, **options), bbvi.load(folder, model=model)


def regression(feature):
    return lambda latent, batch: Normal(latent("a", WIDE) + latent("b", WIDE) * feature(batch["x"]), 1.0)


@pytest.mark.parametrize(
    "feature",
    [
        lambda x: (x - x.mean()) / x.std(),
        lambda x: (x - x.min()) / (x.max().item() - x.min()),
        lambda x: (x - torch.median(x, 0).values) / torch.std_mean(x)[0],
    ],
)
def test_a_model_that_scales_its_rows_keeps_the_training_scale(feature, tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "CHUNK_CELLS", 1)  # two rows a run
    new = [80.0, 90.0, 100.0]
    expected = np.polyval(np.polyfit(X, TABLE["y"], 1), new)
    for posterior in both(regression(feature), tmp_path):
        np.testing.assert_allclose(posterior.predict({"x": new})["prediction"], expected, atol=0.1)
        np.testing.assert_allclose(posterior.predict({"x": 80.0})["prediction"], expected[0], atol=0.1)


def walk_by_position(latent, batch):
    return Normal(latent("steps", Normal(torch.zeros(24), 9.0)).cumsum(0) + 0 * batch["x"], 1.0)


def kernel(x):
    return 400 * (-((x[:, None] - x) ** 2) / 800).exp() + torch.eye(len(x))


COUPLED = {
    "lag": regression(lambda x: x.roll(1)),
    "rank": regression(lambda x: x.argsort().argsort().double()),
    "count": regression(lambda x: x / len(x)),
    "numpy": regression(lambda x: x / float(np.max(x.numpy()))),
    "walk": walk_by_position,
    "process": lambda latent, batch: Normal(
        latent("f", MultivariateNormal(torch.zeros(batch.size), kernel(batch["x"]))), 1.0
    ),
}


@pytest.mark.parametrize("name", COUPLED)
def test_coupled_rows_are_predicted_only_as_they_were_fitted(name, tmp_path):
    fitted, loaded = both(COUPLED[name], tmp_path, max_steps=3)
    written = pd.read_csv(tmp_path / "rows.csv")["prediction"]
    for posterior in (fitted, loaded):
        np.testing.assert_allclose(posterior.predict(TABLE[["x"]])["prediction"], written)
        for new in (TABLE[:1], TABLE[::-1], TABLE.assign(x=X + 1), TABLE.assign(y=0.0)):
            with pytest.raises(bbvi.InputError, match="depend on each other"):
                posterior.predict(new)


def test_a_run_that_kept_nothing_for_new_rows_is_tried_on_them(tmp_path):
    model = regression(lambda x: x - x.mean())
    fit(model, tmp_path, max_steps=3)
    stored = checkpoint.read(tmp_path)
    del stored["posterior"]["learned"]["transfer"]
    torch.save(stored, tmp_path / "checkpoints" / "last.ckpt")
    with pytest.raises(bbvi.InputError, match="depend on each other"):
        bbvi.load(tmp_path, model=model).predict({"x": 80.0})


def test_a_marginal_process_predicts_each_row_from_the_others():
    def marginal(latent, batch):
        return MultivariateNormal(latent("a", Normal(0.0, 1e-6)).expand(batch.size), kernel(batch["x"]))

    posterior, covariance = fit(marginal), kernel(torch.tensor(X)).numpy()
    exact = covariance[0, 1:] @ np.linalg.solve(covariance[1:, 1:], TABLE["y"][1:])
    assert posterior.predict(TABLE)["prediction"][0] == pytest.approx(exact, abs=1e-4)
    for new in ({"x": X}, {"x": [1.0, 2.0]}):
        with pytest.raises(bbvi.InputError, match="depend on each other"):
            posterior.predict(new)


def test_groups_that_are_counted_from_the_data_may_be_few_or_new(tmp_path):
    def grouped(latent, batch):
        g, x = batch["g"].long(), batch["x"]
        effects = latent("u", Normal(torch.full((int(g.max()) + 1,), 28.0), 3.0))
        return Normal(effects[g] + 0.5 * (x - x.mean()), 1.0)

    for posterior in both(grouped, tmp_path):
        found = posterior.predict({"g": [1, 0, 9], "x": [X.mean()] * 3})
        np.testing.assert_allclose(found["prediction"], [*posterior.mean["u"][[1, 0]], 28], atol=0.2)
        assert found["q95"][2] == pytest.approx(28 + 1.645 * np.hypot(3, 1), abs=0.4)
        with pytest.raises(bbvi.InputError, match="negative"):
            posterior.predict({"g": -1, "x": 0.0})


def test_effects_that_sum_to_zero_take_no_new_group():
    def centred(latent, batch):
        effects = latent("u", Normal(torch.zeros(int(batch["g"].max()) + 1), 3.0))
        return Normal(28 + (effects - effects.mean())[batch["g"].long()], 5.0)

    posterior = fit(centred)
    expected = 28 + posterior.mean["u"][1] - posterior.mean["u"].mean()
    assert posterior.predict({"g": 1})["prediction"][0] == pytest.approx(expected.item(), abs=0.1)
    with pytest.raises(bbvi.InputError, match="no latent"):
        posterior.predict({"g": 4})


def walk_by_index(latent, batch):
    t = batch["t"].long()
    return Normal(latent("steps", Normal(torch.zeros(int(t.max()) + 1), 4.0)).cumsum(0)[t], 2.0)


def walk_as_a_process(latent, batch):
    return Normal(latent("level", RandomWalk(batch["t"], 4.0, Normal(0.0, 4.0))), 2.0)


@pytest.mark.parametrize("walk", [walk_by_index, walk_as_a_process])
def test_a_walk_is_forecast(walk, tmp_path):
    mean = variance = 0.0
    for y in TABLE["y"]:  # the Kalman filter
        gain = (variance + 16) / (variance + 20)
        mean, variance = mean + gain * (y - mean), 4 * gain
    loaded, new = both(walk, tmp_path)[1], {"t": [24, 33]}
    found, sd = loaded.predict(new), np.sqrt(variance + 16 * np.array([1, 10]) + 4)
    np.testing.assert_allclose((found["prediction"] - mean) / sd, 0, atol=0.1)
    np.testing.assert_allclose((found["q95"] - mean) / sd, 1.645, atol=0.15)
    assert loaded.expected(new, 2000).diff().var() == pytest.approx(9 * 16, rel=0.1)  # one path for both


def test_new_rows_get_their_locals_under_the_training_scale():
    def noisy(latent, batch):
        centre = latent("a", Normal(28.0, 1e-3)) + batch["x"] - batch["x"].mean()
        return Normal(latent.local("z", Normal(centre, 1.0)), 1.0)

    found = fit(noisy).predict({"x": [X.mean() + 10], "y": [40.0]})
    assert found["z"][0] == pytest.approx((38 + 40) / 2, abs=0.15)


def test_dropout_is_off_in_predictions():
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.dropout = nn.Dropout(0.5)

        def forward(self, latent, batch):
            return Normal(latent("a", Normal(0.0, 1e-6)) + self.dropout(batch["x"]), 100.0)

    found = fit(Network(), max_steps=2).predict({"x": [1.0, 2.0]})
    np.testing.assert_allclose(found["prediction"], [1, 2], atol=1e-3)
