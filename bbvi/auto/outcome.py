"""A black-box fit's figures, and its verdicts in plain words."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from bbvi import objectives
from bbvi.auto import sizing
from bbvi.auto.modes import fitted
from bbvi.auto.problem import Problem
from bbvi.auto.shares import Shares
from bbvi.core.approximation import Pool
from bbvi.core.checks import failure, review
from bbvi.core.joint import Joint
from bbvi.core.layout import Layout
from bbvi.core.result import Result
from bbvi.core.target import Target
from bbvi.data.dataset import Dataset
from bbvi.diagnostics.pooling import masses, pooled
from bbvi.diagnostics.verdict import Diagnosis, Examiner
from bbvi.errors import InputError
from bbvi.families.family import Family
from bbvi.families.gaussian import Gaussian
from bbvi.families.refinement import Adjusted
from bbvi.objectives.estimator import Estimator
from bbvi.settings import Settings
from bbvi.torch_state import CPU, derived_seed, generator

ENDLESS = 1e60
FINISHED = 0.01  # nats left to gain at a lesser mode
NARROWER = ("mean_field", "low_rank")  # than the Gaussian that natural steps fit on the way to them
HELD_OUT_DRAWS, HELD_OUT_ROWS = 200, 2048
NARROW = "so its intervals are too narrow. Use family=auto."
REMEDIES = {
    "mean_field": f"family=mean_field leaves out the correlations between latents, {NARROW}",
    "low_rank": f"family=low_rank leaves out some correlations, {NARROW}",
    "auto": "effort={effort:g} spends four times as much on correcting the draws.",
}


def asked_family(problem: Problem) -> Family:
    """q in the family that was asked for, even while natural steps fit a fuller Gaussian to start it."""
    family, name = problem.guide.family, problem.settings.family
    if name not in NARROWER or problem.guide.refinement or not len(family.frame.loc):
        return family
    return Family(problem.guide.refined(name, family.frame), family.logits)


def examiner(problem: Problem) -> Examiner:
    """With small discrete locals summed out, however they were fitted, so that ELBOs compare."""
    joint, family, target = problem.joint, asked_family(problem), problem.estimator.target
    if (summable := joint.summable()) != target.summed:
        target = Target(joint, problem.data, summable, problem.settings.batch_size)
    logits = {site.name: family.logits[site.name].detach() for site in target.discrete}
    smooth = joint.trace.differentiable and not (problem.estimator.scored and joint.trace.watch.may_jump)
    target = Shares.from_tensors(problem.guide.modes.values).of(target, 0)
    seed, effort = problem.settings.seed, problem.settings.effort
    return Examiner(target, Family(family.continuous, logits), seed, smooth=smooth, effort=effort)


def _other_modes(problem: Problem, shares: Shares, correct: bool) -> Iterator[Diagnosis]:
    """Each one's Gaussian, finished and checked on its share of the posterior."""
    for k, frame in enumerate(shares.frames[1:], 1):
        estimator, seed = (
            Estimator(shares.of(problem.estimator.target, k)),
            derived_seed(problem.settings.seed, k),
        )
        noise = Family(frame, {}).fixed_noise(sizing.many_draws(estimator, frame.structure), generator(seed))
        family = Family(fitted(estimator, frame, noise, FINISHED)[0], {})
        effort = problem.settings.effort
        yield Examiner(estimator.target, family, seed, smooth=True, effort=effort).diagnose(correct=correct)


def cause_of_failure(problem: Problem) -> InputError:
    target, family = problem.estimator.target, problem.guide.family
    frame = family.continuous.gaussian() if isinstance(family.continuous, Adjusted) else family.frame
    means = target.layout.unpack(*target.layout.split(frame.loc.detach()[None]))
    labels = {name: logits.argmax(-1) for name, logits in family.logits.items()}
    return failure(
        problem.joint, problem.data, {k: v[0] for k, v in means.items()} | labels, target.batch_size
    )


def check_proper(layout: Layout, frame: Gaussian) -> None:
    """Along a direction that nothing constrains, q widens at every step without end."""
    reach = frame.times(torch.ones_like(frame.loc)[None]).abs() + frame.loc.abs()
    if reach.numel() and reach.max() > ENDLESS:
        name = next(
            name for name, part in layout.unpack(*layout.split(reach)).items() if part.max() == reach.max()
        )
        raise InputError(
            f"The posterior is improper: nothing bounds latent {name!r}. Give it a proper prior."
        )


def outcome(problem: Problem, converged: bool, *, correct: bool) -> Result:
    shares = Shares.from_tensors(problem.guide.modes.values)
    modes = [
        problem.diagnosis or examiner(problem).diagnose(correct=correct),
        *_other_modes(problem, shares, correct),
    ]
    diagnosis = pooled(modes)
    on_modes = shares.advice(problem.estimator.target.layout, masses(modes).tolist())
    settings, held_out = problem.settings, problem.held_out
    target, importance, pool = problem.estimator.target, diagnosis.importance, diagnosis.pool
    if target.data.device != CPU:  # a finished model moves to the CPU, away from its rows
        pool.refill = None
    on_priors = review(target.joint, pool) if converged else []
    metrics = {
        "correction": diagnosis.correction,
        "batch_size": target.batch_size,
        "effective_draws": diagnosis.effective_draws,
        "modes": sorted(masses(modes).tolist(), reverse=True),
    }
    if held_out is not None:
        metrics["held_out_log_likelihood"] = predictive_log_likelihood(target.joint, pool, held_out)
    return Result(
        pool,
        importance.elbo,
        converged,
        importance.elbo_se,
        diagnosis.log_evidence,
        importance.khat,
        diagnosis.reliable and shares.complete,
        _advice(diagnosis, settings, converged) + on_modes + on_priors,
        metrics,
        [(draws, chains, sound and shares.complete) for draws, chains, sound in diagnosis.parts],
    )


def _advice(diagnosis: Diagnosis, settings: Settings, converged: bool) -> list[str]:
    advice, problem = [], diagnosis.problem
    if not converged:
        capped = settings.max_steps or settings.max_epochs
        remedy = (
            "Raise or remove max_steps or max_epochs." if capped else "Check that the posterior is proper."
        )
        advice.append(f"The optimiser stopped while the ELBO might still rise. {remedy}")
    if problem:
        other = "Use family=auto, which corrects what a family misses."
        remedy = REMEDIES.get(settings.family, other).format(effort=4 * settings.effort)
        advice.append(f"{problem} {remedy}" if converged else problem)
    if diagnosis.remark:
        advice.append(diagnosis.remark)
    if failed := diagnosis.importance.failed:
        advice.append(f"The density is not finite at {failed:.2%} of q's draws, which count as impossible.")
    return advice


def predictive_log_likelihood(joint: Joint, pool: Pool, rows: Dataset) -> float:
    """The mean over rows of log E[p(row | globals)]."""
    with CPU:
        draws = pool.sample(HELD_OUT_DRAWS, 0)
    known = {name: value.to(rows.device) for name, value in draws.items() if not joint.sites[name].local}
    with torch.no_grad():
        chunks = rows.chunks(HELD_OUT_ROWS, sharded=False)
        return sum(
            objectives.iwae(joint({}, batch, known=known).likelihood).sum().item() for batch in chunks
        ) / len(rows)
