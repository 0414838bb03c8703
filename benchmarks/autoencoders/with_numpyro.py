"""The VAE under NumPyro's SVI, with all its steps compiled as one `scan`."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import distributions
from numpyro.infer import SVI, TraceMeanField_ELBO

from benchmarks.autoencoders.recipe import BATCH, HIDDEN, LATENTS, PIXELS, Recipe
from benchmarks.measure import timed


def under_numpyro(recipe: Recipe, x: np.ndarray, test: np.ndarray) -> tuple[float, float]:
    (centre, logits), random = recipe.offsets(x), np.random.default_rng(0)
    sizes = {"encoder": (PIXELS, HIDDEN, 2 * LATENTS), "decoder": (LATENTS, HIDDEN, PIXELS)}
    starts = {  # as torch starts them
        name: [
            np.float32(random.uniform(-1, 1, shape) / np.sqrt(n))
            for n, m in ((a, b), (b, c))
            for shape in ((n, m), m)
        ]
        for name, (a, b, c) in sizes.items()
    }
    starts["decoder"][3] += logits

    def network(name, inputs):
        first, first_bias, second, second_bias = numpyro.param(name, starts[name])
        return jax.nn.relu(inputs @ first + first_bias) @ second + second_bias

    def model(rows):
        with numpyro.plate("rows", len(rows)):
            z = numpyro.sample("z", distributions.Normal(jnp.zeros(LATENTS), 1.0).to_event(1))
            numpyro.sample("x", distributions.BernoulliLogits(network("decoder", z)).to_event(1), obs=rows)

    def guide(rows):
        loc, log_scale = jnp.split(network("encoder", rows - centre), 2, 1)
        with numpyro.plate("rows", len(rows)):
            numpyro.sample("z", distributions.Normal(loc, jnp.exp(log_scale)).to_event(1))

    numpyro.enable_validation(False)
    rates, images = jnp.array(recipe.rates(len(x))), jnp.array(x, jnp.float32)
    svi = SVI(
        model, guide, numpyro.optim.Adam(lambda step: rates[step], *recipe.betas), TraceMeanField_ELBO()
    )

    @jax.jit
    def steps(state, images, batches):
        return jax.lax.scan(lambda state, rows: svi.update(state, images[rows]), state, batches)[0]

    def train():
        state = svi.init(jax.random.key(0), images[:BATCH])
        return jax.block_until_ready(steps(state, images, recipe.batches(len(x))))

    state, seconds = timed(train)
    return seconds, -float(svi.evaluate(state, jnp.array(test, jnp.float32))) / len(test)
