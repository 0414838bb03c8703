"""Parquet files and folders, streamed a column at a time so that size is no limit."""

from __future__ import annotations

import math
import os
import re
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from bbvi.data.readers.cells import Conventions
from bbvi.data.readers.columns import ArrowColumn, assemble, convert
from bbvi.data.table import Table
from bbvi.errors import InputError

SUFFIXES = (".parquet", ".parq", ".pq")
BATCH_ROWS = 2**16
IN_MEMORY_BYTES = 2**26
SLAB_BYTES = 2**27


class Spool:
    """Hands out arrays: ordinary ones at first, then ones mapped from temporary files."""

    def __init__(self) -> None:
        self.in_memory = 0
        self.free = np.empty(0, np.uint8)

    def allocate(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if self.in_memory + size <= IN_MEMORY_BYTES:
            self.in_memory += size
            return np.empty(shape, dtype)
        if size > len(self.free):  # columns share slabs, because every mapping keeps a file open
            self.free = _map_temporary_file(max(size, SLAB_BYTES))
        taken, self.free = self.free[:size], self.free[-(-size // 64) * 64 :]
        return taken.view(dtype).reshape(shape)


def read_parquet(path: Path, conventions: Conventions) -> Table:
    files = _parts(path) if path.is_dir() else [path]
    if not files:
        raise InputError("it is a folder with no Parquet files in it; name one file.")
    try:
        dataset = _open(files, path)
        rows, spool = dataset.count_rows(), Spool()
        fields = [field for field in dataset.schema if not re.fullmatch(r"__index_level_\d+__", field.name)]
        columns = [ArrowColumn(f.name, f.type, rows, partial(_chunks, dataset, f.name)) for f in fields]
        return assemble([convert(column, conventions, spool.allocate) for column in columns])
    except pa.ArrowException as error:
        raise InputError(f"it is not valid Parquet ({str(error).splitlines()[0]})") from None


def _parts(folder: Path) -> list[Path]:
    """The folder's Parquet files, also in ``key=value`` subfolders, with part-2 before part-10."""
    files = []
    for entry in sorted(folder.iterdir(), key=lambda e: re.sub(r"\d+", lambda m: m[0].zfill(20), e.name)):
        if entry.name.startswith((".", "_")):
            continue
        if entry.is_dir():
            files += _parts(entry) if "=" in entry.name else []
        elif entry.suffix.lower() in SUFFIXES:
            files.append(entry)
    return files


def _open(files: list[Path], base: Path) -> ds.Dataset:
    schemas = [pq.read_schema(file) for file in files]
    for file, schema in zip(files, schemas, strict=True):
        if len(set(schema.names)) < len(schema.names):
            raise InputError(f"its column names repeat: {schema.names[:30]}.")
        if differing := set(schema.names) ^ set(schemas[0].names):
            raise InputError(
                f"{file.name} and {files[0].name} differ in the columns {sorted(differing)[:8]}."
            )
    streaming = ds.ParquetFragmentScanOptions(use_buffered_stream=True, buffer_size=2**20, pre_buffer=False)
    open_dataset = partial(
        ds.dataset,
        [str(file) for file in files],
        format=ds.ParquetFileFormat(default_fragment_scan_options=streaming),
        partitioning="hive" if base.is_dir() else None,
        partition_base_dir=str(base),
    )
    return open_dataset(
        schema=pa.unify_schemas([open_dataset().schema, *schemas], promote_options="permissive")
    )


def _chunks(dataset: ds.Dataset, name: str) -> Iterator[pa.Array]:
    batches = dataset.to_batches(
        columns={"cells": ds.field(name)},
        batch_size=BATCH_ROWS,
        batch_readahead=0,
        fragment_readahead=1,
        use_threads=False,
    )
    return (batch.column(0) for batch in batches)


def _map_temporary_file(size: int) -> np.ndarray:
    try:
        with tempfile.TemporaryFile() as file:
            if hasattr(os, "posix_fallocate"):  # or a full disk would kill the process on a later write
                os.posix_fallocate(file.fileno(), 0, size)
            return np.memmap(file, np.uint8, "w+", shape=size)
    except OSError as error:
        where = tempfile.gettempdir()
        raise InputError(
            f"it cannot be unpacked in {where} ({error.strerror}); point TMPDIR at a larger disk."
        ) from None
