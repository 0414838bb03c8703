"""The maths of a model: all that inference knows of it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import nn
from torch.distributions import Distribution

from bbvi.core.latent import Latent, Values
from bbvi.data.dataset import Batch


class GenerativeModel(nn.Module):
    """p(x, z), stated by `forward` with the interface that users get."""

    name: ClassVar[str]  # as in model=NAME
    observed: str | None = None  # the batch's entry that `forward`'s distribution is over
    dtype = torch.float64
    family = "auto"  # the family that family=auto stands for
    explicit_locals = False  # set by an encoder: declare the locals that would otherwise be summed out

    def forward(self, latent: Latent, batch: Batch) -> Distribution | None:
        raise NotImplementedError

    def starts(self, data: Batch, generator: torch.Generator) -> Iterator[Values]:
        """Candidate values of the latents, from all rows or a random sample; the best ELBO wins."""
        return iter(())

    def own_priors(self) -> set[str] | None:
        """The latents whose priors the user chose, and is told of if the data disagrees; None for all."""
        return None

    def conjugate(self) -> Any:
        """The model's conjugate factors and expected log joint, or None if it has no closed forms."""
        return None

    @property
    def scouted(self) -> bool:
        """Whether a fit looks for other modes. There is no need if it has one, or `starts` covers them."""
        return self.log_labellings is None

    @property
    def log_labellings(self) -> float | None:
        """The log of the number of equivalent modes, of which a fit covers one."""
        return None
