"""The bounds on log p(x). Each is a reduction, over the draws, of the log ratios log p(x, z) − log q(z)."""

from __future__ import annotations

import math
from dataclasses import dataclass

from torch import Tensor

from bbvi import distributed
from bbvi.objectives.terms import Terms, total


def elbo(log_ratios: Tensor) -> Tensor:
    """E_q[log p(x, z) − log q(z)], which is log p(x) − KL(q ‖ posterior)."""
    return log_ratios.mean(0)


def iwae(log_ratios: Tensor) -> Tensor:
    """The log of the mean ratio (Burda et al. 2016): the importance-sampling estimate of log p(x)."""
    return log_ratios.logsumexp(0) - math.log(len(log_ratios))


def renyi(log_ratios: Tensor, alpha: float) -> Tensor:
    """The log of a power mean of the ratios (Li and Turner 2016): `iwae` at α = 0, and `elbo` at α = 1."""
    return elbo(log_ratios) if alpha == 1 else iwae((1 - alpha) * log_ratios) / (1 - alpha)


class Bound:
    """An objective in nats a row: the mean of the rows' bounds, plus one row's share of the globals' ELBO."""

    def __call__(self, terms: Terms) -> Tensor:
        shared = terms.global_log_prior - terms.path_log_q(local=False)
        return self.by_row(terms).mean() + elbo(shared) / terms.total_rows

    def by_row(self, terms: Terms) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class ELBO(Bound):
    """E_q[log p(x | z)] − KL(q ‖ prior).

    Args:
        kl_weight: the β of a β-VAE, which multiplies the locals' KL.
        kl_warmup: the steps over which that weight rises from 0.
        free_bits: the nats of each unit's KL, averaged over the batch, that cost nothing.
    """

    kl_weight: float = 1.0
    kl_warmup: int = 0
    free_bits: float = 0.0

    def by_row(self, terms: Terms) -> Tensor:
        return elbo(self.log_ratios(terms))

    def log_ratios(self, terms: Terms) -> Tensor:
        weight = self.kl_weight * min(1.0, (terms.step + 1) / (self.kl_warmup or 1))
        kl = total([self._floored(name, terms).sum(2) for name in terms.kl])
        return terms.log_likelihood - (kl if weight == 1 else weight * kl)

    def _floored(self, name: str, terms: Terms) -> Tensor:
        kl = terms.kl[name]
        if not self.free_bits:
            return kl
        units = terms.values[name][0, 0].numel() if name in terms.values else kl.shape[2]
        least = self.free_bits * units / kl.shape[2]
        (mean,) = distributed.total(terms.share * kl.detach().mean((0, 1)))
        return kl.where(mean > least, least)


@dataclass(frozen=True)
class Renyi(Bound):
    """`renyi` of each row under an encoder, and otherwise of the whole data. α = 0 is the IWAE bound."""

    alpha: float = 0.5

    def __call__(self, terms: Terms) -> Tensor:
        if terms.nested:
            return super().__call__(terms)
        return renyi(self.log_ratios(terms), self.alpha) / terms.total_rows

    def by_row(self, terms: Terms) -> Tensor:
        return renyi(self.log_ratios(terms), self.alpha)

    def log_ratios(self, terms: Terms) -> Tensor:
        """Where a draw has a path, its gradient is doubly reparameterized (Tucker et al. 2019)."""
        draws = [draw for draw in terms.draws.values() if draw.local or not terms.nested]
        paths = {id(draw): draw.path for draw in draws if draw.path is not None and draw.path.requires_grad}
        log_q = [draw.path_log_q() if id(draw) in paths else draw.log_q for draw in draws]
        ratios = terms.log_likelihood + terms.log_prior - total([term for term in log_q if term.dim() == 2])
        if not terms.nested:
            ratios = (
                ratios.sum(1) + terms.global_log_prior - total([term for term in log_q if term.dim() == 1])
            )
        # The model's gradient takes each normalised weight once, and q's takes this factor as well.
        again = self.alpha + (1 - self.alpha) * ((1 - self.alpha) * ratios.detach()).softmax(0)
        for path in paths.values():
            path.register_hook(lambda g: g * again.view(*again.shape, *[1] * (g.dim() - again.dim())))
        return ratios
