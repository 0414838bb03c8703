"""The commands run in this process, on the real configs, in a folder with some data and code."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bbvi
from bbvi.cli import train

CODE = """\
import torch
from torch.distributions import Laplace, Normal

def line(latent, batch):
    return Normal(latent("slope", Normal(0.0, 5.0)) * batch["x"], 1.0)

def laplace(latent, predictor, batch):
    return Laplace(predictor, batch["spread"])

def broken(latent, batch):
    return Normal(latent("slope", Normal(0.0, 5.0)) * undefined, 1.0)

def measured(latent, predictor, batch):
    return Normal(predictor, batch["spread"])

class Decoder(torch.nn.Linear):
    def __init__(self, code, row):
        super().__init__(code, row)

def encoder():
    return torch.nn.Linear(3, 4)

class Line(torch.nn.Module):
    def __init__(self, noise):
        super().__init__()
        self.noise = noise

    def forward(self, latent, batch):
        return Normal(latent("slope", Normal(0.0, 5.0)) * batch["x"], self.noise)

class Wrapped(torch.nn.Module):
    def __init__(self, net, others=()):
        super().__init__()
        self.net, self.others = net, others

    def forward(self, latent, batch):
        return Normal(latent("slope", Normal(0.0, 5.0)) * self.net(batch["x"][:, None])[:, 0], 1.0)

class Shift:
    def __init__(self):
        self.by = torch.rand(())

    def __call__(self, x):
        return x + self.by

class Descent(torch.optim.SGD):
    pass

class Guide(torch.nn.Module):
    def __init__(self, start, net=None):
        super().__init__()
        self.loc, self.net = torch.nn.Parameter(torch.tensor(start)), net
        self.log_scale = torch.nn.Parameter(torch.tensor(-3.0))

    def forward(self, latent, batch):
        latent("slope", Normal(self.loc, self.log_scale.exp()))

def bound(terms):
    return (terms.log_ratios.sum(1) + terms.global_log_ratios).mean()

class Tempered:
    def __init__(self, alpha):
        self.alpha = alpha

    def __call__(self, terms):
        return (self.alpha * terms.log_ratios.sum(1) + terms.global_log_ratios).mean()

def halving(optimizer, every):
    return torch.optim.lr_scheduler.StepLR(optimizer, every, 0.5)

def sided(latent, batch):
    return Normal(latent("mean", Normal(torch.zeros(2), 5.0), dims="side").sum(), 1.0)

def greedy(latent, batch):
    return torch.empty(2**50)
"""


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    x, noise = np.random.default_rng(0).normal(size=(2, 60))
    x += 8 * (np.arange(60) % 2)
    pd.DataFrame({"x": x, "y": 2 * x + noise, "spread": 1 + np.arange(60) % 3}).to_csv(
        "data.csv", index=False
    )
    monkeypatch.delitem(sys.modules, "my", raising=False)
    Path("my.py").write_text(CODE)
    Path("unfinished.py").write_text("x = 1\ndef model(:\n")
    Path("failing.py").write_text("x = 1\nimport no_such_module\n")


@pytest.fixture
def call(monkeypatch):
    """The arguments that a command line gives to `bbvi.fit`."""

    def of(*arguments):
        calls = []

        def fit(model, data, **more):
            calls.append((model, data, more))
            raise KeyboardInterrupt

        monkeypatch.setattr(bbvi, "fit", fit)
        with pytest.raises(SystemExit, match="130"):
            train.main(list(arguments))
        return calls[0]

    return of
