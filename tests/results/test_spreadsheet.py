import csv

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bbvi.results.export.spreadsheet import write_csv


@pytest.fixture
def written(tmp_path):
    def write_and_parse(*frames):
        write_csv(iter(frames), tmp_path / "out.csv")
        with (tmp_path / "out.csv").open(encoding="utf-8", newline="") as file:
            return list(csv.reader(file))

    return write_and_parse


def test_frames_share_one_header_and_missing_cells_are_empty(written, monkeypatch):
    monkeypatch.setattr("bbvi.results.export.spreadsheet.BATCH_ROWS", 1)
    frame = pd.DataFrame({"n": pd.array([-1, None]), "x": [np.nan, -0.5], "g": pd.Categorical([None, "é"])})
    assert written(frame.head(0), frame, frame) == [["n", "x", "g"], *[["-1", "", ""], ["", "-0.5", "é"]] * 2]


@pytest.mark.parametrize("text", ["=1+1", "+a", "-a", "@a", "\ta", "\ra", " =a"])
def test_text_cannot_start_a_formula(written, text):
    frame = pd.DataFrame({text: [text, "a"], "level": pd.Categorical([text, "a"]), "mixed": [text, -1]})
    assert written(frame) == [[f"'{text}", "level", "mixed"], [f"'{text}"] * 3, ["a", "a", "-1"]]


def test_a_lone_missing_cell_keeps_its_line(written):
    assert written(pd.DataFrame({"x": [np.nan, 1]})) == [["x"], [""], ["1"]]


def test_a_failure_leaves_the_earlier_file(written, tmp_path):
    written(pd.DataFrame({"x": [1]}))
    with pytest.raises(ValueError, match="columns changed"):
        written(pd.DataFrame({"x": [2]}), pd.DataFrame({"y": [3]}))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["x\n1\n"]


@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(st.tuples(st.text('ab=,;"\n\r\té ', max_size=5), st.floats(allow_nan=False)), min_size=1))
def test_cells_survive_exactly_but_for_the_apostrophe(written, rows):
    parsed = written(pd.DataFrame(rows, columns=["text", "x"]))[1:]
    assert [(text.removeprefix("'"), float(x)) for text, x in parsed] == rows
    assert not any(text.startswith(("=", "\t", "\r")) for text, _ in parsed)
