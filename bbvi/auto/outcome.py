"""A black-box fit's figures, and its verdicts in plain words."""

from __future__ import annotations

import torch

from bbvi import objectives
from bbvi.core.approximation import Pool
from bbvi.core.checks import review
from bbvi.core.joint import Joint
from bbvi.core.layout import Layout
from bbvi.core.model import Model
from bbvi.core.sites import Site
from bbvi.data.dataset import Dataset
from bbvi.diagnostics.verdict import Diagnosis
from bbvi.errors import InputError
from bbvi.estimators import Estimator
from bbvi.families.gaussian import Gaussian
from bbvi.inference import Result
from bbvi.settings import Settings
from bbvi.torch_state import CPU

ENDLESS = 1e60
HELD_OUT_DRAWS, HELD_OUT_ROWS = 200, 2048
NARROW = "so its intervals are too narrow. Use family=auto."
REMEDIES = {
    "mean_field": f"family=mean_field leaves out the correlations between latents, {NARROW}",
    "low_rank": f"family=low_rank leaves out some correlations, {NARROW}",
    "auto": "Its intervals are probably too narrow. Try firmer priors, or rewrite the model, or use MCMC.",
}


def held_out_rows(model: Model, data: Dataset, settings: Settings) -> tuple[Dataset, Dataset | None]:
    if settings.validation:
        joint = Joint(model, data)
        if joint.coupled or any(site.local and site not in joint.summable() for site in joint.sites.values()):
            raise InputError(
                "Rows can be held out only if they are independent and their locals can be summed out."
            )
    return data.split(settings.validation, settings.seed) if settings.validation else (data, None)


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


def outcome(
    estimator: Estimator,
    diagnosis: Diagnosis,
    settings: Settings,
    family: str,
    converged: bool,
    held_out: Dataset | None,
) -> Result:
    target, importance, pool = estimator.target, diagnosis.importance, diagnosis.pool
    if target.data.device != CPU:  # a finished model moves to the CPU, away from its rows
        pool.refill = None
    on_priors = review(target.joint, pool) if converged else []
    metrics = {
        "inference": "blackbox",
        "family": family,
        "estimator": "score" if estimator.noisy else "reparam",
        "estimators": {site.name: _method(estimator, site) for site in target.joint.sites.values()},
        "correction": diagnosis.correction,
        "batch_size": target.batch_size,
        "effective_draws": diagnosis.effective_draws,
    }
    if held_out is not None:
        metrics["held_out_log_likelihood"] = _predictive_log_likelihood(target.joint, pool, held_out)
    return Result(
        pool,
        importance.elbo,
        converged,
        importance.elbo_se,
        diagnosis.log_evidence,
        importance.khat,
        diagnosis.reliable,
        _advice(diagnosis, settings, converged) + on_priors,
        metrics,
    )


def _method(estimator: Estimator, site: Site) -> str:
    if site in estimator.target.summed:
        return "exact sum"
    return "score" if site.categories or site.name in estimator.scored else "reparam"


def _advice(diagnosis: Diagnosis, settings: Settings, converged: bool) -> list[str]:
    advice, problem = [], diagnosis.problem
    if not converged:
        capped = settings.max_steps or settings.max_epochs
        remedy = (
            "Raise or remove max_steps or max_epochs." if capped else "Check that the posterior is proper."
        )
        advice.append(f"The optimiser stopped while the ELBO might still rise. {remedy}")
    if diagnosis.only_moments:
        advice.append(f"The chains settled, but {problem}. Read its quantiles, or firm up its prior.")
    elif problem:
        remedy = REMEDIES.get(settings.family, "Use family=auto, which corrects what a family misses.")
        advice.append(f"The fit differs from the posterior, and {problem}. {remedy * converged}".strip())
    if failed := diagnosis.importance.failed:
        advice.append(f"The density is not finite at {failed:.2%} of q's draws, which count as impossible.")
    return advice


def _predictive_log_likelihood(joint: Joint, pool: Pool, rows: Dataset) -> float:
    """The mean over rows of log E[p(row | globals)]."""
    with CPU:
        draws = pool.sample(HELD_OUT_DRAWS, 0)
    known = {name: value.to(rows.device) for name, value in draws.items() if not joint.sites[name].local}
    with torch.no_grad():
        chunks = rows.chunks(HELD_OUT_ROWS, sharded=False)
        return sum(
            objectives.iwae(joint({}, batch, known=known).likelihood).sum().item() for batch in chunks
        ) / len(rows)
