"""The benchmarks still import, and their entry point runs a suite and saves it."""

import importlib
import json
import sys

import numpy as np
import pytest

from benchmarks import __main__ as entry
from benchmarks.measure import with_anonymous_peak
from benchmarks.suites import SUITES


@pytest.mark.parametrize("suite", SUITES)
def test_every_suite_imports(suite):
    assert callable(importlib.import_module(f"benchmarks.{suite}").run)


def test_the_entry_point_saves_a_suite_and_skips_one_without_its_data(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["benchmarks", "loading", "regressions", "--quick"])
    entry.main()
    (saved,) = (tmp_path / "outputs/benchmarks").iterdir()
    peers = [row for row in json.loads(saved.read_text()) if row["tool"] != "bbvi"]
    assert saved.name == "loading-quick.json"
    assert {row["tool"] for row in peers if row["time / bbvi"] > 0} == {"pandas", "pyarrow"}
    assert "Skipped regressions: it needs --data." in capfd.readouterr().out


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_anonymous_peak_counts_what_a_job_allocates():
    before = with_anonymous_peak(int)[1]
    array, peak = with_anonymous_peak(np.ones, 2**24)
    assert peak - before == pytest.approx(array.nbytes / 2**20, rel=0.2)
