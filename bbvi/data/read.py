"""Any table a user has, as a ``Table``."""

from __future__ import annotations

import gzip
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bbvi import memory
from bbvi.data.readers.cells import Conventions
from bbvi.data.readers.delimited import TextFile, read_delimited
from bbvi.data.readers.dialect import DELIMITER_NAMES
from bbvi.data.readers.objects import read_object
from bbvi.data.table import Table, fold
from bbvi.errors import InputError

DECIMAL_NAMES = {None: None, ".": ".", "point": ".", ",": ",", "comma": ","}
SIGNATURES = {
    b"\x93NUMPY": "numpy",
    b"PAR1\x15": "parquet",
    b"PK\x03\x04": "excel",
    b"\xd0\xcf\x11\xe0": "excel",
}
SUFFIXES = {".npy": "numpy", ".npz": "numpy", ".parquet": "parquet"}
OTHER_FORMATS = (".json", ".jsonl", ".html", ".xml", ".pdf", ".yaml")
MEMORY_PER_BYTE = 3  # a text file's parsed columns, and then their copies as arrays


@dataclass(frozen=True)
class Options:
    encoding: str
    delimiter: str | None
    header: bool | int | None
    sheet: str | int | None
    rows_of: str | None
    conventions: Conventions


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

    >>> read_table({"y": [1.5, 2.0], "group": ["b", "a"]}).levels
    {'group': ['a', 'b']}
    """
    if isinstance(source, Table):
        return source
    if decimal not in DECIMAL_NAMES:
        raise InputError(f"data.decimal must be point or comma, not {decimal!r}.")
    conventions = Conventions(
        missing=frozenset(_words(missing)),
        as_text=frozenset(map(fold, _words(as_text))),
        decimal=DECIMAL_NAMES[decimal],
    )
    if isinstance(source, str | os.PathLike):
        options = Options(
            _encoding(encoding), _delimiter(delimiter), _header(header), sheet, rows_of, conventions
        )
        table = _read_path(source, options)
    else:
        table = read_object(source, conventions, rows_of)
    if not len(table):
        raise InputError(next(iter(table.faults.values()), "The data has no rows."))
    return table


def _read_path(source: str | os.PathLike, options: Options) -> Table:
    name = os.fspath(source)
    path = Path(os.path.expanduser(name))
    try:
        if not name or not path.exists():
            raise InputError("download it first." if "://" in name else "there is no such file.")
        if not (path.is_file() or path.is_dir()):
            raise InputError("it is a pipe or a device; save the data to a file.")
        return _read_file(path, options)
    except InputError as error:
        reason = str(error)
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile) as error:
        reason = f"{getattr(error, 'strerror', None) or str(error).splitlines()[0]}"
    raise InputError(f"Cannot read {name!r}: {reason}")


def _read_file(path: Path, options: Options) -> Table:
    kind, gzipped = ("parquet", False) if path.is_dir() else _recognise(path)
    if kind == "text":
        _refuse_if_too_large(path)
        file = TextFile(path, gzipped, options.encoding)
        return read_delimited(file, options.delimiter, options.header, options.conventions)
    if gzipped:  # the binary formats need to seek
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            unpacked = Path(folder, path.stem)
            with gzip.open(path) as packed, unpacked.open("wb") as copy:
                shutil.copyfileobj(packed, copy)
            return _read_file(unpacked, options)
    if kind == "parquet":
        from bbvi.data.readers.parquet import read_parquet

        return read_parquet(path, options.conventions)
    if kind == "excel":
        from bbvi.data.readers.excel import read_excel

        return read_excel(path, options.sheet, options.header, options.conventions)
    return read_object(_load_numpy(path), options.conventions, options.rows_of)


def _recognise(path: Path) -> tuple[str, bool]:
    """The file's format, by its name or else its first bytes, and whether it is gzipped."""
    with path.open("rb") as stream:
        gzipped = stream.read(2) == b"\x1f\x8b"
    with gzip.open(path) if gzipped else path.open("rb") as content:
        start = content.read(8)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if not start:
        raise InputError("it is empty.")
    if suffix in OTHER_FORMATS:
        raise InputError(f"{suffix} files are not supported; save the table as CSV, Excel or Parquet.")
    signed = next((kind for signature, kind in SIGNATURES.items() if start.startswith(signature)), "text")
    return SUFFIXES.get(suffix, signed), gzipped


def _load_numpy(path: Path) -> Any:
    try:
        if not zipfile.is_zipfile(path):
            return np.load(path, mmap_mode="r", allow_pickle=False)
        with np.load(path, allow_pickle=False) as archive:
            arrays = dict(archive)
    except ValueError:
        raise InputError("it is damaged, or holds pickled objects, which are never loaded.") from None
    if {"format", "shape", "data"} <= arrays.keys() and arrays["format"].ndim == 0:
        from scipy.sparse import load_npz

        return load_npz(path)
    return arrays["arr_0"] if list(arrays) == ["arr_0"] else arrays


def _refuse_if_too_large(path: Path) -> None:
    needed = MEMORY_PER_BYTE * path.stat().st_size
    memory.require(needed, "it", "Save it as Parquet or .npy, which are streamed.")


def _words(given: Any) -> list[str]:
    several = isinstance(given, Iterable) and not isinstance(given, str)
    return [str(word).strip() for word in (given if several else [given]) if word is not None]


def _encoding(given: str | None) -> str:
    try:
        "a".encode(name := str(given or "utf-8"))
    except LookupError:
        raise InputError(f"data.encoding={given} is unknown; try utf-8, cp1252 or shift_jis.") from None
    return name


def _delimiter(given: str | None) -> str | None:
    if given is None:
        return None
    delimiter = DELIMITER_NAMES.get(str(given).lower(), str(given))
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise InputError(
            f"data.delimiter takes one character or one of {list(DELIMITER_NAMES)}, not {given!r}."
        )
    return delimiter


def _header(given: bool | int | None) -> bool | int | None:
    if given is None or isinstance(given, bool) or (isinstance(given, int) and given > 0):
        return given
    raise InputError(f"data.header must be true, false or a line number from 1, not {given!r}.")
