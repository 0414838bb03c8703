"""Measuring the data's pull on each re-centred latent (see `core.centring`)."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from bbvi.core.centring import Pull
from bbvi.core.latent import Values
from bbvi.core.target import Evaluation, Request, Target
from bbvi.families.family import Draws, Family

NUDGE = 0.1  # in sds of the latent under q
DEPTH = 3  # levels of a hierarchy that are put back after a change
MOST_PARENTS, MOST_PAIRS = 300, 2**20
PROBE_BUDGET = 0.25  # nominal seconds
OVERLAP = 0.3  # the share of a parent's curvature that its children must be able to take over


def recentre(target: Target, family: Family, random: torch.Generator) -> Family:
    """Set the joint's pulls, and return the family to go on from, in the new coordinates.

    The curvature comes from nudging every element up or down at random and seeing how its gradient answers.
    """
    layout, joint = target.layout, target.joint
    draws = family.draw(family.noise(target.affordable(0.02, 8, 32), random))
    placed = target(draws.points, draws.labels, Request(record=random)).placed
    if not placed:
        return family
    sizes = layout.pack({name: NUDGE * value[..., 0].std(0) for name, value in placed.items()})
    nudges = sizes * (2 * torch.randint(2, draws.points.shape, generator=random) - 1)
    up, down = (
        _gradient(target(draws.points, draws.labels, Request(True, nudges=n))) for n in (nudges, -nudges)
    )
    moments = torch.stack([((down - up) / (2 * nudges)).mean(0), (up + down).mean(0) / 2])
    parts = layout.unpack(*layout.split(moments.nan_to_num(0.0, 0.0, 0.0)))
    precision = {name: parts[name][0].clamp(min=0) for name in placed}
    middle = {name: value[..., 0].mean(0) for name, value in placed.items()}
    links = _links(target, family, draws, sizes, precision, placed, random)
    joint.pulls = {}
    for name in placed:
        shift = (parts[name][1] + precision[name] * middle[name]).where(precision[name] > 0, 0.0)
        for parent, link in links[name].items():
            shift = shift + link @ middle[parent].flatten()
        joint.pulls[name] = Pull(precision[name], shift, links[name])
    moved = layout.pack(dict.fromkeys(placed, torch.ones(()))).bool()
    frame, labels = family.frame.reset(moved), {name: value[:1] for name, value in draws.labels.items()}
    # e = 0 is a full Newton step from the old mean, which may overshoot: put each latent back where it was.
    for _ in range(min(len(placed), DEPTH)):
        now = target(frame.loc[None], labels, Request(record=random)).placed
        back = {
            k: (middle[k] - v[0, ..., 0]) / v[0, ..., 1].exp()
            for k, v in now.items()
            if not joint.sites[k].joint
        }
        frame = replace(frame, loc=frame.loc + layout.pack(back).nan_to_num(0.0, 0.0, 0.0))
    return Family(frame, family.logits)


def _links(
    target: Target,
    family: Family,
    draws: Draws,
    sizes: Tensor,
    precision: Values,
    placed: Values,
    random: torch.Generator,
) -> dict[str, Values]:
    """For each latent, how the data ties it to smaller sets of effects declared before it, as in nesting.

    The children then follow their parents, whose ``precision`` is cut to what the children cannot take over.
    """
    layout, order = target.layout, list(placed)
    links: dict[str, Values] = {name: {} for name in placed}
    for parent in layout.effects:
        later = order[order.index(parent.name) + 1 :] if parent.name in placed and not parent.joint else []
        children = [s for s in layout.effects + layout.locals if s.name in later and not s.joint]
        children = [
            s for s in children if parent.size <= precision[s.name].numel() <= MOST_PAIRS / parent.size
        ]
        if not children or parent.size > MOST_PARENTS or target.cost(parent.size) > PROBE_BUDGET:
            continue
        # One run at q's mean, then one for each of the parent's elements nudged on its own.
        columns = layout.pack({parent.name: torch.ones(())}).nonzero()[:, 0]
        nudges = torch.zeros(parent.size + 1, layout.size)
        nudges[torch.arange(1, parent.size + 1), columns] = sizes[columns]
        labels = {
            name: value[:1].expand(len(nudges), *value.shape[1:]) for name, value in draws.labels.items()
        }
        request = Request(gradient=True, nudges=nudges, record=random)
        found = target(family.frame.loc.expand_as(nudges), labels, request)
        gradients = layout.unpack(*layout.split(_gradient(found)))
        for child in [site.name for site in children if site.name in found.placed]:
            # A child whose prior is centred on the parent moves with it, which is no tie of the data's.
            direct = gradients[child] + precision[child] * found.placed[child][..., 0]
            link = ((direct[0] - direct[1:]).movedim(0, -1) / sizes[columns]).nan_to_num(0.0, 0.0, 0.0)
            variance = (2 * placed[child][..., 1]).exp().mean(0)
            taken = (variance.flatten() @ link.flatten(0, -2).square()).view_as(precision[parent.name])
            if taken.sum() > OVERLAP * precision[parent.name].sum() > 0:
                links[child][parent.name] = link
                own = -(gradients[parent.name][1:] - gradients[parent.name][0]).flatten(1).diagonal()
                precision[parent.name] = (own.div(sizes[columns]).view_as(taken) - taken).clamp(min=0)
    return links


def _gradient(found: Evaluation) -> Tensor:
    assert found.gradient is not None
    return found.gradient
