"""A `Posterior` to and from a checkpoint."""

from __future__ import annotations

import os
from dataclasses import fields
from pathlib import Path
from typing import Any

from bbvi.auto.encoded import Encoded
from bbvi.conjugate.posterior import Factorised
from bbvi.core.approximation import Approximation, Pool
from bbvi.core.model import Model
from bbvi.core.result import Result
from bbvi.errors import InputError
from bbvi.families.guide import Guide
from bbvi.results.posterior import Posterior
from bbvi.settings import Settings
from bbvi.torch_state import scope, seeded
from bbvi.training import checkpoint, probes
from bbvi.training.own_copy import own_copy, own_guide
from bbvi.training.plain import plain
from bbvi.training.recipe import rebuild_model, require_code

APPROXIMATIONS: dict[str, type[Approximation]] = {each.kind: each for each in (Pool, Factorised, Encoded)}


def describe_posterior(posterior: Posterior) -> dict[str, Any]:
    figures = {field.name: getattr(posterior, field.name) for field in fields(Result)}
    approximation = figures.pop("approximation")
    assert posterior.data is not None
    with scope(posterior.model.dtype):
        probed = probes.record(posterior.model, posterior.data.table, _guide(approximation))
    return plain(
        {
            "figures": figures,
            "kind": approximation.kind,
            "approximation": approximation.snapshot(),
            "learned": posterior.learned,
            "weights": posterior.model.state_dict(),
            "probes": probed,
            "identity": posterior.identity,
            "history": posterior.history,
            "reading": posterior.reading,
        }
    )


def load(run_dir: str | os.PathLike, *, model: Any = None, likelihood: Any = None, **code: Any) -> Posterior:
    """The `Posterior` of a finished run, without its training data.

    No code in the folder or named by it is run. Pass your own again: ``model``, ``likelihood``,
    ``decoder``, ``encoder`` or ``guide``, as in the fit. Code that has been edited since is refused.
    """
    stored = checkpoint.read(run_dir)
    if "posterior" not in stored:
        raise InputError(f"The run in {run_dir} did not finish; continue it with resume={run_dir}")
    code = {k: v for k, v in {"model": model, "likelihood": likelihood, **code}.items() if v is not None}
    try:
        posterior = _restore(stored, code)
    except (KeyError, TypeError, RuntimeError) as error:
        cause = "the code passed with it differs from the run's" if code else "it is damaged"
        raise InputError(f"The checkpoint in {run_dir} does not load: {cause} ({error!r:.200}).") from error
    posterior.folder = Path(run_dir).expanduser().absolute()
    return posterior


def _restore(stored: checkpoint.Checkpoint, code: dict[str, Any]) -> Posterior:
    """Code that only training used may be passed again, or not."""
    recipe, saved, used = stored["model"], stored["posterior"], stored["settings"]["code"]
    needed = [name for name in ("encoder", "guide") if name in used and saved["kind"] == Encoded.kind]
    require_code(needed, code)
    model = own_copy(
        rebuild_model(recipe, {k: v for k, v in code.items() if k not in used}), recipe["observed"]
    )
    return restore_posterior(saved, model, Settings(**{name: code[name] for name in needed}))


def restore_posterior(saved: dict[str, Any], model: Model, settings: Settings) -> Posterior:
    with scope(model.dtype), seeded(0):
        model.adopt(saved["learned"])
    with scope(model.dtype), seeded(0):  # which is among what it had learned
        guide = own_guide(Settings(encoder=settings.encoder, guide=settings.guide)).to(model.dtype)
        approximation = APPROXIMATIONS[saved["kind"]].restore(
            saved["approximation"] | {"guide": guide}, model
        )
        probes.restore_weights(model, saved["weights"], saved["probes"])
        probes.check_guide(model, _guide(approximation), saved["probes"])
    posterior = Posterior(model, Result(approximation, **saved["figures"]))
    posterior.history, posterior.reading = saved["history"], saved["reading"]
    posterior.identity = saved["identity"]
    return posterior


def _guide(approximation: Approximation) -> Guide | None:
    return approximation.guide if isinstance(approximation, Encoded) else None
