"""What the peers share: the network's sizes, and the two ways to train it."""

from typing import NamedTuple

import numpy as np

from bbvi.updates.guard import BETAS
from bbvi.updates.schedule import Schedule

PIXELS, HIDDEN, LATENTS, BATCH = 784, 400, 20, 128
PEAK_RATE = 8e-3  # for all layers; bbvi sets one for each


class Recipe(NamedTuple):
    """Plain Adam at 1e-3; or if ``tuned`` bbvi's schedule, centred inputs and a start at the data's mean."""

    epochs: int
    tuned: bool = False

    @property
    def betas(self) -> tuple[float, float]:
        return BETAS if self.tuned else (0.9, 0.999)

    def rates(self, rows: int) -> list[float]:
        steps = self.epochs * (rows // BATCH)
        return [PEAK_RATE * Schedule(steps).rate(step) if self.tuned else 1e-3 for step in range(steps)]

    def batches(self, rows: int) -> np.ndarray:
        random, kept = np.random.default_rng(0), rows // BATCH * BATCH
        return np.concatenate([random.permutation(rows)[:kept] for _ in range(self.epochs)]).reshape(
            -1, BATCH
        )

    def offsets(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What is taken from the inputs, and what is added to the logits."""
        mean = (x.sum(0) + 0.5) / (len(x) + 1)
        return np.float32(self.tuned * mean), np.float32(self.tuned * np.log(mean / (1 - mean)))
