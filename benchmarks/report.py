"""A suite's rows as Markdown, with each peer's time as a multiple of bbvi's."""

from collections import defaultdict
from statistics import geometric_mean

RATIO = "time / bbvi"


def with_ratios(rows: list[dict]) -> list[dict]:
    """Add the ratio to each peer's row, against the first of bbvi's rows for the same job."""
    ours = {row["job"]: row["seconds"] for row in reversed(rows) if _is_ours(row)}
    return [
        row | {RATIO: row["seconds"] / ours[row["job"]]}
        if not _is_ours(row) and row["seconds"] and ours.get(row["job"])
        else row
        for row in rows
    ]


def markdown(suite: str, rows: list[dict]) -> str:
    """The table of rows, then each peer's geometric mean ratio."""
    ratios = defaultdict(list)
    for row in rows:
        if RATIO in row:
            ratios[row["tool"]].append(row[RATIO])
    means = [
        {"tool": tool, "jobs": len(values), f"geometric mean of {RATIO}": geometric_mean(values)}
        for tool, values in ratios.items()
    ]
    return "\n\n".join([f"## {suite}", *(_table(part) for part in (rows, means) if part)]) + "\n"


def _is_ours(row: dict) -> bool:
    return row["tool"].startswith("bbvi")


def _table(rows: list[dict]) -> str:
    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines = [columns, *([_cell(row.get(column)) for column in columns] for row in rows)]
    widths = [max(3, *map(len, cells)) for cells in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.1f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"
    return "" if value is None else str(value)
