"""PyMC's full-rank ADVI, on a function that declares a model's variables from a dict of arrays."""

import logging
from collections.abc import Callable, Mapping

import numpy as np
import pymc as pm
import pytensor

from benchmarks.accuracy import DRAWS
from benchmarks.measure import timed
from benchmarks.peers import CLIP, FIRST_RATE, RATE_DECAY, STEPS

logging.getLogger("pymc").setLevel(logging.WARNING)


def advi(model: Callable, data: Mapping[str, np.ndarray]) -> tuple[dict[str, np.ndarray], float]:
    """One particle a step. The time includes compilation, which PyTensor caches on disk between runs."""
    rate = pytensor.shared(FIRST_RATE)
    with pm.Model():
        model(data)
        approximation, seconds = timed(
            pm.fit,
            STEPS,
            method="fullrank_advi",
            obj_optimizer=pm.adam(learning_rate=rate),
            total_grad_norm_constraint=CLIP,
            callbacks=[lambda _fit, _losses, step: rate.set_value(FIRST_RATE * RATE_DECAY**step)],
            random_seed=0,
            progressbar=False,
        )
        draws = approximation.sample(DRAWS, random_seed=0).posterior
    return {name: values.to_numpy()[0] for name, values in draws.items()}, seconds
