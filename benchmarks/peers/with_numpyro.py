"""NumPyro's NUTS and SVI in float64, on a model that takes a dict of arrays."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import numpyro
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoMultivariateNormal

from benchmarks.accuracy import DRAWS
from benchmarks.measure import timed
from benchmarks.peers import CLIP, FIRST_RATE, RATE_DECAY, STEPS

numpyro.enable_x64()

TimedDraws = tuple[dict[str, jax.Array], float]
PARTICLES = 8


def nuts(model: Callable, data: Mapping[str, Any], draws: int = 1000, **settings: Any) -> TimedDraws:
    """One chain after 1,000 warm-up steps; the time includes compilation."""
    return timed(lambda: jax.block_until_ready(_chain(model, data, jax.random.key(0), draws, **settings)))


def compiled_nuts(model: Callable, data: Mapping[str, Any]) -> TimedDraws:
    """The same chain compiled ahead, as one program: a second `MCMC.run` would compile its loop again."""
    key = jax.random.key(0)
    chain = jax.jit(lambda key: _chain(model, data, key, 1000)).lower(key).compile()
    return timed(lambda: jax.block_until_ready(chain(key)))


def svi(model: Callable, data: Mapping[str, Any]) -> TimedDraws:
    """The time includes compilation."""
    guide = AutoMultivariateNormal(model)
    optimiser = numpyro.optim.ClippedAdam(lambda step: FIRST_RATE * RATE_DECAY**step, clip_norm=CLIP)
    inference = SVI(model, guide, optimiser, Trace_ELBO(PARTICLES))
    fit_key, draw_key = jax.random.split(jax.random.key(0))
    result, seconds = timed(
        lambda: jax.block_until_ready(
            inference.run(fit_key, STEPS, data, progress_bar=False, stable_update=True)
        )
    )
    return guide.sample_posterior(draw_key, result.params, data, sample_shape=(DRAWS,)), seconds


def _chain(
    model: Callable, data: Mapping[str, np.ndarray], key: jax.Array, draws: int, **settings: Any
) -> dict[str, jax.Array]:
    mcmc = MCMC(NUTS(model, **settings), num_warmup=1000, num_samples=draws, progress_bar=False)
    mcmc.run(key, data)
    return mcmc.get_samples()
