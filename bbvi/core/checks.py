"""Faults in a model or its data, named in the user's terms."""

from __future__ import annotations

import torch

from bbvi.core.joint import Joint
from bbvi.core.latent import Values
from bbvi.core.observations import check_clamping, check_parameters, observe
from bbvi.core.run import Run
from bbvi.data.dataset import Batch, Dataset
from bbvi.errors import InputError

REMEDY = "Give each latent a prior whose support keeps the model valid, or a start with init=."


def check_data(joint: Joint) -> None:
    """Refuse what torch's own validation would, which is off while fitting."""
    data, observed = joint.data, joint.model.observed
    if data.kept is not None and len(data) < len(data.table) and joint.coupled:
        row = next((i for i, kept in enumerate(data.kept) if i != kept), len(data)) + 1
        raise InputError(
            f"Row {row} has a missing cell. The model's rows depend on each other, so none can be left out."
        )
    whole = joint.probe.size == len(data)
    for batch in [joint.probe] if whole else data.chunks(joint.probe.size, sharded=False):
        found = joint.trace if whole else joint.traced(batch, {})
        for name, prior in found.priors.items():
            check_parameters(prior, f"The prior of latent {name!r}", settled=False)
        if found.output is None:
            return
        check_parameters(found.output, "What the model returns", settled=False)
        for row in found.impossible[:1]:
            value = batch[observed][row]  # type: ignore[index]
            shown = value.tolist() if value.numel() < 9 else "a value"
            raise InputError(
                f"Row {_number(data, batch, row)} of {observed!r} has {shown}, outside the support of "
                f"{type(found.output).__name__}: {found.output.support}."
            )


def check_settled(joint: Joint, values: Values) -> None:
    """At a posterior draw every parameter must be valid. Bernoulli(x) for logits=x is clamped, not NaN."""
    if joint.probe.size < len(joint.data):
        values = {name: value for name, value in values.items() if not joint.sites[name].local}
    try:
        output = joint.traced(joint.probe, values).output
    except InputError:  # a value that rounds onto the edge of its support cannot serve as a start
        return
    check_parameters(output, "At the fitted values, what the model returns", settled=True)
    if values.keys() == joint.sites.keys():
        check_clamping(output, joint.probe, joint.model.observed)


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
            for row in (~term.isfinite()).reshape(-1).nonzero()[:1, 0].tolist():
                where = f"Row {_number(data, batch, row)}'s" if term.dim() else "The"
                return InputError(
                    f"{where} log likelihood is {term.reshape(-1)[row].item()} at {_listed(run)}. {REMEDY}"
                )
    return InputError(f"The log density or its gradient is not finite at or near {_listed(run)}. {REMEDY}")


def _first_labels(joint: Joint, batch: Batch) -> Values:
    sites = [site for site in joint.sites.values() if site.local and site.categories]
    return {site.name: torch.zeros(batch.size, *site.shape, dtype=torch.long) for site in sites}


def _number(data: Dataset, batch: Batch, row: int) -> int:
    return int(data.positions(batch.rows)[row]) + 1


def _listed(run: Run) -> str:
    parts = [
        f"{k!r} = {v.item():.4g}" if v.numel() == 1 else repr(k) for k, v in list(run.values.items())[:8]
    ]
    return f"latent{'s' * (len(parts) != 1)} {', '.join(parts)}"
