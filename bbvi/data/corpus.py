"""Documents from wherever a user keeps them, as a `Table` with one row for each."""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from bbvi import memory
from bbvi.data.read import read_table, reading, suffix_of
from bbvi.data.readers.text import TextFile
from bbvi.data.table import VOCABULARY, Table
from bbvi.errors import InputError

TEXT, COUNTS, NAME = "text", "counts", "document"
TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst", "")
LDAC_SUFFIXES = (".ldac", ".lda-c")
LDAC_LINE = re.compile(r"\s*\d{1,9}(?:\s+\d{1,9}:\d{1,9})*\s*")
MOST_WORDS = 10_000_000
TEXT_COPIES = 3  # its lines, the whole, and its documents


def read_corpus(source: Any, text: str | None = None, *, strict: bool = True, **options: Any) -> Table:
    """A folder of text files, a file with a document a line, an LDA-C file, strings, or else a table.

    With ``text``, the name of a column, a .txt file is a table too; unless not ``strict``, as for new
    documents, where it is a table only if its first line has that name.
    """
    if isinstance(source, list | tuple) and source and all(isinstance(item, str) for item in source):
        return _texts({text or TEXT: source})
    path = Path(os.path.expanduser(source)) if isinstance(source, str | os.PathLike) and source else None
    files = _text_files(path) if path and path.is_dir() else []
    plain = path and path.is_file() and suffix_of(path) in (*TEXT_SUFFIXES, *LDAC_SUFFIXES)
    if not path or (text and strict) or not (files or plain):
        if path and path.is_dir() and not text and not any(path.rglob("*.parquet")):
            raise InputError(f"The folder {str(source)!r} holds no text files (.txt, .md or .rst).")
        table = read_table(source, trained=None if strict else {}, **options)
        named = [name for name, column in table.columns.items() if column.ndim > 1 and name in table.units]
        return table.select(named) if named and not text else table.with_misfits()  # AnnData's matrices
    encoding = options.pop("encoding", None)
    if given := [name for name, value in options.items() if value is not None and name != "missing"]:
        raise InputError(f"data.{given[0]} is for tables; name the column of documents with data.text.")
    if files:
        names = [file.relative_to(path).as_posix() for file in files]
        return _texts({TEXT: [_read(file, encoding) for file in files], NAME: names})
    lines = _lines(path, encoding)
    if text and text.casefold() in re.split(r'["\t,;|]+', lines[0].casefold()):
        return read_table(source, encoding=encoding, **options)
    if suffix_of(path) in LDAC_SUFFIXES or all(LDAC_LINE.fullmatch(s) and ":" in s for s in lines[:3]):
        return _ldac(path, lines, encoding)
    return _texts({TEXT: lines})


def _texts(columns: dict[str, Sequence[str]]) -> Table:
    table = Table({})
    for name, cells in columns.items():
        table.levels[name] = sorted(set(cells))
        codes = {cell: code for code, cell in enumerate(table.levels[name])}
        table.columns[name] = np.array([codes[cell] for cell in cells])
    return table


def _text_files(folder: Path) -> list[Path]:
    """Those in the folder and below it that are not hidden, with 2.txt before 10.txt."""
    files = (file for file in folder.rglob("*") if suffix_of(file) in TEXT_SUFFIXES and file.is_file())
    shown = (f for f in files if not re.search(r"(^|/)(\.|_SUCCESS)", f.relative_to(folder).as_posix()))
    return sorted(shown, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)))


def _read(path: Path, encoding: str | None) -> str:
    with reading(path):
        file = TextFile(path, encoding)
        memory.require(TEXT_COPIES * file.size(), "it", "Use a part of the documents.")
        return "".join(file.lines(sys.maxsize))


def _lines(path: Path, encoding: str | None) -> list[str]:
    if not (text := _read(path, encoding).rstrip("\x1a").rstrip()):
        raise InputError(f"Cannot read {str(path)!r}: it is empty.")
    return re.split(r"\r\n|\r|\n", text)  # splitlines would also break at form feeds


def _ldac(path: Path, lines: list[str], encoding: str | None) -> Table:
    """A line is the number of distinct words, then ``id:count`` pairs; the words are in NAME.vocab."""
    rows = []
    for number, line in enumerate((line.strip() or "0" for line in lines), 1):
        numbers = np.array(line.replace(":", " ").split(), np.int64) if LDAC_LINE.fullmatch(line) else None
        if numbers is None or len(numbers) != 2 * numbers[0] + 1:
            raise InputError(
                f"Line {number} of {str(path)!r} is not LDA-C: the number of distinct words, then so many "
                f"id:count pairs. It begins {line[:40]!r}."
            )
        rows.append(numbers[1:])
    ids, counts = np.concatenate(rows).reshape(-1, 2).T
    stem = Path(path.name.removesuffix(".gz")).stem
    beside = (path.with_name(name) for name in (f"{stem}.vocab", f"{stem}.tokens", "vocab.txt"))
    listing = next((file for file in beside if file.is_file()), None)
    words = [word.strip() for word in _lines(listing, encoding)] if listing else []
    width, limit = int(ids.max(initial=0)) + 1, len(words) or MOST_WORDS
    if width > limit:
        known = f"{listing.name} lists" if listing else "the limit is"
        raise InputError(f"{str(path)!r} uses the word id {width - 1}, from 0, but {known} {limit:,} words.")
    ends = np.cumsum([0, *(len(row) // 2 for row in rows)])
    matrix = sparse.csr_matrix((counts, ids, ends), (len(rows), len(words) or width))
    notes = () if words else (f"There is no {stem}.vocab beside the file, so words are shown by their ids.",)
    return Table({COUNTS: matrix}, constants={VOCABULARY: words or list(map(str, range(width)))}, notes=notes)
