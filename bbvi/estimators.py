"""The ELBO of a family on a target, and its gradient by reparameterization or by score function."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from bbvi import objectives
from bbvi.core.joint import Joint
from bbvi.core.latent import Values
from bbvi.core.target import Evaluation, Request, Target
from bbvi.data.dataset import Batch
from bbvi.errors import InputError
from bbvi.families.family import Draws, Family, Noise
from bbvi.settings import Settings

WALL_SHARE = 0.001  # of draws that are impossible, above which q is taken to press against a wall
WALL_PENALTY = 2.0  # nats for each such draw
JUMP_Z = 6.0  # smooth densities stay under 4


@dataclass
class Estimate:
    draws: Draws
    evaluation: Evaluation
    log_ratios: Tensor
    point_gradient: Tensor = field(init=False)  # ∇ log p at each draw, or a stand-in with the same moments
    logit_gradients: Values = field(init=False)

    @property
    def elbo(self) -> float:
        return objectives.elbo(self.log_ratios).item()

    def surrogate(self, family: Family) -> Tensor:
        """A scalar whose gradient in the family's parameters is the ELBO's."""
        total = objectives.elbo((self.draws.points * self.point_gradient).sum(1) - self.draws.log_q)
        return sum(((family.logits[name] * g).sum() for name, g in self.logit_gradients.items()), total)


def log_ratios(
    target: Target,
    family: Family,
    noise: Noise,
    request: Request,
    minibatch: tuple[Batch, float] | None = None,
) -> Estimate:
    draws = family.draw(noise)
    evaluation = target(draws.points, draws.labels, request, minibatch)
    return Estimate(draws, evaluation, evaluation.log_ratios(draws.log_q))


def leave_one_out(values: Tensor) -> Tensor:
    """Each draw's value less the mean of the other draws': a baseline that adds no bias."""
    return (values - values.mean(0)) * (len(values) / (len(values) - 1))


def _soften_walls(estimate: Estimate) -> None:
    """Count q as cut off where the density is zero, and give it a reason to keep most draws inside."""
    inside = estimate.log_ratios.isfinite()
    if inside.all() or (share := inside.double().mean()) < 0.5:
        return
    ratios = estimate.log_ratios
    estimate.log_ratios = ratios.where(inside, ratios[inside].mean() - WALL_PENALTY) + share.log()
    estimate.point_gradient = estimate.point_gradient.where(inside[:, None], 0.0)
    estimate.evaluation.rows = None
    estimate.evaluation.prior = estimate.evaluation.prior.where(inside, 0.0)
    estimate.evaluation.likelihood = estimate.log_ratios + estimate.draws.log_q - estimate.evaluation.prior


@dataclass(frozen=True)
class Estimator:
    """Score function for discrete factors and for the continuous latents named; else reparameterization.

    By Stein's identity (1 − f)·∇log q, with f the centred log ratio, has the mean of ∇log p and its
    covariance with the noise. Every update can thus take either gradient. A local's f is its own row's term.
    """

    target: Target
    scored: frozenset[str] = frozenset()

    @property
    def noisy(self) -> bool:
        """Whether its gradient differs from the derivative of the ELBO on the same draws."""
        return bool(self.scored or self.target.discrete)

    def __call__(
        self,
        family: Family,
        noise: Noise,
        *,
        parameters: bool = False,
        minibatch: tuple[Batch, float] | None = None,
    ) -> Estimate:
        layout, joint = self.target.layout, self.target.joint
        pathwise = any(site.name not in self.scored for site in layout.globals + layout.locals)
        scored_sites = [joint.sites[name] for name in self.scored] + self.target.discrete
        by_row = any(site.local for site in scored_sites) and joint.rows_independent
        request = Request(gradient=pathwise or parameters, parameters=parameters, rows=by_row)
        estimate = log_ratios(self.target, family, noise, request, minibatch)
        gradient = estimate.evaluation.gradient
        estimate.point_gradient = torch.zeros_like(noise.normal) if gradient is None else gradient
        estimate.logit_gradients = {}
        if self.noisy:
            with torch.no_grad():
                _soften_walls(estimate)
                self._add_scores(estimate, family, noise)
        return estimate

    def _add_scores(self, estimate: Estimate, family: Family, noise: Noise) -> None:
        layout, sites = self.target.layout, self.target.joint.sites
        whole, rows = leave_one_out(estimate.log_ratios), estimate.evaluation.rows
        if rows is not None:
            for name, log_q in estimate.draws.label_log_q.items():
                rows = rows - log_q.reshape(*rows.shape, -1).sum(2) if sites[name].local else rows
            rows = leave_one_out(rows + 0.5 * layout.split(noise.normal)[1].square().sum(2))
        if self.scored:
            weights = whole[:, None].repeat(1, layout.size)
            if rows is not None and family.continuous.separates_rows:
                layout.split(weights)[1][:] = rows[..., None]
            chosen = layout.pack(dict.fromkeys(self.scored, torch.ones(()))).bool()
            stand_in = (1 - weights) * family.continuous.score(noise.normal)
            estimate.point_gradient = torch.where(chosen, stand_in, estimate.point_gradient)
        for name, labels in estimate.draws.labels.items():
            weights = rows if rows is not None and sites[name].local else whole
            weights = weights.view(*weights.shape, *[1] * (labels.dim() - weights.dim())).expand_as(labels)
            # ∇ log q is one-hot minus the probabilities, and the second part meets weights that sum to zero.
            sums = torch.zeros_like(family.logits[name]).scatter_add(
                -1, labels.movedim(0, -1), weights.movedim(0, -1)
            )
            estimate.logit_gradients[name] = sums / len(labels)

    @torch.no_grad()
    def jumps(self, family: Family, noise: Noise) -> set[str]:
        """The latents along which the two estimators disagree, as they do across a discontinuity."""
        layout, estimate = self.target.layout, self(family, noise)
        usable = estimate.log_ratios.isfinite() & estimate.point_gradient.isfinite().all(1)
        if usable.double().mean() < 1 - WALL_SHARE:
            return {site.name for site in layout.globals + layout.locals}
        score, points = family.continuous.score(noise.normal)[usable], estimate.draws.points[usable]
        gap = (
            estimate.point_gradient[usable]
            - (1 - leave_one_out(estimate.log_ratios[usable]))[:, None] * score
        )
        gaps = torch.stack([gap, gap * (points - points.mean(0))])  # for the mean, and for the spread
        noise_floor = 1e-3 * torch.stack([score, score * (points - points.mean(0))]).std(1)
        z = (gaps.mean(1).abs() / (gaps.std(1) * (2 / len(gap)) ** 0.5 + noise_floor)).amax(0)
        return {name for name, part in layout.unpack(*layout.split(z[None])).items() if part.max() > JUMP_Z}


def estimator_for(joint: Joint, settings: Settings, jumping: Iterable[str] = ()) -> Estimator:
    """Under `auto`: exact sums where they are small, else reparameterization where it works, else scores."""
    summed = [] if settings.estimator == "score" else joint.summable()
    target = Target(joint, joint.data, summed, settings.batch_size)
    if settings.batch_size and target.batch_size > settings.batch_size:
        raise InputError("The model's rows depend on each other, so it cannot take a batch_size.")
    if settings.estimator == "reparam" and target.discrete:
        name = target.discrete[0].name
        raise InputError(
            f"estimator=reparam cannot differentiate discrete latent {name!r}; use estimator=auto."
        )
    if settings.estimator == "reparam" and not joint.trace.differentiable:
        raise InputError("estimator=reparam needs gradients, and the model leaves torch; use estimator=auto.")
    if settings.estimator == "score" or not joint.trace.differentiable:
        jumping = [site.name for site in target.layout.globals + target.layout.locals]
    if (scored := frozenset(jumping)) and settings.family == "flow":
        raise InputError(
            f"family=flow needs reparameterization, but {sorted(scored)} take the score function."
        )
    return Estimator(target, scored)
