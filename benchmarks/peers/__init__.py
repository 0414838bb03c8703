"""How each peer runs a model of its own kind. Importing a module here imports that peer.

Their variational fits share one recipe: a full-rank Gaussian, and Adam with clipping and a decaying rate.
"""

STEPS = 20_000
CLIP = 10.0
FIRST_RATE, LAST_RATE = 0.1, 0.0001
RATE_DECAY = (LAST_RATE / FIRST_RATE) ** (1 / STEPS)
