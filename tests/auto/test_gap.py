"""The encoder's head follows the gap between the ELBO and the log likelihood."""

import numpy as np
import pytest
import torch
from scipy import optimize, stats
from torch import nn
from torch.distributions import Independent, Normal

import bbvi
from bbvi.auto import descent
from bbvi.objectives import loss
from bbvi.torch_state import generator, scope
from bbvi.updates import gradient

STEPS = 6
LAGS = np.abs(np.subtract.outer(range(STEPS), range(STEPS)))
SERIES = np.random.default_rng(0).multivariate_normal(np.zeros(STEPS), 0.9**LAGS + np.eye(STEPS), 1000)
ENCODER = {"observed": "x", "family": "encoder"}


class Autoregression(nn.Module):
    """Each step is a local of its own, so only a head across the locals can correlate them."""

    def __init__(self):
        super().__init__()
        self.logit, self.log_sd = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))

    def forward(self, latent, batch):
        rho, states = self.logit.sigmoid(), [latent.local("z0", Normal(0.0, 1.0))]
        for step in range(1, STEPS):
            states.append(latent.local(f"z{step}", Normal(rho * states[-1], (1 - rho**2).sqrt())))
        return Normal(torch.stack(states, 1), self.log_sd.exp())


def banana(latent, batch):
    z = latent.local("z", Independent(Normal(torch.zeros(2), 1.0), 1))
    return Normal(z[:, 0] + z[:, 1] ** 2, 0.4)


def test_a_latent_autoregression_gets_its_maximum_likelihood_and_a_diagonal_head_owns_up():
    def deviance(point):
        covariance = point[0] ** LAGS + point[1] ** 2 * np.eye(STEPS)
        return -stats.multivariate_normal(np.zeros(STEPS), covariance).logpdf(SERIES).sum()

    best = optimize.minimize(deviance, [0.8, 1.0], bounds=[(0, 0.99), (0.1, 2)])
    fitted = bbvi.fit(model := Autoregression(), {"x": SERIES}, **ENCODER, max_steps=600)
    assert model.logit.sigmoid().item() == pytest.approx(best.x[0], abs=0.02)
    assert fitted.elbo == pytest.approx(-best.fun, abs=15)
    assert fitted.metrics["elbo_gap"] < 0.01
    diagonal = bbvi.fit(Autoregression(), {"x": SERIES}, **ENCODER, head="diagonal", max_steps=200)
    assert any("may be biased" in line for line in diagonal.advice)


def test_a_wide_gap_brings_a_flow_which_loads_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(descent, "SETTLING_STEPS", 20)
    monkeypatch.setattr(gradient, "PATIENCE", 1)
    monkeypatch.setattr(loss, "ROW_TOLERANCE", 10.0)
    data = {"x": np.random.default_rng(0).normal(2.0, 1.0, 64)}
    fitted = bbvi.fit(banana, data, **ENCODER, output_dir=tmp_path, report=False)
    assert fitted.metrics["head"] == "flow"
    torch.testing.assert_close(bbvi.load(tmp_path, model=banana).score(data), fitted.score(data))
    assert bbvi.fit(banana, data, resume=tmp_path, report=False).elbo == fitted.elbo


def test_a_richer_head_starts_as_the_same_q():
    fitted = bbvi.fit(Autoregression(), {"x": SERIES[:20]}, **ENCODER, head="diagonal", max_steps=10)
    encoder, batch, found = fitted.approximation.guide.encoder, fitted.data.whole(), []
    with scope(torch.float64):
        for head in ("full_rank", "flow"):
            before = encoder.factors(batch)
            encoder.take_head(head)
            torch.testing.assert_close(encoder.factors(batch)["z3"][:, :2], before["z3"][:, :2])
            (draw,) = encoder.draws(encoder.factors(batch), 3, generator(0), None, (), ()).values()
            found.append((draw.inputs, draw.log_q))
    torch.testing.assert_close(*found)


def test_finishing_does_not_run_the_decoder_for_each_draw():
    class Counted(nn.Module):
        rows = 0

        def __init__(self):
            super().__init__()
            self.up = nn.ConvTranspose2d(2, 1, 28)

        def forward(self, latent, batch):
            code = latent.local("z", Independent(Normal(torch.zeros(2), 1.0), 1))
            mean = self.up(code[..., None, None])
            # Under vmap one call stands for many draws.
            Counted.rows += torch.func.debug_unwrap(mean).numel() // 784
            return Normal(mean, latent("sd", torch.distributions.HalfNormal(1.0)))

    fitted = bbvi.fit(Counted(), {"x": torch.randn(32, 1, 28, 28)}, **ENCODER, max_epochs=1)
    assert Counted.rows < 8000
    assert fitted.sample(5)["z"].shape == (5, 32, 2)
