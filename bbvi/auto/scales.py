"""Finding a model's scales: the few latents on which the curvature of all the others depends."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.distributions.transforms import identity_transform

from bbvi.core.bijections import bijection
from bbvi.core.target import Request, Target
from bbvi.families.gaussian import Gaussian

LONGEST_SCALE, MOST_SCALES = 10, 12  # elements of one latent, and of all; the search costs their square
# The squared change of the whitened Hessian over one sd of a latent. The scale of a centred prior has 2.
STRONG, NEGLIGIBLE = 0.25, 1e-9
PROBES = 8
DISTANCES = (3.0, 30.0, 300.0)  # in sds, of the points at which concavity is tested
ITERATIONS, MARGIN = 4, 1.1  # of that test's conjugate gradients; for the error of its differences


def find_scales(target: Target, frame: Gaussian, random: torch.Generator) -> dict[int, float]:
    """Their coordinates, each with its effect on the curvature.

    A short, bounded latent with a fixed prior is a scale if it has any effect. An unbounded one, such as a
    log scale, must spoil the density's concavity, which an intercept does not. Where the model does bound its
    scales, it must also have a strong effect, with the same sign in many directions.
    """
    places, short = target.layout.places(), [s for s in target.layout.globals if s.size <= LONGEST_SCALE]
    fixed = [site.name for site in short if _is_bounded(target, site.name) and not site.recentred]
    others = sorted((name for name in places if name not in fixed), key=lambda name: len(places[name]))
    free = [site.name for site in short if site.name in others[:-1]]
    bounded, unbounded = ([j for name in names for j in places[name].tolist()] for names in (fixed, free))
    if not others:
        return {}
    scales = {
        j: square for j, square, _ in _effects(target, frame, bounded, [], random) if square > NEGLIGIBLE
    }
    suspects, mixed = _spoilers(target, frame, unbounded, bounded, random), bool(scales)
    for j, square, trace in _effects(target, frame, suspects, list(scales), random):
        if not mixed or STRONG < square < trace * trace / 2:
            scales[j] = square
    return dict(sorted(scales.items(), key=lambda item: -item[1])[:MOST_SCALES])


def _is_bounded(target: Target, name: str) -> bool:
    return bijection(target.joint.trace.priors[name]) is not identity_transform


def gradients(target: Target, points: Tensor) -> Tensor:
    """For points with any leading axes."""
    found = target(points.flatten(0, -2), {}, Request(gradient=True, isolate=True, padded=True)).gradient
    assert found is not None
    return found.view(points.shape)


def _effects(
    target: Target, frame: Gaussian, coordinates: list[int], held: list[int], random: torch.Generator
) -> list[tuple[int, float, float]]:
    """Each with the squared norm and the trace of the change in the whitened Hessian of all but ``held``."""
    if not coordinates:
        return []
    size = len(frame.loc)
    noise = torch.randn(PROBES, size, generator=random)
    axes = torch.linalg.qr(frame.whiten(_units(held, size)).T)[0]
    moves, steps = (
        frame.times(noise - noise @ axes @ axes.T),
        frame.conditional_sd() * _units(coordinates, size),
    )
    corners = torch.stack([a * steps[:, None] + b * moves for a in (0.5, -0.5) for b in (a, -a)])
    found = gradients(target, frame.loc + corners)
    change = frame.whiten((found[0] - found[1] + found[2] - found[3]).flatten(0, 1))
    change = (change - change @ axes @ axes.T).view(-1, PROBES, size)
    squares, traces = (product.sum(2).mean(1).tolist() for product in (change.square(), change * noise))
    return list(zip(coordinates, squares, traces, strict=True))


def _spoilers(
    target: Target, frame: Gaussian, coordinates: list[int], held: list[int], random: torch.Generator
) -> list[int]:
    """Those whose curvature turns negative, somewhere, once the rest follow them: Hⱼⱼ < Hⱼᵤ Hᵤᵤ⁻¹ Hᵤⱼ."""
    if not coordinates:
        return []
    size, sd = len(frame.loc), frame.conditional_sd()
    rest, nudge = 1 - _units(coordinates + held, size).sum(0), torch.finfo(sd.dtype).eps ** 0.25
    away = torch.tensor(DISTANCES)[:, None, None] * rest * sd * torch.randn(size, generator=random)
    units = _units(coordinates, size).expand(len(away), -1, -1)

    def product(vectors: Tensor) -> Tensor:
        found = sd * gradients(
            target, frame.loc + away + nudge * sd * torch.cat([0 * vectors[:, :1], vectors], 1)
        )
        return (found[:, :1] - found[:, 1:]) / nudge

    columns = product(units)
    residual = direction = rest * columns
    explained = torch.zeros(*units.shape[:2], 1)
    for _ in range(ITERATIONS):
        unit, square = torch.nn.functional.normalize(direction, dim=2), residual.square().sum(2, keepdim=True)
        image = rest * product(unit)
        slope = (residual * unit).sum(2, keepdim=True)
        length = (slope / (unit * image).sum(2, keepdim=True)).nan_to_num(0.0, 0.0, 0.0).clamp(min=0)
        explained, residual = explained + length * slope, residual - length * image
        direction = (residual + residual.square().sum(2, keepdim=True) / square * direction).nan_to_num(0.0)
    own = (columns * units).sum(2)
    spoils = ((explained[..., 0] > MARGIN * own) & (explained[..., 0] > nudge)).any(0)
    return [j for j, spoiled in zip(coordinates, spoils.tolist(), strict=True) if spoiled]


def _units(coordinates: list[int], size: int) -> Tensor:
    return (torch.tensor(coordinates)[:, None] == torch.arange(size)).to(torch.get_default_dtype())
