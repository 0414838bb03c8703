"""How noisy an estimator's gradient is."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

import pandas as pd
import torch
from torch import nn

from bbvi import distributed
from bbvi.auto import descent
from bbvi.auto.methods import Loop
from bbvi.auto.problem import Problem
from bbvi.errors import InputError
from bbvi.networks.modes import evaluating
from bbvi.settings import Settings

CHANGEABLE = ("estimator", "objective", "alpha", "draws", "batch_size", "kl_weight", "free_bits")


def gradient_variance(fitted: Problem, repeats: int, changes: dict[str, Any]) -> pd.DataFrame:
    """A Gaussian's gradient is taken in its own whitened coordinates. The fit itself is left as it is."""
    if fitted.method != "blackbox":
        raise InputError(f"inference={fitted.method} estimates no gradient.")
    if not isinstance(repeats, int) or repeats < 2:
        raise InputError(f"repeats must be a whole number of at least 2, not {repeats!r}.")
    if name := min(changes.keys() - set(CHANGEABLE), default=None):
        raise InputError(f"A gradient can be measured under other {', '.join(CHANGEABLE)}; not {name}.")
    settings = Settings.of(**vars(replace(fitted.settings, inference="blackbox")) | changes)
    guide = fitted.guide if fitted.guided else copy.deepcopy(fitted.guide)
    with distributed.among(1):
        problem = Problem(fitted.model, fitted.every, settings, guide, Loop())
        if not problem.guided:
            problem.restore_guide(fitted.guide.state_dict())
            guide.refine("adjusted")
        for site in problem.evaluator.free:
            if site.categories and site.name not in guide.logits.values:
                raise InputError(
                    f"The fit summed {site.name!r} out, so q has no factor for it; fit with estimator=score."
                )
        networks, loss = nn.ModuleDict({"model": problem.model, "guide": guide}), descent.loss(problem)
        named = {name: p for name, p in networks.named_parameters() if p.requires_grad}
        mean, squares = ([torch.zeros_like(p, dtype=torch.float64) for p in named.values()] for _ in range(2))
        with evaluating(networks), torch.enable_grad():
            for index in range(repeats):
                value = loss(index, fitted.steps, None, figures=False)[0]
                slopes = torch.autograd.grad(value, list(named.values()), materialize_grads=True)
                for slope, running, square in zip(slopes, mean, squares, strict=True):  # Welford's update
                    step = slope - running
                    running += step / (index + 1)
                    square += step * (slope - running)
    variance = [square.sum().item() / (repeats - 1) for square in squares]
    return pd.DataFrame(
        {"variance": variance, "squared_mean": [m.square().sum().item() for m in mean]}, index=list(named)
    )
