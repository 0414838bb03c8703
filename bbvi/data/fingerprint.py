"""Tells one table from another."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np
import torch
from scipy import sparse

from bbvi.data.table import Table

PRINTABLE = (type(None), bool, int, float, str, bytes)


def fingerprint(table: Table) -> str:
    """Changes with any cell, name or level of the table, and with the order of its rows."""
    digest = hashlib.sha256(repr((list(table.columns), table.levels, list(table.constants))).encode())
    for constant in table.constants.values():
        _absorb(digest, constant)
    for chunk in table.chunks():
        for column in chunk.columns.values():
            _absorb(digest, column)
    return digest.hexdigest()


def _absorb(digest: Any, value: Any) -> None:
    if sparse.issparse(value):
        rows = value.tocsr()
        parts = [rows.indptr, rows.indices, rows.data]
    else:
        parts = [np.asarray(value.detach().cpu() if torch.is_tensor(value) else value)]
    for part in parts:
        if part.dtype.hasobject:  # its bytes would be addresses
            digest.update(repr([cell for cell in part.flat if type(cell) in PRINTABLE]).encode())
        else:
            digest.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8))
