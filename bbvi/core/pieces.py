"""An evaluation is made in pieces, each a block of draws on a chunk of rows, and put together here."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from bbvi.core.replay.replayer import Results
from bbvi.data.dataset import Batch
from bbvi.errors import InputError


class Part(NamedTuple):
    """Names a result of one piece. A ``local`` one has the chunk's rows on its second axis."""

    kind: str
    name: Any = None
    local: bool = False


class Assembly:
    """The ``totals`` of the pieces so far, for so many draws and rows in all."""

    def __init__(self, draws: int, rows: int) -> None:
        self.draws, self.rows = draws, rows
        self.totals: Results = {}

    def add(self, piece: Results, draws: slice, batch: Batch) -> None:
        if not self.totals and draws.stop - draws.start == self.draws and batch.size == self.rows:
            self.totals = piece
            return
        for part, value in piece.items():
            if part.kind == "parameters":
                self.totals[part] = value + self.totals.get(part, 0)
                continue
            if part not in self.totals:
                shape = (self.rows, *value.shape[2:]) if part.local else value.shape[1:]
                self.totals[part] = value.new_zeros((self.draws, *shape))
            if part.local:
                self.totals[part][draws, batch.rows] = value
            elif part.kind in ("values", "placed"):
                self.totals[part][draws] = value
            else:
                self.totals[part][draws] += value


def pieces(
    evaluate: Callable[[slice], Results], draws: slice, isolate: bool
) -> Iterator[tuple[slice, Results]]:
    """Results for these draws. Far from the posterior a model may raise, as a Cholesky factorisation does."""
    try:
        piece = evaluate(draws)
    except InputError:
        raise
    except (torch.linalg.LinAlgError, ValueError, ArithmeticError):
        middle = (draws.start + draws.stop) // 2
        if isolate and middle > draws.start:
            yield from pieces(evaluate, slice(draws.start, middle), isolate)
            yield from pieces(evaluate, slice(middle, draws.stop), isolate)
            return
        piece = {Part("likelihood"): torch.full((draws.stop - draws.start,), math.nan)}
    yield draws, piece
