import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from bbvi.data.read import read_table
from bbvi.data.table import Table
from bbvi.errors import InputError

TABLE = Table(
    columns={"Body Mass": np.array([1.0, np.nan, 3.0]), "sex": np.array([0, 1, -1]), "age": np.ones(3)},
    levels={"sex": ["f", "m"]},
    faults={"age": "age has a word"},
)


@pytest.mark.parametrize("name", ["Body Mass", " body mass ", "body_mass"])
def test_names_match_loosely(name):
    assert TABLE.find(name) == "Body Mass"


@pytest.mark.parametrize(
    ("name", "message"),
    [("bodymas", "Did you mean .*Body Mass"), ("zzz", "The columns are"), ("AGE", "a word")],
)
def test_unusable_names(name, message):
    with pytest.raises(InputError, match=message):
        TABLE.find(name)


def test_an_exact_name_settles_a_tie():
    table = Table({"ab": np.ones(1), "AB": np.ones(1)})
    assert table.find("AB") == "AB"
    with pytest.raises(InputError, match="could mean"):
        table.find("Ab")


def test_select_renames_columns_and_their_levels():
    selected = TABLE.select(["SEX"])
    assert (list(selected.columns), selected.levels, selected.faults) == (["SEX"], {"SEX": ["f", "m"]}, {})


def test_chunks_cover_every_row_once(monkeypatch):
    monkeypatch.setattr("bbvi.data.table.CHUNK_CELLS", 6)
    assert [chunk.columns["sex"].tolist() for chunk in TABLE.chunks()] == [[0, 1], [-1]]


def test_missing_cells():
    assert TABLE.missing("Body Mass").tolist() == [False, True, False]
    assert TABLE.missing("sex").tolist() == [False, False, True]
    assert Table({"x": np.array([[1, np.nan], [1, 1]])}).missing("x").tolist() == [True, False]
    assert Table({"x": sparse.csr_array(np.eye(2))}).missing("x").tolist() == [False, False]


@pytest.mark.parametrize("matrix", [np.eye(2), sparse.csr_array(np.eye(2))])
def test_flat_splits_matrices(matrix):
    np.testing.assert_equal(Table({"x": matrix}).flat().columns, {"x1": [1, 0], "x2": [0, 1]})


def test_flat_loses_neither_a_fault_nor_a_column():
    with pytest.raises(InputError, match="holds inf"):
        Table({"x": np.eye(2)}, faults={"x": "x holds inf"}).flat().find("x2")
    with pytest.raises(InputError, match="rename"):
        Table({"x": np.eye(2), "x1": np.ones(2)}).flat()


def test_a_frame_s_index_follows_its_rows():
    table = read_table(pd.DataFrame({"x": [1.0, 2.0, 3.0]}, index=["c", "a", "b"])).select(["x"])
    assert table.take(np.array([2, 0])).index.tolist() == ["b", "c"]
    assert table.take(slice(1, 3)).index.tolist() == ["a", "b"]
    assert read_table({"x": [1.0]}).take(slice(0, 1)).index is None
