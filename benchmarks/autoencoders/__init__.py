"""A 784-400-20 VAE on binarised Fashion-MNIST, beside a bare torch loop, Pyro and NumPyro.

The target is the test ELBO after the bare loop's ten epochs of Adam at 1e-3 with batch 128. bbvi's time is
the whole `fit`, with its final figures, at the fewest epochs that pass the target; a peer's is its training
alone, with any compilation. Each peer also runs with bbvi's schedule and starting values. The last job sets
a step through Lightning beside the same step in a plain loop.

The images are those of Debian's `dataset-fashion-mnist`, or in the folder that FASHION_MNIST names.
"""

from benchmarks.autoencoders.suite import run

__all__ = ["run"]
