"""The variance of each gradient estimator beside the naive one's, in the parameters of a row's q.

The model is a fixed linear decoder with Normal noise, whose code is Laplace or Bernoulli. q is near the
posterior, as it is for most of a fit. One row is repeated, so each copy gives an independent estimate.
`bias z` is the largest distance between the two estimators' means, in standard errors.
"""

import torch
from torch.distributions import Bernoulli, Independent, Laplace, Normal

from bbvi import objectives
from bbvi.core.joint import Joint
from bbvi.data.dataset import Dataset
from bbvi.families.encoder import Encoder, Inputs
from bbvi.families.guide import Guide
from bbvi.objectives.evaluator import Evaluator
from bbvi.objectives.gradients import surrogate
from bbvi.settings import Settings
from bbvi.torch_state import generator, scope
from bbvi.training.own_copy import own_copy
from benchmarks.measure import timed

LATENTS, CELLS, DRAWS = 8, 20, 8
JOBS = {  # the prior, the objective, whether draws are scored, and the names of the two estimators
    "ELBO, continuous": (Laplace, "elbo", False, "path derivative", "total derivative"),
    "ELBO, continuous, no gradient": (Laplace, "elbo", True, "score, leave-one-out", "plain score"),
    "ELBO, discrete": (Bernoulli, "elbo", True, "score, leave-one-out", "plain score"),
    "IWAE, continuous": (Laplace, "iwae", False, "DReG", "total derivative"),
    "IWAE, discrete": (Bernoulli, "iwae", True, "VIMCO", "plain score"),
}


def run(quick: bool) -> list[dict]:
    found = []
    with scope(torch.float64):
        for job, (prior, objective, scored, *tools) in JOBS.items():
            problem = Problem(prior, objective, scored, 2000 if quick else 20_000)
            (ours, seconds), (naive, naive_seconds) = (timed(problem.estimates, own) for own in (True, False))
            variances = [estimates.var(0).sum().item() for estimates in (ours, naive)]
            z = (ours.mean(0) - naive.mean(0)).abs() / ((ours.var(0) + naive.var(0)) / len(ours)).sqrt()
            gain = {"naive / this": variances[1] / variances[0], "bias z": z.max().item()}
            found.append(
                {
                    "job": job,
                    "tool": f"bbvi: {tools[0]}",
                    "seconds": seconds,
                    "variance": variances[0],
                    **gain,
                }
            )
            found.append({"job": job, "tool": tools[1], "seconds": naive_seconds, "variance": variances[1]})
    return found


class Problem:
    def __init__(self, kind: type, objective: str, scored: bool, copies: int) -> None:
        random = generator(0)
        weights = torch.randn(LATENTS, CELLS, generator=random) / 3
        x = torch.randn(LATENTS, generator=random) @ weights + torch.randn(CELLS, generator=random)
        prior = (
            Bernoulli(torch.full((LATENTS,), 0.5)) if kind is Bernoulli else kind(torch.zeros(LATENTS), 1.0)
        )
        model = own_copy(
            lambda latent, _: Normal(latent.local("z", Independent(prior, 1)) @ weights, 1.0), "x"
        )
        model.adopt(model.learn(table := model.read({"x": x.repeat(copies, 1)})))
        self.data, self.objective = Dataset(table, model), objective
        joint, guide = Joint(model, self.data, recentre=False), Guide(Settings())
        guide.encoder = Encoder([joint.sites["z"]], Inputs(model, {"x": 0}, True), CELLS, "diagonal", None)
        self.evaluator = Evaluator(joint, guide, scored=frozenset(["z"] * scored), nested=True)
        self.start = torch.zeros(LATENTS, 2)
        for _ in range(40):
            self.start += 0.1 * self.estimates(True, 200, "elbo").mean(0)

    def estimates(self, own: bool, copies: int | None = None, objective: str | None = None) -> torch.Tensor:
        """One gradient for each copy of the row: bbvi's ``own``, or the naive one."""
        batch, is_elbo = (
            self.data.batch(slice(0, copies or len(self.data))),
            (objective or self.objective) == "elbo",
        )
        factors = self.start.repeat(batch.size, 1, 1).requires_grad_()
        random = generator(int(own), batch.size)
        (terms,) = self.evaluator.given_globals(batch, DRAWS, random, factors={"z": factors})
        if own:
            value = batch.size * surrogate(objectives.ELBO() if is_elbo else objectives.Renyi(0.0), terms)
        else:
            bound = (objectives.elbo if is_elbo else objectives.iwae)(terms.log_ratios)
            signal = terms.log_ratios / DRAWS if is_elbo else bound
            value = bound.sum() + ((signal.detach() * terms.log_q).sum() if self.evaluator.scored else 0)
        return torch.autograd.grad(value, factors)[0]
