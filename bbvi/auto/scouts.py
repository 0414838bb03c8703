"""Points spread over the prior, which climb the posterior side by side: one evaluation moves them all."""

from __future__ import annotations

import math
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions.transforms import identity_transform

from bbvi.core.bijections import bijection
from bbvi.core.densities import sample
from bbvi.core.layout import Layout
from bbvi.core.sites import Site
from bbvi.core.target import Request, Target
from bbvi.families.gaussian import Gaussian
from bbvi.torch_state import seeded

FLAT_SPREAD, BOUNDED_SPREAD = 100.0, 3.0  # the widest sd where there is no prior; on a log or logit scale
MEMORY, SUFFICIENT = 10, 0.01  # L-BFGS's pairs; the share of the predicted gain that a step must make
FIRST_STRIDE = 0.1  # in spreads of the scouts; it doubles with each step that climbs
SUMMIT = 1e-4  # nats left to gain
DONE = 0.95  # the share of the scouts that is waited for
OUTSIDE = 3.0  # sds beyond a mode's typical draws
MOST_SCALES = 64  # coordinates that are tried
HOME = 0.5  # sds from a known mode, within which a scout has found nothing new


@dataclass(frozen=True)
class Peaks:
    """Where scouts ended."""

    points: Tensor
    heights: Tensor  # log p(x, z); −∞ where it fails
    settled: Tensor  # at a summit
    home: Tensor  # at the mode that was known

    def take(self, chosen: Tensor | list[int]) -> Peaks:
        return Peaks(*(part[chosen] for part in vars(self).values()))

    def __len__(self) -> int:
        return len(self.points)


class Pair(NamedTuple):
    """A step and the change of slope over it. Where that showed no curvature, its weight is zero."""

    move: Tensor
    bend: Tensor
    weight: Tensor


def dispersed(target: Target, count: int, *keys: int) -> Tensor:
    """Draws from the prior. A vague one's are mostly absurd, so half are pulled toward the model's start."""
    layout, trace = target.layout, target.joint.trace
    points = torch.zeros(count, layout.size)
    views = layout.unpack(*layout.split(points))
    with seeded(*keys), torch.no_grad():
        for site in layout.globals + layout.locals:
            view, prior = views[site.name], trace.priors[site.name]
            if site.recentred or (site.local and layout.rows != trace.rows):
                view.normal_()
                continue
            start, bounded = trace.start[site.name], bijection(prior) is not identity_transform
            offsets = _from_prior(target, site, count)
            power = torch.rand(count, *[1] * start.dim())
            if offsets is None:
                offsets = torch.randn(view.shape) * (BOUNDED_SPREAD if bounded else FLAT_SPREAD)
            else:
                offsets, power = offsets - start, (2 * power).clamp(max=1.0)
            spread = offsets.abs().nan_to_num(math.inf).median(0).values.clamp(min=1.0)
            if bounded:
                offsets = offsets.where(spread < BOUNDED_SPREAD, BOUNDED_SPREAD * torch.randn(view.shape))
                spread = spread.clamp(max=BOUNDED_SPREAD)
            view.copy_(start + (offsets * spread ** (power - 1)).nan_to_num(0.0, 0.0, 0.0))
    return points


def _from_prior(target: Target, site: Site, count: int) -> Tensor | None:
    """Unconstrained draws, with the latents that the prior depends on at their start."""
    trace = target.joint.trace
    prior = trace.priors[site.name]
    shape = (count, trace.rows) if site.local and not prior.batch_shape else (count,)
    with suppress(NotImplementedError, torch.linalg.LinAlgError):
        return bijection(prior, site.centre).inv(sample(prior, shape))
    return None


def likeliest(target: Target, frame: Gaussian, points: Tensor, count: int) -> Tensor:
    """So many of the highest points that lie outside the known mode."""
    found = target(points, {}, Request(isolate=True))
    outside = frame.noise_of(points).norm(dim=1) > OUTSIDE + math.sqrt(points.shape[1])
    heights = (found.prior + found.likelihood).nan_to_num(-math.inf, -math.inf).where(outside, -math.inf)
    return points[heights.topk(count).indices]


def partly(points: Tensor, known: Tensor, free: Tensor, random: torch.Generator) -> Tensor:
    """The ``known`` point with a few of its ``free`` numbers taken from each of these, most often one."""
    ranks = (torch.rand(points.shape, generator=random) + ~free).argsort().argsort()
    counts = free.sum() ** torch.rand(len(points), 1, generator=random).square()
    return points.where(free & (ranks < counts.floor()), known)


def ordinary(layout: Layout) -> Tensor:
    """The coordinates that are not those of group effects or locals."""
    sites = [site for site in layout.globals if not (site.recentred or site in layout.effects)]
    return layout.pack({site.name: torch.ones(()) for site in sites}).bool()


def group_scales(target: Target, frame: Gaussian, random: torch.Generator) -> Tensor:
    """The coordinates that scale a hierarchy's effects. Along them the peak is far out, on a curved ridge."""
    held, tried = torch.zeros_like(frame.loc).bool(), ordinary(target.layout).nonzero()[:MOST_SCALES, 0]
    if target.layout.recentred:
        points = frame.loc.repeat(1 + len(tried), 1)
        points[1 + torch.arange(len(tried)), tried] += frame.sd()[tried]
        for placed in target(points, {}, Request(record=random, isolate=True)).placed.values():
            log_scales = placed[..., 1].reshape(len(points), -1)
            held[tried] |= ~log_scales[1:].isclose(log_scales[0]).all(1)
    return held


def climb(
    target: Target, frame: Gaussian, points: Tensor, steps: int, held: Tensor, *, prior: bool = True
) -> Peaks:
    """L-BFGS for each point, in the coordinates that ``frame`` whitens. The ``held`` ones stay.

    The first point is on the known mode, and any other that comes near it is home. Without the
    ``prior`` they climb the likelihood alone.
    """
    count, place = len(points), frame.noise_of(points)
    spread = (points - frame.loc).abs().median(0).values + frame.sd() / (1 if count > 1 else FIRST_STRIDE)
    nudges = None if prior else torch.zeros_like(points)  # their gradient is the likelihood's
    request = Request(gradient=True, isolate=True, often=count > 1, nudges=nudges)
    fixed = torch.linalg.qr(frame.whiten((held.nonzero() == torch.arange(len(held))).to(place.dtype)).T).Q

    def measure(places: Tensor) -> tuple[Tensor, Tensor]:
        found = target(frame.loc + frame.times(places), {}, request)
        assert found.gradient is not None
        height, slope = (
            (found.likelihood + (found.prior if prior else 0))[:, None],
            frame.whiten(found.gradient),
        )
        usable = (height + _dot(slope, slope)).isfinite()
        return height.where(usable, -math.inf), (slope - slope @ fixed @ fixed.T).where(usable, 0.0)

    height, slope = measure(place)
    pairs: deque[Pair] = deque(maxlen=MEMORY)
    scale, rate, stride = torch.ones(count, 1), torch.ones(count, 1), torch.full((count, 1), FIRST_STRIDE)
    for step in range(steps + 1):
        direction = _direction(slope, pairs, scale)
        gain = _dot(direction, slope)
        settled = (gain < torch.where(scale == 1, SUMMIT**2, SUMMIT))[:, 0]  # at first it knows no curvature
        done = settled | (rate * gain < SUMMIT**2)[:, 0]  # or stuck
        home = (place - place[0]).norm(dim=1) < HOME
        if step == steps or (done[0] and (done | home).sum() >= DONE * count):
            break
        rate = rate.minimum(stride / (frame.times(direction) / spread).abs().amax(1, keepdim=True))
        move = rate * direction
        higher, steeper = measure(place + move)
        rose, bend = higher > height + SUFFICIENT * rate * gain, slope - steeper
        curved = rose & ((curvature := _dot(move, bend)) > 0)
        pairs.append(Pair(move, bend, curvature.reciprocal().where(curved, 0.0)))
        scale = (curvature / _dot(bend, bend)).where(curved, scale)
        place, slope = (place + move).where(rose, place), steeper.where(rose, slope)
        height, stride = higher.where(rose, height), (2 * stride).where(rose, stride)
        rate = torch.where(curved, 1.0, torch.where(rose, 4 * rate, rate / 4))
    return Peaks(frame.loc + frame.times(place), height[:, 0], settled & height[:, 0].isfinite(), home)


def _direction(slope: Tensor, pairs: deque[Pair], scale: Tensor) -> Tensor:
    """L-BFGS's two loops."""
    shares = []
    for move, bend, weight in reversed(pairs):
        shares.append(weight * _dot(move, slope))
        slope = slope.addcmul(shares[-1], bend, value=-1)
    direction = scale * slope
    for move, bend, weight in pairs:
        direction = direction.addcmul(shares.pop() - weight * _dot(bend, direction), move)
    return direction.nan_to_num(0.0, 0.0, 0.0)


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(1, keepdim=True)
