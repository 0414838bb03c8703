"""`GaussianMixture` beside scikit-learn's BayesianGaussianMixture: one sweep, and the whole default fit.

Clusters are unequal, correlated and touch their neighbours. Both tools are scored alike, by the log
likelihood of new rows at their posterior means. Memory, which includes the data, is measured in a fresh
process, and a short time on the second fit there. About 20 MB of bbvi's memory is torch's code,
paged in on first use.
"""

import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
from scipy.special import logsumexp
from scipy.stats import multivariate_normal
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import BayesianGaussianMixture

import bbvi
from bbvi.conjugate.engine import Engine
from bbvi.conjugate.passes import Pass
from bbvi.models import GaussianMixture
from bbvi.torch_state import scope
from benchmarks.measure import in_fresh_process, timed

COMPONENTS = {2: 5, 10: 10, 50: 20}  # for each number of columns
HELD_OUT = 20_000
SWEEP_ONLY = {(10**4, 2), (10**4, 10), (10**6, 10), (10**6, 50)}  # fits that are trivial, or take minutes


def run(quick: bool) -> list[dict]:
    sizes = [(rows, dim) for dim in COMPONENTS for rows in (10**4, 10**5, 10**6)]
    found = []
    for rows, dim in [(10**5, 2)] if quick else sizes:
        job = f"{rows:,} × {dim}, {COMPONENTS[dim]} components"
        new, x = np.split(clusters(rows, dim), [HELD_OUT])
        for tool, sweep, fit in (("bbvi", _our_sweep, _our_fit), ("scikit-learn", _their_sweep, _their_fit)):
            found.append({"job": f"sweep, {job}", "tool": tool, "seconds": sweep(x)})
            if (rows, dim) not in SWEEP_ONLY:
                found.append({"job": f"fit, {job}", "tool": tool, **_measured(fit, x, new)})
    return sorted(found, key=lambda row: row["job"][0] == "f")


def clusters(rows: int, dim: int, seed: int = 0) -> np.ndarray:
    """Held-out rows, then ``rows`` more."""
    random, count = np.random.default_rng(seed), COMPONENTS[dim]
    labels = random.choice(count, HELD_OUT + rows, p=random.dirichlet(np.full(count, 5.0)))
    x = random.standard_normal((len(labels), dim))
    for k in range(count):
        shape = np.eye(dim) + random.normal(0, 0.4 / np.sqrt(dim), (dim, dim))
        x[labels == k] = x[labels == k] @ shape + random.normal(0, 5 / np.sqrt(dim), dim)
    return x


def _measured(fit, x: np.ndarray, new: np.ndarray) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder, "x.npy"), x)
        (parameters, seconds), _, memory_mb = in_fresh_process(
            _fit_file, fit, path, imports=["bbvi.training.fitting"]
        )
    parts = [np.log(w) + multivariate_normal(m, c).logpdf(new) for w, m, c in zip(*parameters, strict=True)]
    return {"seconds": seconds, "memory_mb": memory_mb, "held-out": f"{logsumexp(parts, 0).mean():.4f}"}


def _fit_file(fit, path: Path) -> tuple:
    x = np.load(path)
    first = timed(fit, x)
    return first if first[1] > 5 else timed(fit, x)


def _our_fit(x: np.ndarray):
    posterior = bbvi.fit(GaussianMixture(COMPONENTS[x.shape[1]]), x)
    return [posterior.mean[name].numpy() for name in ("weights", "means", "covariances")]


def _their_fit(x: np.ndarray):
    peer = _peer(x)
    return peer.weights_, peer.means_, peer.covariances_


def _peer(x: np.ndarray, **options) -> BayesianGaussianMixture:
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return BayesianGaussianMixture(n_components=COMPONENTS[x.shape[1]], random_state=0, **options).fit(x)


def _our_sweep(x: np.ndarray) -> float:
    posterior = bbvi.fit(GaussianMixture(COMPONENTS[x.shape[1]]), x, inference="cavi", max_steps=1)
    with scope(torch.float64):
        engine = Engine(posterior.model.conjugate())
        rows = Pass(engine, posterior.data).rows()
        return min(timed(engine.sweep, posterior.approximation.natural, rows)[1] for _ in range(_repeats(x)))


def _their_sweep(x: np.ndarray) -> float:
    """The two calls that make up an iteration of its `fit`."""
    peer = _peer(x[:5000], max_iter=1)
    return min(timed(lambda: peer._m_step(x, peer._e_step(x)[1]))[1] for _ in range(_repeats(x)))


def _repeats(x: np.ndarray) -> int:
    return int(np.clip(4e6 // x.size, 1, 30))
