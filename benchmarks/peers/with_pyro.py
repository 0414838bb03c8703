"""Pyro's SVI in float64. Pyro is torch too, so it runs bbvi's models as they are written."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import pyro
import torch
from pyro.distributions import TorchDistribution, constraints
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoMultivariateNormal
from torch import Tensor
from torch.distributions import Distribution, biject_to

from bbvi import Ordered
from benchmarks.accuracy import DRAWS
from benchmarks.measure import timed
from benchmarks.peers import CLIP, FIRST_RATE, RATE_DECAY, STEPS


class _Site(TorchDistribution):
    """A torch distribution as one Pyro event, so that the model needs no plates."""

    def __init__(self, distribution: Distribution, batch_shape: torch.Size) -> None:
        super().__init__(event_shape=batch_shape + distribution.event_shape, validate_args=False)
        self.distribution, self.batch_dims = distribution, len(batch_shape)

    @property
    def support(self) -> constraints.Constraint:
        if isinstance(self.distribution, Ordered):
            return constraints.ordered_vector
        return constraints.independent(self.distribution.support, self.batch_dims)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.distribution.log_prob(value).sum()


class _Latent:
    """bbvi's `latent`, in Pyro's statements."""

    factor = staticmethod(pyro.factor)

    def __init__(self, rows: torch.Size) -> None:
        self.rows = rows

    def __call__(self, name: str, prior: Distribution) -> Tensor:
        return pyro.sample(name, _Site(prior, prior.batch_shape))

    def local(self, name: str, prior: Distribution) -> Tensor:
        return pyro.sample(name, _Site(prior, self.rows))


def svi(model: Callable, data: Mapping[str, np.ndarray]) -> tuple[dict[str, Tensor], float]:
    """Fit a bbvi model that observes the column `y`, with one particle a step."""
    batch = {name: torch.as_tensor(column) for name, column in data.items()}
    rows = batch["y"].shape

    def program() -> None:
        if (likelihood := model(_Latent(rows), batch)) is not None:
            pyro.sample("observed", _Site(likelihood, rows), obs=batch["y"])

    def fit() -> None:
        for _ in range(STEPS):
            inference.step()

    pyro.set_rng_seed(0)
    pyro.clear_param_store()
    with _float64(), pyro.validation_enabled(False):
        guide = AutoMultivariateNormal(program, init_loc_fn=_origin)
        optimiser = pyro.optim.ClippedAdam({"lr": FIRST_RATE, "lrd": RATE_DECAY, "clip_norm": CLIP})
        inference = SVI(program, guide, optimiser, Trace_ELBO())
        _, seconds = timed(fit)
        with torch.no_grad():
            draws = [guide() for _ in range(DRAWS)]
    return {name: torch.stack([draw[name] for draw in draws]) for name in draws[0]}, seconds


def _origin(site: dict) -> Tensor:
    """Start at zero on the unconstrained scale: Pyro's own starts draw from the prior, which may be flat."""
    return biject_to(site["fn"].support)(torch.zeros(site["fn"].event_shape))


@contextmanager
def _float64() -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)
