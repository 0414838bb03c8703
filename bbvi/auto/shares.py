"""Sharing the posterior out among its modes, so that each can be checked and corrected alone.

Mode k gets the density p(x, z)·rₖ(z), with rₖ = wₖqₖ / Σ wⱼqⱼ from rough Gaussians qⱼ. The shares add up to
p exactly, so their evidences do too, and nothing counts twice however close the modes are.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from itertools import combinations

import torch
from torch import Tensor

from bbvi.core.latent import Values
from bbvi.core.layout import Layout
from bbvi.core.target import Target
from bbvi.families.gaussian import Gaussian

APART = 2.0  # sds, for a latent to be named as one in which modes differ
LEAST_TOLD = 0.005  # of the mass


@dataclass(frozen=True)
class Shares:
    """What the search for modes found, as the guide keeps it."""

    frames: list[Gaussian] = field(default_factory=list)  # the best first; none if there is but one
    elbos: list[float] = field(default_factory=list)
    copied: list[str] = field(default_factory=list)  # the latents in which symmetric copies differ
    complete: bool = True  # whether every peak that may carry mass was fitted

    def tensors(self) -> Values:
        held = {f"copied/{name}": torch.tensor(True) for name in self.copied}
        for k, (frame, elbo) in enumerate(zip(self.frames, self.elbos, strict=True)):
            held |= {f"{k}/{name}": part for name, part in frame.tensors().items()}
            held[f"elbo/{k}"] = torch.tensor(elbo)
        return held if self.complete else held | {"incomplete": torch.tensor(True)}

    @classmethod
    def from_tensors(cls, held: Values) -> Shares:
        elbos = _under(held, "elbo")
        frames = [Gaussian.from_tensors(_under(held, k)) for k in elbos]
        return cls(
            frames, [e.item() for e in elbos.values()], [*_under(held, "copied")], "incomplete" not in held
        )

    def of(self, target: Target, mode: int) -> Target:
        return target.tilted(partial(self._log_share, mode)) if self.frames else target

    def advice(self, layout: Layout, masses: list[float]) -> list[str]:
        advice, told = [], [k for k, mass in enumerate(masses) if mass >= LEAST_TOLD]
        if len(told) > 1:
            sizes = ", ".join(f"{mass:.0%}" for mass in sorted((masses[k] for k in told), reverse=True))
            advice.append(
                f"The posterior has {len(told)} modes ({sizes} of its mass), which differ in "
                f"{_listed(self._differing(layout, told))}. The draws cover them all, so read the draws "
                "themselves: a mean or an interval may fall between the modes."
            )
        if not self.complete:
            advice.append(
                "The posterior has more modes than were fitted. Raise effort, or firm up the priors."
            )
        if self.copied:
            advice.append(
                f"Other labellings or signs of {_listed(self.copied)} fit the data just as well. "
                "The draws keep to one."
            )
        return advice

    def _differing(self, layout: Layout, modes: list[int]) -> list[str]:
        gaps = torch.zeros(layout.size)
        for first, second in combinations((self.frames[k] for k in modes), 2):
            gaps = gaps.maximum((first.loc - second.loc).abs() / first.sd().minimum(second.sd()))
        return layout.names(gaps >= min(APART, gaps.max().item()))

    @torch.no_grad()
    def _log_share(self, mode: int, points: Tensor) -> tuple[Tensor, Tensor]:
        logs, scores = [], []
        for frame, elbo in zip(self.frames, self.elbos, strict=True):
            noise = frame.noise_of(points)
            logs.append(elbo - frame.log_det() - noise.square().sum(1) / 2)
            scores.append(frame.score(noise))
        shares, slopes = torch.stack(logs).log_softmax(0), torch.stack(scores)
        return shares[mode], slopes[mode] - (shares.exp()[..., None] * slopes).sum(0)


def _under(held: Values, part: str) -> Values:
    return {key.removeprefix(f"{part}/"): value for key, value in held.items() if key.startswith(f"{part}/")}


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names))
