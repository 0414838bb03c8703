"""The built-in VAE on a table of numbers, counts, 0/1 and text."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bbvi
from bbvi.models import VAE

RANDOM, ROWS = np.random.default_rng(0), 500
Z = RANDOM.normal(size=ROWS)
TABLE = pd.DataFrame(
    {
        "visits": RANDOM.poisson(np.exp(1 + Z)),
        "size": pd.Categorical.from_codes(np.digitize(Z, [-0.5, 0.5]), ["small", "middle", "large"]),
        "height": RANDOM.normal(170 + 10 * Z, 1),
        "member": pd.array(Z > 0, "boolean"),
        "age": RANDOM.normal(50 + 8 * Z, 1).round().astype(int),
        "side": np.where(Z > 0.3, "left", "right"),
        "name": [f"person {k}" for k in range(ROWS)],
    }
)
GAPS = (RANDOM.random(TABLE.shape) < 0.1) & (TABLE.columns != "name")
GAPPED = TABLE.mask(GAPS)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    bbvi.fit(VAE(2), GAPPED, max_steps=300, output_dir=(folder := tmp_path_factory.mktemp("run")))
    return bbvi.load(folder)


def test_each_column_gets_its_likelihood_and_is_imputed_in_its_type(fitted):
    assert fitted.model.learned["kinds"] == {
        "negative_binomial": [0],
        "categorical": [1, 5],
        "normal": [2, 4],
        "bernoulli": [3],
    }
    assert set(fitted.summary()["parameter"]) == {"concentration[visits]", "sigma[height]", "sigma[age]"}
    filled = fitted.impute(GAPPED)
    assert filled.dtypes.equals(GAPPED.dtypes)
    assert filled.mask(GAPS).equals(GAPPED)
    assert (filled["visits"] % 1 == 0).all()
    for name in ("size", "member", "side"):
        assert (filled[name] == TABLE[name])[GAPPED[name].isna()].mean() > 0.8
    assert (filled["height"] - TABLE["height"])[GAPPED["height"].isna()].std() < 3  # of an sd of 10


def test_rows_are_generated_given_a_text_column(fitted):
    rows = fitted.generate(200, seed=0, given=pd.DataFrame({"size": ["large"]}))
    assert rows["height"].mean() == pytest.approx(170 + 10 * stats.truncnorm.mean(0.5, np.inf), abs=3)
    assert set(rows["side"]) <= {"left", "right"}


def test_the_scores_of_all_possible_rows_add_up_to_one():
    table = TABLE[["size", "member", "side"]]
    found = bbvi.fit(VAE(1), table, max_steps=20)
    every = pd.MultiIndex.from_product([table[name].unique() for name in table], names=table.columns)
    assert found.score(every.to_frame(index=False), 5000).exp().sum() == pytest.approx(1, abs=0.05)
