"""q itself: a map of normal noise for the continuous latents, and a factor for each discrete element."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from bbvi.core.latent import Values
from bbvi.families.conditional import Conditional
from bbvi.families.gaussian import Gaussian, Structure
from bbvi.families.refinement import Refinement
from bbvi.torch_state import CPU

SOBOL_PAIRS, SOBOL_SIZE = 256, 16


class Noise(NamedTuple):
    normal: Tensor
    uniforms: Values

    def first(self, count: int) -> Noise:
        return Noise(self.normal[:count], {name: value[:count] for name, value in self.uniforms.items()})


class Draws(NamedTuple):
    points: Tensor
    labels: Values
    log_q: Tensor
    label_log_q: Values  # by element


@dataclass(frozen=True)
class Family:
    """``logits`` has each discrete latent's categorical factors; a Bernoulli factor has two categories."""

    continuous: Gaussian | Refinement | Conditional
    logits: Values

    @property
    def frame(self) -> Gaussian:
        return self.continuous if isinstance(self.continuous, Gaussian) else self.continuous.frame

    @property
    def has_score(self) -> bool:
        return type(self.continuous).score not in (Refinement.score, Conditional.score)

    def independent_noise(self, count: int, random: torch.Generator) -> Noise:
        return self._with_uniforms(torch.randn(count, len(self.frame.loc), generator=random), random)

    def noise(self, count: int, random: torch.Generator, *, matched: bool = True) -> Noise:
        """Antithetic pairs; if ``matched``, with exact variances when enough pairs make that harmless."""
        half, structure = _normal(math.ceil(count / 2), len(self.frame.loc), random), self.frame.structure
        if matched and len(half) >= max(4 * structure.widest, 16):
            half = _matched(half, structure)
        return self._with_uniforms(torch.cat([half, -half]), random)

    def fixed_noise(self, count: int, random: torch.Generator) -> Noise:
        """Noise to optimise on, whose first two moments are exact.

        The head is mirrored against the tail. Otherwise it would correlate by chance with each of many
        blocks, and together they would press it into their service.
        """
        structure = self.frame.structure
        distinct = max(math.ceil(count / structure.mirrors), structure.widest + 1)
        half = _matched(_normal(distinct, len(self.frame.loc), random), structure)
        if structure.mirrors == 4:
            half = torch.cat([half, torch.cat([-half[:, : structure.dense], half[:, structure.dense :]], 1)])
        return self._with_uniforms(torch.cat([half, -half]), random)

    def _with_uniforms(self, normal: Tensor, random: torch.Generator) -> Noise:
        shapes = {name: (len(normal), *logits.shape[:-1]) for name, logits in self.logits.items()}
        return Noise(normal, {name: torch.rand(shape, generator=random) for name, shape in shapes.items()})

    def draw(self, noise: Noise) -> Draws:
        points, log_det = self.continuous.transport(noise.normal)
        log_q = -0.5 * (noise.normal.square().sum(1) + points.shape[1] * math.log(2 * math.pi)) - log_det
        labels, label_log_q = {}, {}
        for name, logits in self.logits.items():
            logs = logits.detach().log_softmax(-1)
            labels[name] = (noise.uniforms[name][..., None] >= logs.exp().cumsum(-1)[..., :-1]).sum(-1)
            label_log_q[name] = logs[None].take_along_dim(labels[name][..., None], -1)[..., 0]
            log_q = log_q + label_log_q[name].reshape(len(points), -1).sum(1)
        return Draws(points, labels, log_q, label_log_q)


def _normal(count: int, size: int, random: torch.Generator) -> Tensor:
    """Scrambled Sobol points where they are worth setting up: they fill few dimensions far more evenly."""
    if count < SOBOL_PAIRS or not 0 < size <= SOBOL_SIZE:
        return torch.randn(count, size, generator=random)
    with CPU:
        seed = int(torch.randint(2**31, (), generator=random, device=random.device))
        points = SobolEngine(size, scramble=True, seed=seed).draw(count, dtype=torch.float64)
    return torch.special.ndtri(points + 2.0**-31).to(random.device, torch.get_default_dtype())


def _matched(noise: Tensor, structure: Structure) -> Tensor:
    """Noise whose second moments are exactly I in the head and in each block."""
    head, runs = structure.split(noise)
    blocks = (_whitened(run.transpose(0, 1)).transpose(0, 1).flatten(1) for run in runs)
    return torch.cat([_whitened(head), *blocks], 1)


def _whitened(noise: Tensor) -> Tensor:
    if noise.shape[-1] == 1:
        return noise / noise.square().mean(-2, keepdim=True).sqrt()
    root = torch.linalg.cholesky(noise.mT @ noise / noise.shape[-2], upper=True)
    return torch.linalg.solve_triangular(root, noise, upper=True, left=False)
