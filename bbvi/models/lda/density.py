"""A topic model's maths: its density for one draw, its closed forms, and where they start."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributions

from bbvi.conjugate import Conjugate, Dirichlet
from bbvi.conjugate.admixture import Admixture, Documents, shortened
from bbvi.core.generative import GenerativeModel
from bbvi.core.latent import Latent, Values
from bbvi.data.corpus import COUNTS
from bbvi.data.dataset import Batch
from bbvi.models.lda.starts import first_topics

TOLERANCE_A_WORD = 8e-5  # nats for each topic up to 100; later sweeps no longer improve predictions
TOLERANCE_A_PARAMETER = 0.02  # nats; where words far outnumber parameters, a small gain is a long way
AMPLE_DOCUMENTS = 5000  # more do not call for closer topics, and their start has had more steps
CHUNK_DOCUMENTS = 8192


class TopicDensity(GenerativeModel):
    """``alpha`` and ``eta`` are the concentrations of a document's shares and of a topic."""

    name = "lda"
    arguments: dict[str, Any]
    learned: dict[str, Any]
    size: int
    alpha: float
    eta: float

    def forward(self, latent: Latent, batch: Batch) -> None:
        topics, shares = self._declared(latent)
        entries = batch[COUNTS].tocoo()
        rows, words, times = (
            torch.as_tensor(x) for x in (entries.row.astype(int), entries.col, entries.data)
        )
        log_probabilities = (shares[rows] * topics.T[words]).sum(1).log()
        latent.local_factor("words", torch.zeros(batch.size).index_add(0, rows, times * log_probabilities))

    def response(self, latent: Latent, batch: Batch) -> distributions.Poisson:
        """New documents of these lengths on average: Poisson counts of each word."""
        topics, shares = self._declared(latent)
        lengths = torch.as_tensor(np.asarray(batch[COUNTS].sum(1))).reshape(-1, 1)
        return distributions.Poisson(lengths * (shares @ topics))

    def conjugate(self) -> Conjugate:
        return Conjugate(
            {"topics": self._prior()},
            lambda topics: topics.log,
            lambda batch: Documents(batch[COUNTS], self.size),
            Admixture(self.alpha, self._long),
            black_box="never",
            tolerance=self._tolerance,
            central=lambda topics: [topics.mode()],
            warming=lambda batch: Documents(shortened(batch[COUNTS], self._long), self.size),
            width=0,
            chunk_rows=CHUNK_DOCUMENTS,
        )

    def starts(self, data: Batch, generator: torch.Generator) -> Iterator[Values]:
        yield {"topics": first_topics(shortened(data[COUNTS], self._long), self.size, generator)}

    @property
    def _tolerance(self) -> float:
        """In nats a document. Format 1 did not count the documents, and went by the words alone."""
        by_words = TOLERANCE_A_WORD * min(self.size, 100) * self.learned["length"]
        if not (documents := self.learned.get("documents")):
            return by_words
        parameters = self.size * len(self.learned["vocabulary"])
        return min(by_words, TOLERANCE_A_PARAMETER * parameters / min(documents, AMPLE_DOCUMENTS))

    @property
    def _long(self) -> float:
        """The length beyond which a document would outweigh the others. Format 1 had none."""
        return self.learned.get("long", math.inf)

    def _declared(self, latent: Latent) -> tuple[Tensor, Tensor]:
        topics = latent("topics", distributions.Dirichlet(self._prior().concentration))
        return topics, latent.local("shares", distributions.Dirichlet(torch.full((self.size,), self.alpha)))

    def _prior(self) -> Dirichlet:
        return Dirichlet(torch.tensor(self.eta).expand(self.size, len(self.learned["vocabulary"])))
