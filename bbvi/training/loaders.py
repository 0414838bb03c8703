"""What a Trainer iterates over: the user's DataLoader, or stand-ins for steps that pick their own rows."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from bbvi.auto import inference
from bbvi.core.model import Model
from bbvi.data.dataset import Batch, Dataset
from bbvi.errors import InputError
from bbvi.models.custom.model import Custom
from bbvi.training.session import Session

HELD_CELLS, HELD_ROWS = 2**24, 2**20  # a loader with more is never read whole
SAMPLE_CELLS, SAMPLE_ROWS = 2**22, 2**14  # what is then read, for the scaling and the final figures
UNSET_MAX_EPOCHS = 1000  # what a Trainer with no limit reports
CHUNK_ROWS = 1024
Columns = dict[str, np.ndarray]


class OwnRows:
    """Not the user's."""


@dataclass
class Epoch(OwnRows):
    session: Session

    def __len__(self) -> int:
        return inference.steps_per_epoch(self.session.plan.problem)

    def __iter__(self) -> Iterator[torch.Tensor]:
        """Tensors, so that `self.log` finds a batch size."""
        return map(torch.tensor, range(len(self)))


@dataclass
class Bursts(OwnRows):
    burst: Any

    def __iter__(self) -> Iterator[Any]:
        return itertools.repeat(self.burst)


class Chunk:
    """Encoded rows, which Lightning leaves as they are."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch

    def __iter__(self) -> Iterator[torch.Tensor]:
        """Where `self.log` looks for the batch's size."""
        yield torch.empty(self.batch.size)


@dataclass
class Chunks:
    data: Dataset

    def __len__(self) -> int:
        return self.data.steps_per_epoch(CHUNK_ROWS)

    def __iter__(self) -> Iterator[Chunk]:
        return map(Chunk, self.data.chunks(CHUNK_ROWS, sharded=False))


def of(trainer: pl.Trainer) -> Any:
    """The user's training loader, or None."""
    loader = trainer.fit_loop._data_source.dataloader()  # `trainer.train_dataloader` is set too late
    if isinstance(loader, Iterator):
        raise InputError(
            "Trainer.fit needs a DataLoader, or another iterable that can be gone through again."
        )
    return None if isinstance(loader, OwnRows) else loader


def limits(trainer: pl.Trainer, loader: Any) -> dict[str, int]:
    """The Trainer's limits as the settings max_steps and max_epochs."""
    epochs = 0 if trainer.max_epochs in (None, -1, UNSET_MAX_EPOCHS) else trainer.max_epochs or 0
    steps = [max(0, trainer.max_steps)]
    if loader is not None and (length := _length(loader)):
        length, share = math.ceil(length / trainer.world_size), trainer.limit_train_batches
        length = min(length, share) if isinstance(share, int) else int(length * share)
        steps.append(epochs * math.ceil(length / trainer.accumulate_grad_batches))
    found = {"max_steps": min(filter(None, steps), default=0), "max_epochs": epochs if loader is None else 0}
    return {name: value for name, value in found.items() if value}


def columns(batch: Any, model: Model) -> Columns:
    """A dict of columns; a tensor, which is x; or a tuple, which is x and then y."""
    if (
        isinstance(batch, list | tuple)
        and 1 <= len(batch) <= 2
        and all(hasattr(part, "shape") for part in batch)
    ):
        unsupervised = (
            model.observed == "x" and not isinstance(model, Custom) and not getattr(model, "extras", ())
        )
        batch = dict(zip("x" if unsupervised else "xy", batch, strict=False))
    elif hasattr(batch, "shape") and not hasattr(batch, "columns"):
        batch = {"x": batch}
    if not isinstance(batch, Mapping):
        raise InputError(
            "A DataLoader's batches must be dicts of columns, tensors, or tuples (x, y), "
            f"not a {type(batch).__name__} like this one."
        )
    found = {name: _array(value) for name, value in batch.items()}
    if not all(value.ndim for value in found.values()):
        raise InputError("Each part of a batch must have an axis of rows. Put a Dataset in a DataLoader.")
    return found


def survey(loader: Any, trainer: pl.Trainer, model: Model) -> tuple[Columns, int | None]:
    """The loader's rows; or if they are too many, a sample of them and their number."""
    if (order := _order(loader)) is not None:  # so that shuffling, and dropping a last batch, lose no row
        first = columns(loader.collate_fn([loader.dataset[order[0]]]), model) if len(order) else {}
        total, most = len(order), _rows(first, HELD_CELLS, HELD_ROWS)
        if total > most:
            picks = np.random.default_rng(0).choice(
                total, _rows(first, SAMPLE_CELLS, SAMPLE_ROWS), replace=False
            )
            order = [order[pick] for pick in np.sort(picks)]
        ordered = DataLoader(
            loader.dataset,
            loader.batch_size,
            sampler=order,
            collate_fn=loader.collate_fn,
            generator=torch.Generator(),
        )
        return _joined([columns(batch, model) for batch in ordered]), total if total > most else None
    return _stream(loader, trainer, model)


def _stream(loader: Any, trainer: pl.Trainer, model: Model) -> tuple[Columns, int | None]:
    """A loader that cannot say how long it is, and may be endless, is counted as far as the run will go."""
    batches: Iterable[Any] = loader
    if not (length := _length(loader)) and (steps := trainer.max_steps) > 0:
        batches = itertools.islice(
            loader, max(steps * trainer.accumulate_grad_batches * trainer.world_size, SAMPLE_ROWS // 16)
        )
    elif not length and isinstance(trainer.limit_train_batches, int):
        batches = itertools.islice(loader, trainer.limit_train_batches)
    kept, total, held = list[Columns](), 0, 0
    for count, batch in enumerate(batches, 1):
        part = columns(batch, model)
        total += (size := len(next(iter(part.values()))))
        if size * length > _rows(part, HELD_CELLS, HELD_ROWS) and held >= _rows(
            part, SAMPLE_CELLS, SAMPLE_ROWS
        ):
            return _joined(kept), round(total * length / count)
        if held < _rows(part, HELD_CELLS, HELD_ROWS):
            kept.append(part)
            held += size
    resampled = isinstance(getattr(loader, "sampler", None), WeightedRandomSampler)  # each epoch differs
    return _joined(kept), total if total > held or resampled else None


def _order(loader: Any) -> Any:
    """The numbers of the items, if it takes each one equally often."""
    if not isinstance(loader, DataLoader) or not loader.batch_size:
        return None
    sampler = loader.sampler
    if isinstance(sampler, SubsetRandomSampler):
        return sorted(map(int, sampler.indices))
    plain = isinstance(sampler, SequentialSampler | DistributedSampler | RandomSampler)
    return range(len(loader.dataset)) if plain else None  # type: ignore[arg-type]


def _length(loader: Any) -> int:
    with suppress(TypeError, NotImplementedError):
        return len(loader)
    return 0


def _rows(part: Columns, cells: int, most: int) -> int:
    """How many rows like these have so many cells."""
    return min(most, max(2, cells // max(1, sum(value[:1].size for value in part.values()))))


def _joined(parts: list[Columns]) -> Columns:
    if not parts:
        raise InputError("The DataLoader has no rows.")
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _array(value: Any) -> np.ndarray:
    if not torch.is_tensor(value):
        return np.asarray(value)
    value = value.detach().cpu()
    return (value.float() if value.dtype in (torch.bfloat16, torch.float16) else value).numpy()
