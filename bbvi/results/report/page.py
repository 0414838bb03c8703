"""The page: its sections, each drawn apart so that one's failure costs only itself."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import jinja2
import pandas as pd
from markupsafe import Markup

from bbvi.core.presenter import Presenter
from bbvi.core.summary import split_label
from bbvi.data.dataset import Dataset
from bbvi.figures import Figure
from bbvi.models import latent_figures
from bbvi.models.scoring import UNLIKE_DRAWS
from bbvi.results.fitted import Fitted
from bbvi.results.report import statement
from bbvi.results.report.axes import number
from bbvi.results.report.check import MOST_COUPLED_ROWS, checks, rows_independent
from bbvi.results.report.curve import elbo_curve
from bbvi.results.report.drawing import LAYOUTS

SAMPLE_ROWS = 2000
MOST_LATENTS, MOST_ELEMENTS = 40, 60  # in the table of intervals
HEADINGS = {"mean": "mean", "sd": "sd", "q05": "5%", "q50": "median", "q95": "95%"}
FOLDED_FROM = 16  # elements

log = logging.getLogger(__name__)


def render(posterior: Fitted, metrics: dict[str, Any], rows_used: Sequence[str]) -> str:
    """``metrics`` is the content of metrics.json, and ``rows_used`` says which rows and columns were."""
    model, approximation, data = posterior.model, posterior.approximation, posterior.data
    assert data is not None
    with posterior.predicting():
        sample = data.on_cpu(data.random_rows(SAMPLE_ROWS, 0))
        sections = {
            "found": _drawn(
                lambda: model.figures(approximation, sample) or latent_figures.figures(model, approximation)
            ),
            "check": _drawn(lambda: checks(model, approximation, data, sample)),
            "curve": _drawn(lambda: elbo_curve(posterior.history.get("elbo", {}), posterior.elbo)),
        }
        # The other lines of the closing summary are lists, which the figures and the table show better.
        remarks = [line for line in model.describe(approximation, data) if line.endswith(".")]
        stated = model.statement() or _read_off(posterior, data, rows_independent(model, sample))
    return (
        _templates()
        .get_template("report.html")
        .render(
            metrics=metrics,
            sentences=[*rows_used, *remarks],
            stated=stated,
            rescaled=not model.statement() and type(model).report is not Presenter.report,
            headings=HEADINGS.values(),
            sampled=len(sample) if len(sample) < len(data) else None,
            latents=_latents(posterior.summary()),
            **sections,
        )
    )


def card(headline: str, posterior: Fitted, summary: pd.DataFrame) -> str:
    """What a notebook shows."""
    template = _templates().get_template("card.html")
    return template.render(
        headline=headline, posterior=posterior, latents=_latents(summary), headings=HEADINGS.values()
    )


def _read_off(posterior: Fitted, data: Dataset, independent: bool) -> list[str]:
    if not independent and len(data) > MOST_COUPLED_ROWS:
        return []
    try:
        return statement.lines(
            posterior.model, copy.copy(posterior.approximation).sample(UNLIKE_DRAWS, 0), data, independent
        )
    except Exception as error:  # it may be anything, from the user's own code
        log.warning("report.html could not state the model: %.200r", error)
        return []


def draw(figure: Figure) -> Markup:
    macro = getattr(_templates().get_template("figures.html").module, figure.kind)
    return macro(figure, **LAYOUTS[figure.kind](figure))  # type: ignore[operator]


def _drawn(figures: Callable[[], Sequence[Figure]]) -> dict[str, Any]:
    try:
        return {"figures": [draw(figure) for figure in figures()]}
    except Exception as error:  # it may be anything, from the user's own code
        log.warning("A picture in report.html could not be drawn: %.200r", error)
        return {"figures": [], "failure": f"{error!r:.300}"}


def _latents(summary: pd.DataFrame) -> list[dict[str, Any]]:
    """The summary's first lines for each latent. Neighbouring short latents share a table."""
    names = [split_label(parameter)[0] for parameter in summary["parameter"].tolist()]
    tables: list[dict[str, Any]] = []
    for index, (name, lines) in enumerate(summary.groupby(pd.Series(names, dtype=object), sort=False)):
        if index == MOST_LATENTS:
            tables.append({"name": None, "rows": [], "more_latents": len(set(names)) - index})
            break
        rows = [
            (parameter, [number(value, values[1] / 10) for value in values])
            for parameter, *values in lines[:MOST_ELEMENTS][["parameter", *HEADINGS]].to_numpy().tolist()
        ]
        if len(lines) >= FOLDED_FROM:
            tables.append({"name": name, "rows": rows, "count": len(lines)})
        elif tables and tables[-1]["name"] is None:
            tables[-1]["rows"] += rows
        else:
            tables.append({"name": None, "rows": rows})
    return tables


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("bbvi.results.report"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = number
    return environment
