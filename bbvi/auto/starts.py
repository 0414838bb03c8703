"""Where black-box inference sets out from."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor
from torch.distributions import MixtureSameFamily

from bbvi.core.checks import failure
from bbvi.core.latent import Values
from bbvi.core.sites import Trace
from bbvi.core.target import Request, Target
from bbvi.data.dataset import FILLED, Batch
from bbvi.errors import InputError
from bbvi.families.family import Family
from bbvi.families.gaussian import Gaussian, Structure
from bbvi.objectives.estimator import Estimator
from bbvi.torch_state import generator, resolves

WIDTHS = (1e-1, 1e-2, 1e-3, 1e-5, 1e-8)  # tried for q's first sd
# Of a symmetric start: in prior sds, and the most that one of those counts for.
SHAKES = ((0.01, 1.0), (1.0, 1.0), (1.0, 10.0))
PLACINGS = 3
MOST_RACED = 10
RESCUES = 40


def candidates(
    estimator: Estimator, structure: Structure, seed: int, given: Values | None, *, alone: bool = False
) -> list[Family]:
    """A narrow q at each of the model's starts, or at the one ``given``; the best first.

    A model with no starts of its own gets a few guesses, or one ``alone`` if scouts will try the rest.
    """
    target, random = estimator.target, generator(seed, 0)
    joint, layout = target.joint, target.layout
    batch = joint.probe
    if batch.size < len(target.data) and any(
        site.local and site not in target.summed for site in joint.sites.values()
    ):
        batch = target.data.whole()
    default = joint.trace if batch is joint.probe else joint.traced(batch, {})
    traces = [joint.traced(batch, each) for each in ([given] if given else joint.model.starts(batch, random))]

    def at(trace: Trace, jitter: float = 0.0, widest: float = 1.0) -> tuple[float, Family]:
        spread = layout.pack(default.spread, 1.0)
        shake = jitter * spread.clamp(max=widest) * torch.randn(layout.size, generator=random)
        frame = Gaussian.diagonal(layout.pack(trace.start) + shake, spread.clamp(max=1.0), structure)
        return narrow_enough(target, Family(frame, _first_logits(target, trace)), random)

    starts = [at(trace) for trace in traces]
    if not traces:
        placed = [at(trace) for trace in on_the_data(target, batch, random)]
        starts = sorted(placed, key=lambda start: -start[0])[:PLACINGS]
        symmetric = _components(target) or _is_symmetric(target, default)
        starts += (
            [at(default, *shake) for shake in SHAKES[: 1 if starts or alone else None]]
            if symmetric
            else [at(default)]
        )
        starts = [max(starts, key=lambda start: start[0])] if alone else starts
    if not any(resolves(bound, torch.float64) for bound, _ in starts):  # at or near overflow
        shaken = [at(default, (attempt + 1) / 4) for attempt in range(RESCUES)]
        starts = [max(starts + shaken, key=lambda start: start[0])]
    if not (starts := [start for start in starts if start[0] > -math.inf]):
        labels = {site.name: default.start[site.name] for site in target.discrete}
        inputs = {site.name: default.start[site.name] for site in layout.globals + layout.locals}
        raise failure(joint, target.data, inputs | labels, target.batch_size)
    return [family for _, family in sorted(starts, key=lambda start: -start[0])[:MOST_RACED]]


def _components(target: Target) -> int:
    """How many, if the model is a mixture."""
    if isinstance(output := target.joint.trace.output, MixtureSameFamily):
        return output.mixture_distribution.param_shape[-1]
    return target.summed[0].categories if target.summed else 0


def on_the_data(target: Target, batch: Batch, random: torch.Generator) -> Iterator[Trace]:
    """Starts in which a latent with an entry for each component sits on observations that lie far apart."""
    joint, components = target.joint, _components(target)
    observed = batch.get(FILLED, batch.get(joint.model.observed or ""))
    if not components or observed is None:
        return
    rows = observed.reshape(batch.size, -1).to(torch.get_default_dtype())
    choices = [rows[rows[:, 0].argsort()[((torch.arange(components) + 0.5) * len(rows) / components).long()]]]
    for _ in range(PLACINGS):
        chosen = rows[torch.randint(len(rows), (1,), generator=random)]
        while len(chosen) < components:
            distances = torch.cdist(rows, chosen).amin(1).square() + 1e-300
            chosen = torch.cat([chosen, rows[torch.multinomial(distances, 1, generator=random)]])
        choices.append(chosen[chosen[:, 0].argsort()])
    for site in joint.sites.values():
        if not (site.local or site.categories) and site.shape == (components, *observed.shape[1:]):
            for chosen in choices:
                with suppress(InputError):  # outside its support
                    yield joint.traced(batch, {site.name: chosen.view(site.shape)})


def _first_logits(target: Target, start: Trace) -> Values:
    """The priors', less the values of a single discrete global that the data rules out."""
    logits = {site.name: start.logits[site.name] for site in target.discrete}
    for site in [site for site in target.discrete if not site.local and site.size == 1]:
        count = site.categories
        labels = {name: start.start[name].expand(count, *start.start[name].shape) for name in logits}
        labels[site.name] = torch.arange(count).view(count, *site.shape)
        points = target.layout.pack(start.start).expand(count, -1)
        if (possible := target(points, labels, Request(isolate=True)).likelihood.isfinite()).any():
            logits[site.name] = logits[site.name].where(possible, -math.inf)
    return logits


def _is_symmetric(target: Target, start: Trace) -> bool:
    """Equal components, or factors that multiply each other at zero, sit on a saddle that steps keep to."""
    layout, labels = target.layout, {site.name: start.start[site.name][None] for site in target.discrete}
    if not start.differentiable or layout.size < 2:
        return False
    # Effects at exactly zero would hide their scales, which would then look alike.
    effects = layout.pack({name: torch.ones(()) for name, site in start.sites.items() if site.recentred})
    point = layout.pack(start.start) + 0.01 * effects * torch.arange(layout.size).cos()
    gradient = target(point[None], labels, Request(gradient=True)).gradient
    assert gradient is not None
    parts = layout.unpack(*layout.split(gradient))
    vectors = [parts[site.name].flatten() for site in layout.globals if site.size > 1]
    flat = not gradient.any() and len(parts) == 1  # a lone vector that starts at its mode
    return not flat and any((vector == vector[0]).all() for vector in vectors)


def narrow_enough(target: Target, family: Family, random: torch.Generator) -> tuple[float, Family]:
    """The ELBO of the best of a few widths, up to a constant, and the family of that width."""
    frame, widths = family.frame, torch.tensor(WIDTHS)
    draws = family.draw(family.noise(2, random))
    offsets = (widths[:, None, None] * (draws.points - frame.loc)).flatten(0, 1)
    labels = {name: torch.cat([value] * len(widths)) for name, value in draws.labels.items()}
    found = target(frame.loc + offsets, labels, Request(isolate=True))
    bounds: Tensor = (found.prior + found.likelihood).view(-1, 2).mean(1) + len(frame.loc) * widths.log()
    bound, best = bounds.nan_to_num(-math.inf, -math.inf, -math.inf).max(0)
    return bound.item(), Family(frame.narrowed(WIDTHS[best]), family.logits)
