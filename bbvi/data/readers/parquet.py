"""Parquet files and folders, streamed a column at a time so that size is no limit."""

import math
import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bbvi.data.readers.cells import Conventions
from bbvi.data.readers.columns import ArrowColumn, assemble, convert
from bbvi.data.table import Table, some
from bbvi.errors import InputError

SUFFIXES = (".parquet", ".parq", ".pq")
BATCH_ROWS = 2**16
IN_MEMORY_BYTES = 2**26
SLAB_BYTES = 2**27
ONE_AT_A_TIME = {"batch_readahead": 0, "fragment_readahead": 1, "use_threads": False}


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
    """As pandas reads it: a saved index is no column, and ``key=value`` folders add factors."""
    files = sorted((f for f in path.rglob("*") if _is_part(f, path)), key=str) if path.is_dir() else [path]
    if not files:
        raise InputError("it is a folder with no Parquet files in it; name one file.")
    try:
        dataset = _open(files, path)
        rows, spool, saved = dataset.count_rows(), Spool(), dataset.schema.pandas_metadata or {}
        index = [name for name in saved.get("index_columns", []) if name in dataset.schema.names]
        conventions, columns = replace(conventions, ordered=bool(saved)), []
        for field in (field for field in dataset.schema if field.name not in index):
            column = ArrowColumn(field.type, rows, partial(_chunks, dataset, field.name))
            columns.append((field.name, convert(field.name, column, conventions, spool.allocate)))
        table = assemble(columns)
        if saved and conventions.trained is not None:  # new rows' results line up with pandas' frame
            table = replace(table, index=dataset.to_table(columns=index).to_pandas().index)
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
        raise InputError(f"it is not valid Parquet ({str(error).splitlines()[0]})") from None
    advice = "{!r} is the saved frame's index, not a column; save the frame after reset_index()."
    return replace(table, faults=table.faults | {n: advice.format(n) for n in index if n[:2] != "__"})


def _is_part(file: Path, folder: Path) -> bool:
    if not file.is_file() or any(part.startswith((".", "_")) for part in file.relative_to(folder).parts):
        return False
    with file.open("rb") as stream:
        return file.suffix.lower() in SUFFIXES or stream.read(4) == b"PAR1"


def _open(files: list[Path], base: Path) -> Any:
    from pyarrow import dataset as ds
    from pyarrow import parquet as pq

    schemas = [pq.read_schema(file) for file in files]
    for file, schema in zip(files, schemas, strict=True):
        if differing := set(schema.names) ^ set(schemas[0].names):
            raise InputError(f"{file} and {files[0]} differ in the columns {some(sorted(differing))}.")
    streaming = ds.ParquetFragmentScanOptions(use_buffered_stream=True, buffer_size=2**20, pre_buffer=False)
    dataset = ds.dataset(
        [str(file) for file in files],
        format=ds.ParquetFileFormat(default_fragment_scan_options=streaming),
        partitioning=ds.HivePartitioning.discover(infer_dictionary=True) if base.is_dir() else None,
        partition_base_dir=str(base),
    )
    schema = pa.unify_schemas([dataset.schema, *schemas], promote_options="permissive")
    return ds.FileSystemDataset(list(dataset.get_fragments()), schema, dataset.format, dataset.filesystem)


def _chunks(dataset: Any, name: str) -> Iterator[pa.Array]:
    batches = dataset.to_batches(columns={"cells": pc.field(name)}, batch_size=BATCH_ROWS, **ONE_AT_A_TIME)
    return (batch.column(0) for batch in batches)


def _map_temporary_file(size: int) -> np.ndarray:
    try:
        with tempfile.TemporaryFile() as file:
            if hasattr(os, "posix_fallocate"):  # or a full disk would kill the process on a later write
                os.posix_fallocate(file.fileno(), 0, size)
            return np.memmap(file, np.uint8, "w+", shape=size)
    except OSError as error:
        raise InputError(f"unpacking it failed ({error.strerror}); point TMPDIR at a larger disk.") from None
