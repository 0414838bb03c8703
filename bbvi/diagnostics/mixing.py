"""How well many short chains have mixed, for each element.

Draws are replaced by the normal scores of their ranks, so that heavy tails do no harm (Vehtari, Gelman,
Simpson, Carpenter and Bürkner 2021). R̂ is nested: it compares superchains, whose chains share a start
(Margossian, Hoffman, Sountsov, Riou-Durand, Vehtari and Gelman 2024).
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from scipy import fft, special

from bbvi.core.latent import Values
from bbvi.core.summary import blocks
from bbvi.diagnostics import limits

SUPERCHAINS = 16
TAIL = special.ndtri(0.95)


class Mixing(NamedTuple):
    ess: np.ndarray  # the least of the bulk's, the spread's and the two tails'
    r_hat: np.ndarray  # the greater of the location's and the spread's
    drift: np.ndarray  # of either, from the first half of the draws to the second, beyond its noise
    chains: int

    @property
    def least_ess(self) -> int:
        return max(limits.LEAST_ESS, limits.LEAST_ESS_A_CHAIN * self.chains)

    @property
    def settled(self) -> np.ndarray:
        return (self.r_hat <= limits.MOST_R_HAT) & (self.drift <= limits.MOST_DRIFT)

    @property
    def reliable(self) -> np.ndarray:
        return self.settled & (self.ess >= self.least_ess)


def superchains(chains: int) -> int:
    """How many there are. Chain c belongs to superchain c modulo this."""
    return min(SUPERCHAINS, chains // 2)


def mixing(draws: Values, chains: int) -> Mixing:
    """The first axis of ``draws`` runs over the iterations, and within each over the chains."""
    parts = [_measures(_scores(block, chains)) for value in draws.values() for block in blocks(value)]
    ess, r_hat, change, noise = np.concatenate([np.empty((4, 0)), *parts], 1)
    allowance = -special.stdtrit(chains - 1, 0.001 / max(1, len(ess)))  # for the luckiest of so many
    return Mixing(ess, r_hat, (change - allowance * noise).clip(min=0), chains)


def _scores(block: np.ndarray, chains: int) -> np.ndarray:
    """As (elements, chains, iterations). Ties are broken at random, so a constant is independent noise."""
    count = block.shape[1]
    shuffle = np.random.default_rng(0).permutation(count)
    places = (shuffle % chains * (count // chains) + shuffle // chains)[block.take(shuffle, 1).argsort()]
    scores = np.empty(block.shape, np.float32)
    np.put_along_axis(scores, places, special.ndtri((np.arange(count) + 0.5) / count).astype(np.float32), 1)
    return scores.reshape(len(block), chains, -1)


def _measures(scores: np.ndarray) -> np.ndarray:
    """The ESS, R̂, and the change between halves with its standard error, as (4, elements)."""
    chains, iterations = scores.shape[1:]
    both = np.stack([scores, np.abs(scores)])
    ess = np.min([_ess(each) for each in (*both, scores < -TAIL, scores > TAIL)], 0)
    halves = np.eye(2, dtype=np.float32)[np.arange(iterations) * 2 // iterations]
    means = both @ (halves / halves.sum(0))
    variance = np.array([[1.0], [1 - 2 / math.pi]])  # of a normal score, and of its absolute value
    groups = means.mean(-1).reshape(2, len(scores), -1, superchains(chains)).mean(2)
    within = (variance - groups.var(-1)).clip(min=1e-12)
    r_hat = np.sqrt(1 + groups.var(-1, ddof=1) / within).max(0)
    steps = (means[..., 1] - means[..., 0]) / np.sqrt(variance)[..., None]
    change, noise = np.abs(steps.mean(-1)), steps.std(-1, ddof=1) / math.sqrt(chains)
    clearer = (change / (noise + 1e-12)).argmax(0), np.arange(len(scores))
    return np.stack([ess, r_hat, change[clearer], noise[clearer]])


def _ess(series: np.ndarray) -> np.ndarray:
    """By Geyer's initial positive sequence. Autocorrelations are about the mean of all the chains, so
    chains that stay apart count for one draw each."""
    _, chains, iterations = series.shape
    centred = series - np.float32(series[0].mean())  # every element has the same scores, in another order
    length = fft.next_fast_len(2 * iterations, real=True)
    spectrum = fft.rfft(centred, length).view(np.float32)
    power = np.einsum("ecf,ecf->ef", spectrum, spectrum).reshape(len(series), -1, 2).sum(2)
    covariances = fft.irfft(power, length)[:, : iterations + iterations % 2]
    pairs = (covariances[:, ::2] + covariances[:, 1::2]) / covariances[:, :1]
    time = 2 * (pairs * np.logical_and.accumulate(pairs > 0, 1)).sum(1) - 1
    return chains * iterations / time.clip(min=1)
