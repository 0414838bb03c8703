"""From posterior draws to predictions, for any model callable."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, NegativeBinomial, Poisson, constraints
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from bbvi import memory
from bbvi.core.densities import sample
from bbvi.core.latent import Given, Latent, Values
from bbvi.core.presenter import Scene
from bbvi.data.dataset import Batch, Dataset
from bbvi.torch_state import scope, seeded

ModelCallable = Callable[[Latent, Batch], Any]

FEWEST_DRAWS, MOST_DRAWS = 100, 2000
TOTAL_CELLS = 2**24  # draws × rows for a whole table, as long as that leaves the fewest draws
CHUNK_CELLS = 2**20  # draws × observed cells in a run of rows
BLOCK_CELLS = 2**22  # of the largest tensor, over the draws that are evaluated together
LACKING = NotImplementedError, AttributeError  # from a distribution without a mean, say
NOISE_STREAM = 1  # keeps the observations' noise apart from draws of the latents under the same seed
INTERVAL = {"q05": 0.05, "q95": 0.95}


def draws_for(rows: int) -> int:
    """How many posterior draws to spend on predicting so many rows."""
    return int(np.clip(TOTAL_CELLS // max(rows, 1), FEWEST_DRAWS, MOST_DRAWS))


def predictions(
    model: ModelCallable, draws: Values, data: Dataset, width: int = 1
) -> Iterator[dict[str, np.ndarray]]:
    """`intervals` for consecutive runs of the data's rows. Locals that ``draws`` lacks follow their prior.

    ``width`` is the number of values in one row's response, which sets the length of a run.
    """
    draws = {name: value.to(data.device) for name, value in draws.items()}
    for batch in data.chunks(max(1, CHUNK_CELLS // (_count(draws) * width)), sharded=False):
        with scope(data.encoding.dtype, data.device):
            columns = intervals(model, draws, batch, seed=batch.rows.start)  # type: ignore[union-attr]
        yield columns


def intervals(model: ModelCallable, draws: Values, batch: Batch, seed: int = 0) -> dict[str, np.ndarray]:
    """``prediction``, the mean response, with ``q05`` and ``q95`` of a new observation.

    For a 0/1 response, and one that cannot be sampled, the interval is that of the mean. A class has
    ``probabilities`` (rows, classes) instead. The result is empty if the model offers only `log_prob`.
    """
    found = simulate(model, draws, batch, seed, replicate=False)
    if "probabilities" in found:
        return {"probabilities": found["probabilities"].mean(0).cpu().numpy()}
    if not found:
        return {}
    spread = np.ascontiguousarray(found.get("sample", found.get("mean")).movedim(0, -1).cpu())  # type: ignore[union-attr]
    spread.sort(-1)
    mean = found["mean"].mean(0).cpu().numpy() if "mean" in found else spread.mean(-1)
    columns = {"prediction": np.where(np.isfinite(mean), mean, _quantile(spread, 0.5))}
    return columns | {name: _quantile(spread, share) for name, share in INTERVAL.items()}


def simulate(
    model: ModelCallable, draws: Values, batch: Batch, seed: int = 0, replicate: bool = True
) -> Values:
    """The ``mean`` and one ``sample`` of the observations under each draw, where the distribution has them.

    Each is (draws, rows, ...). With ``replicate`` the samples are independent copies of the data. Without,
    only each row's margin matters, and evenly spaced quantiles across the draws stand in for random ones.
    """
    count = _count(draws)

    def one(draw: Values, quantile: Tensor) -> Values:
        distribution = model(Given(draw, batch.size), batch)
        found = _outcomes(distribution, batch.size, None if replicate else quantile)
        return {name: value.expand(batch.size, *value.shape[1:]) for name, value in found.items()}

    with seeded(seed):
        return each_draw(one, draws, (torch.arange(count) + 0.5) / count)


def outcomes(scene: Scene, kind: Literal["mean", "sample"], count: int, seed: int = 0) -> Tensor | None:
    """(count, rows, ...): the `outcome` under each draw."""
    rows, handle = scene.batch.size, Fresh if scene.fresh else Given

    def one(draw: Values, _: Tensor) -> Values:
        value = outcome(scene.model(handle(draw, rows), scene.batch), kind, rows)
        return {} if value is None else {kind: value}

    with seeded(seed, NOISE_STREAM):
        return each_draw(one, scene.draws, torch.arange(count)).get(kind)


def outcome(distribution: Any, kind: Literal["mean", "sample"], rows: int) -> Tensor | None:
    """Each row's mean (a class's probabilities) or one new observation, if the distribution has that."""
    distribution = _for_each_row(distribution, rows)
    try:
        if kind == "sample":
            value = sample(distribution)
            if isinstance(distribution, Poisson | NegativeBinomial):  # torch's counts wrap around at 2⁶³
                value = torch.where(value < 0, distribution.mean, value)
        else:
            value = distribution.probs if isinstance(distribution, Categorical) else distribution.mean
    except LACKING:
        return None
    return value.to(torch.get_default_dtype()).expand(rows, *value.shape[1:])


class Fresh(Given):
    """Draws every local from its prior."""

    def local(self, name: str, prior: Distribution, init: Any = None) -> Tensor:
        self.values.pop(name, None)
        return super().local(name, prior)


@torch.no_grad()
def each_draw(function: Callable[..., Values], *draws: Values | Tensor) -> Values:
    """``function`` of each draw, stacked. It is vectorised over blocks of draws if it can be."""

    def at(index: int | slice) -> Any:
        return tree_map(lambda value: value[index], draws)

    with Largest() as largest:
        if not (first := function(*at(0))):
            return {}
    count, step = len(tree_leaves(draws)[0]), max(1, BLOCK_CELLS // largest.cells)
    needed = 2 * count * sum(value.numel() * value.element_size() for value in first.values())
    if needed > 8 * BLOCK_CELLS:
        memory.require(
            needed, f"A result of {count:,} draws", "Ask for fewer draws, or fewer rows at a time."
        )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)  # under vmap some samplers fail, and some only warn
            warnings.filterwarnings("ignore", "There is a performance drop")
            many = torch.func.vmap(function, randomness="different")
            blocks = [many(*at(slice(start, start + step))) for start in range(0, count, step)]
    except (RuntimeError, TypeError, ValueError, UserWarning):
        blocks = [{name: value[None] for name, value in function(*at(i)).items()} for i in range(count)]
    return (
        blocks[0] if len(blocks) == 1 else {k: torch.cat([block[k] for block in blocks]) for k in blocks[0]}
    )


class Largest(TorchFunctionMode):
    """Notes the size of the largest tensor that is made, which sets how many draws fit in memory."""

    cells = 1

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and not result._is_view():
            self.cells = max(self.cells, result.numel())
        return result


def _for_each_row(distribution: Any, rows: int) -> Any:
    with suppress(*LACKING):
        if (shape := distribution.batch_shape)[:1] != (rows,):  # the same for every row
            return distribution.expand((rows, *shape[shape[:1] == (1,) :]))
    return distribution


def _outcomes(distribution: Any, rows: int, quantile: Tensor | None) -> Values:
    distribution = _for_each_row(distribution, rows)
    found: Values = {}
    if isinstance(distribution, Categorical):
        if quantile is not None:
            return {"probabilities": distribution.probs}
    else:
        with suppress(*LACKING):
            found["mean"] = distribution.mean
    if quantile is not None:
        with suppress(*LACKING):
            if distribution.support is constraints.boolean and found:
                return found
        with suppress(*LACKING):
            return found | {"sample": distribution.icdf(quantile)}
    drawn = outcome(distribution, "sample", rows)
    return found if drawn is None else found | {"sample": drawn}


def _quantile(ordered: np.ndarray, share: float) -> np.ndarray:
    """Of values sorted along the last axis; whole numbers stay whole, and the interval then errs wide."""
    last = ordered.shape[-1] - 1
    position = min(max(share * (last + 1) - 0.5, 0), last)
    below, above = ordered[..., int(position)], ordered[..., min(int(position) + 1, last)]
    if (below % 1 == 0).all():
        return below if share <= 0.5 else above
    return below + (above - below) * (position % 1)


def _count(draws: Values) -> int:
    return next((len(value) for value in draws.values()), MOST_DRAWS)
