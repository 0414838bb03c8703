"""Named axes and derived quantities. They change no density, so inference never sees them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, constraints

from bbvi.core.latent import Latent, Values
from bbvi.core.presenter import ROW
from bbvi.data.table import Table
from bbvi.errors import InputError

Dims = str | Sequence[str] | None


class Named:
    """The handle that a user's model gets: any `Latent`, with ``dims=`` and `record` added."""

    def __init__(self, latent: Latent) -> None:
        self.latent = latent
        self.values: Values = {}  # of the latents and the derived quantities
        self.dims: dict[str, list[str]] = {}
        self.locals: list[str] = []
        self.local_priors: dict[str, Distribution] = {}
        self.recorded: list[str] = []

    def __call__(self, name: str, prior: Distribution, init: Any = None, dims: Dims = None) -> Tensor:
        """A global latent. ``dims`` names its axes."""
        return self._keep(name, self.latent(name, prior, init), dims)

    def local(self, name: str, prior: Distribution, init: Any = None, dims: Dims = None) -> Tensor:
        """A latent for each row. ``dims`` may leave out the first axis, that of the rows."""
        self.locals.append(name)
        self.local_priors[name] = prior
        return self._keep(name, self.latent.local(name, prior, init), dims)

    def module(self, name: str, network: nn.Module, prior: Distribution) -> Callable[..., Any]:
        """``network`` as a callable whose weights are latents, each element with this ``prior``.

        They are named as in ``net.0.weight``. The network's own weights are their start, and are frozen.
        """
        if not isinstance(network, nn.Module) or not isinstance(prior, Distribution):
            raise InputError(f"latent.module({name!r}, ...) takes an nn.Module, and then a Distribution.")
        if prior.batch_shape or prior.event_shape:
            raise InputError(f"The prior of latent.module({name!r}, ...) must be over one number.")
        weights = {}
        for part, weight in network.named_parameters():
            if weight.requires_grad:  # or it would be trained as well, with no gradient
                weight.requires_grad_(False)
            inside = prior.support is constraints.real
            weights[part] = self(
                f"{name}.{part}", prior.expand(weight.shape), weight.detach() if inside else None
            )
        return lambda *args, **keywords: torch.func.functional_call(network, weights, args, keywords)

    def record(self, name: str, value: Any, dims: Dims = None) -> Tensor:
        """Report ``value``, a function of the latents and the training rows, beside the latents."""
        try:
            value = self._keep(name, torch.as_tensor(value), dims)
        except (TypeError, RuntimeError):
            raise InputError(f"latent.record({name!r}, ...) needs a tensor, not {value!r:.80}.") from None
        self.recorded.append(name)
        return value

    def __getattr__(self, name: str) -> Any:
        return getattr(self.latent, name)

    def _keep(self, name: str, value: Tensor, dims: Dims) -> Tensor:
        if name in self.values:
            raise InputError(f"The model declares latent {name!r} twice; give each latent its own name.")
        self.values[name] = value
        if dims is not None:
            self.dims[name] = list(map(str, dims)) if isinstance(dims, list | tuple) else [str(dims)]
        return value


def checked_coords(coords: Any) -> dict[str, list[Any]]:
    """Labels as plain numbers or text."""
    if not isinstance(coords, Mapping) or not all(map(pd.api.types.is_list_like, coords.values())):
        raise InputError(f"coords must map each axis's name to a list of labels, not {coords!r:.80}.")
    indexes = {
        str(axis): pd.Index(list(np.asarray(v) if torch.is_tensor(v) else v)) for axis, v in coords.items()
    }
    return {
        k: v.tolist() if v.dtype.kind in "iuf" else list(map(str, v.astype(str))) for k, v in indexes.items()
    }


def axes(named: Named, table: Table, read: Sequence[str], given: dict[str, list[Any]]) -> dict[str, Any]:
    """The ``dims`` of each name, and the ``coords`` of each axis.

    Args:
        named: the handle of a run on the rows of ``table``.
        read: the columns that the model uses.
        given: the user's own labels.
    """
    dims, coords = {}, dict(given)
    for name, names in named.dims.items():
        shape, local = named.values[name].shape, name in named.locals
        dims[name] = [ROW, *names] if local and len(names) == len(shape) - 1 else names
        if len(dims[name]) != len(shape) or len(set(names)) < len(names):
            raise InputError(
                f"{name!r} has shape {tuple(shape)}: dims needs a different name for each axis, not {names}."
            )
        for position, (axis, length) in enumerate(zip(dims[name], shape, strict=True)):
            by_row = (local and not position) or axis not in read
            labels = given.get(axis) or _labels(table, axis, length, by_row)
            if len(coords.setdefault(axis, labels)) != length:
                raise InputError(
                    f"Axis {axis!r} has {len(coords[axis])} labels, but in {name!r} it has length {length}."
                )
            if coords[axis] != labels:
                raise InputError(
                    f"Axis {axis!r} follows the rows in one latent and the levels in another; rename one."
                )
    if unused := given.keys() - {axis for names in dims.values() for axis in names}:
        raise InputError(f"coords labels the axis {min(unused)!r}, which no latent has; name it with dims=.")
    return {"dims": dims, "coords": coords}


def _labels(table: Table, axis: str, length: int, by_row: bool) -> list[Any]:
    """A text column's levels; or its cells, for an axis that runs along the rows. Other axes count from 1."""
    if (levels := table.levels.get(axis)) is None:
        return list(range(1, length + 1))
    if length == len(table) and (by_row or length != len(levels)):
        return [levels[code] if code >= 0 else "" for code in table.columns[axis].tolist()]
    return levels
