"""Which of a table's rows and columns a fit used, in words."""

import numpy as np

from bbvi.data.dataset import Dataset
from bbvi.data.table import LISTED, Table, some


def describe_rows(data: Dataset) -> list[str]:
    table = data.table
    lines = [*table.notes, f"Used {len(data):,} of {len(table):,} rows{_contents(table)}."]
    if data.kept is not None:
        count = len(table) - len(data)
        left_out = np.ones(len(table), bool)
        left_out[data.kept] = False
        numbers = some((np.flatnonzero(left_out)[:LISTED] + 1).tolist(), count)
        rows = "rows" if count > 1 else "row"
        lines.append(f"Left out {count:,} with a missing or unusable cell: {rows} {numbers}.")
    return lines


def _contents(table: Table) -> str:
    arrays = [
        f" of {name} ({' × '.join(f'{size:,}' for size in column.shape[1:])} values each)"
        for name, column in table.columns.items()
        if column.ndim > 1
    ]
    names = [name for name, column in table.columns.items() if column.ndim == 1]
    columns = f", with {'columns' if names[1:] else 'column'} {some(names)}" if names else ""
    return " and".join(arrays[:LISTED]) + columns
