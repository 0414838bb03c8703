"""A rough mode of a regression on some of its rows, by a few Newton steps."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import grad
from torch.distributions import Distribution

from bbvi.core.bijections import bijection, elementary
from bbvi.core.densities import log_prob
from bbvi.core.generative import GenerativeModel
from bbvi.core.latent import Values
from bbvi.data.dataset import Batch
from bbvi.likelihoods.adapters import Typical

MOST_STEPS = 60
MOST_HALVINGS = 30
SETTLED = 0.1  # nats that a further step is expected to gain
ROUNDING = 1e-15  # of a curvature, which large counts would otherwise cancel to nothing
MOST_PARAMETERS = 500  # beside the group effects: a step costs rows × parameters²


class PilotFit(NamedTuple):
    """On the unconstrained scale."""

    values: Values
    errors: Values  # the sd of each latent that is no group effect
    priors: dict[str, Distribution]


class _Point(Typical):
    """Scores the latents at the unconstrained values ``free``, and adds to them those that it first meets."""

    def __init__(self, held: Values, free: Values, rows: int) -> None:
        super().__init__(held, rows)
        self.free, self.log_prior = free, torch.zeros(())

    def __call__(self, name: str, prior: Distribution, init: Any = None, **options: Any) -> Tensor:
        if name in self.values or elementary(prior).has_enumerate_support:
            return super().__call__(name, prior, init)
        transform, self.priors[name] = bijection(prior), prior
        if name not in self.free:
            self.free[name] = transform.inv(Typical()(name, prior, init))
        value = transform(self.free[name])
        jacobian = transform.log_abs_det_jacobian(self.free[name], value)
        self.log_prior = self.log_prior + log_prob(prior, value).sum() + jacobian.sum()
        return value


def find_mode(
    model: GenerativeModel, batch: Batch, held: Values, effects: Mapping[str, int], start: Values
) -> PilotFit | None:
    """None for a model that is too wide, or has no finite gradient.

    ``effects`` gives the axis of a group's levels in some latents. Each step moves all other latents and one
    run of levels, whose own Hessian is diagonal and is eliminated first.
    """
    with torch.no_grad():
        model(first := _Point(held, dict(start), batch.size), batch)
    names = sorted(first.free, key=lambda name: name in effects)
    shapes = {name: first.free[name].shape for name in names}
    point = torch.cat([first.free[name].flatten() for name in names])

    def unpack(vector: Tensor) -> Values:
        parts = vector.split([shape.numel() for shape in shapes.values()])
        return {name: part.view(shapes[name]) for name, part in zip(names, parts, strict=True)}

    def log_joint(vector: Tensor) -> Tensor:
        latent = _Point(held, unpack(vector), batch.size)
        return model(latent, batch).log_prob(batch[model.observed]).sum() + latent.log_prior  # type: ignore[index]

    places = unpack(torch.arange(len(point)))
    blocks = [
        run for name, axis in effects.items() for run in places[name].movedim(axis, -1)[None].flatten(0, -2)
    ]
    dense = torch.arange(len(point) - sum(map(len, blocks)))
    if len(dense) > MOST_PARAMETERS:
        return None
    blocks = blocks or [dense[:0]]
    recent: list[tuple[float, Tensor]] = []  # the gains and errors of the last turn of each block
    for block in itertools.islice(itertools.cycle(blocks), MOST_STEPS):
        with torch.enable_grad():
            value = log_joint(moving := point.clone().requires_grad_())
            if (newton := _newton(value, moving, dense, block)) is None:
                return None
        step, gain, errors = newton
        with torch.no_grad():
            trials = (point + step / 2**halvings for halvings in range(MOST_HALVINGS))
            better = next((trial for trial in trials if log_joint(trial) > value), None)
        recent = [*recent, (0.0 if better is None else gain, errors)][-len(blocks) :]
        point = point if better is None else better
        if len(recent) == len(blocks) and sum(gain for gain, _ in recent) < SETTLED:
            break
    errors = torch.zeros_like(point).index_copy(0, dense, torch.stack([each for _, each in recent]).amax(0))
    return PilotFit(unpack(point), unpack(errors), first.priors)


def _newton(
    value: Tensor, point: Tensor, dense: Tensor, block: Tensor
) -> tuple[Tensor, float, Tensor] | None:
    """The step, the gain that it promises, and the sds of the ``dense`` elements."""
    (slope,) = grad(value, point, create_graph=True)
    probes = torch.zeros(len(dense) + 1, len(point))
    probes[dense, dense], probes[-1, block] = -1.0, -1.0
    (curvature,) = grad(slope, point, probes, is_grads_batched=True)
    if not (slope.isfinite().all() and curvature.isfinite().all()):
        return None
    slope, diagonal, cross = slope.detach(), curvature[-1, block].abs(), curvature[:-1, block]
    own = curvature[:-1, dense]
    schur = own - (cross / diagonal) @ cross.T + ROUNDING * own.diagonal().abs().diag()
    sizes = schur.diagonal().abs().clamp(min=1e-30).rsqrt()
    values, vectors = torch.linalg.eigh(sizes[:, None] * schur * sizes)
    root = (
        sizes[:, None] * vectors * values.abs().clamp(min=ROUNDING).rsqrt()
    )  # uphill even where not concave
    step = torch.zeros_like(slope)
    step[dense] = root @ (root.T @ (slope[dense] - cross @ (slope[block] / diagonal)))
    step[block] = (slope[block] - step[dense] @ cross) / diagonal
    return step, float(slope @ step) / 2, root.norm(dim=1)
