"""bbvi's part of a Lightning checkpoint. The weights and q are in Lightning's own ``state_dict``."""

from __future__ import annotations

from typing import Any

from bbvi.auto.methods import Loop
from bbvi.core.model import Model
from bbvi.errors import InputError
from bbvi.families.guide import within
from bbvi.settings import READING, Settings
from bbvi.training import format_1, recipe
from bbvi.training.checkpoint import FORMAT
from bbvi.training.load import describe_posterior, restore_posterior
from bbvi.training.migrations import Checkpoint
from bbvi.training.own_copy import MODEL_KEYWORDS
from bbvi.training.plain import plain, split_code
from bbvi.training.session import Session, Snapshot


def hyperparameters(model: Model, observed: Any, given: dict[str, Any], settings: Settings) -> dict[str, Any]:
    """Plain values from which `load_from_checkpoint` makes the module again, given the user's code."""
    kept = {
        name: value for name, value in given.items() if name in (*READING, "likelihood", "columns", "text")
    }
    values = split_code(kept)[0] | recipe.describe_settings(settings)["values"]
    described = recipe.describe_model(model)
    return {"model": described, "observed": observed, "seed": settings.seed} | values


def rebuilt(described: dict[str, Any], given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The model that was described, and the keywords that are not among its arguments."""
    code = {name: value for name, value in given.items() if name in described["code"]}
    own = described["arguments"].keys() & MODEL_KEYWORDS | code.keys()
    return recipe.rebuild_model(described, code), {k: v for k, v in given.items() if k not in own}


def described(session: Session) -> Checkpoint:
    """With a posterior if the data may not be passed again: a checked one only once the fit is done."""
    state = session.snapshot() | {"format": FORMAT, "learned": plain(session.model.learned)}
    state["code"] = recipe.describe_settings(session.settings)["code"]
    del state["weights"], state["guide"]
    if session.concluded is not None or session.done:
        state["posterior"] = describe_posterior(session.posterior())
    elif session.loop.loader and session.plan.problem.batched:
        state["posterior"] = describe_posterior(session.conclude(check=False))
    return state


def restore(session: Session, checkpoint: Checkpoint, *, resumes: bool) -> None:
    if "bbvi" not in checkpoint:
        raise InputError("This checkpoint holds no bbvi fit. Did an on_save_checkpoint not call super()?")
    state, weights = dict(checkpoint["bbvi"]), checkpoint["state_dict"]
    if "format" not in state:
        state = format_1.training(state, session.settings.given())
    elif state["format"] > FORMAT:
        raise InputError(f"This checkpoint has the newer format {state['format']}: upgrade bbvi.")
    else:
        state |= {"weights": within(weights, "model"), "guide": within(weights, "guide")}
        recipe.require_code(state["code"], session.settings.given())
    saved = state.pop("posterior", None)
    session.restore(state | {"from_checkpoint": True})
    if not state["plan"]["stages"]:  # no optimiser is left
        checkpoint["optimizer_states"], checkpoint["lr_schedulers"] = [], []
    if resumes:
        check_same_loop(state, session.loop)
    elif state["loop"]:
        session.loop, session.limits = Loop(**state["loop"]), state["limits"]
    if session.loaded is not None and state["data"] is None:
        session.take_rows(session.loaded)
    elif session.table is None and saved and not resumes:
        session.concluded = restore_posterior(saved, session.model, session.settings)


def check_same_loop(state: Snapshot | None, loop: Loop) -> None:
    """A plan is made for its Trainer."""
    if not (state and state.get("loop") and state["plan"]["stages"]):
        return
    before = Loop(**state["loop"])
    if before.loader != loop.loader:
        raise InputError(
            f"This fit began with{'' if before.loader else 'out'} a DataLoader, and must go on so."
        )
    if before.optimizes != loop.optimizes:
        raise InputError(
            "A fit cannot begin or cease to clip or accumulate gradients, or to use your optimiser."
        )
