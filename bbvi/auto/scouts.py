"""Points spread over the prior, which climb the posterior side by side: one evaluation moves them all."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributions.transforms import identity_transform

from bbvi.core.bijections import bijection
from bbvi.core.densities import sample
from bbvi.core.sites import Site
from bbvi.core.target import Request, Target
from bbvi.families.gaussian import Gaussian
from bbvi.torch_state import seeded

FLAT_SPREAD, BOUNDED_SPREAD = 100.0, 3.0  # the widest sd where there is no prior; on a log or logit scale
MEMORY = 8  # L-BFGS's pairs
FIRST_STRIDE = 0.1  # in spreads of the scouts; it doubles with each step that climbs
SUMMIT = 1e-4  # nats left to gain
DONE = 0.95  # the share of the scouts that is waited for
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


def climb(target: Target, frame: Gaussian, points: Tensor, steps: int, *, prior: bool = True) -> Peaks:
    """L-BFGS for each point, in the coordinates that ``frame`` whitens.

    The first point is on the known mode, and any other that comes near it is home. Without the
    ``prior`` they climb the likelihood alone.
    """
    count, size = points.shape
    spread = (points - frame.loc).abs().median(0).values + frame.sd() / (1 if count > 1 else FIRST_STRIDE)
    place = frame.noise_of(points)
    request = Request(
        gradient=True, isolate=True, often=count > 1, nudges=None if prior else torch.zeros_like(points)
    )
    height, slope = _measure(target, frame, place, request)
    moves, bends = torch.zeros(2, count, MEMORY, size)
    scale, rate, stride = torch.ones(count), torch.ones(count), torch.full((count,), FIRST_STRIDE)
    for step in range(steps + 1):
        direction = _direction(slope, moves, bends, scale)
        gain = (direction * slope).sum(1)
        settled = (gain < SUMMIT) & (moves[:, -1].any(1) | (gain < SUMMIT**2))
        home = (place - place[0]).norm(dim=1) < HOME
        done = settled | (rate * gain < SUMMIT**2)  # or stuck
        if step == steps or (done[0] and (done | home).sum() >= DONE * count):
            break
        rate = rate.minimum(stride / (frame.times(direction) / spread).abs().amax(1))
        move = rate[:, None] * direction
        higher, steeper = _measure(target, frame, place + move, request)
        rose = higher > height + 0.01 * rate * gain
        bend = slope - steeper
        curvature = (move * bend).sum(1)
        curved = rose & (curvature > 0)
        moves, bends = (
            torch.cat([old[:, 1:], new[:, None]], 1).where(curved[:, None, None], old)
            for old, new in ((moves, move), (bends, bend))
        )
        scale = (curvature / bend.square().sum(1)).where(curved, scale)
        place, slope = (place + move).where(rose[:, None], place), steeper.where(rose[:, None], slope)
        height, stride = higher.where(rose, height), (2 * stride).where(rose, stride)
        rate = torch.where(curved, 1.0, torch.where(rose, 4 * rate, rate / 4))
    return Peaks(frame.loc + frame.times(place), height, settled & height.isfinite(), home)


def _measure(target: Target, frame: Gaussian, places: Tensor, request: Request) -> tuple[Tensor, Tensor]:
    found = target(frame.loc + frame.times(places), {}, request)
    assert found.gradient is not None
    height = found.likelihood + (found.prior if request.nudges is None else 0)
    slope = frame.whiten(found.gradient)
    usable = (height + slope.square().sum(1)).isfinite()
    return height.where(usable, -math.inf), slope.where(usable[:, None], 0.0)


def _direction(slope: Tensor, moves: Tensor, bends: Tensor, scale: Tensor) -> Tensor:
    """L-BFGS's two loops, each as a triangular solve. Pairs that are still zero count for nothing."""
    products, column = moves @ bends.mT, slope[..., None]
    diagonal = products.diagonal(dim1=1, dim2=2)
    diagonal += diagonal == 0
    first = torch.linalg.solve_triangular(products, moves @ column, upper=True)
    column = scale[:, None, None] * (column - bends.mT @ first)
    second = torch.linalg.solve_triangular(
        products.mT, diagonal[..., None] * first - bends @ column, upper=False
    )
    return (column + moves.mT @ second)[..., 0]
