"""Rows and batches from a user's own DataLoader."""

from __future__ import annotations

from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, IterableDataset

from bbvi.core.model import Model
from bbvi.data.dataset import Batch, Dataset
from bbvi.errors import InputError


def length(trainer: pl.Trainer) -> int:
    """The steps in an epoch of the user's loader; 0 if there is none, or it cannot tell."""
    loader = _loader(trainer)
    try:
        return len(loader) // trainer.world_size if isinstance(loader, Sized) else 0
    except TypeError:
        return 0


def all_rows(trainer: pl.Trainer) -> dict[str, np.ndarray]:
    """Every row once and in order, even if the loader shuffles or drops its last batch."""
    loader = _loader(trainer)
    if loader is None or iter(loader) is loader:
        raise InputError("Give ELBOModule the data, or give Trainer.fit a DataLoader over it.")
    if (
        isinstance(loader, DataLoader)
        and loader.batch_size
        and not isinstance(loader.dataset, IterableDataset)
    ):
        rows = sorted(getattr(loader.sampler, "indices", range(len(loader.dataset))))  # type: ignore[arg-type]
        loader = DataLoader(loader.dataset, loader.batch_size, sampler=rows, collate_fn=loader.collate_fn)
    batches = [_columns(batch) for batch in loader]
    if not batches:
        raise InputError("The DataLoader has no rows.")
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def as_batch(batch: Any, model: Model, device: torch.device) -> Batch | None:
    """The batch's usable rows, encoded as the model expects them."""
    rows = Dataset(model.select(model.read(_columns(batch)), training=False), model, device)
    return rows.whole() if len(rows) else None


def _loader(trainer: pl.Trainer) -> Any:
    source = trainer.fit_loop._data_source  # `trainer.train_dataloader` is set only after the hooks that ask
    return None if source.instance is trainer.lightning_module else source.dataloader()


def _columns(batch: Any) -> dict[str, np.ndarray]:
    if not isinstance(batch, Mapping):
        raise InputError(f"A DataLoader's batches must be dicts of columns, not a {type(batch).__name__}.")
    return {name: np.asarray(v.detach().cpu() if torch.is_tensor(v) else v) for name, v in batch.items()}
