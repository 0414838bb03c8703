"""The priors that a user names, as plain data, and the parameters that they apply to."""

from __future__ import annotations

import difflib
import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch import distributions as dist
from torch.distributions import Distribution

from bbvi.core.latent import Latent, Values
from bbvi.distributions import HalfStudentT, Truncated
from bbvi.errors import InputError
from bbvi.models.glm.formula.syntax import parse

KINDS = {  # with their arguments
    "Normal": "loc scale",
    "StudentT": "df loc scale",
    "Cauchy": "loc scale",
    "Laplace": "loc scale",
    "Uniform": "low high",
    "HalfNormal": "scale",
    "HalfCauchy": "scale",
    "HalfStudentT": "df scale",
    "LogNormal": "loc scale",
    "Exponential": "rate",
    "Gamma": "concentration rate",
    "InverseGamma": "concentration rate",
    "Weibull": "scale concentration",
    "Beta": "concentration1 concentration0",
    "LKJ": "concentration",
}
INSIDE = 0.1  # of a parameter's unit, or of its prior's range


class Prior(NamedTuple):
    kind: str
    values: tuple[float, ...]
    limits: tuple[float, float] | None = None  # to which it is truncated

    @classmethod
    def of(cls, given: Any) -> Prior:
        """From one of torch's distributions, or from text such as ``Normal(0, 10)``."""
        if (
            isinstance(given, Distribution)
            and (kind := type(given).__name__.removesuffix("Cholesky")) in KINDS
        ):
            values = _arguments(given, kind)
            if all(value.numel() == 1 for value in values):  # numpy prints a float32 as it was typed
                return cls(kind, tuple(float(str(value.detach().cpu().numpy().flat[0])) for value in values))
        elif isinstance(given, str) and len(calls := parse(given)) == 1 and calls[0].kind == "call":
            spelt = calls[0].text.replace("_", "").casefold()
            if kind := next((kind for kind in KINDS if kind.casefold() == spelt), ""):
                names = KINDS[kind].split()
                arguments = calls[0].arguments(*names, needed=len(names))
                return cls(kind, tuple(arguments[name].number() for name in names))
        raise InputError(
            f"A prior is one of {', '.join(KINDS)}, with one number for each argument; not {given!r}."
        )

    def __str__(self) -> str:
        text = f"{self.kind}({', '.join(repr(value).removesuffix('.0') for value in self.values)})"
        return f"{text}, kept between {self.limits[0]:g} and {self.limits[1]:g}" if self.limits else text

    def build(self, shape: Sequence[int] = (), *, validate: bool | None = None) -> Distribution:
        values = [torch.tensor(value).expand(tuple(shape)) for value in self.values]
        if self.kind == "LKJ":
            return dist.LKJCholesky(2, values[0], validate_args=validate)
        if self.kind == "HalfStudentT":
            dist.StudentT(values[0], 0.0, values[1], validate_args=validate)
            return HalfStudentT(*values)
        whole = getattr(dist, self.kind)(*values, validate_args=validate)
        return Truncated(whole, *self.limits) if self.limits else whole

    @property
    def bounds(self) -> tuple[float, float]:
        return bounds_of(self.build())

    def within(self, name: str, low: float, high: float) -> Prior:
        """As the prior of a parameter with these bounds: truncated to them, as in Stan."""
        least, most = self.bounds
        if self.kind == "LKJ" or least >= high or most <= low:
            raise InputError(f"{name} lies between {low:g} and {high:g}, so its prior cannot be {self}.")
        if low <= least and most <= high:
            return self
        if (
            (low, high) == (0, math.inf)
            and self.kind in ("Normal", "Cauchy", "StudentT")
            and not self.values[-2]
        ):
            return Prior(f"Half{self.kind}", (*self.values[:-2], self.values[-1]))
        return self._replace(limits=(max(low, least), min(high, most)))

    def start(self, wanted: Tensor, unit: Tensor) -> Tensor:
        """``wanted``, or else a little inside this prior's range, whose middle may overflow a link."""
        low, high = self.bounds
        step = (INSIDE * unit).clamp(max=INSIDE * (high - low))
        return wanted.where((low < wanted) & (wanted < high), wanted.clamp(low + step, high - step))


def _arguments(distribution: Distribution, kind: str) -> list[Tensor]:
    holder = distribution.base if isinstance(distribution, HalfStudentT) else distribution
    return [getattr(holder, name) for name in KINDS.get(kind, "").split()]


def bounds_of(distribution: Distribution) -> tuple[float, float]:
    support = distribution.support
    support = getattr(support, "base_constraint", support)
    low, high = getattr(support, "lower_bound", -math.inf), getattr(support, "upper_bound", math.inf)
    return float(torch.as_tensor(low).min()), float(torch.as_tensor(high).max())


def in_words(distribution: Distribution) -> str:
    """To three digits; just its kind, unless it is one of `KINDS` and the same for all elements."""
    kind = type(distribution).__name__
    values = [value.unique() for value in _arguments(distribution, kind)]
    if not values or any(len(value) > 1 for value in values):
        return kind
    return f"{kind}({', '.join(f'{float(value.detach()):.3g}' for value in values)})"


def written(priors: Any) -> dict[str, str]:
    """Each prior as text, from a mapping or from ``name ~ Prior(...); name ~ ...``."""
    if isinstance(priors, str):
        pairs = [part.rpartition("~")[::2] for part in priors.split(";") if part.strip()]
        priors = {name.strip(): prior.strip() for name, prior in pairs}
    if not isinstance(priors, Mapping) or not all(priors):
        raise InputError(
            "model.priors maps names to priors, or is text such as 'coef[x] ~ Normal(0, 1); ...'."
        )
    found = {str(name): Prior.of(given) for name, given in priors.items()}
    for name, prior in found.items():
        try:
            prior.build(validate=True)
        except ValueError:
            raise InputError(f"The prior of {name}, {prior}, has an impossible argument.") from None
    return {name: str(prior) for name, prior in found.items()}


class Priors:
    """The user's priors, which parameters claim by name. Spaces in a name do not matter."""

    def __init__(self, given: Mapping[str, str] | None) -> None:
        self.given = {_squeezed(name): (name, Prior.of(text)) for name, text in (given or {}).items()}
        self.offered: dict[str, str] = {}

    def claim(self, name: str) -> Prior | None:
        if not self.given:
            return None
        self.offered[_squeezed(name)] = name
        return self.given.get(_squeezed(name), (None, None))[1]

    def check_all_claimed(self) -> None:
        if stray := [name for key, (name, _) in self.given.items() if key not in self.offered]:
            names = list(self.offered.values())
            close = difflib.get_close_matches(stray[0], names, n=8) or names[:20]
            raise InputError(
                f"model.priors names {stray[0]!r}, which takes no prior here. These do: {close}."
            )


def _squeezed(name: str) -> str:
    return re.sub(r"\s", "", name)


class Parameter:
    """An array that the model uses standardised, and that is reported times ``unit``.

    Elements with the default prior make up the latent ``name``. Those with a prior of the user's are a latent
    of their own in the data's units, named as the user named them.
    """

    def __init__(
        self,
        name: str,
        axes: list[list[str]],
        default: Callable[[Tensor], Distribution],
        scale: Tensor | float,
        unit: Tensor | float,
        start: Tensor | float,
        priors: Priors,
    ) -> None:
        self.name, self.default, self.shape = name, default, tuple(map(len, axes))
        self.scale, self.unit, self.start = (
            torch.as_tensor(value).cpu().expand(self.shape) for value in (scale, unit, start)
        )
        self.labels = [f"{name}[{','.join(at)}]" if at else name for at in itertools.product(*axes)]
        bounds, for_all = bounds_of(default(torch.ones(()))), priors.claim(name)
        self.given: dict[str, Prior] = {}
        members: dict[str, list[int]] = {}
        for index, label in enumerate(self.labels):
            own = priors.claim(label)
            members.setdefault(key := label if own else name, []).append(index)
            if prior := own or for_all:
                self.given[key] = prior.within(label, *bounds)
        self.members = {
            key: torch.tensor(at if key == name and axes else at[0], device="cpu")
            for key, at in members.items()
        }
        self.order = torch.cat([at.reshape(-1) for at in self.members.values()]).argsort()
        self.chosen = (
            self.assemble({k: torch.full(self._shape(k), float(k in self.given)) for k in members}) != 0
        )
        starts, units = self.split(self.start), self.split(torch.ones_like(self.unit))
        self.starts = {
            k: self.given[k].start(v, units[k]) if k in self.given else v for k, v in starts.items()
        }

    def declare(self, latent: Latent) -> Tensor:
        values = {}
        for key, start in self.starts.items():
            prior = (
                self.given[key].build(self._shape(key))
                if key in self.given
                else self.default(here(self._part(self.scale, key)))
            )
            values[key] = latent(key, prior, init=start)
        return self.assemble(values)

    def assemble(self, values: Values) -> Tensor:
        """The standardised array, from its latents with any leading axes."""
        parts = {
            k: values[k] / here(self._part(self.unit, k), values[k]) if k in self.given else values[k]
            for k in self.members
        }
        if list(parts) == [self.name]:
            return parts[self.name]
        flat = torch.cat(
            [part if self.members[k].dim() else part[..., None] for k, part in parts.items()], -1
        )
        return flat[..., self.order.to(flat.device)].unflatten(-1, self.shape)

    def split(self, array: Tensor) -> Values:
        """The inverse of `assemble`."""
        return {k: self._part(array * self.unit if k in self.given else array, k) for k in self.members}

    def _part(self, array: Tensor, key: str) -> Tensor:
        return array if list(self.members) == [self.name] else array.flatten()[self.members[key]]

    def _shape(self, key: str) -> torch.Size:
        return self._part(self.unit, key).shape


def here(constant: Tensor, like: Tensor | None = None) -> Tensor:
    """A constant on the device of the fit, or of some draws."""
    return constant.to(torch.get_default_device() if like is None else like.device)
