"""`LDA`: its bound, its topics and every way of giving it documents."""

import gzip
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from torch import distributions as td
from torch.testing import assert_close

import bbvi
from bbvi.conjugate import Dirichlet, admixture
from bbvi.conjugate.admixture import Admixture, Documents
from bbvi.data.dataset import Batch
from bbvi.models import LDA
from bbvi.torch_state import scope, seeded

THEMES = [
    ["apple", "pear", "plum", "melón"],
    ["bolt", "gear", "lever", "shaft"],
    ["cello", "flute", "oboe", "tuba"],
]
WORDS = sorted(word for theme in THEMES for word in theme)
RANDOM = np.random.default_rng(0)
TEXTS = [" ".join([*RANDOM.choice(THEMES[i % 3], 30), "the", "and", "42"]).title() for i in range(60)]
COUNTS = np.array([[text.lower().split().count(word) for word in WORDS] for text in TEXTS])


def random_counts(seed, documents=12, words=9):
    random = np.random.default_rng(seed)
    return sparse.csr_matrix(
        random.poisson(random.gamma(0.3, 4, (documents, words)) * random.random((documents, 1)))
    )


@given(st.integers(0, 10**6))
@settings(max_examples=10)
def test_the_bound_is_the_textbooks_and_its_gradient_is_the_expected_counts(seed):
    with scope(torch.float64), seeded(seed), pytest.MonkeyPatch.context() as patch:
        patch.setattr(admixture, "BUCKET_CELLS", 60)
        counts, logs = random_counts(seed), torch.randn(3, 9).log_softmax(1).requires_grad_()
        documents = Documents(counts, 3, torch.float64)
        bound, totals, shares = Admixture(0.3).fit(logs.detach(), documents, 3)
        shares = shares[documents.unsorted]
        words = (Dirichlet(shares).expected().log[:, :, None] + logs).logsumexp(1) * torch.tensor(
            counts.toarray()
        )
        direct = (
            words.sum() - td.kl_divergence(td.Dirichlet(shares), td.Dirichlet(torch.full((3,), 0.3))).sum()
        )
        assert_close(bound, direct.detach())
        assert_close(totals, torch.autograd.grad(direct, logs)[0])


@given(st.integers(0, 10**6))
@settings(max_examples=10)
def test_sweeps_with_warm_started_locals_never_lower_the_bound(seed):
    with scope(torch.float64), seeded(seed):
        documents, prior = Documents(random_counts(seed), 3, torch.float64), torch.full((3, 9), 0.2)
        topics, shares, bounds = prior + torch.rand(3, 9), None, []
        for _ in range(20):
            bound, totals, shares = Admixture(0.3).fit(Dirichlet(topics).expected().log, documents, 2, shares)
            bounds.append(float(bound - td.kl_divergence(td.Dirichlet(topics), td.Dirichlet(prior)).sum()))
            topics = prior + totals
    assert np.diff(bounds).min() > -1e-9


def test_one_topic_gives_the_exact_evidence_and_the_callables_likelihood():
    posterior, totals = bbvi.fit(LDA(1, topic_word_prior=0.5), COUNTS), torch.tensor(COUNTS.sum(0)).double()
    with scope(torch.float64):
        evidence = Dirichlet(totals + 0.5).log_normalizer() - Dirichlet(0 * totals + 0.5).log_normalizer()
        assert posterior.elbo == pytest.approx(float(evidence), abs=1e-6)
        values, factors = {"topics": torch.rand(2, 12).softmax(1), "shares": torch.rand(60, 2).softmax(1)}, []
        latent = bbvi.core.latent.Given(values)
        latent.local_factor = lambda _, rows: factors.append(rows)
        posterior.model(latent, Batch({"counts": sparse.csr_matrix(COUNTS)}, {}, slice(0, 60)))
        assert_close(factors[0], (torch.tensor(COUNTS) * (values["shares"] @ values["topics"]).log()).sum(1))


@pytest.mark.parametrize("options", [{}, {"inference": "em"}, {"batch_size": 16}])
def test_themes_are_found_and_new_documents_placed(options):
    posterior = bbvi.fit(LDA(3), TEXTS, **options)
    top = posterior.model.top_words(posterior.approximation, 4).groupby("topic")["word"].agg(sorted)
    assert sorted(top) == sorted(map(sorted, THEMES))
    assert posterior.converged
    shares = posterior.predict(["Oboe, tuba & zither! " * 20, "zither", ""]).filter(like="topic_").to_numpy()
    assert "oboe" in top[shares[0].argmax() + 1]
    assert shares[0].max() > 0.97
    np.testing.assert_allclose(shares[1:], 1 / 3)
    assert posterior.model.perplexity(posterior.approximation, TEXTS[:30]) == pytest.approx(4.2, abs=0.2)


def test_document_completion_never_sees_the_words_that_it_scores():
    noise = np.random.default_rng(0).multinomial(6, np.full(40, 1 / 40), 600)
    assert bbvi.fit(LDA(20), noise, validation=0.5).metrics["perplexity"] > 40


def test_every_kind_of_input_gives_the_same_topics(tmp_path):
    (tmp_path / "folder/.hidden").mkdir(parents=True)
    (tmp_path / "folder/.hidden/skipped.txt").write_text("apple " * 50)
    for number, text in enumerate(TEXTS):
        (tmp_path / f"folder/{number}.txt").write_text(text.replace(" ", "\n"), "utf-8")
    (tmp_path / "lines.txt").write_bytes("\r\n".join(TEXTS).encode("utf-16"))
    (tmp_path / "lines.txt.gz").write_bytes(gzip.compress("\n".join([*TEXTS, ""]).encode("utf-8-sig")))
    frame = pd.DataFrame({"author": ["a", "b"] * 30, "body": TEXTS, "year": 2000})
    frame.to_csv(tmp_path / "table.csv", index=False)
    pairs = ([f"{i}:{n}" for i, n in enumerate(row) if n] for row in COUNTS)
    (tmp_path / "c.ldac").write_text("".join(f"{len(row)} {' '.join(row)}\n" for row in pairs))
    (tmp_path / "c.vocab").write_text("\n".join(WORDS), "utf-8")
    paths = [tmp_path / name for name in ("folder", "lines.txt", "lines.txt.gz", "table.csv", "c.ldac")]
    reference = bbvi.fit(LDA(3, text="Body"), frame)
    for source in (
        *paths,
        frame,
        frame["body"],
        TEXTS,
        pd.DataFrame(COUNTS, columns=WORDS),
        sparse.csc_array(COUNTS),
    ):
        assert_close(bbvi.fit(LDA(3), source).mean["topics"], reference.mean["topics"])
        assert_close(
            *(torch.tensor(reference.predict(s).filter(like="topic_").values) for s in (source, frame))
        )
    assert reference.coords["word"] == WORDS
    assert reference.predict(paths[0])["document"][10] == "10.txt"


def test_words_keep_their_accents_and_vowel_signs():
    posterior = bbvi.fit(LDA(2), ["nai\u0308ve naïve", "हिन्दी mp3 2000"])
    assert posterior.coords["word"] == ["mp3", "naïve", "हिन्दी"]


def test_a_saved_run_has_its_topics_and_predicts_alike(tmp_path):
    posterior = bbvi.fit(LDA(3), TEXTS, output_dir=tmp_path, report=False)
    topics = pd.read_csv(tmp_path / "topics.csv")
    assert topics["weight"].max() == pytest.approx(float(posterior.mean["topics"].max()))
    assert len(pd.read_csv(tmp_path / "summary.csv")) == 30
    pd.testing.assert_frame_equal(bbvi.load(tmp_path).predict(TEXTS), posterior.predict(TEXTS))


def test_many_topics_empty_documents_and_unused_words_stay_finite():
    counts = np.pad(COUNTS, ((0, 2), (0, 5)))
    posterior = bbvi.fit(LDA(300), sparse.csr_matrix(counts))
    assert posterior.mean["topics"].shape == (300, 17)
    assert np.isfinite(posterior.elbo)
    shares = torch.cat(list(posterior.approximation.memberships(posterior.data)), 1)
    assert_close(shares.sum(0), torch.ones(62, dtype=torch.float64))


def test_memory_follows_the_nonzero_counts():
    size = 30_000  # a dense matrix would take 3.6 GB
    counts = sparse.eye(size, format="lil")
    counts[0, :3000] = 1  # and padding every document to this one, 0.7 GB
    tracemalloc.start()
    try:
        bbvi.fit(LDA(2), counts.tocsr(), max_steps=1)
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.ldac", b"2 0:1 1:2\n3 0:1\n", "Line 2"),
        ("a.ldac", b"1 999999999:1\n", "limit"),
        ("a.txt", "café crème\n".encode("cp1252"), "data.encoding"),
        ("a.txt", b"\n\n", "empty"),
        ("a.txt", b"the and\nof a\n", "stop_words"),
        ("a.csv", b"a,b\n0.5,1\n1,2\n", "whole numbers"),
        ("a.csv", b"a,b\none two three four,five six seven eight\n", "data.text"),
    ],
)
def test_bad_corpora_are_named(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        bbvi.fit(LDA(2), tmp_path / name)


def test_black_box_inference_is_refused():
    with pytest.raises(ValueError, match="closed forms only"):
        bbvi.fit(LDA(2), COUNTS, inference="blackbox")
