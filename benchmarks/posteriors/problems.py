"""Twelve posteriordb posteriors: their data, priors and reference moments."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from benchmarks import accuracy
from benchmarks.posteriors import models


class Prior(NamedTuple):
    """A regression's prior, stated so that each library can build its own."""

    family: str
    parameters: tuple[float, ...] = ()


class Statement(NamedTuple):
    """`form` names the function that each library's module of models has for this posterior."""

    form: str
    data: dict[str, np.ndarray]
    priors: dict[str, Prior] | None = None


@dataclass(frozen=True)
class Problem:
    name: str
    form: str
    data: dict[str, np.ndarray]
    priors: dict[str, Prior] | None
    reference: dict[str, accuracy.Moments]

    @property
    def model(self) -> Callable:
        """The bbvi model."""
        return self.model_from(models)

    @property
    def observed(self) -> str | None:
        """None where the model adds its likelihood as a factor."""
        return None if self.form in ("arma", "gaussian_process") else "y"

    def model_from(self, library: ModuleType) -> Callable:
        model = getattr(library, self.form)
        return partial(model, priors=self.priors) if self.priors else model

    def errors(self, draws: Mapping[str, ArrayLike]) -> dict[str, float]:
        """Each parameter's error, from constrained draws with the draws first."""
        values = {name: np.asarray(value) for name, value in draws.items()}
        if self.form == "eight_schools":
            values["theta"] = values["mu"][:, None] + values["tau"][:, None] * values["offset"]
        return accuracy.errors(accuracy.moments(values), self.reference)

    def error(self, draws: Mapping[str, ArrayLike]) -> float:
        return max(self.errors(draws).values())


FLAT, FLAT_SCALE = Prior("Flat"), Prior("HalfFlat")
CAUCHY_SCALE = Prior("HalfCauchy", (2.5,))
WIDE = Prior("Normal", (0.0, 10.0))


def _regression(y: np.ndarray, columns: list[np.ndarray], **priors: Prior) -> Statement:
    return Statement("regression", {"y": y, "x": np.column_stack(columns)}, priors)


def _flat_regression(y: np.ndarray, columns: list[np.ndarray], sigma: Prior = FLAT_SCALE) -> Statement:
    return _regression(y, [np.ones_like(y), *columns], beta=FLAT, sigma=sigma)


def _earnings(raw: SimpleNamespace) -> Statement:
    return _flat_regression(np.log(raw.earn), [raw.height, raw.male, raw.height * raw.male])


def _kidiq(raw: SimpleNamespace) -> Statement:
    return _flat_regression(raw.kid_score, [raw.mom_hs, raw.mom_iq, raw.mom_hs * raw.mom_iq], CAUCHY_SCALE)


def _kilpisjarvi(raw: SimpleNamespace) -> Statement:
    alpha = Prior("Normal", (float(raw.pmualpha), float(raw.psalpha)))
    beta = Prior("Normal", (float(raw.pmubeta), float(raw.psbeta)))
    return _regression(raw.y, [raw.x], alpha=alpha, beta=beta, sigma=FLAT_SCALE)


def _mesquite(raw: SimpleNamespace) -> Statement:
    sizes = np.log([raw.diam1, raw.diam2, raw.canopy_height, raw.total_height, raw.density])
    return _flat_regression(np.log(raw.weight), [*sizes, raw.group])


def _nes(raw: SimpleNamespace) -> Statement:
    ages = [raw.age_discrete == band for band in (2, 3, 4)]
    columns = [raw.real_ideo, raw.race_adj, *ages, raw.educ1, raw.gender, raw.income]
    return _flat_regression(raw.partyid7, columns)


def _blr(raw: SimpleNamespace) -> Statement:
    return _regression(raw.y, [raw.X], beta=WIDE, sigma=Prior("HalfNormal", (10.0,)))


def _autoregression(raw: SimpleNamespace) -> Statement:
    order = int(raw.K)
    lags = [raw.y[order - lag : -lag] for lag in range(1, order + 1)]
    return _regression(raw.y[order:], lags, alpha=WIDE, beta=WIDE, sigma=CAUCHY_SCALE)


def _diamonds(raw: SimpleNamespace) -> Statement:
    return _regression(
        raw.Y,
        [raw.X[:, 1:] - raw.X[:, 1:].mean(axis=0)],
        alpha=Prior("StudentT", (3.0, 8.0, 10.0)),
        beta=Prior("Normal", (0.0, 1.0)),
        sigma=Prior("HalfStudentT", (3.0, 10.0)),
    )


def _as_stored(form: str, *columns: str) -> Callable[[SimpleNamespace], Statement]:
    return lambda raw: Statement(form, {column: getattr(raw, column) for column in columns})


_SCHOOLS = "eight_schools-eight_schools_noncentered"
_POSTERIORS = {  # our name: posteriordb's name, and how its data becomes a statement
    "earnings": ("earnings-logearn_interaction", _earnings),
    "kidiq": ("kidiq-kidscore_interaction", _kidiq),
    "kilpisjarvi": ("kilpisjarvi_mod-kilpisjarvi", _kilpisjarvi),
    "mesquite": ("mesquite-logmesquite", _mesquite),
    "nes1996": ("nes1996-nes", _nes),
    "sblrc": ("sblrc-blr", _blr),
    "arK": ("arK-arK", _autoregression),
    "arma11": ("arma-arma11", _as_stored("arma", "y")),
    "diamonds": ("diamonds-diamonds", _diamonds),
    "eight_schools": (_SCHOOLS, _as_stored("eight_schools", "y", "sigma")),
    "gauss_mix": ("low_dim_gauss_mix-low_dim_gauss_mix", _as_stored("mixture", "y")),
    "gp_regr": ("gp_pois_regr-gp_regr", _as_stored("gaussian_process", "x", "y")),
}
_VARIANTS = {"eight_schools_centred": (_SCHOOLS, _as_stored("eight_schools_centred", "y", "sigma"))}

NAMES = tuple(_POSTERIORS)


def load(name: str, data: Path | str) -> Problem:
    """One of `NAMES`, or "eight_schools_centred", from the folder of public data."""
    source, state = (_POSTERIORS | _VARIANTS)[name]
    folder = Path(data) / "posteriors"
    raw = json.loads((folder / "data" / f"{source.split('-')[0]}.json").read_text())
    statement = state(SimpleNamespace(**{key: np.array(value, dtype=float) for key, value in raw.items()}))
    parameters = json.loads((folder / "references" / f"{source}.json").read_text())["parameters"]
    # Only diamonds has other names for a regression's intercept and slopes.
    parameters = {k.replace("Intercept", "alpha").replace("b[", "beta["): v for k, v in parameters.items()}
    return Problem(name, *statement, accuracy.read_moments(parameters))
