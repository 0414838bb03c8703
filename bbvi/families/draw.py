"""What a guide hands to the evaluator."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor
from torch.distributions import Distribution

from bbvi.core.latent import Values


@dataclass
class Draw:
    """Draws from one factor of q. log q is (draws, rows) if it has a part for each row, else (draws,)."""

    inputs: Values  # by latent, as `Joint` takes them
    log_q: Tensor  # with its whole gradient
    scored: bool = False  # the inputs carry no gradient, so q's comes from the score function
    q: Distribution | None = None
    through_path: Callable[[], Tensor] | None = None  # log q with q's own parameters held still
    path: Tensor | None = None  # what the inputs were cut from, if no other factor depends on it

    @property
    def local(self) -> bool:
        return self.log_q.dim() == 2

    def path_log_q(self) -> Tensor:
        """log q less the score term, whose mean is zero (Roeder et al. 2017), where that can be had."""
        if self.scored:
            return self.log_q.detach()
        return self.through_path() if self.through_path and self.log_q.requires_grad else self.log_q


def by_row(term: Tensor) -> Tensor:
    """(draws, rows, ...) summed to (draws, rows)."""
    return term if term.dim() == 2 else term.flatten(2).sum(2)
