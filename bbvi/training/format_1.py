"""A fit in progress as format 1 kept it, one state for each of three trainers, as a guide and a plan."""

from __future__ import annotations

from typing import Any

import torch

from bbvi.core.latent import Values
from bbvi.families.family import Family
from bbvi.families.gaussian import Gaussian
from bbvi.families.guide import Guide, within
from bbvi.settings import Settings
from bbvi.torch_state import scope

State = dict[str, Any]
FIXED_DRAWS = ("limit", "draws", "tolerance", "rows", "visit")
STAGES = {  # the new kind, and the fields that it keeps
    "natural": ("natural", (*FIXED_DRAWS, "repeats", "rough", "recentres")),
    "quasi_newton": ("quasi_newton", (*FIXED_DRAWS, "family")),
    "stochastic": ("descent", ("limit", "family", "visit")),
    "recentre": ("recentre", ("visit",)),
    "jumps": ("jumps", ()),
    "diagnose": ("diagnose", ()),
}


def checkpoint(old: State) -> None:
    old["training"] = training(old["training"], old["settings"]["values"])
    if (saved := old.get("posterior")) and saved["kind"] == "encoded":
        saved["approximation"] = _encoded(saved["approximation"])


def training(old: State, settings: State) -> State:
    state, steps = old["inference"], old["steps"]
    plan = {
        "counts": [steps, steps, 0.0],
        "choice": settings.get("family", "auto"),
        "ending": {},
        "retreat": None,
    }
    if "q" in state:
        method, guide, own = "blackbox", *_black_box(state, steps, settings)
    elif "encoder" in state:
        method, guide, own = "blackbox", *_amortized(state)
    else:
        method = "svi" if "sum" in state else "em" if settings.get("inference") == "em" else "cavi"
        guide, own = _closed_forms(state, steps)
    return {
        **{name: old[name] for name in ("weights", "steps", "history", "data")},
        "guide": {"converged": torch.tensor(False)} | guide,
        "plan": plan | own,
        "method": method,
        "probes": None,
        "loop": None,
        "limits": {},
        "early_steps": 0,
        "began_in_format_1": True,
    }


def _encoded(old: State) -> State:
    """The snapshot of an `Encoded`."""
    weights = {"converged": torch.tensor(False)} | _under("encoder", old["weights"])
    return old | {
        "encoder": {"columns": old["columns"], "head": "diagonal"},
        "weights": weights,
        "direct": [],
    }


def _black_box(state: State, steps: int, settings: State) -> tuple[Values, State]:
    """An optimiser that was under way starts afresh from where it stood."""
    kinds = [stage["kind"] for stage in state["stages"]]
    stages = [
        [STAGES[kind][0], {k: stage[k] for k in STAGES[kind][1]}]
        for kind, stage in zip(kinds, state["stages"], strict=True)
    ]
    natural = state["update"] and kinds[0] == "natural"
    return _gaussian(state["q"], settings), {
        **{name: state[name] for name in ("choice", "scored", "vectorised", "ending")},
        "stages": stages,
        "update": state["update"] | {"converged": False} if natural else None,
        "counts": [
            steps,
            state["counts"][0] if natural else 0,
            0.0 if "batch_size" in settings else float(steps),
        ],
        "retreat": state["retreat"] and _gaussian(state["retreat"], settings),
    }


def _gaussian(q: State, settings: State) -> Values:
    frame, (name, weights) = Gaussian(**q["family"]["frame"]), q["family"]["refinement"] or (None, State())
    with scope(frame.loc.dtype):
        if name == "adjusted":
            raws = within(weights, "scales").values()
            scale, *blocks = (
                raw.tril(-1) + (raw.diagonal(dim1=-2, dim2=-1) / 2**0.5).exp().diag_embed() for raw in raws
            )
            frame = frame.after(Gaussian(weights["loc"], scale, weights["coupling"], blocks))
        guide = Guide(Settings(family=settings.get("family", "auto"), rank=settings.get("rank")))
        guide.family = Family(frame, q["family"]["logits"])
        if name not in (None, "adjusted"):
            guide.refine(name).load_state_dict(weights, strict=False)
    pulls = {"recentred": torch.tensor(True)}
    for latent, (precision, shift, links) in q["pulls"].items():
        pulls |= {f"{latent}/precision": precision, f"{latent}/shift": shift}
        pulls |= {f"{latent}/link/{parent}": link for parent, link in links.items()}
    return guide.state_dict() | _under("pulls", pulls)


def _amortized(state: State) -> tuple[Values, State]:
    ascent, best = state["ascent"], state["best"]
    if best:
        kept = _under("encoder", within(best, "encoder")) | _globals(within(best, "globals"))
        best = _under("model", within(best, "model")) | _under("guide", kept)
    update = {
        "optimizer": ascent["optimizer"],
        "steps": state["steps"],
        "batches": state["steps"],
        "best": best,
        "travelled": None,
        "schedule": state["schedule"],
        "guard": {name: ascent[name] for name in ("typical", "skipped")},
        "loss": {"reduced": state["reduced"]},
    }
    guide = _under("encoder", state["encoder"]) | _globals(state["globals"])
    return guide, {"stages": [["descent", {}]], "update": update}


def _globals(old: Values) -> Values:
    origin, root, size = old["origin"], old["frame"], len(old["origin"])
    nothing = origin.new_zeros(size, 0)
    if not size:
        return _under("gaussian", Gaussian(origin, nothing, nothing, []).tensors())
    frame = (
        Gaussian(origin, root, nothing.T, [])
        if root.dim() == 2
        else Gaussian(origin, nothing[:0], nothing, [root[:, None, None]])
    )
    adjusted = {"loc": old["loc"], "log_scale": old["log_scale"], "unit": origin.new_tensor(1 / size)}
    adjusted |= {"stride.length": torch.ones_like(origin), "stride.heading": torch.zeros_like(origin)}
    adjusted |= {"lower.0": old["lower"]} if "lower" in old and size > 1 else {}
    return _under("gaussian", frame.tensors()) | _under("adjusted", adjusted)


def _closed_forms(state: State, steps: int) -> tuple[Values, State]:
    ascent, update = state["ascent"], dict(state)
    if "sum" in state:
        update |= {"running": update.pop("natural"), "steps": steps}
    natural = ascent["best"]["natural"] if ascent["best"] else ascent["proposal"]
    return {"factors.natural": natural}, {"stages": [["coordinate", {}]], "update": update}


def _under(part: str, state: Values) -> Values:
    return {f"{part}.{key}": value for key, value in state.items()}
