"""What a formula means: its columns, their values on old and new rows, and its mistakes."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, interpolate

from bbvi.data.dataset import Dataset
from bbvi.errors import InputError
from bbvi.models import GLM
from bbvi.models.glm import smooths
from bbvi.models.glm.formula.syntax import parse

pytestmark = pytest.mark.usefixtures("in_float64")
ROWS = 48


@pytest.fixture
def frame():
    random = np.random.default_rng(0)
    numbers = {name: random.uniform(1, 3, ROWS) for name in ("y", "x", "z", "in", "a b", "Sepal.Length")}
    rows = np.arange(ROWS)
    return pd.DataFrame(numbers).assign(
        f=np.array([*"pqr"])[rows % 3], h=np.array([*"uv"])[rows % 2], g=rows // 6
    )


def prepared(formula, data, **keywords):
    model = GLM(formula=formula, **keywords)
    return model, Dataset(model.prepare(model.read(data)), model)


def raw_design(model, rows):
    predictor = model.predictors[""]
    return (predictor.matrix(rows.whole()) * predictor.design.sd + predictor.design.mean).numpy()


def new_rows(model, data):
    return Dataset(model.select(model.read(data), training=False), model)


@pytest.mark.parametrize(
    ("terms", "columns"),  # as R's model.matrix orders them
    [
        ("x * f", "intercept x f=q f=r x:f=q x:f=r"),
        ("f:x + x", "intercept x f=q:x f=r:x"),
        ("x:f", "intercept x:f=p x:f=q x:f=r"),
        ("h / x", "intercept h=v h=u:x h=v:x"),
        ("h/f", "intercept h=v h=u:f=q h=v:f=q h=u:f=r h=v:f=r"),
        ("0 + f + h", "f=p f=q f=r h=v"),
        ("f:h - 1", "f=p:h=u f=q:h=u f=r:h=u f=p:h=v f=q:h=v f=r:h=v"),
        ("(0 + x)", "x"),
        ("-1 + x + 1", "intercept x"),
        ("(x + z + h)^2 - x:z", "intercept x z h=v x:h=v z:h=v"),
        ("z + x + x:z + z:x + X", "intercept z x z:x"),
        ("log(x):h + Sepal.Length", "intercept Sepal.Length log(x):h=u log(x):h=v"),
        ("relevel(f, ref = 'r') + factor(g > 3)", "intercept f=p f=q g_>_3=1"),
        ("poly(x,2)", "intercept poly(x,_2)1 poly(x,_2)2"),
        (". - `in` - `a b` - f + (1 | g)", "intercept x z Sepal.Length h=v"),
        ("s(x, by = h) + h", "intercept h=v s(x):h=u s(x):h=v"),
    ],
)
def test_terms_become_the_columns_that_r_gives(frame, terms, columns):
    labels = prepared(f"y ~ {terms}", frame)[0].predictors[""].design.labels
    assert labels == [label.replace("_", " ") for label in columns.split()]


@pytest.mark.parametrize(
    ("terms", "groups", "pairs"),
    [
        ("(x | g)", ["g", "x|g"], ["intercept,x|g"]),
        ("(x || g)", ["g", "x|g"], []),
        ("(1 | g) + (0 + x | g)", ["g", "x|g"], []),
        ("(0 + h | g)", ["h=u|g", "h=v|g"], ["h=u,h=v|g"]),
        ("(1 | g/h) + (1 | f)", ["g", "g:h", "f"], []),
        ("(1 | factor(g):f)", ["g:f"], []),
    ],
)
def test_bars_become_groups(frame, terms, groups, pairs):
    coords = prepared(f"y ~ {terms}", frame)[0].coords()
    assert (coords["group"], coords.get("pair", [])) == (groups, pairs)


@pytest.mark.parametrize(
    ("term", "values"),
    [
        ("I(x^2 + 1)", lambda d: d.x**2 + 1),
        ("I(-x^2)", lambda d: -(d.x**2)),
        ("I(2^-x^2 * z)", lambda d: 2 ** -(d.x**2) * d.z),
        ("I((x + 1)**2/z - 1e-1 - z)", lambda d: (d.x + 1) ** 2 / d.z - 0.1 - d.z),
        ("log(`a b` + `in`, base = 2)", lambda d: np.log2(d["a b"] + d["in"])),
        ("I(x > 2 & !z < 2 | f == 'p')", lambda d: (d.x > 2) & ~(d.z < 2) | (d.f == "p")),
        (
            "ifelse(f %in% c('p', 'r'), sin(2 * pi * x), g %% 3)",
            lambda d: np.where(d.f != "q", np.sin(2 * np.pi * d.x), d.g % 3),
        ),
        ("x:z:I(h != 'u')", lambda d: d.x * d.z * (d.h == "v")),
        ("scale(x)", lambda d: (d.x - d.x.mean()) / d.x.std()),
        ("I(scale(log(x), scale = FALSE)^2)", lambda d: (np.log(d.x) - np.log(d.x).mean()) ** 2),
        ("I(x - median(x))", lambda d: d.x - d.x.median()),
        ("poly(x, 2, raw = TRUE)", lambda d: d.x**2),
    ],
)
def test_expressions_have_r_s_values_and_new_rows_keep_the_training_summaries(frame, term, values):
    model, rows = prepared(f"y ~ {term}", frame)
    np.testing.assert_allclose(raw_design(model, rows)[:, -1], values(frame), atol=1e-12)
    np.testing.assert_allclose(
        raw_design(model, new_rows(model, frame[5:7]))[:, -1], values(frame)[5:7], atol=1e-12
    )


def test_poly_is_orthonormal_and_extends_to_new_rows(frame):
    frame["x"] += 2000
    model, rows = prepared("y ~ 0 + poly(x, 4)", frame)
    found = raw_design(model, rows)
    exact, triangle = np.linalg.qr(np.vander(frame.x - 2002, 5, increasing=True))
    np.testing.assert_allclose(found, (exact * np.sign(triangle.diagonal()))[:, 1:], atol=1e-9)
    np.testing.assert_allclose(raw_design(model, new_rows(model, frame[:1])), found[:1])


def test_a_missing_cell_leaves_its_row_out_of_any_expression(frame):
    frame.loc[3, "x"], frame.loc[4, "f"] = np.nan, None
    assert len(prepared("log(y) ~ I(x > 2) + I(f == 'p')", frame)[1]) == ROWS - 2


def test_a_column_can_be_both_a_number_and_a_group(frame):
    model, _ = prepared("y ~ g + (1 | g)", frame)
    rows = new_rows(model, {"g": [1, 20, 21, 20]})
    assert raw_design(model, rows)[:, 1].tolist() == pytest.approx([1, 20, 21, 20])
    assert rows.whole()["<group g>"].tolist() == [1, 8, 9, 8]


def test_the_keys_are_a_formula(frame):
    keys = GLM("y", ["a b", "f", "g"], "h/in", categorical="g", reference={"f": "r"})
    frame["in"] = np.arange(ROWS) % 4
    rows = Dataset(keys.prepare(keys.read(frame)), keys)
    assert keys.statement()[0] == "y ~ `a b` + f + factor(g) + (1 | h) + (1 | h:in)"
    model, again = prepared(keys.statement()[0], frame, reference={"f": "r"})
    assert model.coords() == keys.coords()
    np.testing.assert_array_equal(raw_design(model, again), raw_design(keys, rows))


def test_a_thousand_terms_are_no_deeper_than_one():
    data = dict(enumerate(np.random.default_rng(0).normal(size=(1001, 5))))
    formula = "x0 ~ " + " + ".join(f"x{k}" for k in range(1, 1001))
    assert len(prepared(formula, {f"x{k}": v for k, v in data.items()})[0].coords()["feature"]) == 1000


def test_a_smooth_s_weights_measure_its_curvature_and_it_goes_on_as_a_line():
    x = np.random.default_rng(1).gamma(2, 5, 500)
    stored, grid = smooths.learn_basis("s(x)", x, 8), np.linspace(x.min(), x.max(), 20_000)
    bends = interpolate.CubicSpline(grid, smooths.basis(stored, grid))(grid, 2)
    penalty = integrate.trapezoid(bends[:, :, None] * bends[:, None], grid, axis=0)
    np.testing.assert_allclose(penalty / penalty[0, 0], np.eye(6), atol=1e-4)
    at_rows = smooths.basis(stored, x)
    np.testing.assert_allclose(np.vander(x, 2).T @ at_rows, 0, atol=1e-7)
    assert np.square(at_rows).sum(1).mean() == pytest.approx(1)
    np.testing.assert_allclose(
        np.diff(smooths.basis(stored, x.max() + np.arange(3.0)), 2, axis=0), 0, atol=1e-12
    )


@pytest.mark.parametrize(
    ("formula", "message", "place"),
    [
        ("y ~ x +", "name or a number is missing", ""),
        ("y ~ x + (1 | g", "never closed", "(1 | g"),
        ("y ~ x)", "never opened", ")"),
        ("y ~ a b", "backquotes", "b"),
        ("y ~ `a b", "quote is never closed", "`a b"),
        ("x + z", "target ~ terms", "x + z"),
        ("~ x", "target is missing", "~ x"),
        ("y ~ x + log(zz)", "no column 'zz'", "zz)"),
        ("y ~ x + x^2", r"write I\(x\^2\)", "^2"),
        ("y ~ 2 * x", "inside I", "2 * x"),
        ("y ~ x | g", "in brackets", "| g"),
        ("y ~ y + x", "is the target", "y + x"),
        ("y ~ log(f)", "must hold numbers", "f)"),
        ("y ~ log(x, 2, 3)", "takes x, base", "log(x, 2, 3)"),
        ("y ~ s(x):f", "on its own", "s(x):f"),
        ("y ~ s(x, z)", "of one variable", "s(x, z)"),
        ("y ~ s(x, k = 2)", "from 3 to", "2)"),
        ("y ~ poly(g, 8)", "needs 9 different values", "poly(g, 8)"),
        ("y ~ (x + z + f + h)^12", "over 100,000 terms", "^12"),
        ("y ~ x; sigma ~ x; sigma ~ z", "at most once", "sigma ~ z"),
        ("y | weights(x) ~ z", "model.weights", "| weights(x) ~ z"),
        ("y ~ open('made', 'w')", "no function open", "open('made', 'w')"),
        ("y ~ I(x.__class__)", "no column", "x.__class__)"),
        ("y ~ {x + 1}", "no meaning", "{x + 1}"),
    ],
)
def test_a_mistake_is_refused_with_its_place(frame, formula, message, place):
    with pytest.raises(InputError, match=message) as caught:
        prepared(formula, frame)
    *_, shown, pointer = str(caught.value).split("\n")
    assert shown[pointer.index("^") :] == place


@pytest.mark.parametrize(
    ("formula", "keywords", "message"),
    [
        ("y ~ log(1 - g)", {}, "must be finite, but is not in row 7"),
        ("y ~ sqrt(1 - g)", {}, "must be finite, but is not in row 13"),
        ("y ~ (1 | g) + (x | g)", {}, "'g' twice"),
        ("y ~ x; scale ~ x", {}, r"has \['sigma'\] to predict"),
        ("y ~ x", {"features": "z"}, "leave those keys out"),
        ("y ~ f", {"reference": {"f": "s"}}, "No usable row has 's'"),
        ("y ~ x", {"reference": {"x": 1}}, "no factor"),
        ("f ~ x", {"likelihood": "ordinal"}, "order of the classes"),
        ("g ~ 0 + x", {"likelihood": "ordinal"}, "cutpoints are the intercept"),
        ("y ~ x", {"likelihood": "beta"}, "above 0 and below 1"),
        ("y ~ x", {"censored": "g"}, "2 in row 13, but it must be 1 for a lower bound"),
        ("y ~ x", {"weights": "f"}, "must hold numbers"),
        ("y ~ x", {"priors": {"coef[z]": "Normal(0, 1)"}}, r"takes no prior here.*coef\[x\]"),
        ("y ~ x", {"priors": {"sigma": "Uniform(-2, -1)"}}, "lies between 0 and inf"),
        ("y ~ x", {"priors": {"coef": "Normal(0, -1)"}}, "impossible argument"),
        ("y ~ x", {"priors": {"coef": 2.5}}, "A prior is one of"),
        ("y ~ x", {"priors": "coef ~ Normal(0, 1)", "coef_prior": 1}, "both set a prior"),
        ("y ~ (x | g)", {"priors": "group_cor ~ Beta(2, 2)"}, "LKJ"),
    ],
)
def test_a_model_that_cannot_be_is_refused(frame, formula, keywords, message):
    with pytest.raises(InputError, match=message):
        prepared(formula, frame, **keywords)


@given(
    st.lists(
        st.sampled_from([*"xzfg012+-*/:^|~(),;.= `", "s(", "I(", "log(", "poly(", "factor(", "'p'"]),
        max_size=9,
    )
)
def test_any_text_is_a_model_or_a_clear_refusal_and_prints_as_it_parses(pieces):
    rows, text = np.arange(12.0), "y ~ " + "".join(pieces)
    try:
        prepared(
            text, {"y": np.cos(rows), "x": rows + 1, "z": np.sqrt(rows), "f": [*"pqr"] * 4, "g": rows // 3}
        )
    except InputError:
        return
    assert [parse(str(part))[0] for part in parse(text)] == parse(text)


@pytest.mark.parametrize(("terms", "named"), [("f + x:f + h", "f=p, h=u"), ("0 + f + h", "h=u")])
def test_reference_levels_are_stated(frame, terms, named):
    assert f"Reference levels: {named}." in prepared(f"y ~ {terms}", frame)[0].statement()


def test_values_that_differ_by_rounding_are_one_knot():
    x = np.r_[np.arange(10) / 10, np.arange(10) * 0.1]
    assert len(np.unique(x)) > len(smooths.learn_basis("s(x)", x, 6)["knots"]) == 10
