"""From a topic model's fit to its results."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bbvi.conjugate import Dirichlet
from bbvi.conjugate.posterior import Factorised
from bbvi.core.approximation import Approximation
from bbvi.core.latent import Values
from bbvi.core.presenter import Presenter
from bbvi.data.corpus import NAME
from bbvi.data.dataset import Dataset
from bbvi.errors import InputError
from bbvi.figures import Figure
from bbvi.models.lda import figures
from bbvi.models.lda.columns import TopicColumns
from bbvi.torch_state import scope, seeded

TOP_WORDS = 20


class TopicResults(TopicColumns, Presenter):
    def dims(self) -> dict[str, list[str]]:
        return {"topics": ["topic", "word"]}

    def coords(self) -> dict[str, list[Any]]:
        return {"topic": list(range(1, self.size + 1)), "word": self.learned["vocabulary"]}

    def summarised(self, approximation: Approximation) -> tuple[Values, Tensor]:
        """Each topic's top words alone: all of them would make a table of topics × words lines."""
        concentration, count = self._concentration(approximation), 1000
        top = concentration.topk(min(TOP_WORDS // 2, concentration.shape[1]))
        rest = (concentration.sum(1, True) - top.values.sum(1, True)).clamp(min=1e-300)
        marginal = Dirichlet(torch.cat([top.values, rest], 1))
        with seeded(0):
            point = self._factorised(approximation).point
            draws = marginal.mode()[0].expand(count, -1, -1) if point else marginal.sample(count)[0]
        words = self.learned["vocabulary"]
        cells = ((k, j, word) for k, ids in enumerate(top.indices.tolist()) for j, word in enumerate(ids))
        values = {f"topics[{k + 1},{words[word]}]": draws[:, k, j] for k, j, word in cells}
        return values, torch.full((count,), 1 / count)

    def predict(self, approximation: Approximation, data: Dataset) -> Iterator[dict[str, Any]]:
        done = 0
        for shares in self._factorised(approximation).memberships(data):
            columns: dict[str, Any] = {}
            if NAME in data.table.levels:
                codes = data.table.columns[NAME][data.positions(slice(done, done + shares.shape[1]))]
                columns[NAME] = [data.table.levels[NAME][code] if code >= 0 else None for code in codes]
            done += shares.shape[1]
            yield columns | {f"topic_{k + 1}": share for k, share in enumerate(shares.numpy())}

    def top_words(self, approximation: Approximation, count: int = TOP_WORDS) -> pd.DataFrame:
        """``topic, rank, word, weight``: the content of ``topics.csv``."""
        concentration = self._concentration(approximation)
        top = (concentration / concentration.sum(1, True)).topk(min(count, concentration.shape[1]))
        topic, rank = np.indices(top.indices.shape).reshape(2, -1) + 1
        words = [self.learned["vocabulary"][index] for index in top.indices.flatten().tolist()]
        return pd.DataFrame(
            {"topic": topic, "rank": rank, "word": words, "weight": top.values.flatten().numpy()}
        )

    def perplexity(self, approximation: Approximation, documents: Any, **reading: Any) -> float:
        """By document completion: half of each new document's words predict its other half."""
        data = Dataset(self.select(self.read(documents, **reading), training=False), self)
        with scope(self.dtype):
            score = self._factorised(approximation).held_out(data)
        if score is None:
            raise InputError("These documents have too few words from the model's vocabulary to score.")
        return math.exp(-score)

    def tables(self, approximation: Approximation) -> dict[str, pd.DataFrame]:
        return {"topics.csv": self.top_words(approximation)}

    def statement(self) -> list[str]:
        return [
            "word ~ Σₖ shares[document, k] · topics[k]",
            f"shares[document] ~ Dirichlet({self.alpha:.3g})",
            f"topics[k] ~ Dirichlet({self.eta:.3g})",
        ]

    def figures(self, approximation: Approximation, sample: Dataset) -> list[Figure]:
        return figures.figures(self._factorised(approximation), self.learned["vocabulary"], self.eta, sample)

    def describe(self, approximation: Approximation, data: Dataset) -> list[str]:
        sizes = (self._concentration(approximation) - self.eta).sum(1)
        words = self.top_words(approximation, 8).groupby("topic")["word"].agg(" ".join)
        largest = sizes.argsort(descending=True)[:10].tolist()
        lines = [f"Topic {k + 1} ({sizes[k] / sizes.sum():.0%} of words): {words[k + 1]}" for k in largest]
        if others := self.size - len(lines):
            lines.append(f"The other {others} topics are in topics.csv.")
        return lines

    def _concentration(self, approximation: Approximation) -> Tensor:
        return self._factorised(approximation).factors()[0].concentration

    def _factorised(self, approximation: Approximation) -> Factorised:
        assert isinstance(approximation, Factorised)
        return approximation
