"""Fresh draws from q, weighted toward the posterior, and what their weights say about q."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from bbvi import objectives
from bbvi.core.latent import Values
from bbvi.core.target import Request, Target
from bbvi.diagnostics import limits
from bbvi.diagnostics.psis import khat_limit, smoothed_weights
from bbvi.families.family import Family, Noise
from bbvi.objectives.estimator import log_ratios
from bbvi.torch_state import resolves

TAIL_DRAWS, TAIL_SPAN = 64, 1.5  # the span is in log radius


@dataclass
class Importance:
    """A draw at which the density fails is dropped, so q is in effect cut down to where it works."""

    values: Values
    noise: Tensor
    labels: Values
    log_ratios: Tensor
    weights: Tensor
    failed: float  # the share of draws dropped
    elbo: float
    elbo_se: float
    khat: float
    log_evidence: float

    @property
    def effective_draws(self) -> float:
        return 1 / self.weights.square().sum().item()

    @property
    def efficiency(self) -> float:
        return self.effective_draws / len(self.weights)

    @property
    def resolved(self) -> bool:
        """Log ratios that are rounded by a nat or more give even weights whatever q is."""
        return resolves(self.log_ratios.median().item(), self.log_ratios.dtype)

    @property
    def even(self) -> bool:
        return self.resolved and self.efficiency > limits.EVEN_EFFICIENCY

    @property
    def usable(self) -> bool:
        """Whether the weights can correct q."""
        converges = self.even or self.khat < khat_limit(len(self.weights))
        return self.resolved and converges and self.effective_draws >= limits.LEAST_ESS

    @property
    def safe(self) -> bool:
        """Whether they are so even that q is unlikely to have missed anything."""
        finite_variance = self.khat < limits.SAFE_KHAT and self.efficiency > limits.SAFE_EFFICIENCY
        return self.even or (self.usable and finite_variance)


def weigh(target: Target, family: Family, count: int, random: torch.Generator) -> Importance:
    noise = family.noise(count, random)
    with torch.no_grad():
        estimate = log_ratios(target, family, noise, Request(record=random, isolate=True))
    usable = estimate.log_ratios.isfinite()
    if usable.sum() < len(usable) / 4:
        raise FloatingPointError
    kept = usable.double().mean().item()
    ratios = estimate.log_ratios[usable] + math.log(kept)
    elbo = objectives.elbo(ratios)
    pairs = torch.where(usable, estimate.log_ratios + math.log(kept), elbo).view(2, -1).mean(0)
    weights, khat = smoothed_weights(ratios)
    rows = slice(None) if kept == 1 else usable
    return Importance(
        {name: value[rows] for name, value in estimate.evaluation.values.items()},
        noise.normal[rows],
        {name: value[rows] for name, value in estimate.draws.labels.items()},
        ratios,
        weights,
        1 - kept,
        elbo.item(),
        pairs.std().item() / math.sqrt(len(pairs)),
        khat,
        objectives.iwae(ratios).item(),
    )


@torch.no_grad()
def unseen_variance(target: Target, family: Family, seen: Importance, random: torch.Generator) -> float:
    """The share of the posterior's variance that lies farther out than any of q's draws went.

    Weights can be even as far as q reaches, and a tail still be heavy. So a few draws are stretched to
    radii that are log-uniform beyond that reach, and weighed against that distribution instead of q.
    """
    count, size = min(TAIL_DRAWS, len(seen.noise) // 4), seen.noise.shape[1]
    reach = seen.noise.norm(dim=1).max()
    radii = reach * (TAIL_SPAN * (torch.arange(count) + torch.rand(count, generator=random)) / count).exp()
    noise = radii[:, None] * torch.nn.functional.normalize(seen.noise[:count], dim=1)
    ratios = log_ratios(target, family, Noise(noise, {}), Request(isolate=True)).log_ratios
    # q's density of the log radius, over the stretched draws'.
    odds = size * radii.log() - radii**2 / 2 - (size / 2 - 1) * math.log(2) - math.lgamma(size / 2)
    weights = (ratios - seen.log_evidence + odds).nan_to_num(
        -math.inf, -math.inf, -math.inf
    ).exp() * TAIL_SPAN
    return (weights * radii**2 / size).mean().item()


def bridge(from_q: Tensor, from_posterior: Tensor) -> float:
    """log p(x) from the log ratios of draws from both (Meng and Wong 1996)."""
    from_posterior = from_posterior.flatten()
    odds = math.log(len(from_posterior) / len(from_q))
    estimate = (from_q.median() + from_posterior.median()) / 2
    for _ in range(25):
        up = logsigmoid(from_q - estimate + odds).logsumexp(0)
        estimate = estimate + (up - logsigmoid(estimate - from_posterior - odds).logsumexp(0)) / 2
    return estimate.item()
