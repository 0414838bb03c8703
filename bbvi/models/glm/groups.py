"""Effects that vary by group: one term such as ``(1 + x | g)``."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributions import LKJCholesky, MultivariateNormal, Normal
from torch.nn.functional import pad

from bbvi.core.latent import Latent, Values
from bbvi.errors import InputError
from bbvi.models.glm.design import DesignMatrix
from bbvi.models.glm.priors import Priors, here
from bbvi.models.levels import Coder


class Effects:
    """For each level of a group, a normal vector with an element for each column of a design.

    The latent is (*outputs, levels), with a further axis if there are several columns. Where the group lies
    within a ``parent``, its latent includes the parent's: the data pins down that sum, not the two parts.
    """

    def __init__(
        self,
        prefix: str,
        stored: Mapping[str, Any],
        coders: Mapping[str, Coder],
        outputs: tuple[int, ...],
        priors: Priors,
    ) -> None:
        self.group, self.design = stored["group"], DesignMatrix(stored, coders)
        self.levels, self.width = coders[self.group].unseen, len(self.design.columns)
        self.outputs, self.parent = outputs, stored.get("parent")  # its latent, and its code for each level
        self.labels = [
            f"{label}|{self.group}" if column else self.group
            for label, column in zip(self.design.labels, self.design.columns, strict=True)
        ]
        self.reported = [f"{prefix}{label}_effect" for label in self.labels]
        self.name = self.reported[0] if self.width == 1 else f"{self.reported[0]}s"
        self.correlation = f"{prefix}{self.labels[0]}_correlation" if self.width > 1 else None
        self.pairs = [f"{a},{b}|{self.group}" for a, b in itertools.combinations(self.design.labels, 2)]
        names = [f"{prefix}group_cor[{pair}]" for pair in self.pairs]
        claimed = [priors.claim(name) for name in (*names, f"{prefix}group_cor") if names]
        self.prior = next(filter(None, claimed), None)
        if self.prior and self.prior.kind != "LKJ":
            raise InputError(f"The prior of correlations is LKJ(concentration), not {self.prior}.")
        self.concentration = self.prior.values[0] if self.prior else 1.0

    def declare(self, latent: Latent, sds: Tensor, earlier: Values) -> Values:
        """Its latents, given the sds of its columns and those of the groups declared ``earlier``."""
        if self.correlation is None:
            return {self.name: latent(self.name, Normal(self._inherited(earlier), sds[0]))}
        factor = latent(
            self.correlation, LKJCholesky(self.width, self.concentration), init=torch.eye(self.width)
        )
        zeros = torch.zeros(*self.outputs, self.levels, self.width)
        effects = latent(self.name, MultivariateNormal(zeros, scale_tril=sds[:, None] * factor))
        return {self.correlation: factor, self.name: effects}

    def own(self, values: Values) -> Tensor:
        """The effects without the parent's. Levels that training did not have inherit nothing."""
        if self.parent is None:
            return values[self.name]
        return values[self.name] - pad(
            self._inherited(values), (0, values[self.name].shape[-1] - self.levels)
        )

    def at_rows(self, effects: Tensor, codes: Tensor, matrix: Tensor | None) -> Tensor:
        """(*outputs, rows). ``matrix`` is (rows, columns), and None for an intercept alone.

        Gathering a column at a time is four times quicker than selecting each row's vector.
        """
        columns = effects.unbind(-1) if self.width > 1 else [effects]
        picked = [column.gather(-1, codes.expand(*self.outputs, -1)) for column in columns]
        first, *others = (
            each * matrix[:, k] if matrix is not None and self.design.columns[k] else each
            for k, each in enumerate(picked)
        )
        return sum(others, first)

    def by_column(self, values: Values) -> Tensor:
        """`own`, as (..., levels, columns)."""
        return self.own(values) if self.width > 1 else self.own(values)[..., None]

    def factor(self, draws: Values, sds: Tensor) -> Tensor:
        """The covariance's Cholesky factor in each draw."""
        return sds[..., None] * (draws[self.correlation] if self.correlation else 1.0)

    def in_units(self, like: Tensor) -> Tensor:
        """The matrix that takes a level's effects on the standardised columns to those on the user's."""
        change = (1 / self.design.sd).diag()
        change[0] -= self.design.mean / self.design.sd
        return here(change, like).to(like.dtype)

    def with_new_levels(
        self, draws: Values, sds: Tensor, count: int, random: torch.Generator | None
    ) -> Tensor:
        """The latent's draws with ``count`` more levels from the population, evenly spread over the draws."""
        effects = draws[self.name] if self.width > 1 else draws[self.name][..., None]
        ranks = torch.rand(*effects.shape[:-2], count, self.width, generator=random).argsort(0)
        noise = torch.special.ndtri((ranks + 0.5) / len(ranks))
        fresh = torch.einsum("dij,d...j->d...i", self.factor(draws, sds), noise.to(effects))
        longer = torch.cat([effects, fresh], -2)
        return longer if self.width > 1 else longer[..., 0]

    def _inherited(self, values: Values) -> Tensor:
        if self.parent is None:
            return torch.zeros(*self.outputs, self.levels)
        name, codes = self.parent
        return values[name].index_select(-1, here(codes, values[name]))
