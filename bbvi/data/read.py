"""Any table a user has, as a ``Table``."""

from __future__ import annotations

import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from bbvi import memory
from bbvi.data.readers.cells import Conventions
from bbvi.data.readers.delimited import NO_DELIMITER, read_delimited
from bbvi.data.readers.objects import read_object
from bbvi.data.readers.text import TextFile
from bbvi.data.table import Table, fold
from bbvi.errors import InputError

DECIMALS = {None: None, ".": ".", "point": ".", ",": ",", "comma": ","}
DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "pipe": "|", "space": " ", "none": NO_DELIMITER}
SIGNATURES = {
    b"\x93NUMPY": "numpy",
    b"PAR1\x15": "parquet",
    b"PK\x03\x04": "excel",
    b"\xd0\xcf\x11\xe0": "excel",
}
SUFFIXES = {".npy": "numpy", ".npz": "numpy", ".parquet": "parquet"}
OTHER_FORMATS = (".json", ".jsonl", ".html", ".xml", ".pdf", ".yaml")


def read_table(
    source: Any,
    *,
    encoding: str | None = None,
    rows_of: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    header: bool | int | None = None,
    sheet: str | int | None = None,
    missing: str | float | Iterable[str | float] | None = None,
    as_text: Iterable[str] = (),
    trained: Mapping[str, str] | None = None,
) -> Table:
    """Read a path, a frame, a dict of arrays, an array, a tensor or a sparse matrix.

    Args:
        encoding: of a text file without a byte-order mark; UTF-8 by default.
        rows_of: the entry of a dict that sets the number of rows; by default the commonest length does.
        delimiter: one character, or comma, semicolon, tab, pipe, space or none.
        decimal: point or comma.
        header: whether there is one, or its line number from 1.
        sheet: a workbook's sheet, by name or by number from 1.
        missing: further words or numbers that mark a missing cell.
        as_text: columns that get levels whatever they look like, as new rows need for a stored factor.
        trained: for new rows, the columns that held numbers in training, each with its unit or "".

    >>> read_table({"y": [1.5, 2.0], "group": ["b", "a"]}).levels
    {'group': ['a', 'b']}
    """
    if isinstance(source, Table):
        return source
    if decimal not in DECIMALS:
        raise InputError(f"data.decimal must be point or comma, not {decimal!r}.")
    if not (header is None or isinstance(header, bool) or (isinstance(header, int) and header > 0)):
        raise InputError(f"data.header must be true, false or a line number from 1, not {header!r}.")
    mark = None if delimiter is None else DELIMITERS.get(str(delimiter).lower(), str(delimiter))
    if mark is not None and (len(mark := mark.replace("\\t", "\t")) != 1 or mark in '"\r\n'):
        raise InputError(f"data.delimiter takes one character or one of {list(DELIMITERS)}, not {mark!r}.")
    units = None if trained is None else {fold(name): unit for name, unit in trained.items()}
    markers, factors = frozenset(_words(missing)), frozenset(map(fold, _words(as_text)))
    options = Conventions(encoding, mark, header, sheet, rows_of, DECIMALS[decimal], markers, factors, units)
    if isinstance(source, str | os.PathLike):
        with reading(source) as path:
            table = _read_file(path, options)
    else:
        table = read_object(source, options)
    if not len(table):
        raise InputError(next(iter(table.faults.values()), "The data has no rows."))
    return table


@contextmanager
def reading(source: str | os.PathLike) -> Iterator[Path]:
    """The path of a file or folder; whatever goes wrong in reading it becomes an error that names it."""
    name = os.fspath(source)
    path = Path(os.path.expanduser(name))
    try:
        if not name or not path.exists():
            raise InputError("download it first." if "://" in name else "there is no such file.")
        if not (path.is_file() or path.is_dir()):
            raise InputError("it is a pipe or a device; save the data to a file.")
        yield path
    except (InputError, UnicodeError, OSError, EOFError, zlib.error, zipfile.BadZipFile) as error:
        reason = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise InputError(f"Cannot read {name!r}: {reason}") from None


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _read_file(path: Path, conventions: Conventions) -> Table:
    """The format goes by the file's name, or else by its first bytes."""
    kind = "parquet"
    if not path.is_dir():
        file, suffix = TextFile(path, conventions.encoding), suffix_of(path)
        if suffix in OTHER_FORMATS:
            raise InputError(f"{suffix} files are not supported; save the table as CSV, Excel or Parquet.")
        signed = (kind for signature, kind in SIGNATURES.items() if file.start.startswith(signature))
        kind = SUFFIXES.get(suffix, next(signed, "text"))
        if kind == "text" or not file.start:
            return read_delimited(file, conventions)
        if file.gzipped:  # the binary formats need to seek
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                with file.open() as packed, Path(folder, path.stem).open("wb") as copy:
                    shutil.copyfileobj(packed, copy)
                return _read_file(Path(folder, path.stem), conventions)
    if kind == "parquet":
        from bbvi.data.readers.parquet import read_parquet

        return read_parquet(path, conventions)
    if kind == "excel":
        from bbvi.data.readers.excel import read_excel

        return read_excel(path, conventions)
    return read_object(_load_numpy(path), conventions)


def _load_numpy(path: Path) -> Any:
    if archived := zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as packed:
            memory.require(sum(part.file_size for part in packed.infolist()), "it", "An .npy is streamed.")
    try:
        if not archived:
            return np.load(path, mmap_mode="r", allow_pickle=False)
        with np.load(path, allow_pickle=False) as archive:
            arrays = dict(archive)
    except ValueError:
        raise InputError("it is damaged, or holds pickled objects, which are never loaded.") from None
    if {"format", "shape", "data"} <= arrays.keys() and arrays["format"].ndim == 0:
        from scipy.sparse import load_npz

        return load_npz(path)
    return arrays["arr_0"] if list(arrays) == ["arr_0"] else arrays


def _words(given: Any) -> list[str]:
    several = isinstance(given, Iterable) and not isinstance(given, str)
    return [str(word).strip() for word in (given if several else [given]) if word is not None]
