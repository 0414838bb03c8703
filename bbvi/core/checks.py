"""Faults in a model or its data, named in the user's terms."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bbvi.core.approximation import Approximation
from bbvi.core.conflict import conflicts
from bbvi.core.crossing import check_factors
from bbvi.core.joint import Joint
from bbvi.core.latent import Values
from bbvi.core.observations import check_clamping, check_parameters, observations, observe, probabilities
from bbvi.core.run import Run
from bbvi.core.scored import Scored, scored
from bbvi.core.singular import graph_of
from bbvi.core.sites import Trace
from bbvi.data.dataset import Batch, Dataset
from bbvi.errors import InputError
from bbvi.networks.modes import evaluating
from bbvi.torch_state import CPU, seeded

REMEDY = "Give each latent a prior whose support keeps the model valid, or a start with init=."
SETTLED_DRAWS = 64  # from the posterior, for the checks after a fit
PRIOR_DRAWS = 16
ROUNDING = 1e-6  # by which a computed probability may leave [0, 1]


def check_data(joint: Joint) -> None:
    """Refuse what torch's own validation would, which is off while fitting, and a factor of n² terms.

    This sees every row, so it also notes on the joint's trace whether any is singular.
    """
    data, observed = joint.data, joint.model.observed
    if data.kept is not None and len(data) < len(data.table) and joint.coupled:
        row = next((i for i, kept in enumerate(data.kept) if i != kept), len(data)) + 1
        raise InputError(
            f"Row {row} has a missing cell. The model's rows depend on each other, so none can be left out."
        )
    if joint.trace.has_factor or joint.trace.has_local_factor:
        check_factors(joint.model, joint.probe, joint.trace, len(data))
    whole = joint.probe.size == len(data)
    for batch in [joint.probe] if whole else data.chunks(joint.probe.size, sharded=False):
        found = joint.trace if whole else joint.traced(batch, {})
        joint.trace.watch.singular |= found.watch.singular
        for name, prior in found.priors.items():
            check_parameters(prior, f"The prior of latent {name!r}", settled=False)
        check_parameters(found.output, "What the model returns", settled=False)
        if found.impossible:
            value = batch[observed][found.impossible[0]]  # type: ignore[index]
            shown = value.tolist() if value.numel() < 9 else "a value"
            raise InputError(
                f"Row {_number(data, batch, found.impossible[0])} of {observed!r} has {shown}, outside the "
                f"support of {type(found.output).__name__}: {found.output.support}."
            )


def review(joint: Joint, posterior: Approximation) -> list[str]:
    """After a fit: refuse a model that is invalid where it settled, and return advice on its priors."""
    with CPU:
        draws = posterior.sample(SETTLED_DRAWS, 0)
    first = {name: value[0].to(joint.data.device) for name, value in draws.items() if name in joint.sites}
    point = {
        name: value[joint.probe.rows] if joint.sites[name].local else value for name, value in first.items()
    }
    complete, point = point.keys() == joint.sites.keys(), joint.trace.values | point
    with evaluating(joint.model):
        _check_settled(joint, point, complete)
        return _unbounded_probabilities(joint) + conflicts(joint, draws, point)


def _check_settled(joint: Joint, point: Values, complete: bool) -> None:
    """At a posterior draw every parameter must be valid. Bernoulli(x) for logits=x is clamped, not NaN."""
    batch, observed = joint.probe, joint.model.observed
    with torch.no_grad(), seeded(0), _Clamps() as clamps:
        run = scored(joint.model, batch, point)
    for name, prior in run.priors.items():
        check_parameters(prior, f"At the fitted values, the prior of latent {name!r}", settled=True)
    check_parameters(run.output, "At the fitted values, what the model returns", settled=True)
    if clamps.cut:
        raise InputError(
            "At the fitted values, a distribution inside the model has probs outside [0, 1]. If they are "
            "logits, pass them as logits=."
        )
    if complete:
        for name, prior in run.priors.items():
            check_clamping(prior, run.values[name], f"latent {name!r}")
        if run.output is not None:
            check_clamping(run.output, observations(batch, observed), "an observation")


class _Clamps(TorchFunctionMode):
    """Sees torch clamp impossible probabilities, also in a distribution that only a factor uses."""

    cut = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        floor = (kwargs or {}).get("min") if func is Tensor.clamp else None
        if isinstance(floor, float) and floor == torch.finfo(args[0].dtype).eps and "max" in kwargs:
            self.cut |= bool(((args[0] < -ROUNDING) | (args[0] > 1 + ROUNDING)).any())
        return func(*args, **(kwargs or {}))


def _unbounded_probabilities(joint: Joint) -> list[str]:
    """A logit may also settle inside [0, 1]. Then it shows in draws from the priors, which mostly do not."""

    def given(run: Scored | Trace) -> dict[str, list[Tensor]]:
        roles = {f"the prior of latent {name!r}": prior for name, prior in run.priors.items()}
        return {k: probabilities(v) for k, v in (roles | {"what the model returns": run.output}).items()}

    invalid = {role: 0 for role, probs in given(joint.trace).items() if any(p.requires_grad for p in probs)}
    with torch.no_grad(), seeded(0):
        for _ in range(PRIOR_DRAWS if invalid else 0):
            run = Scored({}, joint.probe.size)
            with suppress(NotImplementedError, RuntimeError, ValueError, IndexError):  # not all can be drawn
                run.output = joint.model(run, joint.probe)
            for role, probs in given(run).items():
                if role in invalid:
                    invalid[role] += any(((p < 0) | (p > 1)).any() for p in probs)
    return [
        f"In {role}, probs lies outside [0, 1] for most draws from the priors. It was fitted as a "
        "probability; if it is a logit, pass it as logits=."
        for role, count in invalid.items()
        if count > PRIOR_DRAWS / 2
    ]


def failure(joint: Joint, data: Dataset, inputs: Values, size: int) -> InputError:
    """Why the log density or its gradient is not finite at or near one draw's ``inputs``."""
    for batch in data.chunks(size, sharded=False):
        own = {
            name: value[batch.rows] if joint.sites[name].local else value for name, value in inputs.items()
        }
        with torch.no_grad():
            run, output = joint.run({**_first_labels(joint, batch), **own}, batch, {}, {})
            terms = run.local_factors + (
                [] if output is None else [observe(output, batch, joint.model.observed, enforce=True)]
            )
        for name, term in (run.priors | run.local_priors).items():
            if not term.isfinite().all():
                return InputError(
                    f"The prior of latent {name!r} is not finite at {_listed(run)}. Check its parameters."
                )
        for term in terms:
            if not term.isfinite().all():
                row = int((~term.isfinite()).reshape(-1).nonzero()[0])
                where = f"Row {_number(data, batch, row)}'s" if term.dim() else "The"
                return InputError(
                    f"{where} log likelihood is {term.reshape(-1)[row].item()} at {_listed(run)}. {REMEDY}"
                )
        if operation := _singular_operation(joint, batch, inputs):
            place = "" if joint.coupled else f" in row {_singular_row(joint, data, batch, inputs)}"
            return InputError(
                f"The log density is finite at {_listed(run)}, but the gradient of {operation} is "
                f"not{place}. Keep its argument away from the singular value, or write it out of place."
            )
    return InputError(f"The log density or its gradient is not finite at or near {_listed(run)}. {REMEDY}")


def _singular_operation(joint: Joint, batch: Batch, inputs: Values) -> str | None:
    """The first step of the backward pass that gives NaN or an infinity."""
    own = {
        name: (value[batch.rows] if joint.sites[name].local else value)[None]
        for name, value in inputs.items()
    }
    leaves = {
        name: value.clone().requires_grad_() for name, value in own.items() if value.is_floating_point()
    }
    if not (leaves and joint.trace.differentiable):
        return None
    faulty: list[str] = []

    def note(node: Any, gradients: tuple[Tensor | None, ...], _: Any) -> None:
        if any(gradient is not None and not gradient.isfinite().all() for gradient in gradients):
            faulty.append(re.sub(r"Backward\d*$", "", node.name()).lower())

    with torch.enable_grad():
        total = torch.stack([term.sum() for term in joint(own | leaves, batch)[:4]]).sum()
    if not total.requires_grad:
        return None
    for node in graph_of(total):
        node.register_hook(partial(note, node))
    gradients = torch.autograd.grad(total, list(leaves.values()), materialize_grads=True)
    return None if all(gradient.isfinite().all() for gradient in gradients) else faulty[0]


def _singular_row(joint: Joint, data: Dataset, batch: Batch, inputs: Values) -> int:
    """By bisection."""
    start, stop = batch.rows.start, batch.rows.stop  # type: ignore[union-attr]
    while stop - start > 1:
        half = (start + stop) // 2
        start, stop = (
            (start, half)
            if _singular_operation(joint, data.batch(slice(start, half)), inputs)
            else (half, stop)
        )
    return _number(data, data.batch(slice(start, stop)), 0)


def _first_labels(joint: Joint, batch: Batch) -> Values:
    sites = [site for site in joint.sites.values() if site.local and site.categories]
    return {site.name: torch.zeros(batch.size, *site.shape, dtype=torch.long) for site in sites}


def _number(data: Dataset, batch: Batch, row: int) -> int:
    return int(data.positions(batch.rows)[row]) + 1


def _listed(run: Run) -> str:
    parts = [
        f"{k!r} = {v.item():.4g}" if v.numel() == 1 else repr(k) for k, v in list(run.values.items())[:8]
    ]
    return ("latent " if len(parts) == 1 else "latents ") + ", ".join(parts)
