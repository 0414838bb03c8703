"""Measuring the data's pull on each re-centred latent (see `core.centring`)."""

from __future__ import annotations

import torch

from bbvi.core.centring import Pull
from bbvi.core.target import Request, Target
from bbvi.families.family import Family

DRAWS = 32
NUDGE = 0.1  # in sds of the latent under q


def recentre(target: Target, family: Family, random: torch.Generator) -> Family:
    """Set the joint's pulls, and return the family to go on from, in the new coordinates.

    The curvature comes from nudging every element up or down at random and seeing how its gradient answers.
    """
    layout = target.layout
    draws = family.draw(family.noise(DRAWS, random))
    places = target(draws.points, draws.labels, Request(record=random)).unconstrained
    if not places:
        return family
    sizes = layout.pack({name: NUDGE * value.std(0) for name, value in places.items()})
    nudges = sizes * (2 * torch.randint(2, draws.points.shape, generator=random) - 1)
    up, down = (
        target(draws.points, draws.labels, Request(gradient=True, nudges=sign * nudges)).gradient
        for sign in (1, -1)
    )
    assert up is not None
    assert down is not None
    precision = ((down - up) / (2 * nudges)).mean(0).nan_to_num(0.0, 0.0, 0.0).clamp(min=0)
    middle = layout.pack({name: value.mean(0) for name, value in places.items()})
    shift = torch.where(precision > 0, (up + down).mean(0) / 2 + precision * middle, 0.0).nan_to_num(
        0.0, 0.0, 0.0
    )
    parts = layout.unpack(*layout.split(torch.stack([precision, shift])))
    target.joint.pulls = {name: Pull(*parts[name].clone()) for name in places}
    moved = layout.pack(dict.fromkeys(places, torch.ones(()))).bool()
    return Family(family.frame.reset(moved), family.logits)
