"""NumPy, Matrix Market and AnnData files, each through its own library. What is sparse stays so."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import scipy

from bbvi import memory
from bbvi.errors import InputError

ENTRY_BYTES = 28  # of a sparse matrix: its row, column and value as listed, and then again by rows


def load_numpy(path: Path) -> Any:
    if not zipfile.is_zipfile(path):
        return np.load(path, mmap_mode="r", allow_pickle=False)
    with np.load(path, allow_pickle=False) as archive:
        memory.require(sum(part.file_size for part in archive.zip.filelist), "it", "An .npy is streamed.")
        if {"format", "shape", "data"} <= archive.keys() and archive["format"].ndim == 0:
            return scipy.sparse.load_npz(path)
        return archive["arr_0"] if list(archive) == ["arr_0"] else dict(archive)


def load_matrix_market(path: Path) -> Any:
    """Beside a file of barcodes it is 10x Genomics' matrix, which has a column for each cell."""
    memory.require(ENTRY_BYTES * scipy.io.mminfo(path)[2], "it", "Use a part of its rows.")
    matrix = scipy.io.mmread(path)
    barcodes = path.with_name(f"{path.name.rpartition('matrix')[0]}barcodes.tsv")
    return matrix.T if barcodes.exists() or Path(f"{barcodes}.gz").exists() else matrix


def load_anndata(path: Path) -> Any:
    try:
        import anndata
    except ImportError:
        raise InputError("it needs AnnData: pip install 'bbvi[anndata]'.") from None
    return anndata.read_h5ad(path)
