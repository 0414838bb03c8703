"""For each row, a surrogate whose gradient is an unbiased estimate of a bound's."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from bbvi import objectives
from bbvi.amortized.ratios import Ratios
from bbvi.estimators import leave_one_out


def weighted_elbo(ratios: Ratios, kl_weights: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """The ELBO with each local's KL weighted, and its surrogate.

    Where there is no exact KL this is the path derivative (Roeder et al. 2017), whose variance vanishes as q
    nears the posterior. Scored draws take the other draws' mean as their baseline.
    """
    terms = ratios.likelihood
    for name, divergence in ratios.divergences.items():
        terms = terms - (divergence * kl_weights[name] if name in kl_weights else divergence).sum(2)
    bound = objectives.elbo(terms)
    if ratios.scored_log_q is None or not torch.is_grad_enabled():
        return bound, bound
    return bound, bound + (leave_one_out(terms.detach()) * ratios.scored_log_q).mean(0)


def importance_weighted(ratios: Ratios) -> tuple[Tensor, Tensor]:
    """The IWAE bound and its surrogate: DReG for paths (Tucker et al. 2019), VIMCO for scored draws."""
    log_ratios = ratios.log_ratios
    bound, weights = objectives.iwae(log_ratios), log_ratios.detach().softmax(0)
    for path in ratios.paths:
        if path.requires_grad:  # the model's gradient takes each weight once, and q's takes it twice
            path.register_hook(lambda g: g * weights.view(*weights.shape, *[1] * (g.dim() - 2)))
    if ratios.scored_log_q is None or not torch.is_grad_enabled():
        return bound, bound
    return bound, bound + ((_credit(log_ratios.detach()) - weights) * ratios.scored_log_q).sum(0)


def _credit(log_ratios: Tensor) -> Tensor:
    """What the bound loses when a draw is replaced by the others' geometric mean (Mnih and Rezende 2016)."""
    nothing = torch.full_like(log_ratios[:1], -torch.inf)
    before = torch.cat([nothing, log_ratios[:-1].logcumsumexp(0)])
    after = torch.cat([log_ratios[1:].flip(0).logcumsumexp(0).flip(0), nothing])
    stand_in = log_ratios - leave_one_out(log_ratios)
    return log_ratios.logsumexp(0) - torch.stack([before, after, stand_in]).logsumexp(0)
