"""`LDA` on corpora whose topics are known."""

import numpy as np
import pandas as pd
import pytest

import bbvi
from bbvi.models import LDA
from benchmarks import planted


def corpus(topics, lengths, concentration, seed):
    random = np.random.default_rng(seed)
    shares = random.dirichlet(np.full(len(topics), concentration), len(lengths))
    return random.multinomial(lengths, shares @ topics)


def errors(topics, posterior):
    return np.abs(topics[:, None] - posterior.mean["topics"].numpy()).sum(2).min(1) / 2


TOPICS = np.random.default_rng(0).dirichlet(np.full(400, 0.03), 15)


@pytest.mark.parametrize("options", [{}, {"inference": "em"}, {"batch_size": 128}])
@pytest.mark.parametrize("longest", [60, 500_000])
def test_every_topic_is_found_on_every_seed(longest, options):
    for seed in range(3):
        counts = corpus(TOPICS, [longest] + [60] * 800, 0.1, seed)
        assert planted.recovered(TOPICS, planted.our_topics(counts, 15, seed=seed, **options)) == 1


def test_spare_topics_do_not_break_up_real_ones():
    assert errors(TOPICS[:6], bbvi.fit(LDA(12), corpus(TOPICS[:6], [80] * 800, 0.1, 0))).max() < 0.2


def test_converged_means_that_further_epochs_change_little():
    counts = corpus(TOPICS, [300_000] + [60] * 800, 0.1, 0)
    stopped, further = (
        bbvi.fit(LDA(15), counts, **more) for more in ({}, {"early_stopping": False, "max_epochs": 60})
    )
    assert stopped.converged
    assert errors(further.mean["topics"].numpy(), stopped).max() < 0.1


def test_a_small_vocabulary_is_not_stopped_early():
    bars = np.r_[np.kron(np.eye(5), np.ones(5)), np.kron(np.ones(5), np.eye(5))] / 5
    assert errors(bars, bbvi.fit(LDA(10), corpus(bars, [100] * 1000, 1.0, 0))).mean() < 0.15


def test_a_row_of_empty_cells_is_an_empty_document_and_one_empty_cell_is_refused():
    table = pd.DataFrame({"a": [3, np.nan, 0, 4], "b": [0, np.nan, 5, 1]})
    posterior = bbvi.fit(LDA(2), table)
    assert posterior.predict(table).loc[1, "topic_1"] == pytest.approx(0.5)
    with pytest.raises(bbvi.InputError, match="row 2 has nan"):
        bbvi.fit(LDA(2), table.fillna({"a": 1}))


def test_simulated_documents_have_the_datas_lengths():
    counts = corpus(TOPICS[:3], [20, 200] * 10, 0.1, 0)
    np.testing.assert_allclose(bbvi.fit(LDA(3), counts).expected(counts, 4).sum(2), [counts.sum(1)] * 4)
