"""Latent Dirichlet allocation (Blei, Ng and Jordan, 2003)."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, distributions

from bbvi.conjugate import Conjugate, Dirichlet
from bbvi.conjugate.admixture import Admixture, Documents
from bbvi.conjugate.posterior import Factorised
from bbvi.core.approximation import Approximation
from bbvi.core.latent import Latent, Values
from bbvi.core.model import Model
from bbvi.data.corpus import COUNTS, NAME, read_corpus
from bbvi.data.dataset import Batch, Dataset
from bbvi.data.table import Table
from bbvi.errors import InputError
from bbvi.figures import Figure
from bbvi.models.arguments import check_count, check_memory, check_positive
from bbvi.models.lda import counts as lda_counts
from bbvi.models.lda import figures
from bbvi.torch_state import scope, seeded

if TYPE_CHECKING:
    import pandas as pd

MOST_TOPICS = 10_000
TOP_WORDS = 20
TOLERANCE_A_WORD = 8e-5  # nats for each topic up to 100; later sweeps no longer improve predictions
CHUNK_DOCUMENTS = 8192


class LDA(Model):
    """topicₖ ~ Dirichlet(topic_word_prior), sharesᵢ ~ Dirichlet(doc_topic_prior), words ~ sharesᵢ · topics.

    Args:
        doc_topic_prior, topic_word_prior: 1 / topics by default.
        text: the column of documents, where a table has several with text.
        stop_words: english, none, or a list.
        min_documents, max_share, max_words: keep the commonest ``max_words`` of the words that occur in at
            least so many documents, and in at most that share of them. Counts are never pruned.
    """

    name = "lda"

    def __init__(
        self,
        topics: int = 10,
        doc_topic_prior: float | None = None,
        topic_word_prior: float | None = None,
        text: str | None = None,
        stop_words: str | Sequence[str] = "english",
        min_documents: int | None = None,
        max_share: float | None = None,
        max_words: int = 50_000,
    ) -> None:
        if isinstance(stop_words, str) and stop_words not in ("english", "none"):
            raise InputError(f"stop_words must be english, none or a list of words, not {stop_words!r}.")
        if (check_positive("max_share", max_share) or 1) > 1:
            raise InputError(f"max_share is a share of the documents, at most 1, not {max_share!r}.")
        super().__init__(
            topics=check_count("topics", topics, MOST_TOPICS),
            doc_topic_prior=check_positive("doc_topic_prior", doc_topic_prior),
            topic_word_prior=check_positive("topic_word_prior", topic_word_prior),
            text=text,
            stop_words=stop_words
            if isinstance(stop_words, str)
            else [str(w).lower() for w in stop_words or ()],
            min_documents=min_documents and check_count("min_documents", min_documents, 10**9),
            max_share=check_positive("max_share", max_share),
            max_words=check_count("max_words", max_words, 10**7),
        )
        self.size = self.arguments["topics"]
        self.alpha = self.arguments["doc_topic_prior"] or 1 / self.size
        self.eta = self.arguments["topic_word_prior"] or 1 / self.size
        self._training_counts: Any = None  # kept from `learn` for `select`: tokenising is slow

    def forward(self, latent: Latent, batch: Batch) -> None:
        topics = latent("topics", distributions.Dirichlet(self._prior().concentration))
        shares = latent.local("shares", distributions.Dirichlet(torch.full((self.size,), self.alpha)))
        entries = batch[COUNTS].tocoo()
        rows, words, times = (
            torch.as_tensor(x) for x in (entries.row.astype(int), entries.col, entries.data)
        )
        log_probabilities = (shares[rows] * topics.T[words]).sum(1).log()
        latent.local_factor("words", torch.zeros(batch.size).index_add(0, rows, times * log_probabilities))

    def conjugate(self) -> Conjugate:
        return Conjugate(
            {"topics": self._prior()},
            lambda topics: topics.log,
            lambda batch: Documents(batch[COUNTS], self.size),
            Admixture(self.alpha),
            black_box="never",
            tolerance=TOLERANCE_A_WORD * min(self.size, 100) * self.learned["length"],
            central=lambda topics: [topics.mode()],
            width=0,
            chunk_rows=CHUNK_DOCUMENTS,
        )

    def starts(self, data: Batch, generator: torch.Generator) -> Iterator[Values]:
        """Each topic is the corpus's word frequencies, jittered, and leaning toward one document."""
        counts = data[COUNTS]
        picks = torch.randperm(max(data.size, self.size), generator=generator)[: self.size] % data.size
        noise = torch.randn(self.size, counts.shape[1], generator=generator, dtype=torch.float32)
        common = torch.as_tensor(np.asarray(counts.sum(0)) + 1) / self.size
        topics = common * (1 + 0.1 * noise).abs_() + torch.as_tensor(counts[picks.tolist()].toarray())
        yield {"topics": topics.double() / topics.sum(1, True)}

    def _prior(self) -> Dirichlet:
        return Dirichlet(torch.tensor(self.eta).expand(self.size, len(self.learned["vocabulary"])))

    # From documents to batches

    def read(self, source: Any, **options: Any) -> Table:
        return read_corpus(source, self.arguments["text"], strict=not self.learned, **options)

    def learn(self, table: Table) -> dict[str, Any]:
        column, arguments = lda_counts.text_column(table, self.arguments["text"]), self.arguments
        if column is None:
            counts, words = lda_counts.given_counts(table)
        else:
            many = len(table) >= lda_counts.PRUNED_FROM
            counts, words = lda_counts.count_words(
                table,
                column,
                stop_words=None if arguments["stop_words"] == "none" else arguments["stop_words"] or None,
                min_df=arguments["min_documents"] or (2 if many else 1),
                max_df=arguments["max_share"] or (0.9 if many else 1.0),
                max_features=arguments["max_words"],
            )
        if not counts.nnz or counts.shape[1] < 2:
            raise InputError("The documents must hold at least two different words between them.")
        check_memory(self.size * counts.shape[1], "ask for fewer topics, or use a smaller vocabulary")
        self._training_counts = counts
        return {
            "vocabulary": words or [str(index) for index in range(counts.shape[1])],
            "named": words is not None,
            "column": column,
            "length": float(counts.data.sum(dtype=np.float64)) / len(table),
        }

    def select(self, table: Table, *, training: bool) -> Table:
        counts, self._training_counts = self._training_counts, None
        if counts is None or not training:
            counts = self._recount(table)
        names = {NAME: table.columns[NAME]} if NAME in table.levels and self.learned["column"] != NAME else {}
        words, distinct = int(counts.data.sum(dtype=np.float64)), counts.shape[1]
        source = f" in column {self.learned['column']!r}" if self.learned["column"] else ""
        notes = [f"{len(table):,} documents{source} hold {words:,} words from a vocabulary of {distinct:,}."]
        if empty := np.count_nonzero(np.diff(counts.indptr) == 0):
            notes.append(f"{empty:,} of them have no word from it, and get equal shares of all topics.")
        levels = {name: table.levels[name] for name in names}
        return Table({COUNTS: counts, **names}, levels, notes=(*table.notes, *notes))

    def _recount(self, table: Table) -> Any:
        trained, vocabulary = self.learned["column"], self.learned["vocabulary"]
        known = trained and trained.strip().casefold() in {name.strip().casefold() for name in table.levels}
        if (column := lda_counts.text_column(table, trained if known else None)) is None:
            return lda_counts.aligned(*lda_counts.given_counts(table), vocabulary)
        if not self.learned["named"]:
            raise InputError("This model was fitted to a matrix without words, so it cannot read text.")
        lower = [word.lower() for word in vocabulary]
        return lda_counts.aligned(*lda_counts.count_words(table, column, vocabulary=set(lower)), lower)

    def usable(self, table: Table) -> np.ndarray:
        return np.ones(len(table), bool)

    def encode(self, table: Table) -> dict[str, Any]:
        return {COUNTS: table.columns[COUNTS]}

    # From draws to results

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
        import pandas as pd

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

    def figures(self, approximation: Approximation, sample: Dataset) -> list[Figure]:
        return figures.figures(self, approximation, sample)

    def describe(self, approximation: Approximation, data: Dataset) -> list[str]:
        sizes = (self._concentration(approximation) - self.eta).sum(1)
        words = self.top_words(approximation, 8).groupby("topic")["word"].agg(" ".join)
        largest = sizes.argsort(descending=True)[:10].tolist()
        lines = [f"Topic {k + 1} ({sizes[k] / sizes.sum():.0%} of words): {words[k + 1]}" for k in largest]
        return lines + [f"The other {self.size - 10} topics are in topics.csv."] * (self.size > 10)

    def _concentration(self, approximation: Approximation) -> Tensor:
        return self._factorised(approximation).factors()[0].concentration

    def _factorised(self, approximation: Approximation) -> Factorised:
        assert isinstance(approximation, Factorised)
        return approximation
