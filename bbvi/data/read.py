"""Any table a user has, as a ``Table``."""

import csv
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bbvi.data.readers.cells import Conventions
from bbvi.data.readers.delimited import NO_DELIMITER, read_delimited
from bbvi.data.readers.excel import read_excel
from bbvi.data.readers.matrices import load_anndata, load_matrix_market, load_numpy
from bbvi.data.readers.objects import read_object
from bbvi.data.readers.parquet import read_parquet
from bbvi.data.readers.text import TextFile
from bbvi.data.table import Table, fold
from bbvi.errors import InputError

DECIMALS = {None: None, ".": ".", "point": ".", ",": ",", "comma": ","}
DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "pipe": "|", "space": " ", "none": NO_DELIMITER}
SIGNATURES = {b"\x93NUMPY": ".npy", b"PAR1\x15": ".parquet", b"PK\x03\x04": ".xlsx", b"\xd0\xcf\x11": ".xlsx"}
LOADERS = {".npy": load_numpy, ".npz": load_numpy, ".mtx": load_matrix_market, ".h5ad": load_anndata}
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
    """Read a path, a frame, a dict of arrays, an array, a tensor, a sparse matrix or AnnData.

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
    markers, factors = frozenset(words(missing)), frozenset(map(fold, words(as_text)))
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
    except (InputError, csv.Error, UnicodeError, OSError, EOFError, zlib.error, zipfile.BadZipFile) as error:
        reason = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise InputError(f"Cannot read {name!r}: {reason}") from None


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _read_file(path: Path, conventions: Conventions) -> Table:
    """The format goes by the file's name, or else by its first bytes."""
    if path.is_dir():
        return read_parquet(path, conventions)
    file, kind = TextFile(path, conventions.encoding), suffix_of(path)
    if kind in OTHER_FORMATS:
        raise InputError(f"{kind} files are not supported; save the table as CSV, Excel or Parquet.")
    if kind not in (*LOADERS, ".parquet") or not file.start:
        kind = next((signed for start, signed in SIGNATURES.items() if file.start.startswith(start)), "")
    if not kind:
        return read_delimited(file, conventions)
    if file.gzipped and kind != ".mtx":  # the binary formats need to seek
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            with file.open() as packed, Path(folder, path.stem).open("wb") as copy:
                shutil.copyfileobj(packed, copy)
            return _read_file(Path(folder, path.stem), conventions)
    if kind not in LOADERS:
        return (read_parquet if kind == ".parquet" else read_excel)(path, conventions)
    try:
        return read_object(LOADERS[kind](path), conventions)
    except InputError:
        raise
    except (ValueError, TypeError, KeyError):
        raise InputError("it is damaged, or holds pickled objects, which are never loaded.") from None


def words(given: Any) -> list[str]:
    """One name or marker, or several, as a list."""
    several = isinstance(given, Iterable) and not isinstance(given, str)
    return [str(word).strip() for word in (given if several else [given]) if word is not None]
