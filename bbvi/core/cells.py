"""Several observed columns, each with its own distribution, as one distribution over a row's cells."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from bbvi.core.densities import log_prob, sample
from bbvi.core.supports import Support, elementary, support_at
from bbvi.errors import InputError

Shapes = Mapping[str, Sequence[int]]  # of a row of each column


def split(cells: Tensor, shapes: Shapes) -> dict[str, Tensor]:
    """(rows, cells) by column."""
    parts = cells.split([math.prod(shape) for shape in shapes.values()], 1)
    return {name: part.reshape(len(part), *shapes[name]) for name, part in zip(shapes, parts, strict=True)}


class SideBySide(Distribution):
    """Its values are (rows, cells): the ``parts``' own, flattened, in the order of ``shapes``.

    With an ``order``, those cells have these places in a row.
    """

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012

    def __init__(
        self, parts: Mapping[str, Any], shapes: Shapes, rows: int, order: Tensor | None = None
    ) -> None:
        self.order = order
        self.parts, self.shapes, self.rows = {name: elementary(parts[name]) for name in shapes}, shapes, rows
        super().__init__(torch.Size([rows, sum(map(math.prod, shapes.values()))]), validate_args=False)

    def split(self, value: Tensor) -> dict[str, Tensor]:
        return split(value if self.order is None else value[:, self.order], self.shapes)

    def placed(self, parts: Iterable[Tensor]) -> Tensor:
        """The inverse of `split`."""
        cells = torch.cat([part.reshape(len(part), -1).to(torch.get_default_dtype()) for part in parts], 1)
        return cells if self.order is None else cells[:, self.order.argsort()]

    def joined(self, values: Iterable[Tensor]) -> Tensor:
        """A value for each part, as (rows, cells)."""
        return self.placed(
            v.expand(self.rows, *shape) for v, shape in zip(values, self.shapes.values(), strict=True)
        )

    def whole(self, name: str) -> Any:
        """A part, expanded to every row and cell."""
        part = self.parts[name]
        if not isinstance(part, Distribution):
            return part
        shape = (self.rows, *self.shapes[name])[: 1 + len(self.shapes[name]) - len(part.event_shape)]
        return part if part.batch_shape == shape else part.expand(torch.Size(shape))

    def log_prob(self, value: Tensor) -> Tensor:
        """The cells of one event share its term evenly."""
        terms = []
        for name, cells in self.split(value).items():
            term = log_prob(self.parts[name], cells)
            if not term.dim() or term.shape != cells.shape[: term.dim()]:
                raise InputError(
                    f"The distribution of {name!r} gives log probabilities of shape {tuple(term.shape)}, but "
                    f"the column has shape {tuple(cells.shape)}. It needs one for each row or for each cell."
                )
            terms.append(_by_cell(term / (cells.numel() // term.numel()), cells))
        return self.joined(terms)

    def support_at(self, value: Tensor) -> Support:
        columns = self.split(value)
        found = {name: support_at(self.parts[name], cells) for name, cells in columns.items()}
        possible = self.joined(_by_cell(found[name].possible, cells) for name, cells in columns.items())
        return Support(possible.bool(), [edge for each in found.values() for edge in each.edges])

    @property
    def support(self) -> Any:
        return {name: getattr(part, "support", None) for name, part in self.parts.items()}

    @property
    def mean(self) -> Tensor:
        return self.joined(part.mean for part in self.parts.values())

    def sample(self, sample_shape: Any = ()) -> Tensor:
        if sample_shape:
            raise NotImplementedError
        return self.joined(sample(self.whole(name)) for name in self.parts)


def _by_cell(terms: Tensor, cells: Tensor) -> Tensor:
    return terms[(..., *[None] * (cells.dim() - terms.dim()))]
