"""Gaussians from full-rank to diagonal, as one shape with a dense head and a tail of small blocks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Structure(NamedTuple):
    """``dense`` coordinates with a full covariance, then runs of (count, width) blocks given them."""

    dense: int
    blocks: list[tuple[int, int]]

    @property
    def widest(self) -> int:
        """Noise needs more distinct draws than this to have an identity covariance where q needs it."""
        return max([self.dense, *(width for _, width in self.blocks)])

    @property
    def mirrors(self) -> int:
        """The copies of each fixed draw: the head and the tail change sign separately."""
        return 4 if self.dense and self.blocks else 2

    def split(self, vectors: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The last axis as the head, and each run of the tail with shape (..., count, width)."""
        head, *runs = vectors.split([self.dense, *(count * width for count, width in self.blocks)], -1)
        return head, [run.unflatten(-1, shape) for run, shape in zip(runs, self.blocks, strict=True)]


@dataclass(frozen=True)
class Gaussian:
    """u = loc + Tε with T = [[scale, 0], [coupling, blockdiag(blocks)]].

    With no blocks this is the full-rank family. With them, group effects or locals are independent given the
    head, and time and memory are linear in their number.
    """

    loc: Tensor
    scale: Tensor
    coupling: Tensor
    blocks: list[Tensor]

    @property
    def separates_rows(self) -> bool:
        """Whether the locals of different rows are independent given the globals."""
        return bool(self.blocks)

    @classmethod
    def diagonal(cls, loc: Tensor, sd: Tensor, structure: Structure) -> Gaussian:
        head, runs = structure.split(sd)
        coupling = loc.new_zeros(len(loc) - len(head), len(head))
        return cls(loc, head.diag_embed(), coupling, [run.diag_embed() for run in runs])

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> Gaussian:
        blocks = [tensors[f"blocks{k}"] for k in range(len(tensors) - 3)]
        return cls(tensors["loc"], tensors["scale"], tensors["coupling"], blocks)

    def tensors(self) -> dict[str, Tensor]:
        blocks = {f"blocks{k}": block for k, block in enumerate(self.blocks)}
        return {"loc": self.loc, "scale": self.scale, "coupling": self.coupling, **blocks}

    @property
    def structure(self) -> Structure:
        return Structure(len(self.scale), [(len(block), block.shape[-1]) for block in self.blocks])

    def transport(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Points from standard normal noise, and the map's log determinant."""
        return self.loc + self.times(noise), self.log_det()

    def log_det(self) -> Tensor:
        log_det = torch.linalg.slogdet(self.scale)[1]
        for block in self.blocks:
            log_det = log_det + (block.abs().log() if block.shape[-1] == 1 else block.slogdet()[1]).sum()
        return log_det

    def times(self, vectors: Tensor) -> Tensor:
        """T applied to each row."""
        head = vectors[:, : len(self.scale)]
        if not self.blocks:
            return head @ self.scale.T
        if not len(self.scale):
            return self.tail_times(vectors)
        return torch.cat([head @ self.scale.T, head @ self.coupling.T + self.tail_times(vectors)], 1)

    def tail_times(self, vectors: Tensor) -> Tensor:
        """The blocks alone, applied to the tail of each row."""
        if not len(self.scale) and len(self.blocks) == 1 and self.blocks[0].shape[-1] == 1:
            return vectors * self.blocks[0].flatten()
        return self._by_block(vectors, _product)

    def whiten(self, gradients: Tensor) -> Tensor:
        """Tᵀ applied to each row: gradients with respect to the noise."""
        head, tail = gradients.tensor_split([len(self.scale)], 1)
        if not self.blocks:
            return head @ self.scale
        whitened = self._by_block(gradients, lambda block, run: _product(block.mT, run))
        return torch.cat([head @ self.scale + tail @ self.coupling, whitened], 1)

    def score(self, noise: Tensor) -> Tensor:
        """∇ log q at the points that this noise gives: −T⁻ᵀε."""
        tail = self._by_block(noise, lambda block, run: _product(_inverse(block).mT, run))
        if not len(self.scale):
            return -tail
        head = torch.linalg.solve(self.scale, noise[:, : len(self.scale)] - tail @ self.coupling, left=False)
        return -torch.cat([head, tail], 1)

    def noise_of(self, points: Tensor) -> Tensor:
        """The noise that gives these points: T⁻¹(u − loc)."""
        head, tail = (points - self.loc).tensor_split([len(self.scale)], 1)
        head = torch.linalg.solve(self.scale.T, head, left=False)
        rest = torch.cat([head, tail - head @ self.coupling.T], 1)
        return torch.cat([head, self._by_block(rest, lambda block, run: _product(_inverse(block), run))], 1)

    def sd(self) -> Tensor:
        """Of each coordinate."""
        own = [
            self.loc.new_zeros(len(self.scale)),
            *(block.square().sum(-1).flatten() for block in self.blocks),
        ]
        return (torch.cat([self.scale, self.coupling]).square().sum(1) + torch.cat(own)).sqrt()

    def after(self, inner: Gaussian) -> Gaussian:
        """The Gaussian that applies ``inner``'s map to the noise first, then this one's."""
        columns = self.times(torch.cat([inner.scale, inner.coupling]).T).T
        blocks = [outer @ block for outer, block in zip(self.blocks, inner.blocks, strict=True)]
        loc = self.loc + self.times(inner.loc[None])[0]
        return Gaussian(loc, columns[: len(self.scale)], columns[len(self.scale) :], blocks)

    def narrowed(self, factor: float) -> Gaussian:
        blocks = [factor * block for block in self.blocks]
        return Gaussian(self.loc, factor * self.scale, factor * self.coupling, blocks)

    def widened(self, structure: Structure) -> Gaussian:
        """The same distribution, with its first runs of blocks in the head."""
        columns = self.times(torch.eye(structure.dense, len(self.loc))).T
        blocks = self.blocks[len(self.blocks) - len(structure.blocks) :]
        return Gaussian(self.loc, columns[: structure.dense], columns[structure.dense :], blocks)

    def conditional_sd(self) -> Tensor:
        """Of each coordinate, given all the others."""
        tail = [block.inverse().square().sum(1).flatten() for block in self.blocks]
        head = self.score(torch.eye(len(self.scale), len(self.loc)))[:, : len(self.scale)]
        leaning = self._by_block(
            torch.cat([self.scale, self.coupling]).T, lambda block, run: _product(block.inverse(), run)
        )
        return torch.cat([head.square().sum(0) + (leaning.T @ head).square().sum(0), *tail]).rsqrt()

    def reset(self, chosen: Tensor) -> Gaussian:
        """With the chosen coordinates made standard normal and independent of the others."""
        keep = (~chosen).to(self.loc.dtype)
        head, runs = self.structure.split(keep)
        # QR gives a square factor of the others' marginal covariance without forming that covariance.
        stacked = torch.cat([self.scale * head[:, None], (1 - head).diag_embed()], 1)
        rotation, scale = torch.linalg.qr(stacked.T)
        coupling = (self.coupling * keep[len(head) :, None]) @ rotation[: len(head)]
        blocks = [
            block * run[..., None] * run[..., None, :] + (1 - run).diag_embed()
            for block, run in zip(self.blocks, runs, strict=True)
        ]
        return Gaussian(self.loc * keep, scale.T, coupling, blocks)

    def _by_block(self, vectors: Tensor, operation: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """The tail of each row after ``operation(blocks, run)`` on each run."""
        pairs = zip(self.blocks, self.structure.split(vectors)[1], strict=True)
        return torch.cat([vectors[:, :0], *(operation(block, run).flatten(1) for block, run in pairs)], 1)


def _inverse(blocks: Tensor) -> Tensor:
    return 1 / blocks if blocks.shape[-1] == 1 else blocks.inverse()


def _product(blocks: Tensor, run: Tensor) -> Tensor:
    return blocks[..., 0] * run if blocks.shape[-1] == 1 else torch.einsum("nij,snj->sni", blocks, run)
