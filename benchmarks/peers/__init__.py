"""How each peer runs a model of its own kind. Importing a module here imports that peer.

Their variational fits share one recipe: a full-rank Gaussian, and Adam with clipping and a decaying rate.
"""

STEPS = 20_000
CLIP = 1000.0  # without clipping some fits diverge; at the usual 10, it biases those with one particle
FIRST_RATE, LAST_RATE = 0.1, 0.0001
RATE_DECAY = (LAST_RATE / FIRST_RATE) ** (1 / STEPS)
