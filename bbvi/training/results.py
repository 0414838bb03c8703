"""What a finished run leaves in its folder, and says on the terminal."""

from __future__ import annotations

import json
import logging
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pandas as pd

from bbvi.core.result import FIGURES
from bbvi.data.usage import describe_rows
from bbvi.results.export.spreadsheet import write_csv
from bbvi.results.posterior import Posterior
from bbvi.settings import CHOICES
from bbvi.torch_state import scope, seeded
from bbvi.training.folder import Folder

CHOSEN = (*CHOICES, "update", "batch_size")
SHOWN = ("held_out", "validation", "perplexity")  # figures for the terminal, by how their names start
VERDICTS = {
    ("converged", True): "Converged: yes, the optimiser finished.",
    ("converged", False): "Converged: NO, the optimiser stopped before it had finished.",
    ("reliable", True): "Reliable: yes, the approximation passed its checks.",
    ("reliable", False): "Reliable: NO, do not trust its intervals.",
    ("reliable", None): "Reliable: not judged for this kind of fit.",
}


def write(posterior: Posterior, folder: Folder, header: dict[str, Any], *, report: bool) -> None:
    """Every result file. metrics.json comes last, so that a folder with it is complete."""
    from bbvi.results.export import tree
    from bbvi.results.report import page

    assert posterior.data is not None
    with scope(posterior.model.dtype), seeded(0):
        tables = {"summary.csv": posterior.summary(), **posterior.model.tables(posterior.approximation)}
    for name, table in tables.items():
        write_table(folder, name, [table])
    write_table(folder, "rows.csv", posterior.row_frames(posterior.data))
    _write_if_possible(folder, tree.FILE, lambda: tree.as_bytes(tree.build(posterior)))
    if report:
        used = describe_rows(posterior.data)
        _write_if_possible(folder, "report.html", lambda: page.render(posterior, metrics(posterior), used))
    given = {"model": header["model"]["arguments"], "data": header["source"], **header["settings"]["values"]}
    content = _finite(metrics(posterior) | {"settings": given})
    folder.write("metrics.json", json.dumps(content, indent=2, allow_nan=False, default=str) + "\n")


def _write_if_possible(folder: Folder, name: str, content: Callable[[], str | bytes]) -> None:
    """These files run the model in ways that the fit did not, and their failure must not lose it."""
    try:
        made = content()
    except Exception as error:
        logging.getLogger(__name__).warning("%s could not be made: %.200r", name, error)
    else:
        folder.write(name, made.encode(errors="replace") if isinstance(made, str) else made)


def write_table(folder: Folder, name: str, frames: Iterable[pd.DataFrame]) -> None:
    with folder.writing(name) as path:
        write_csv(frames, path)


def metrics(posterior: Posterior) -> dict[str, Any]:
    assert posterior.data is not None
    return {
        **{name: getattr(posterior, name) for name in FIGURES},
        "model": getattr(posterior.model, "name", "custom"),
        **dict.fromkeys(CHOICES),
        **posterior.metrics,
        "rows_used": len(posterior.data),
        "rows_left_out": len(posterior.data.table) - len(posterior.data),
        "columns": list(posterior.data.table.columns),
        "advice": posterior.advice,
    }


def closing_summary(posterior: Posterior, folder: Folder | None) -> str:
    figures, steps = posterior.metrics, posterior.metrics["steps"]
    chosen = ", ".join(f"{name}={figures[name]}" for name in CHOSEN if figures.get(name) is not None)
    error = f" ± {posterior.elbo_se:,.2f}" if (posterior.elbo_se or 0) >= 0.005 else ""
    evidence = "" if posterior.log_evidence is None else f" Log evidence: {posterior.log_evidence:,.2f}."
    lines = [
        *posterior.notes,
        f"Method: {chosen}; {steps:,} {'step' if steps == 1 else 'steps'} in {figures['fit_seconds']:.2f} s.",
        f"ELBO: {posterior.elbo:,.2f}{error} nats.{evidence}",
        *(f"{name}: {value:,.4g}" for name, value in figures.items() if name.startswith(SHOWN) and value),
        *(VERDICTS[name, getattr(posterior, name)] for name in ("converged", "reliable")),
        *(f"  {sentence}" for sentence in posterior.advice),
        *(_whereabouts(posterior, folder) if folder else []),
    ]
    return printable("\n".join(lines))


def _whereabouts(posterior: Posterior, folder: Folder) -> Iterator[str]:
    from bbvi.results.export import tree

    if tree.holds_data(posterior):
        yield f"{tree.FILE} holds your observed values beside the draws; store_data=false leaves them out."
    yield f"Results: {folder.shown}"


def printable(text: str) -> str:
    """A file's text must not reach the terminal as control codes."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
