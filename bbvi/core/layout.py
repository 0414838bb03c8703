"""Where each continuous latent lies in the one unconstrained vector."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from bbvi.core.latent import Values
from bbvi.core.sites import Site

FEWEST_EFFECTS = 16  # a global vector this long, with a dependent prior, is a set of group effects
LONGEST_DENSE = 300  # and so is any that is longer than this
WIDEST_BLOCK = 16


class Layout:
    """Ordinary globals, then each set of group effects from small to large, then the locals row by row."""

    def __init__(self, sites: Iterable[Site], rows: int) -> None:
        continuous = [site for site in sites if not site.categories]
        self.locals = [site for site in continuous if site.local]
        self.effects = sorted(
            (s for s in continuous if not s.local and _are_effects(s)), key=lambda s: s.size
        )
        self.globals = [s for s in continuous if not s.local and not _are_effects(s)] + self.effects
        self.recentred = [site for site in continuous if site.recentred]
        self.rows, self.width = rows, sum(site.size for site in self.locals)
        self.shared = sum(site.size for site in self.globals)
        self.size = self.shared + rows * self.width

    def blocks(self) -> list[tuple[int, int]]:
        """(count, width) of the runs of small blocks that end the vector: a block for each group or row."""
        runs = [(site.size, site.shape[-1] if len(site.shape) > 1 else 1) for site in self.effects]
        runs += [(self.rows * self.width, self.width)] if self.locals else []
        return [(size // width, width) if width <= WIDEST_BLOCK else (size, 1) for size, width in runs]

    def places(self) -> Values:
        """Each latent's coordinates."""
        parts = self.unpack(*self.split(torch.arange(self.size)[None]))
        return {name: part.flatten() for name, part in parts.items()}

    def split(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the globals, (draws, shared), and of the locals, (draws, rows, width)."""
        return points[:, : self.shared], points[:, self.shared :].unflatten(1, (self.rows, self.width))

    def unpack(self, shared: Tensor, local: Tensor) -> Values:
        inputs = {}
        for sites, values in ((self.globals, shared), (self.locals, local)):
            parts = values.split([site.size for site in sites], -1) if len(sites) > 1 else [values]
            for site, part in zip(sites, parts, strict=False):
                inputs[site.name] = part.reshape((*values.shape[:-1], *site.shape))
        return inputs

    def names(self, chosen: Tensor) -> list[str]:
        """The latents that have a coordinate among those chosen."""
        return [name for name, part in self.unpack(*self.split(chosen[None])).items() if part.any()]

    def pack(self, inputs: Values, default: float = 0.0) -> Tensor:
        """One point from its latents' inputs; those that are absent are filled with ``default``."""
        point = torch.full((1, self.size), default, dtype=torch.get_default_dtype())
        for name, view in self.unpack(*self.split(point)).items():
            if name in inputs:
                view[0] = inputs[name]
        return point[0]


def _are_effects(site: Site) -> bool:
    return site.size > LONGEST_DENSE or (site.recentred and site.size >= FEWEST_EFFECTS)
