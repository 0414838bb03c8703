"""Latent Dirichlet allocation (Blei, Ng and Jordan, 2003)."""

from __future__ import annotations

from collections.abc import Sequence

from bbvi.core.model import Model
from bbvi.errors import InputError
from bbvi.models.arguments import check_count, check_positive
from bbvi.models.lda.results import TopicResults

MOST_TOPICS = 10_000


class LDA(TopicResults, Model):
    """topicₖ ~ Dirichlet(topic_word_prior), sharesᵢ ~ Dirichlet(doc_topic_prior), words ~ sharesᵢ · topics.

    Args:
        topics: how many.
        doc_topic_prior, topic_word_prior: 1 / topics by default.
        text: the column of documents, where a table has several with text.
        stop_words: english, none, or a list.
        min_documents, max_share, max_words: keep the commonest ``max_words`` of the words that occur in at
            least so many documents, and in at most that share of them. Counts are never pruned.
    """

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
