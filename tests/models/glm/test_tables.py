"""The regression's density, its reading of tables and its predictions, with no inference in between."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special, stats

from bbvi.core.approximation import Pool
from bbvi.core.latent import Given
from bbvi.core.result import Result
from bbvi.data import table as table_module
from bbvi.data.dataset import Dataset
from bbvi.errors import InputError
from bbvi.models import GLM
from bbvi.results.posterior import Posterior
from bbvi.torch_state import scope, seeded
from examples.likelihoods import censored, laplace

ROWS = 60


@pytest.fixture(autouse=True)
def _double_precision():
    with scope(torch.float64):
        yield


@pytest.fixture
def frame():
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "y": random.poisson(4, ROWS),
            "x": random.normal(1000, 30, ROWS),
            "colour": random.choice(["red", "green", "blue"], ROWS),
            "site": random.choice([2, 7, 10, 31], ROWS),
            "days": random.uniform(1, 9, ROWS),
        }
    )


class Scoring(Given):
    def __call__(self, name, prior, init=None):
        value = super().__call__(name, prior)
        self.log_prior = getattr(self, "log_prior", 0) + prior.log_prob(value).sum()
        return value


def prepared(data, target="y", **keywords):
    model = GLM(target, **keywords)
    table = model.read(data)
    model.adopt(model.learn(table))
    return model, Dataset(model.select(table, training=True), model)


def with_draws(model, count=2000, **values):
    """A posterior that is a point mass."""
    draws = {name: torch.tensor(v).expand(count, *np.shape(v)) for name, v in values.items()}
    return Posterior(model, Result(Pool(draws, torch.full((count,), 1 / count)), 0.0, True))


def features_of(frame):
    return np.column_stack([frame.x, frame.colour == "green", frame.colour == "red"])


POINT = {"intercept": 0.3, "coef": [0.2, -0.4, 0.1], "group_sd": [0.7], "site_effect": [0.5, -0.2, 0.1, 0.0]}


def linear_part(frame):
    effects = frame.site.map(dict(zip([2, 7, 10, 31], POINT["site_effect"], strict=True))).to_numpy()
    return POINT["intercept"] + stats.zscore(features_of(frame)) @ POINT["coef"] + effects


def test_log_joint_is_the_documented_one(frame):
    model, data = prepared(frame, features=["x", "colour"], groups="site")
    unit, sigma = frame.y.std(ddof=0), 1.7
    latent = Scoring({name: torch.tensor(value) for name, value in (POINT | {"sigma": sigma}).items()})
    log_likelihood = model(latent, data.whole()).log_prob(data.whole()["y"])
    expected = stats.norm.logpdf(frame.y, frame.y.mean() + unit * linear_part(frame), sigma)
    np.testing.assert_allclose(log_likelihood, expected)
    assert float(latent.log_prior) == pytest.approx(
        stats.norm.logpdf(0.3, 0, 5)
        + stats.norm.logpdf(POINT["coef"], 0, 2.5).sum()
        + stats.halfnorm.logpdf(0.7, 0, 2.5)
        + stats.norm.logpdf(POINT["site_effect"], 0, 0.7).sum()
        + stats.halfnorm.logpdf(sigma, 0, 2.5 * unit)
    )


@pytest.mark.parametrize(
    "keywords", [{}, {"likelihood": "gamma"}, {"likelihood": "poisson", "exposure": "days"}]
)
def test_reported_values_give_the_same_mean_on_the_raw_columns(frame, keywords):
    frame["y"] += 1
    model, _ = prepared(frame, features=["x", "colour"], groups="site", **keywords)
    posterior = with_draws(model, **POINT, sigma=1.0, concentration=2.0)
    found = posterior.summary().set_index("parameter")["mean"]
    coef = found[["coef[x]", "coef[colour=green]", "coef[colour=red]"]].to_numpy()
    effects = found[[f"site_effect[{site}]" for site in frame.site]].to_numpy()
    predictor = found["intercept"] + features_of(frame) @ coef + effects
    expected = np.exp(predictor) * (frame.days if "exposure" in keywords else 1) if keywords else predictor
    np.testing.assert_allclose(posterior.predict(frame).prediction, expected)
    assert "group_sd[site]" in found


def test_learning_in_chunks_changes_nothing(frame, monkeypatch):
    frame.loc[[3, 40], "x"] = np.nan
    frame["x"] += 1e9
    whole, _ = prepared(frame.sort_values("colour"), groups="site")
    monkeypatch.setattr(table_module, "CHUNK_CELLS", 35)
    chunked, data = prepared(frame.sort_values("colour"), groups="site")
    assert len(data) == ROWS - 2
    assert chunked.levels == whole.levels
    first, second = whole.predictors[""].design, chunked.predictors[""].design
    torch.testing.assert_close((first.mean, first.sd), (second.mean, second.sd))
    assert float(first.sd[1]) == pytest.approx(frame.x.std(ddof=0))


def test_useless_default_features_are_named_and_cost_no_rows(frame):
    comments = [None if row % 9 == 0 else f"note {row}" for row in range(ROWS)]
    extra = {"comment": comments, "visit_id": np.arange(ROWS), "same": 0.1, "blank": np.nan}
    model, data = prepared(frame.assign(**extra, twice=2 * frame.x), categorical="site")
    sites = ["site=7", "site=10", "site=31"]
    assert model.coords()["feature"] == ["x", "colour=green", "colour=red", *sites, "days", "twice"]
    assert len(data) == ROWS
    assert all(repr(name) in " ".join(data.table.notes) for name in extra)
    assert "['x', 'twice'] are collinear" in data.table.notes[-1]


def test_nested_labels_are_told_apart_by_their_parent(frame):
    frame.loc[0, "site"] = np.nan
    model, data = prepared(frame[["y", "colour", "site"]], groups="Colour/site")
    assert (model.coords()["group"], model.coords()["feature"], len(data)) == (
        ["colour", "colour:site"],
        [],
        ROWS - 1,
    )
    pairs = model.coords()["colour:site_level"]
    assert sorted(pairs) == sorted({f"{row.colour}:{row.site:g}" for row in frame[1:].itertuples()})
    effects = {"colour_effect": np.zeros(3), "colour:site_effect": np.arange(float(len(pairs)))}
    posterior = with_draws(model, intercept=0.0, group_sd=[1.0, 1.0], sigma=1.0, **effects)
    rows = posterior.predict({"site": [7, 7, 8], "colour": ["red", "blue", "red"]})
    expected = [pairs.index("red:7"), pairs.index("blue:7"), 0]
    np.testing.assert_allclose(
        (rows.prediction - model.predictors[""].centre) / model.predictors[""].unit, expected, atol=1e-9
    )


def test_nested_groups_keep_independent_priors_and_add_up_on_any_new_row(frame):
    frame = frame.assign(area=frame.site > 7, plot=frame.site * 10 + (frame.x > 1000))
    groups, sds = ["plot", "area", "colour", "site"], [0.5, 1.0, 1.5, 2.0]
    model, data = prepared(frame, features=[], groups=groups)
    parents = {each.group: each.parent[0] for each in model.predictors[""].effects if each.parent}
    assert parents == {"site": "area_effect", "plot": "site_effect"}
    latent = Scoring({"intercept": torch.tensor(0.0), "group_sd": torch.tensor(sds)})
    with seeded(0):
        model.predictor(latent, data.whole())
    posterior = with_draws(model, sigma=1.0, **{name: value.numpy() for name, value in latent.values.items()})
    effects = [posterior.mean[f"{group}_effect"].numpy() / model.predictors[""].unit for group in groups]
    expected = sum(stats.norm.logpdf(effect, 0, sd).sum() for effect, sd in zip(effects, sds, strict=True))
    expected += stats.norm.logpdf(0, 0, 5) + stats.halfnorm.logpdf(sds, 0, 2.5).sum()
    assert float(latent.log_prior) == pytest.approx(expected)
    rows = posterior.predict({"plot": ["20", "new"], "area": [1, 1], "colour": ["red"] * 2, "site": [7, 7]})
    above = effects[1][1] + effects[2][2] + effects[3][1]
    np.testing.assert_allclose(
        (rows.prediction - model.predictors[""].centre) / model.predictors[""].unit,
        [above + effects[0][0], above],
    )


def test_a_matrix_stands_for_its_columns(frame):
    model, data = prepared({"y": frame.y.to_numpy(), "x": features_of(frame)}, features="x")
    assert model.coords()["feature"] == ["x1", "x2", "x3"]
    assert len(data) == ROWS


@pytest.mark.parametrize("pair", [["no", "Yes"], ["N", "Y"], ["not admitted", "admitted"], ["cat", "dog"]])
def test_two_words_are_coded_by_their_meaning_and_the_output_says_how(frame, pair):
    model, data = prepared(frame.assign(y=np.where(frame.y > 4, pair[1], pair[0])), features=[])
    assert data.whole()["y"].tolist() == (frame.y > 4).tolist()
    posterior = with_draws(model, intercept=1.0)
    assert f"{pair[1]!r} counts as 1" in " ".join(model.describe(posterior.approximation, data))
    np.testing.assert_allclose(posterior.predict(frame).prediction, [special.expit(1)] * ROWS)


def test_classes_get_softmax_probabilities_against_the_first(frame):
    model, _ = prepared(frame, "colour", features="x", likelihood="categorical")
    posterior = with_draws(model, intercept=[0.1, -0.1], coef=[[1.0], [-1.0]])
    z = stats.zscore(frame.x)
    expected = special.softmax(np.column_stack([0 * z, 0.1 + z, -0.1 - z]), axis=1)
    rows = posterior.predict(frame)
    np.testing.assert_allclose(rows[[f"probability[{c}]" for c in ("blue", "green", "red")]], expected)
    assert rows.prediction.tolist() == np.array(["blue", "green", "red"])[expected.argmax(1)].tolist()
    assert "coef[red,x]" in posterior.summary().parameter.tolist()


def test_a_likelihood_keeps_the_columns_that_it_reads_out_of_the_features(frame):
    model, data = prepared(frame[["y", "x"]].assign(limit=frame.y.max()), likelihood=censored)
    assert model.coords()["feature"] == ["x"]
    assert set(data.whole()["limit"].tolist()) == {frame.y.max()}


def test_new_rows_match_by_name_and_text_and_an_unseen_group_widens_the_interval(frame):
    model, _ = prepared(frame, features=["x", "colour"], groups="site")
    posterior, unit = with_draws(model, **POINT, sigma=0.5), frame.y.std(ddof=0)
    some = frame[frame.colour == "red"][:3]
    new = pd.DataFrame({" SITE": [f"{some.site.iloc[0]}.0", "elsewhere", "7"], "colour": "red"})
    rows = posterior.predict(new.assign(x=[*some.x[:2], np.nan]))
    assert rows.prediction[0] == pytest.approx(frame.y.mean() + unit * linear_part(frame)[some.index[0]])
    widths = 2 * stats.norm.ppf(0.95) * np.array([0.5, np.hypot(0.5, 0.7 * unit), np.nan])
    np.testing.assert_allclose(rows.q95 - rows.q05, widths, rtol=0.03)


def test_a_likelihood_with_only_a_log_density_predicts_its_predictor(frame):
    class Bare:
        def __init__(self, predictor):
            self.log_prob = lambda y: -(y - predictor).abs()

    model, _ = prepared(frame, features=[], likelihood=lambda latent, predictor: Bare(predictor))
    np.testing.assert_allclose(with_draws(model, intercept=0.0).predict(frame).predictor, frame.y.mean())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda new: new.drop(columns="x"), "no column 'x'"),
        (lambda new: new.assign(colour=["red", "mauve"]), "'mauve' in row 2, a level not seen"),
        (lambda new: new.assign(x=["low", "high"]), "held numbers in training"),
    ],
)
def test_bad_new_rows_are_named(frame, change, message):
    model, _ = prepared(frame, features=["x", "colour"], groups="site")
    with pytest.raises(InputError, match=message):
        with_draws(model, **POINT, sigma=0.5).predict(change(frame[:2]))


@pytest.mark.parametrize(
    ("cell", "keywords", "message"),
    [
        (
            ("y", -1),
            {"likelihood": "poisson"},
            "-1 in row 12, but the likelihood poisson needs a whole number",
        ),
        (("y", 2.5), {"likelihood": "negative_binomial"}, "2.5 in row 12"),
        (("y", 0), {"likelihood": "gamma"}, "0 in row 12, .* above 0"),
        (("y", 32), {"trials": "many"}, "32 in row 12, .* up to the row's trials"),
        (("many", 30.5), {"trials": "many"}, "30.5 in row 12, but trials"),
        (("days", 0), {"likelihood": "poisson", "exposure": "days"}, "0 in row 12, but an exposure"),
        (None, {"exposure": "days"}, "needs a log link"),
        (None, {"likelihood": "binomial"}, "needs model.trials"),
        (None, {"likelihood": "poisson", "trials": "many"}, "model.trials has no effect"),
        (None, {"likelihood": laplace, "sigma_prior": 1}, "sigma_prior has no effect"),
        (None, {"coef_prior": 0}, "must be above 0"),
        (None, {"features": ["x", "y"]}, "both the target and a feature"),
        (None, {"features": "x", "categorical": "site"}, "not among model.features"),
        (None, {"target": None}, "needs model.target"),
        (None, {"target": "colour"}, "use likelihood=categorical"),
        (None, {"target": "many"}, "nothing to fit"),
        (None, {"target": "sum"}, "exact linear function"),
    ],
)
def test_bad_training_data_and_settings_are_named(frame, cell, keywords, message):
    frame = frame.assign(y=frame.y + 1.0, many=30.0, sum=frame.x + frame.days)
    frame.loc[2, "x"] = np.nan  # a row left out still counts in the numbering
    if cell:
        frame.loc[11, cell[0]] = cell[1]
    with pytest.raises(InputError, match=message):
        prepared(frame, **keywords)


@pytest.mark.parametrize(
    ("spelling", "alike"), [("red", True), ("Red.", True), ("Ｒｅｄ", True), ("Rod", False)]
)
def test_levels_that_look_alike_are_pointed_out(spelling, alike):
    model = GLM("y", ["colour"])
    data = {"y": np.arange(12.0), "colour": ["Red", "Blue", spelling] * 4}
    assert any("look alike" in note for note in model.learn(model.read(data))["notes"]) == alike


@pytest.mark.parametrize(
    ("target", "keywords", "message"),
    [
        (lambda f: np.sin(f.site), {}, "constant within each level of 'site'"),
        (lambda f: f.site, {"likelihood": laplace}, "constant within"),
        (lambda f: f.site, {"likelihood": "poisson"}, "constant within"),
        (lambda f: f.site > 7, {"likelihood": "bernoulli"}, "constant within"),
        (lambda f: f.site + 2 * f.x, {}, "give the target 'y' exactly"),
        (
            lambda f: f.site + f.colour.str.len(),
            {"groups": ["site", "colour"]},
            "give the target 'y' exactly",
        ),
        (lambda f: f.y, {"groups": "days"}, "Each level of 'days' has one row"),
    ],
)
def test_a_target_with_no_noise_within_groups_is_refused(frame, target, keywords, message):
    with pytest.raises(InputError, match=message):
        prepared(frame.assign(y=target(frame)), **{"features": "x", "groups": "site", **keywords})


def test_counts_may_have_a_group_for_each_row_or_agree_by_chance(frame):
    frame.loc[1, ["y", "days"]] = frame.loc[0, ["y", "days"]]
    assert len(prepared(frame, features="x", groups="days", likelihood="poisson")[1]) == ROWS
    assert len(prepared(frame[1:], features="x", groups="days", likelihood="poisson")[1]) == ROWS - 1


def test_rows_of_unseen_groups_are_counted(frame):
    model, _ = prepared(frame, features=[], groups="site")
    (note,) = with_draws(model, intercept=0.0).new_rows({"site": [7, 8, 9, 9]}).table.notes
    assert note.startswith("3 of 4 rows have a level of 'site' not seen in training, such as '8'")


def test_row_names_are_no_feature(frame):
    assert prepared(frame[["y", "x"]].assign(rownames=np.arange(ROWS) + 1))[0].coords()["feature"] == ["x"]


@pytest.mark.parametrize(
    ("declared", "keywords", "coded"),
    [
        (["sick", "healthy"], {}, ["sick", "healthy"]),
        (["yes", "no"], {}, ["no", "yes"]),
        (["no", "yes"], {"reference": {"y": "yes"}}, ["yes", "no"]),
        ([1, 2], {"likelihood": "ordinal"}, ["1", "2"]),
        (["low", "mid", "high"], {"likelihood": "ordinal"}, ["low", "mid", "high"]),
    ],
)
def test_a_categorical_keeps_its_order_unless_two_words_plainly_mean_no_and_yes(declared, keywords, coded):
    colour = pd.Categorical(["red", "blue", "green"] * 4, ["unused", "red", "green", "blue"])
    y = pd.Categorical(np.resize(declared, 12), declared)
    model, _ = prepared(pd.DataFrame({"y": y, "colour": colour}), **keywords)
    assert (model.levels["y"], model.coords()["feature"]) == (coded, ["colour=green", "colour=blue"])


def test_dates_and_durations_get_a_slope_in_a_named_unit(frame):
    day, wait = pd.date_range("2024-01-01", periods=ROWS), pd.to_timedelta(frame.site, "m")
    model, data = prepared(frame[["y"]].assign(day=day, wait=wait))
    assert model.coords()["feature"] == ["day", "wait"]
    np.testing.assert_allclose(
        model.predictors[""].design.sd[1:], [np.arange(ROWS).std(), 60 * frame.site.std(ddof=0)]
    )
    assert all(unit in " ".join(data.table.notes) for unit in ("days since 1970-01-01", "seconds"))
