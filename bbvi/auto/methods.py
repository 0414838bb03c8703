"""Which inference a model, its data and the settings call for, and which settings each one heeds."""

from __future__ import annotations

from dataclasses import dataclass

from bbvi.conjugate.engine import Engine
from bbvi.conjugate.passes import start
from bbvi.conjugate.statement import Conjugate
from bbvi.core.model import Model
from bbvi.data.dataset import Dataset
from bbvi.errors import InputError
from bbvi.settings import Settings

EVERY = {"seed", "inference", "max_steps", "max_epochs", "early_stopping", "validation", "effort"}
BLACK_BOX = EVERY | {
    "family",
    "estimator",
    "objective",
    "alpha",
    "guide",
    "optimizer",
    "scheduler",
    "batch_size",
    "draws",
}
BY_ROW = {"encoder", "encoder_columns", "head", "precision", "kl_weight", "kl_warmup", "free_bits"}
HEEDED = {
    "inference=cavi": EVERY,
    "inference=em": EVERY,
    "inference=svi": EVERY | {"batch_size"},
    "black-box inference": BLACK_BOX | {"rank"},
    "an amortized fit": BLACK_BOX | BY_ROW,
}
BLACK_BOX_LATENTS, BLACK_BOX_ROWS = 120, 2500  # a full-rank fit this large takes about a second


@dataclass(frozen=True)
class Loop:
    """What the Trainer brings to a fit."""

    loader: bool = False  # the user's DataLoader picks each step's rows
    total_rows: int | None = None  # that it has, if the data is only a sample of them
    optimizes: bool = False  # it clips or accumulates gradients, or has the user's own optimiser
    accumulates: int = 1  # batches in a step
    autocast: bool = False  # its precision asks for 16-bit products


def check_heeded(settings: Settings, title: str) -> None:
    if name := min(settings.given().keys() - HEEDED[title], default=None):
        remedy = ", or use family=encoder" if name in BY_ROW else ""
        raise InputError(f"The setting {name} has no effect on {title}; leave it out{remedy}.")


def wants_encoder(model: Model, settings: Settings) -> bool:
    return "encoder" in (model.family, settings.family) or settings.encoder is not None


def method(model: Model, data: Dataset, settings: Settings, loop: Loop) -> str:
    """blackbox, cavi, svi or em."""
    asked = settings.inference
    if wants_encoder(model, settings):
        if asked not in ("auto", "blackbox"):
            raise InputError(f"An encoder has no closed-form updates, so it cannot take inference={asked}.")
        return "blackbox"
    if (statement := model.conjugate()) is None:
        if asked in ("auto", "blackbox"):
            return "blackbox"
        raise InputError(
            f"inference={asked} needs a conditionally conjugate model, one whose conjugate() states its "
            "closed forms. This one has none; use inference=blackbox."
        )
    if asked == "blackbox" and statement.black_box == "never":
        raise InputError(f"model={model.name} has closed forms only; use inference=cavi, svi or em.")
    if asked == "auto":
        closed = "svi" if settings.batch_size or loop.loader else "cavi"
        asked = "blackbox" if _suits_black_box(model, statement, data, settings, loop) else closed
    if asked != "blackbox" and loop.optimizes:
        raise InputError(
            f"inference={asked} has no optimiser, so no gradient to clip or accumulate, or to give to yours."
        )
    if asked in ("cavi", "em") and loop.loader:
        raise InputError(
            f"inference={asked} takes all rows in each step; use inference=svi with a DataLoader."
        )
    return asked


def _suits_black_box(
    model: Model, statement: Conjugate, data: Dataset, settings: Settings, loop: Loop
) -> bool:
    if settings.given().keys() - HEEDED["inference=svi"] or loop.optimizes:
        return statement.black_box != "never"
    if statement.black_box != "if_small" or settings.validation or loop.loader or len(data) > BLACK_BOX_ROWS:
        return False
    latents = sum(part.numel() for prior in statement.priors.values() for part in prior.mode())
    if latents > BLACK_BOX_LATENTS:
        return False
    # A nearly empty component keeps the shape of its prior, which a Gaussian fits slowly and badly.
    engine = Engine(statement)
    coefficients = engine.coefficients(start(engine, model, data, settings.seed))
    sizes = statement.local.memberships(coefficients, engine.features(data.whole())).sum(1)
    return bool(len(sizes) == 1 or sizes.min() >= latents / len(sizes))
