"""One diagnosis from those of the posterior's modes, each checked on its own share of the density."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from bbvi.core.approximation import Pool
from bbvi.diagnostics.limits import LEAST_JUDGED
from bbvi.diagnostics.verdict import Diagnosis
from bbvi.torch_state import CPU, derived_seed


def masses(modes: list[Diagnosis]) -> Tensor:
    return torch.tensor([mode.log_evidence for mode in modes], dtype=torch.float64, device=CPU).softmax(0)


def pooled(modes: list[Diagnosis]) -> Diagnosis:
    """Weighted by their evidence, and reliable only if each that matters is."""
    if len(modes) == 1:
        return modes[0]
    weighted = sorted(zip(masses(modes).tolist(), modes, strict=True), key=lambda pair: -pair[0])
    judged = [mode for mass, mode in weighted if mass >= LEAST_JUDGED]
    worst = min(judged, key=lambda mode: (mode.reliable, not mode.remark))
    importance = replace(
        worst.importance,
        elbo=_log_total([mode.importance.elbo for mode in modes]),
        elbo_se=math.hypot(*(mass * mode.importance.elbo_se for mass, mode in weighted)),
        khat=max(mode.importance.khat for mode in judged),
        failed=sum(mass * mode.importance.failed for mass, mode in weighted),
    )
    return replace(
        worst,
        importance=importance,
        pool=_mixed([(mass, mode.pool) for mass, mode in weighted]),
        log_evidence=_log_total([mode.log_evidence for mode in modes]),
        effective_draws=1 / sum(mass**2 / mode.effective_draws for mass, mode in weighted),
        parts=[part for _, mode in weighted for part in mode.parts],
    )


def _log_total(logs: list[float]) -> float:
    return torch.tensor(logs, dtype=torch.float64).logsumexp(0).item()


def _mixed(parts: list[tuple[float, Pool]]) -> Pool:
    def refill(count: int, seed: int) -> Pool:
        """Each mode that can makes as many draws as its mass calls for."""
        wanted = ((mass, pool, math.ceil(mass * count)) for mass, pool in parts)
        fuller = [
            (mass, pool.refill(n, derived_seed(seed, k)) if pool.refill and n > len(pool.weights) else pool)
            for k, (mass, pool, n) in enumerate(wanted)
        ]
        return Pool(*_mixed(fuller).weighted())

    draws = {name: torch.cat([pool.draws[name] for _, pool in parts]) for name in parts[0][1].draws}
    return Pool(draws, torch.cat([mass * pool.weights for mass, pool in parts]), refill)
