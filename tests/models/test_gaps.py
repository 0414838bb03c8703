"""A model that deals with its own missing cells keeps their rows, and no other does."""

import numpy as np
import pytest
import torch
from torch.distributions import Normal

import bbvi

X = np.array([1.0, np.nan, -2.0, 0.5, np.nan, 3.0])
DATA = {"x": X, "absent": np.isnan(X) * 1.0, "w": [1, 1, 1, np.nan, 1, 1], "y": [2.0, 1, -3, 1, 4, 5]}


def insisting(batch):
    assert not batch["x"].isnan().any()
    return batch["x"]


@pytest.mark.parametrize(
    ("feature", "values"),
    [
        (lambda b: torch.where(b["x"].isnan(), 2.0, b["x"]), [1, 2, -2, 0.5, 2, 3]),
        (lambda b: torch.where(b["x"] == b["x"], b["x"], 2.0), [1, 2, -2, 0.5, 2, 3]),
        (lambda b: torch.where(b["absent"] > 0, 2.0, b["x"]), [1, 2, -2, 0.5, 2, 3]),
        (lambda b: b["x"].nan_to_num(2.0) * b["w"], [1, 2, -2, None, 2, 3]),
        (lambda b: b["x"], [1, None, -2, 0.5, None, 3]),
        (lambda b: (b["x"] > 0).double(), [1, None, 0, 1, None, 1]),
        (lambda b: torch.where(b["x"] > 0, b["x"], 0.0), [1, None, 0, 0.5, None, 3]),
        (insisting, [1, None, -2, 0.5, None, 3]),
    ],
)
def test_rows_are_kept_where_the_model_means_to_read_the_gap(feature, values):
    def model(latent, batch):
        return Normal(latent("slope", Normal(0.0, 1.0)) * feature(batch), 1.0)

    x = np.array(values, float)
    expected = np.nansum(x * DATA["y"]) / (1 + np.nansum(x * x))
    assert bbvi.fit(model, DATA, observed="y").mean["slope"].item() == pytest.approx(expected, abs=1e-3)


def test_a_gap_can_be_imputed_by_a_latent_in_training_and_in_new_rows():
    def model(latent, batch):
        x = torch.where(batch["x"].isnan(), latent.local("filled", Normal(0.0, 1.0)), batch["x"])
        return Normal(latent("level", Normal(0.0, 1.0)) + x, 1.0)

    weights = np.where(np.isnan(X), 0.5, 1.0)
    level = weights @ (DATA["y"] - np.nan_to_num(X)) / (1 + weights.sum())
    assert bbvi.fit(model, DATA, observed="y").mean["level"].item() == pytest.approx(level, abs=0.01)
    complete = bbvi.fit(model, {"x": [0.0, 0.0], "y": [3.0, 3.0]}, observed="y")
    assert complete.predict({"x": [np.nan, 1.0]})["prediction"].tolist() == pytest.approx([2, 3], abs=0.1)


def test_a_factor_can_skip_the_gaps_of_what_it_scores():
    def model(latent, batch):
        latent.factor("x", Normal(latent("mean", Normal(0.0, 1.0)), 1.0).log_prob(batch["x"]).nansum())

    assert bbvi.fit(model, {"x": X}).mean["mean"].item() == pytest.approx(2.5 / 5, abs=1e-3)


def test_trying_the_gaps_leaves_a_networks_running_statistics_alone():
    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.BatchNorm1d(1, affine=False)

        def forward(self, latent, batch):
            return Normal(latent("slope", Normal(0.0, 1.0)) * self.norm(batch["x"][:, None])[:, 0], 1.0)

    module = bbvi.ELBOModule(Network(), DATA, observed="y")
    assert all(buffer.isfinite().all() for buffer in module.model.buffers())
