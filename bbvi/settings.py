"""The keywords of a fit. ``None`` and ``"auto"`` leave the choice to bbvi."""

from __future__ import annotations

import difflib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

from bbvi.errors import InputError

CHOICES = {
    "inference": ("auto", "blackbox", "cavi", "svi", "em"),
    "family": ("auto", "mean_field", "full_rank", "low_rank", "structured", "flow", "encoder", "custom"),
    "head": ("auto", "diagonal", "full_rank", "flow"),
    "estimator": ("auto", "reparam", "score"),
    "objective": ("elbo", "iwae", "renyi"),
    "precision": ("auto", "float64", "float32", "bfloat16"),
}
READING = ("encoding", "delimiter", "decimal", "header", "sheet", "missing")  # go to `Model.read`
LEAST_COUNTS = {
    "seed": 0,
    "batch_size": 1,
    "max_steps": 1,
    "max_epochs": 1,
    "rank": 1,
    "draws": 1,
    "kl_warmup": 0,
}
UPPER_LIMITS = {"validation": 1.0, "kl_weight": math.inf, "free_bits": math.inf, "effort": 1000.0}
CODE = ("guide", "optimizer", "scheduler")  # settings that are callables


@dataclass(frozen=True)
class Settings:
    seed: int = 0
    inference: str = "auto"
    family: str = "auto"
    estimator: str = "auto"
    objective: str | Callable[..., Any] = "elbo"  # or terms -> the scalar to maximise
    alpha: float | None = None  # of objective=renyi
    effort: float = 1.0  # multiplies what is spent on starts, and on correcting the draws
    batch_size: int | None = None
    max_steps: int | None = None
    max_epochs: int | None = None
    early_stopping: bool | None = None
    validation: float | None = None  # share of rows held out
    kl_weight: float = 1.0
    kl_warmup: int = 0  # steps over which the KL's weight rises
    free_bits: float = 0.0  # nats of each latent unit's KL that cost nothing
    precision: str = "auto"  # of a model's networks and its encoder
    draws: int | None = None  # from q, in each step
    rank: int | None = None  # of family=low_rank
    encoder: Any = None  # the user's network for family=encoder
    encoder_columns: Sequence[str] | str | None = None  # what it sees; by default all that the model reads
    head: str = "auto"  # the form of an encoder's q
    guide: Callable[..., Any] | None = None  # the user's own q
    optimizer: Callable[..., Any] | None = None  # parameters -> torch optimiser
    scheduler: Callable[..., Any] | None = None  # optimiser -> torch scheduler

    def __post_init__(self) -> None:
        for name, options in CHOICES.items():
            if getattr(self, name) not in options and not (name == "objective" and callable(self.objective)):
                raise InputError(f"{name}={getattr(self, name)!r} is not one of {', '.join(options)}.")
        for name, value in self.given().items():
            least, limit = LEAST_COUNTS.get(name), UPPER_LIMITS.get(name)
            if least is not None and not (_is(value, Integral) and value >= least):
                raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
            if limit is not None and not (_is(value, Real) and 0 <= value < limit):
                raise InputError(f"{name} must be a number from 0 to below {limit:g}, not {value!r}.")
            if name in CODE and not callable(value):
                raise InputError(f"{name} must be callable, not {value!r:.80}.")
            if name in ("guide", "objective") and isinstance(value, type):
                raise InputError(f"The {name} must be an instance, not a class: write {value.__name__}(...).")
        if self.effort <= 0:
            raise InputError("effort must be above 0.")
        if self.alpha is not None and not (_is(self.alpha, Real) and math.isfinite(self.alpha)):
            raise InputError(f"alpha must be a number, not {self.alpha!r}.")
        if self.alpha is not None and self.objective != "renyi":
            raise InputError("The setting alpha has no effect here: it belongs to objective=renyi.")
        if self.rank and self.family != "low_rank":
            raise InputError("The setting rank has no effect here: it belongs to family=low_rank.")
        if self.family == "custom" and self.guide is None:
            raise InputError(
                "family=custom needs your guide: guide= in Python, or family.source=file.py:name."
            )
        if self.reweighted and self.objective != "elbo":
            raise InputError(
                "kl_weight, kl_warmup and free_bits belong to objective=elbo; others have no KL term."
            )
        if self.early_stopping not in (None, True, False):
            raise InputError(f"early_stopping must be true or false, not {self.early_stopping!r}.")

    @classmethod
    def of(cls, **keywords: Any) -> Settings:
        known = [field.name for field in fields(cls)]
        if name := min(keywords.keys() - set(known), default=None):
            similar = difflib.get_close_matches(name, known) or known
            raise InputError(f"There is no setting {name!r}. Did you mean one of {similar}?")
        return cls(**{name: _count(name, value) for name, value in keywords.items() if not is_open(value)})

    @property
    def reweighted(self) -> bool:
        """Whether the ELBO's KL term is changed."""
        return self.kl_weight != 1 or bool(self.kl_warmup or self.free_bits)

    def check_ending(self) -> None:
        """For inference that would otherwise go on for ever."""
        if self.early_stopping is False and not (self.max_steps or self.max_epochs):
            raise InputError("With early_stopping off, the run needs max_steps or max_epochs.")

    def given(self) -> dict[str, Any]:
        """The settings that differ from their defaults."""
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}


def is_open(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value == "auto")


def _count(name: str, value: Any) -> Any:
    """1e4 is a float to Python and to Hydra, and a count to whoever typed it."""
    return int(value) if name in LEAST_COUNTS and isinstance(value, float) and value.is_integer() else value


def _is(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
