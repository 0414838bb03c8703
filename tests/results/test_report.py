"""report.html: what it says, what it draws, and what it survives."""

import json
from html.parser import HTMLParser
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.distributions import Normal

import bbvi
from bbvi.figures import Plot, forest, predictive_check
from bbvi.models import GLM, LDA, PPCA, VAE, DiscreteVAE, GaussianMixture
from bbvi.results.export import tree
from bbvi.results.report import page
from bbvi.results.report.axes import Axis, number
from bbvi.results.report.check import checks
from bbvi.results.report.curve import elbo_curve
from bbvi.results.report.drawing import plot
from bbvi.torch_state import scope

RANDOM = np.random.default_rng(0)
Y = RANDOM.normal(size=200)
MARKUP = "\"><script>alert('&')</script>"


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed((folder / "report.html").read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href") and value[:5] != "data:"]

    def handle_data(self, data):
        self.text += data


def unknown_mean(latent, batch):
    return Normal(latent(MARKUP, Normal(0.0, 10.0)), 1.0)


def inside_band(check):
    band, line = check.marks
    return ((band.y <= line.y[1:-1]) & (line.y[1:-1] <= band.top)).mean()


def checked(posterior):
    with scope(posterior.model.dtype):
        sample = posterior.data.on_cpu(posterior.data.random_rows(150, 0))
        return checks(posterior.model, posterior.approximation, posterior.data, sample)


SHORT = {"max_steps": 3}
CASES = {
    "gmm": (GaussianMixture(2), {MARKUP: np.r_[Y, Y + 8], "b": np.r_[Y[::-1], Y]}, {"inference": "cavi"}),
    "one column": (GaussianMixture(2), {MARKUP: np.r_[Y, Y + 8]}, {"inference": "em"}),
    "glm": (GLM("y"), {"y": Y, "kind": [MARKUP, "!"] * 100}, {}),
    "classes": (GLM("y", likelihood="categorical"), {"y": [MARKUP, "!", "c"] * 20, "x": Y[:60]}, {}),
    "lda": (LDA(2), pd.DataFrame(RANDOM.poisson(3, (20, 3)), columns=[MARKUP, "b", "c"]), {}),
    "vae": (VAE(), {MARKUP: np.r_[np.nan, Y[1:]], "b": Y**2}, SHORT),
    "ppca": (PPCA(2), {MARKUP: Y, "b": Y**2, "c": Y[::-1]}, SHORT),
    "images": (VAE(3), {MARKUP: RANDOM.random((30, 5, 6, 3))}, SHORT),
    "discrete": (
        DiscreteVAE(5, 3, likelihood="categorical"),
        {MARKUP: ["a", "b"] * 9, "b": [*"cde"] * 6},
        SHORT,
    ),
    "custom": (unknown_mean, {"y": Y}, {"observed": "y"}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_report_is_complete_offline_and_keeps_markup_as_text(case, tmp_path, caplog):
    model, data, settings = CASES[case]
    bbvi.fit(model, data, output_dir=tmp_path, **settings)
    report = Page(tmp_path)
    assert "could not be" not in caplog.text
    for heading in ("Converged", "What it found", "Posterior predictive check", "ELBO"):
        assert heading in report.text
    assert MARKUP in report.text
    assert "svg" in report.tags
    assert ("img" in report.tags) == (case == "images")
    assert "script" not in report.tags
    assert not report.links


def test_a_stopped_run_says_so_with_its_advice_and_its_rows(tmp_path):
    data = {"y": np.r_[np.nan, 1e3 + Y]}
    posterior = bbvi.fit(unknown_mean, data, observed="y", max_steps=1, output_dir=tmp_path)
    text = Page(tmp_path).text
    assert posterior.advice
    for sentence in ("Converged: no", "Used 200 of 201 rows", *posterior.advice):
        assert sentence in text


def test_the_report_can_be_turned_off(tmp_path):
    bbvi.fit(GaussianMixture(1), {"y": Y}, inference="em", output_dir=tmp_path, report=False)
    assert not (tmp_path / "report.html").exists()
    assert (tmp_path / "posterior.nc").exists()


@pytest.mark.parametrize(
    ("owner", "name", "lost"),
    [(GaussianMixture, "figures", None), (page, "render", "report.html"), (tree, "build", "posterior.nc")],
)
def test_a_failure_to_draw_costs_nothing_else(owner, name, lost, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(owner, name, lambda *_: 1 / 0)
    bbvi.fit(GaussianMixture(1), {"y": Y}, inference="cavi", output_dir=tmp_path)
    assert json.loads((tmp_path / "metrics.json").read_text())["converged"]
    assert "ZeroDivisionError" in caplog.text
    assert [file for file in ("report.html", "posterior.nc") if not (tmp_path / file).exists()] == (
        [lost] if lost else []
    )
    if not lost:
        assert "could not be drawn" in Page(tmp_path).text
        assert "Posterior predictive check" in Page(tmp_path).text


def test_many_rows_make_a_small_page(tmp_path):
    bbvi.fit(GaussianMixture(1), RANDOM.normal(size=(100_000, 9)), inference="cavi", output_dir=tmp_path)
    assert (tmp_path / "report.html").stat().st_size < 200_000
    assert "a random 2,000" in Page(tmp_path).text


def test_the_check_tells_a_suitable_model_from_an_unsuitable_one():
    x = 1000 * np.r_[Y, Y + 9]
    one, two = (checked(bbvi.fit(GaussianMixture(k), {"x": x}, inference="cavi"))[0] for k in (1, 2))
    assert inside_band(two) > 0.75
    assert inside_band(one) < 0.5
    assert two.marks[1].x.max() > 9000


def test_rows_that_depend_on_each_other_are_checked_together():
    def lagged(latent, batch):
        return Normal(latent("phi", Normal(0.0, 1.0)) * batch["y"].roll(1), 1.0)

    (check,) = checked(bbvi.fit(lagged, {"y": Y}, observed="y"))
    assert check.marks[1].y.sum() == 2 * len(Y)  # each bin is drawn with two points


def test_a_model_that_cannot_be_sampled_has_no_check():
    def scored(latent, batch):
        mu = latent("mu", Normal(0.0, 10.0))
        return SimpleNamespace(log_prob=lambda y: -((y - mu) ** 2) / 2)

    assert checked(bbvi.fit(scored, {"y": Y}, observed="y")) == []


@pytest.mark.parametrize("covariance", ["full", "diagonal"])
def test_an_ellipse_holds_nine_tenths_of_its_cluster_in_the_columns_that_separate(covariance):
    x = np.random.default_rng(1).normal(size=(2000, 4))
    x[:700, 1] += 9
    x[:1400, 3] += 9
    x[:, 3] += x[:, 1] * (covariance == "full")
    posterior = bbvi.fit(GaussianMixture(3, covariance), x * [1, 100, 1, 0.01], inference="cavi")
    with scope(torch.float64):
        picture = posterior.model.figures(posterior.approximation, posterior.data)[0]
    assert [picture.x_label, picture.y_label] == posterior.coords["column"][1::2]
    for points, ellipse in zip(picture.marks[::2], picture.marks[1::2], strict=True):
        rows = np.c_[points.x, points.y]
        offsets = np.c_[ellipse.x, ellipse.y] - rows.mean(0)
        distances = (offsets @ np.linalg.inv(np.cov(rows.T)) * offsets).sum(1)
        np.testing.assert_allclose(stats.chi2.cdf(distances, 2), 0.9, atol=0.03)


def test_the_last_nats_of_the_elbo_show_after_a_start_far_below():
    history = dict(enumerate([-1e9, float("nan"), -1e5, -600, -510, -501, -500, -500, -500, -500]))
    (curve,) = elbo_curve(history, -500)
    y = plot(curve)["y"]
    heights = y(curve.marks[0].y)
    assert heights[3] - heights[-1] > 20  # pixels for ten nats
    assert 4 <= len(y.ticks) <= 9


def test_thousands_of_intervals_become_one_band():
    middle = np.arange(4000.0)[::-1]
    figure = forest("effects", [f"g{k}" for k in range(4000)], middle[:, None] + [-1, 0, 1])
    assert isinstance(figure, Plot)
    assert "Lowest: g3999. Highest: g0." in figure.caption
    assert len(page.draw(figure)) < 30_000


@given(st.lists(st.floats(-1e12, 1e12) | st.integers(-5, 50), min_size=1, max_size=30), st.floats(0, 1e6))
def test_a_check_counts_every_row_and_can_be_drawn(values, shift):
    observed = np.array(values, float).round(6)
    check = predictive_check("y", observed, np.stack([observed, observed + shift, observed * np.nan]))
    assert check.marks[1].y.sum() == 2 * len(values)
    assert "nan" not in page.draw(check)


@given(st.floats(-1e9, 1e9), st.floats(1e-3, 1e9))
def test_ticks_stand_where_their_labels_say(start, width):
    axis = Axis([np.array([start, start + width])], 0, 1000)
    assert axis.ticks
    for at, text in axis.ticks:
        assert axis(float(text.replace("−", "-").replace(",", ""))) == pytest.approx(at, abs=1)


@pytest.mark.parametrize(
    ("value", "resolution", "text"),
    [(1e6 + 0.034, 0.001, "1,000,000.034"), (-1e9, 1e9, "−1e9"), (2.34e-9, 1e-10, "2.3e−9"), (-0.01, 1, "0")],
)
def test_numbers_have_the_digits_that_matter(value, resolution, text):
    assert number(value, resolution) == text
