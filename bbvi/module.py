"""The one LightningModule, which runs every kind of update."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import pytorch_lightning as pl
import torch

from bbvi.core.model import Model
from bbvi.data.dataset import Dataset
from bbvi.data.read import read_table
from bbvi.errors import InputError
from bbvi.inference.choose import choose
from bbvi.posterior import Posterior
from bbvi.settings import Settings
from bbvi.torch_state import scope, seeded


class ELBOModule(pl.LightningModule):
    def __init__(
        self, model: Callable[..., Any], data: Any, *, observed: str | None = None, **settings: Any
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.settings = Settings.of(**settings)
        if not isinstance(model, Model):
            from bbvi.models.custom import Custom

            model = Custom(model, observed)
        self.model = model
        table = read_table(data, rows_of=observed)
        with scope(model.dtype), seeded(self.settings.seed):
            model.adopt(model.learn(table))
            self.table = model.select(table, training=True)
        self.steps = 0

    def on_fit_start(self) -> None:
        self.data = Dataset(self.table, self.model, self.device)
        if not len(self.data):
            raise InputError("No row can be used: each one has a missing cell.")
        with scope(self.model.dtype, self.device):
            self.inference = choose(self.model, self.data, self.settings)
            self.inference.begin()

    def train_dataloader(self) -> Iterator[int]:
        return itertools.count()

    def training_step(self, batch: Any) -> None:
        with scope(self.model.dtype, self.device):
            self.inference.step(self.steps)
        self.steps += 1
        self.trainer.should_stop = self.inference.finished or self.steps == self.settings.max_steps

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD([torch.zeros(())])

    def posterior(self) -> Posterior:
        with scope(self.model.dtype, self.device):
            result = self.inference.conclude()
        result.metrics["steps"] = self.steps
        return Posterior(self.model, result, self.data)
