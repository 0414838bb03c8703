"""The ELBO of a family on the whole data, and its gradient in the draws, which every update can take."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from bbvi.core.joint import Joint
from bbvi.core.latent import Values
from bbvi.core.target import Evaluation, Request, Target
from bbvi.data.dataset import Batch
from bbvi.errors import InputError
from bbvi.families.family import Draws, Family, Noise
from bbvi.objectives import bounds
from bbvi.objectives.gradients import leave_one_out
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
    parameter_gradients: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # the model's own

    @property
    def elbo(self) -> float:
        return bounds.elbo(self.log_ratios).item()

    @property
    def finite(self) -> bool:
        return bool((self.log_ratios.sum() + self.point_gradient.sum()).isfinite())

    def terms(self, weight: float = 1.0) -> dict[str, float]:
        """The ELBO and its parts; ``weight`` scales the likelihood up from a subset of the rows."""
        found = self.evaluation
        parts = (
            torch.stack([weight * found.likelihood, found.prior, -self.draws.log_q.detach()]).mean(1).tolist()
        )
        return {
            "elbo": sum(parts),
            **dict(zip(("log_likelihood", "log_prior", "entropy"), parts, strict=True)),
        }

    def surrogate(self, family: Family) -> Tensor:
        """A scalar whose gradient in the family's parameters, and the model's, is the ELBO's."""
        total = bounds.elbo((self.draws.points * self.point_gradient).sum(1) - self.draws.log_q)
        slopes = [(family.logits[name], slope) for name, slope in self.logit_gradients.items()]
        return sum(((value * slope).sum() for value, slope in slopes + self.parameter_gradients), total)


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


def _exchange_gradient(parameter: Tensor, gradient: Tensor | None) -> Tensor | None:
    before, parameter.grad = parameter.grad, gradient
    return before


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
        own = self.target.parameters if parameters else []
        held = [_exchange_gradient(parameter, None) for parameter in own]
        estimate = log_ratios(self.target, family, noise, request, minibatch)
        for parameter, earlier in zip(own, held, strict=True):
            if (slope := _exchange_gradient(parameter, earlier)) is not None:
                estimate.parameter_gradients.append((parameter, slope))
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
