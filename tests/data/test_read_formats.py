"""Workbooks, Parquet, NumPy files and Python objects."""

import datetime
import gzip
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import xlsxwriter
from scipy import sparse

from bbvi.data.corpus import read_corpus
from bbvi.data.read import read_table
from bbvi.data.readers import parquet
from bbvi.errors import InputError

FRAME = pd.DataFrame(
    {
        "group": ["b", None, "a"],
        "x": [1.234, np.nan, -2.0],
        "n": [1, 2, 3],
        "ok": [True, False, True],
        "day": pd.to_datetime(["2020-01-02", "2020-01-01", None]),
        "wait": pd.to_timedelta(["90s", None, "36h"]),
    }
)


def assert_is_frame(table):
    assert table.levels == {"group": ["a", "b"]}
    assert table.units == {"day": "days since 1970-01-01", "wait": "seconds"}
    expected = {
        "group": [1, -1, 0],
        "x": [1.234, np.nan, -2],
        "n": [1, 2, 3],
        "ok": [1, 0, 1],
        "day": [18263, 18262, np.nan],
        "wait": [90, np.nan, 129_600],
    }
    np.testing.assert_equal(table.columns, expected)
    assert not table.faults


def save_workbook(path, **sheets):
    with xlsxwriter.Workbook(path, {"default_date_format": "yyyy-mm-dd"}) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)
    return path


@pytest.mark.parametrize(
    "source",
    [
        FRAME,
        FRAME.convert_dtypes(),
        FRAME.astype({"group": pd.CategoricalDtype(["a", "unused", "b"])}),
        FRAME.reset_index(names="Unnamed: 0"),
        pl.from_pandas(FRAME),
        pl.from_pandas(FRAME).lazy().cast({"group": pl.Categorical}),
        pa.Table.from_pandas(FRAME),
        FRAME.to_dict("series"),
        FRAME.to_records(index=False),
    ],
    ids=["pandas", "nullable", "category", "index", "polars", "lazy", "arrow", "dict", "records"],
)
def test_frames(source):
    assert_is_frame(read_table(source))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("suffix", "method"), [("csv", "to_csv"), ("xlsx", "to_excel"), ("parquet", "to_parquet")]
)
def test_files_give_what_the_frame_does(tmp_path, suffix, method, packed):
    path = tmp_path / f"data.{suffix}"
    frame = FRAME.set_axis([7, 3, 5])
    getattr(frame.astype({"wait": str}) if suffix == "xlsx" else frame, method)(path)
    if packed:
        path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert_is_frame(read_table(f"{path}.gz" if packed else path))


def test_strings_in_a_frame():
    table = read_table(
        pd.DataFrame({"id": ["01", "2", "2"], "land": ["NA", "DE", ""], "x": ["1.5", "?", "2"]})
    )
    assert table.levels == {"id": ["01", "2"], "land": ["DE", "NA"]}
    np.testing.assert_equal(table.columns["x"], [1.5, np.nan, 2])


@pytest.mark.parametrize("stray", ["lots", np.inf])
def test_a_stray_cell_in_a_frame_is_a_fault(stray):
    assert f"'{stray}' in data row 3" in read_table(pd.DataFrame({"x": [1, 2, stray]})).faults["x"]


def test_a_factor_has_the_same_levels_from_any_source(tmp_path):
    frame = pd.DataFrame({"school": [10, np.nan, 9], "ok": [True, False, True]})
    frame.to_csv(tmp_path / "new.csv", index=False)
    for source in (frame, tmp_path / "new.csv", frame.to_dict("list")):
        assert read_table(source, as_text=["school", "ok"]).levels == {
            "school": ["10", "9"],
            "ok": ["false", "true"],
        }


def test_a_dict_splits_into_columns_and_constants():
    source = {"y": torch.ones(3, requires_grad=True), "x": np.ones((3, 2)), "prior": [0, 1], "k": 2}
    table = read_table(source)
    assert {name: column.shape for name, column in table.columns.items()} == {"y": (3,), "x": (3, 2)}
    np.testing.assert_equal(table.constants, {"prior": [0, 1], "k": 2})
    assert list(read_table(source, rows_of="prior").columns) == ["prior"]
    assert read_table(table) is table


def test_markers_and_masks_become_missing_without_changing_the_source():
    values = np.array([1, -200, 3])
    for table in (read_table(values, missing=-200), read_table(np.ma.masked_less(values, 0))):
        np.testing.assert_equal(table.columns["x"], [1, np.nan, 3])
    assert values[1] == -200


def test_numpy_files(tmp_path):
    images = np.arange(24, dtype=np.float32).reshape(4, 3, 2)
    np.save(tmp_path / "a.npy", images)
    np.savez(tmp_path / "a.npz", images=images, label=list("abab"), scale=2.0)
    sparse.save_npz(tmp_path / "counts.npz", sparse.coo_array(np.eye(3)))
    mapped = read_table(tmp_path / "a.npy").columns["x"]
    assert isinstance(mapped, np.memmap)
    np.testing.assert_equal(np.asarray(mapped), images)
    archive = read_table(tmp_path / "a.npz")
    assert (list(archive.columns), archive.levels, archive.constants) == (
        ["images", "label"],
        {"label": ["a", "b"]},
        {"scale": 2.0},
    )
    counts = read_table(tmp_path / "counts.npz").columns["x"]
    assert (counts.format, counts.sum()) == ("csr", 3)


def test_pickles_are_not_loaded(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}, {}]))
    with pytest.raises(InputError, match="pickled"):
        read_table(tmp_path / "a.npy")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "not NoneType"),
        ({"k": 1}, "no rows"),
        (FRAME.head(0), "no rows"),
        (FRAME[["x", "x"]], "'x' appears twice"),
        ({"x": [[1], [2, 3]]}, "'x' is not a rectangular array"),
        (np.array([1j]), "complex"),
        ("no such file.csv", "no such file"),
    ],
)
def test_bad_sources(source, message):
    with pytest.raises(InputError, match=message):
        read_table(source)


@pytest.mark.parametrize(
    ("start", "message"),
    [(b"PK\x03\x04", "damaged workbook"), (b"PAR1\x15", "Parquet"), (b"\x93NUMPY", "damaged")],
)
def test_truncated_files(tmp_path, start, message):
    (tmp_path / "data").write_bytes(start + b"rest")
    with pytest.raises(InputError, match=message):
        read_table(tmp_path / "data")


def test_sheets(tmp_path):
    survey = [
        ["Survey"],
        [],
        ["day", "x"],
        [datetime.date(2020, 1, 2), 1.234],
        [datetime.date(2020, 1, 3), "2.5"],
    ]
    path = save_workbook(tmp_path / "a.xlsx", Cover=[["Read me"]], Survey=survey, Other=[["y"], [5]])
    table = read_table(path)
    assert "'Survey'" in table.notes[0]
    assert table.columns["day"].tolist() == [18263, 18264]
    assert table.columns["x"].tolist() == [1.234, 2.5]
    assert list(read_table(path, sheet="other").columns) == list(read_table(path, sheet=3).columns) == ["y"]
    with pytest.raises(InputError, match=r"data\.sheet= takes one of"):
        read_table(path, sheet="Results")


def test_a_formula_error_is_a_fault(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_column(0, 0, ["x", 1, 2])
        sheet.write_formula(3, 0, "=1/0", None, "#DIV/0!")
    assert "'#DIV/0!' in data row 3" in read_table(tmp_path / "a.xlsx").faults["x"]


def test_large_parquet_is_spooled_to_mapped_files(tmp_path, monkeypatch):
    for name, value in {"IN_MEMORY_BYTES": 0, "SLAB_BYTES": 200, "BATCH_ROWS": 2}.items():
        monkeypatch.setattr(parquet, name, value)
    FRAME.to_parquet(tmp_path / "a.parquet")
    table = read_table(tmp_path / "a.parquet")
    assert all(isinstance(column, np.memmap) for column in table.columns.values())
    assert_is_frame(table)


def test_parquet_folders(tmp_path):
    with pytest.raises(InputError, match="folder with no Parquet"):
        read_table(tmp_path)
    (tmp_path / "site=a").mkdir()
    (tmp_path / "_SUCCESS").touch()
    pq.write_table(pa.table({"x": [1]}), tmp_path / "site=a/part-2.parquet")
    pq.write_table(pa.table({"x": [2.5]}), tmp_path / "site=a/part-10.parquet")
    table = read_table(tmp_path)
    assert (table.columns["x"].tolist(), table.levels) == ([2.5, 1], {"site": ["a"]})
    pq.write_table(pa.table({"y": [1]}), tmp_path / "site=a/part-11.parquet")
    with pytest.raises(InputError, match="differ in the columns"):
        read_table(tmp_path)


def test_nested_columns():
    table = read_table(pa.table({"v": [[1, 2], None, [3, 4]], "ragged": [[1], [], [1]], "s": [{"a": 1}] * 3}))
    np.testing.assert_equal(table.columns, {"v": [[1, 2], [np.nan, np.nan], [3, 4]]})
    assert set(table.faults) == {"ragged", "s"}


def test_reading_does_not_import_torch():
    check = "import sys, bbvi.data.read; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", check], text=True).strip() == "False"


@pytest.mark.parametrize("saved", [False, True])
def test_a_categorical_keeps_its_order(tmp_path, saved):
    frame = pd.DataFrame({"g": pd.Categorical(["H", None, "L", "M"], ["L", "unused", "M", "H"])})
    frame.to_parquet(tmp_path / "a.parquet", row_group_size=1)
    table = read_table(tmp_path / "a.parquet" if saved else frame).select(["G"]).take(slice(0, 4))
    assert (table.levels, table.columns["G"].tolist()) == ({"G": ["L", "M", "H"]}, [2, -1, 0, 1])
    assert table.ordered == {"G"}


@pytest.mark.parametrize(
    ("source", "levels"),
    [
        ({"g": pd.cut([15, 1, 7], [0, 5, 10, 20])}, ["(0, 5]", "(5, 10]", "(10, 20]"]),
        ({"g": pd.Categorical([1, 3], [3, 2, 1])}, ["3", "1"]),
        (pl.DataFrame({"g": ["a", "b"]}, {"g": pl.Enum(["b", "a"])}), ["b", "a"]),
        (pd.DataFrame({"g": ["01", "23", "46", "7p"]}), ["01", "23", "46", "7p"]),
        (pd.DataFrame({"g": ["0.5", "1", "2"] * 2}), ["0.5", "1", "2"]),
        (pa.table({"g": ["5 mg", "10 mg", "none"] * 2}), ["10 mg", "5 mg", "none"]),
    ],
)
def test_typed_text_and_categories_are_factors(source, levels):
    assert read_table(source).levels == {"g": levels}


def test_dates_and_durations_do_not_depend_on_their_resolution():
    coarse = {"month": np.array(["1970-02"], "M8[M]"), "wait": np.array([2], "m8[h]")}
    np.testing.assert_equal(read_table(coarse).columns, {"month": 31, "wait": 7200})
    noon = pd.Series(pd.to_datetime(["1970-01-03 12:00"]))
    for unit in ("s", "ms", "ns"):
        source = {"naive": noon.dt.as_unit(unit), "wait": (noon - noon.dt.floor("D")).dt.as_unit(unit)}
        source |= {"zoned": source["naive"].dt.tz_localize("Etc/GMT-6"), "day": noon.dt.date}
        table = read_table(source)
        np.testing.assert_equal(table.columns, {"naive": 2.5, "wait": 43_200, "zoned": 2.25, "day": 2})
        assert "Read 'zoned' in days since 1970-01-01 UTC." in table.notes


def test_series_in_a_dict_line_up_as_in_pandas():
    source = {"x": pd.Series([1, 2, 3], [*"cab"]), "y": pd.Series([10.0, 30.0], [*"ac"]), "z": [7, 8, 9]}
    table, frame = read_table({**source, "per_group": pd.Series([5.0])}), pd.DataFrame(source)
    np.testing.assert_equal(table.columns, frame.to_dict("list"))
    assert table.index.equals(frame.index)
    assert list(table.constants) == ["per_group"]
    with pytest.raises(InputError, match="cannot be aligned"):
        read_table({"x": pd.Series([1, 2], [0, 0]), "y": pd.Series([1, 2], [0, 1])})


@pytest.mark.parametrize("index", [[7, 3, 5], range(10, 13)])
@pytest.mark.parametrize("partitioned", [False, True])
def test_parquet_reads_as_pandas_reads_it(tmp_path, index, partitioned):
    frame = pd.DataFrame({"x": [1.0, 2.0, 3.0], "year": [9, 10, 9]}, pd.Index(index, name="case"))
    if partitioned:
        frame.to_parquet(tmp_path, partition_cols=["year"])
    else:
        for part in ("b/part.parquet", "a/deep/000"):
            (tmp_path / part).parent.mkdir(parents=True)
            (frame + len(part)).to_parquet(tmp_path / part)
    table, expected = read_table(tmp_path, trained={}), pd.read_parquet(tmp_path)
    assert list(table.columns) == ["x", "year"]
    assert table.columns["x"].tolist() == expected["x"].tolist()
    assert table.index.tolist() == expected.index.tolist()
    assert list(table.levels) == list(expected.select_dtypes("category"))


@pytest.mark.parametrize("cell", ["B5000", "XFD3", "ZZ900", "XFD1048576"])
def test_a_far_off_cell_in_a_workbook(tmp_path, cell):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_column("A1", ["x", 1, 2, 3])
        sheet.write_column("B1", ["y", 4, 5, 6])
        sheet.write(cell, 7)
    if cell == "XFD1048576":
        with pytest.raises(InputError, match="stray cell far from the table"):
            read_table(tmp_path / "a.xlsx")
    else:
        np.testing.assert_equal(read_table(tmp_path / "a.xlsx").columns, {"x": [1, 2, 3], "y": [4, 5, 6]})


@pytest.mark.parametrize("saved", [False, True])
def test_anndata_stays_sparse_and_brings_its_annotations(tmp_path, saved):
    anndata = pytest.importorskip("anndata")
    counts = sparse.csc_matrix([[0, 2, 0], [1, 0, 5]])
    cells, genes, batches = (pd.Index(names, object) for names in (["c1", "c2"], [*"ghi"], ["b", "a"]))
    obs = pd.DataFrame({"batch": pd.Categorical(["a", "b"], batches), "age": [3, 4]}, cells)
    data = anndata.AnnData(counts / 2, obs, pd.DataFrame(index=genes), layers={"counts": counts})
    data.write_h5ad(tmp_path / "a.h5ad")
    table = read_table(tmp_path / "a.h5ad" if saved else data)
    assert list(table.columns) == ["x", "counts", "batch", "age"]
    assert (table.columns["counts"].format, (table.columns["counts"] != counts).nnz) == ("csr", 0)
    assert (table.levels, table.columns["batch"].tolist()) == ({"batch": ["b", "a"]}, [1, 0])
    assert (table.index.tolist(), table.constants) == (["c1", "c2"], {"vocabulary": [*"ghi"]})
    assert table.units["x"] == read_table(data).units["counts"]
    assert list(read_corpus(data).columns) == ["x", "counts"]
    data.var_names = genes[::-1]
    assert table.units["x"] != read_table(data).units["x"]


@pytest.mark.parametrize("packed", [False, True])
def test_matrix_market(tmp_path, packed):
    text = b"%%MatrixMarket matrix coordinate integer general\n2 3 2\n1 2 7\n2 3 5\n"
    path = tmp_path / ("run_matrix.mtx.gz" if packed else "run_matrix.mtx")
    path.write_bytes(gzip.compress(text) if packed else text)
    assert read_table(path).columns["x"].toarray().tolist() == [[0, 7, 0], [0, 0, 5]]
    (tmp_path / "run_barcodes.tsv").write_text("A\nC\nG\n")
    assert read_table(path).columns["x"].toarray().tolist() == [[0, 0], [7, 0], [0, 5]]
    path.write_bytes(text[:-6])
    with pytest.raises(InputError, match="Cannot read"):
        read_table(path)
