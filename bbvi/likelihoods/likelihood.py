"""One calling convention for every likelihood, built-in or the user's."""

from __future__ import annotations

import copy
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from bbvi.core.latent import Latent
from bbvi.data.dataset import Batch
from bbvi.errors import InputError
from bbvi.likelihoods import calibration
from bbvi.likelihoods.adapters import Repeated, Typical
from bbvi.likelihoods.base import Link
from bbvi.torch_state import scope

TRIAL_ROWS = 2000  # enough to work out a link


class Likelihood(nn.Module):
    """A likelihood, the columns that it reads, and what it has learned of the data's units.

    A model stores ``calibrate(y, batch)`` in what it learns, hands that to `adopt`, and then calls
    ``likelihood(latent, centre + unit * linear, batch, repeat)``. The shapes are:

    =========  ===============================  =====================  ====================
    model      predictor                        repeat                 y
    =========  ===============================  =====================  ====================
    glm        (rows,)                          ()                     (rows,)
    decoder    (rows, columns)                  (columns,)             (rows, columns)
    mixture    (components, columns)            (components, columns)  (rows, 1, columns)
    =========  ===============================  =====================  ====================

    Under the softmax link the predictor has a further axis, of length ``classes``.
    """

    centre: Tensor  # these three have one value for each column of y
    unit: Tensor
    start: Tensor

    def __init__(
        self, function: Callable[..., Any], columns: Sequence[str] | str | None = None, **options: Any
    ) -> None:
        super().__init__()
        self.function, self.options = function, options
        self.name: str = getattr(function, "__name__", type(function).__name__)
        self.built_in = hasattr(function, "roles")
        self.link: Link = getattr(function, "link", "unknown")
        self.roles: tuple[str, ...] = getattr(function, "roles", ())  # a built-in's names for its columns
        columns = columns or getattr(function, "columns", self.roles)
        self.columns: list[str] = [columns] if isinstance(columns, str) else list(columns)

        signature = inspect.signature(function.forward if isinstance(function, nn.Module) else function)
        self.takes_batch = "batch" in signature.parameters
        self.takes_unit = "unit" in signature.parameters and self.built_in
        if name := min(options.keys() - signature.parameters.keys(), default=None):
            raise InputError(f"{name} has no effect on the likelihood {self.name}; leave it out.")
        try:
            signature.bind(None, None, **({"batch": None} if self.takes_batch else {}))
        except TypeError:
            raise InputError(
                f"The likelihood {self.name} must take (latent, predictor) or (latent, predictor, batch)."
            ) from None
        if self.roles and len(self.columns) != len(self.roles):
            raise InputError(f"The likelihood {self.name} takes one column for each of {list(self.roles)}.")
        if self.columns and not self.takes_batch:
            raise InputError(
                f"The likelihood {self.name} has no parameter `batch` to read {self.columns} from."
            )
        self.adopt(calibration.for_link(self.link, calibration.Columns(torch.zeros(1))))

    def forward(
        self,
        latent: Latent,
        predictor: Tensor,
        batch: Mapping[str, Any] | None = None,
        repeat: Sequence[int] = (),
    ) -> Distribution:
        keywords = dict(self.options)
        if self.takes_unit:
            keywords["unit"] = self.unit.to(predictor.device, predictor.dtype)
        if self.grades:
            keywords["grades"] = self.grades
        if self.takes_batch:
            keywords["batch"] = self._rows(batch or {}, len(repeat))
        if repeat or self.starts:
            starts = {
                name: value.to(predictor.device, predictor.dtype) for name, value in self.starts.items()
            }
            latent = Repeated(latent, repeat, self.shapes, starts)
        distribution = self.function(latent, predictor, **keywords)
        if not hasattr(distribution, "log_prob"):
            raise InputError(
                f"The likelihood {self.name} returned {type(distribution).__name__}, not a distribution."
            )
        return distribution

    def calibrate(
        self, y: Tensor, batch: Mapping[str, Any] | None = None, weights: Tensor | None = None
    ) -> dict[str, Any]:
        """Tensors and plain values for `adopt`, from all rows or a fair sample, on the CPU.

        ``y`` is (rows,) or (rows, columns) in the data's units, and NaN where a cell is missing. A built-in
        likelihood counts a row as often as its ``weights`` say.
        """
        with scope(torch.float64), torch.no_grad():
            y, batch = y.double(), batch or {}
            if self.link == "softmax":
                found = calibration.for_link(self.link, calibration.Columns(y))
                return found | {"classes": max(2, int(y.nan_to_num().max()) + 1)}
            if self.link == "cumulative":
                return calibration.for_grades(y)
            if hasattr(self.function, "link"):
                trials = batch[self.columns[0]].double().mean() if self.roles == ("trials",) else 1.0
                return calibration.for_link(self.link, calibration.Columns(y, weights), trials)
            return self._by_trial(y, batch)

    def adopt(self, calibrated: dict[str, Any]) -> None:
        for name in ("centre", "unit", "start"):
            self.register_buffer(name, calibrated[name], persistent=False)
        self.link, self.shapes, self.starts = calibrated["link"], calibrated["shapes"], calibrated["starts"]
        self.classes: int | None = calibrated.get("classes")
        self.grades: int | None = calibrated.get("grades")  # ordered classes, which share one predictor

    def typical(
        self, y: Tensor, batch: Mapping[str, Any] | None = None, latent: Typical | None = None
    ) -> Distribution:
        """The distribution of these rows at the start, for reading off its support."""
        predictor = self.start.to(y).expand_as(y)
        if self.classes:
            predictor = predictor.new_zeros(*y.shape, self.classes)
        return self(latent or Typical(rows=len(y)), predictor, batch, y.shape[1:])

    def _rows(self, batch: Mapping[str, Any], axes: int) -> Batch:
        """The likelihood's own columns, each with further axes so that it lines up with y."""
        named = zip(self.roles or self.columns, self.columns, strict=True)
        columns = {role: batch[column][(slice(None), *[None] * axes)] for role, column in named}
        return _OwnColumns(columns, getattr(batch, "levels", {}), getattr(batch, "rows", slice(0, 0)))

    def _by_trial(self, y: Tensor, batch: Mapping[str, Any]) -> dict[str, Any]:
        rows = torch.linspace(0, len(y) - 1, min(len(y), TRIAL_ROWS)).long()
        columns = {name: batch[name][rows] for name in self.columns}
        sample = Batch(columns, getattr(batch, "levels", {}), slice(0, len(rows)))
        trial, declared = copy.copy(self), Typical(rows=len(rows))
        if isinstance(self.function, nn.Module):
            trial = copy.deepcopy(self).double()
        trial.starts = {}
        trial(declared, torch.zeros(len(rows)), sample)
        trial.shapes = {
            name: list(each.batch_shape) for name, each in declared.priors.items() if each.batch_shape
        }

        def log_density(latent: Typical, predictor: Tensor, value: Tensor) -> Tensor:
            latent.rows = len(value)
            cells = trial(latent, predictor, sample, value.shape[1:]).log_prob(value)
            if cells.shape != value.shape:
                raise InputError(
                    f"The likelihood {self.name} must give one log probability for each cell, "
                    f"{tuple(value.shape)}, but gave {tuple(cells.shape)}."
                )
            return cells

        return calibration.by_trial(log_density, calibration.Columns(y[rows])) | {"shapes": trial.shapes}


class UndeclaredColumnError(InputError, KeyError):
    """A likelihood read a column that is not among its ``columns``."""

    def __init__(self, column: str) -> None:
        super().__init__(f"The likelihood reads the column {column!r}; name it in likelihood.columns.")
        self.column = column

    __str__ = InputError.__str__


class _OwnColumns(Batch):
    def __missing__(self, column: str) -> Any:
        raise UndeclaredColumnError(column)


def names() -> list[str]:
    """The built-in likelihoods."""
    return [m.name for m in pkgutil.iter_modules([str(Path(__file__).parent)]) if _built_in(m.name)]


def resolve(likelihood: Any, columns: Sequence[str] | str | None = None, **options: Any) -> Likelihood:
    """A fresh `Likelihood` from a built-in's name, a callable or another `Likelihood`.

    ``columns`` are those that it reads from ``batch``, and ``options`` are its own keywords.
    """
    if isinstance(likelihood, Likelihood):
        return Likelihood(likelihood.function, columns or likelihood.columns, **likelihood.options | options)
    function = _built_in(likelihood) if isinstance(likelihood, str) else likelihood
    if not callable(function):
        raise InputError(f"likelihood={likelihood!r} is neither a function nor one of {', '.join(names())}.")
    return Likelihood(function, columns, **options)


def _built_in(name: str) -> Callable[..., Any] | None:
    if not (name.isidentifier() and Path(__file__).with_name(f"{name}.py").exists()):
        return None
    return getattr(importlib.import_module(f"{__package__}.{name}"), name, None)
