"""Where q starts, and in what units its parameters move."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from bbvi import distributed
from bbvi.amortized.guide import Guide
from bbvi.auto.inference import BlackBox
from bbvi.core.bijections import bijection
from bbvi.core.joint import Joint
from bbvi.core.latent import Values
from bbvi.core.layout import Layout
from bbvi.core.sites import Trace
from bbvi.data.dataset import Batch, Dataset
from bbvi.families.encoder_globals import Globals
from bbvi.settings import Settings
from bbvi.torch_state import generator

SAMPLE_ROWS = 1000
PILOT_LATENTS, PILOT_STEPS, PILOT_DRAWS = 20_000, 400, 1000
LOCAL_WIDTH, GLOBAL_WIDTH = 0.2, 0.02  # of q's first sd, as a share of the prior's


def start(guide: Guide, shared: Globals, joint: Joint, data: Dataset, seed: int) -> None:
    """From a black-box fit to a few rows if the model is wholly Bayesian and small; else from its priors."""
    layout, model = Layout(guide.sites.values(), 0), guide.model
    piloted = shared.lower is not None and not any(p.requires_grad for p in model.parameters())
    most = max(20, PILOT_LATENTS // max(1, layout.width)) if piloted else SAMPLE_ROWS
    rows = data.random_rows(min(SAMPLE_ROWS, most), seed)
    batch = data.batch(rows)
    trace = _best_start(joint, batch, seed) if not piloted else joint.traced(batch, {})
    draws = _pilot(guide, data.subset(rows), trace, seed) if piloted else {}
    if layout.globals and all(site.name in draws for site in layout.globals):
        points = torch.cat([draws[site.name].reshape(PILOT_DRAWS, -1) for site in layout.globals], 1)
        covariance = torch.atleast_2d(points.T.cov())
        frame = torch.linalg.cholesky(covariance + (1e-4 * covariance.diagonal() + 1e-30).diag())
        shared.calibrate(points.mean(0), frame, math.sqrt(len(rows) / len(data)))
    elif layout.globals:
        origin = layout.pack({site.name: trace.start[site.name] for site in layout.globals})
        spread = layout.pack({k: v for k, v in trace.spread.items() if not guide.sites[k].local}, 1.0)
        frame = spread.clamp(max=1.0)
        shared.calibrate(origin, frame if shared.lower is None else frame.diag(), GLOBAL_WIDTH)
    factors, units = {}, {}
    for site in guide.encoder.sites:
        if site.categories:
            factors[site.name] = trace.logits[site.name].mean(0).clamp(min=-30.0)
            continue
        if (own := draws.get(site.name)) is not None:
            loc, unit, scale = own.mean((0, 1)), own.std((0, 1)), own.std(0).mean(0)
        else:
            loc = trace.start[site.name].mean(0)
            unit = trace.spread.get(site.name, torch.ones(1)).mean(0).expand_as(loc)
            scale = LOCAL_WIDTH * unit
        factors[site.name], units[site.name] = torch.stack([loc, scale.log()], -1), unit
    guide.encoder.calibrate(guide.inputs(batch), factors, units)


def _pilot(guide: Guide, data: Dataset, trace: Trace, seed: int) -> Values:
    """Unconstrained draws of the continuous latents."""
    guide.model.explicit_locals = False
    try:
        with distributed.among(1):
            fit = BlackBox(guide.model, data, Settings(seed, family="structured"))  # type: ignore[arg-type]
            fit.begin()
            for index in range(PILOT_STEPS):
                if not fit.finished:
                    fit.step(index)
            values = fit.conclude().approximation.sample(PILOT_DRAWS, seed)
    finally:
        guide.model.explicit_locals = True
    continuous = [name for name in values if not guide.sites[name].categories]
    free = {name: bijection(trace.priors[name]).inv(values[name].to(data.device)) for name in continuous}
    return {name: draws for name, draws in free.items() if draws.isfinite().all()}


def _best_start(joint: Joint, batch: Batch, seed: int) -> Trace:
    traces = [joint.traced(batch, given) for given in joint.model.starts(batch, generator(seed, 0))]
    summed = {site.name for site in joint.summable()} if traces else set()

    def log_joint(trace: Trace) -> Tensor:
        terms = joint({name: value[None] for name, value in trace.start.items() if name not in summed}, batch)
        return sum(term.sum() for term in terms[:4]).nan_to_num(-math.inf)  # type: ignore[union-attr]

    return max(traces, key=lambda trace: log_joint(trace).item()) if traces else joint.traced(batch, {})
