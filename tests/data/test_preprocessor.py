"""New rows mean what the training rows meant, and no entry of a dict is dropped in silence."""

import numpy as np
import pandas as pd
import pytest

import bbvi
from bbvi.data.preprocessor import Preprocessor
from bbvi.data.read import read_table
from bbvi.errors import InputError
from bbvi.models import GLM, LDA, VAE, GaussianMixture
from bbvi.models.levels import Coder

DAYS = pd.to_datetime(["1970-01-03", "1970-01-20"])
WAITS = pd.to_timedelta([1, 2], "min")


class AllColumns(Preprocessor):
    observed = None

    def __init__(self, cells):
        self.learned = {}
        self.prepare(self.read({"x": cells}))

    def learn(self, table):
        return {}

    def select(self, table, *, training):
        return table.select(list(table.columns))


@pytest.mark.parametrize(
    ("training", "new", "expected"),
    [
        (["5 kg", "6 kg"], ["7 kg", "7 kg"], [7, 7]),
        (["5 kg", "6 kg"], [7, 8], [7, 8]),
        (["5%", "6%"], ["7 %", None], [7, np.nan]),
        (["5%", "6%"], [None, None], [np.nan, np.nan]),
        ([1.5, 2.5], ["3", "3"], [3, 3]),
        (DAYS, ["1970-01-02T12:00", "1970-01-03"], [1.5, 2]),
        (DAYS, ["02/01/1970", "13/01/1970"], [1, 12]),
        (DAYS, ["2/1/1970", "1/13/1970 12:00"], [31, 12.5]),
        (DAYS, ["Jan 2, 1970", "1970/01/05"], [1, 4]),
        (DAYS.tz_localize("UTC"), ["1970-01-02 12:00+06:00"], [1.25]),
        (WAITS, ["10 min", "01:00:00"], [600, 3600]),
        (["5 kg", "6 kg"], ["7 lb", "8 lb"], "in kg in training, and is now in lb"),
        (["5%", "6%"], [0.05, 0.06], "5% as 0.05"),
        ([0.05, 0.06], ["5%", "6%"], "plain numbers in training, and is now in %"),
        (DAYS, [45322, 45323], "now in plain numbers"),
        (DAYS, ["01/02/1970", "03/04/1970"], "'01/02/1970' in data row 1"),
        (DAYS.tz_localize("UTC"), DAYS, "UTC in training"),
        (WAITS, [10, 20], "in seconds in training"),
        (WAITS, ["10", "20"], "'10' in data row 1"),
    ],
)
def test_new_rows_are_read_in_the_training_unit_or_refused(training, new, expected):
    table = AllColumns(training).read({"X": new})
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            table.find("x")
    else:
        np.testing.assert_equal(table.columns[table.find("x")], expected)


def scale(latent, batch):
    from torch.distributions import Normal

    return Normal(latent("slope", Normal(0.0, 5.0)) * batch["w"], 1.0)


@pytest.mark.parametrize(
    ("model", "keywords"),
    [(GLM("y"), {}), (GaussianMixture(1), {}), (VAE(1), {"max_epochs": 1}), (scale, {"observed": "y"})],
    ids=["glm", "gmm", "vae", "custom"],
)
def test_every_model_remembers_its_units(tmp_path, model, keywords):
    w, noise = np.random.default_rng(0).normal(size=(2, 40))
    data = {"w": [f"{5 + value:.3f} kg" for value in w], "y": 5 + w + noise}
    bbvi.fit(model, data, output_dir=tmp_path, report=False, **keywords)
    posterior = bbvi.load(tmp_path, model=model if model is scale else None)
    assert len(posterior.predict({"w": ["5 kg", "6 kg"], "y": [5, 6]})) == 2
    with pytest.raises(InputError, match="in kg in training"):
        posterior.predict({"w": ["11 lb", "13 lb"], "y": [5, 6]})


@pytest.mark.parametrize("model", [GLM("y"), GaussianMixture(2), VAE(1), LDA(2)], ids=type)
@pytest.mark.parametrize("short", ["x", "z"])
def test_an_entry_of_another_length_is_refused(model, short):
    data = dict(zip("xyz", np.random.default_rng(0).poisson(3, (3, 30)), strict=True))
    with pytest.raises(InputError, match=rf"(?=.*'{short}' has 29)(?=.* 30)"):
        bbvi.fit(model, data | {short: data[short][:-1]})


@pytest.mark.parametrize("model", [GaussianMixture(2), VAE(1)], ids=type)
def test_row_labels_and_dates_are_no_measurements(model):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(30, 2)), columns=["a", "b"])
    frame["rownames"] = random.permutation(100)[:30]
    frame["day"] = pd.date_range("2024-01-01", periods=30)
    assert model.learn(model.read(frame))["columns"] == ["a", "b"]


@pytest.mark.parametrize(
    ("training", "new", "expected"),
    [
        (DAYS, ["1970-01-20T00:00:00", "3 Jan 1970", "1970-01-04"], [1, 0, 2]),
        (DAYS, ["20/01/1970", "03/01/1970"], [1, 0]),
        (["03/01/1970", "20/01/1970"], DAYS[::-1], [1, 0]),
        (["03/01/1970", "20/01/1970"], ["04/01/1970", "03/01/1970"], [2, 0]),
        (DAYS.tz_localize("UTC"), ["1970-01-20T01:00+01:00", "1970-01-03 00:00:00.000Z"], [1, 0]),
        (WAITS, ["00:02:00", "60s"], [1, 0]),
        (DAYS, ["03/01/1970"], None),
        (DAYS.tz_localize("UTC"), ["1970-01-03"], None),
    ],
)
def test_a_timestamp_is_the_same_level_however_it_is_spelt(training, new, expected):
    coder = Coder("t", read_table({"t": training}, as_text=["t"]).levels["t"])
    table = read_table({"t": new}, as_text=["t"])
    if expected is None:
        with pytest.raises(InputError, match="month or time zone"):
            coder(table)
    else:
        assert coder(table).tolist() == expected


def test_a_row_of_units_counts_as_the_columns_unit(tmp_path):
    for unit in ("kg", "(kg)", "lb"):
        (tmp_path / unit).write_text(f"x,y\n{unit},m\n1,2\n3,4\n")
    model = AllColumns([1.0])
    assert not model.read(tmp_path / "lb").faults
    model.learned = {}
    model.prepare(model.read(tmp_path / "kg"))
    assert not any(model.read(new).faults for new in (tmp_path / "(kg)", {"x": [1]}, {"x": ["1 kg"]}))
    assert list(model.read(tmp_path / "lb").faults) == ["x"]
