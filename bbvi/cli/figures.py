"""The figures by which runs are compared, in a sweep's table and by a sweeper."""

from __future__ import annotations

import hashlib
import re
from typing import TYPE_CHECKING, Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from bbvi.errors import InputError

if TYPE_CHECKING:
    from bbvi.results.posterior import Posterior

Figures = dict[str, Any]
# An encoder's held-out log likelihood rises with its number of draws, which differs among runs.
PREFERRED = ("held_out_elbo", "held_out_log_likelihood", "elbo_per_row")
HIGHER_IS_BETTER = re.compile(r"elbo(?!_se)|log_likelihood|log_evidence")


def figures_of(posterior: Posterior) -> Figures:
    """Those of metrics.json, and the ELBO of a row."""
    from bbvi.training.results import metrics

    assert posterior.fitted_rows is not None
    figures, rows = metrics(posterior), len(posterior.fitted_rows)
    elbo = figures.get("elbo_all_labellings", figures["elbo"])
    return {**figures, "training_rows": rows, "elbo_per_row": elbo / rows}


def scored_data(posterior: Posterior) -> str:
    """Equal for two fits to one file if their ELBOs are of the same cells. Features are not scored."""
    from bbvi.models import GLM
    from bbvi.models.custom.model import Custom

    model, rows = posterior.model, posterior.fitted_rows
    assert rows is not None
    columns = sorted(set(rows.table.columns) - set(getattr(model, "extras", ())))
    scored = model.observed if isinstance(model, GLM | Custom) and model.observed else columns
    digest = hashlib.sha256(repr((scored, model.learned.get("vocabulary"))).encode())
    digest.update(rows.positions(slice(0, len(rows))).astype("int64").tobytes())
    return digest.hexdigest()


def optimized(figures: Figures, metric: Any) -> dict[str, float]:
    """The figures that ``optimized_metric`` names. A sweeper that minimises gets an ELBO's negative."""
    numbers = {name: value for name, value in figures.items() if isinstance(value, int | float)}
    chosen = {}
    for position, asked in enumerate(metric if isinstance(metric, list) else [metric or "auto"]):
        name = next(name for name in PREFERRED if name in numbers) if asked == "auto" else str(asked)
        if name not in numbers:
            raise InputError(f"This run has no optimized_metric={name}. It has {', '.join(numbers)}.")
        if HIGHER_IS_BETTER.search(name) and _minimises(position):
            chosen[f"-{name}"] = -float(numbers[name])
        else:
            chosen[name] = float(numbers[name])
    return chosen


def for_sweeper(chosen: dict[str, float]) -> float | list[float] | None:
    """A refused run has nothing ``chosen``. Optuna's sweeper goes on after None, and ends at a NaN."""
    values = list(chosen.values())
    return values[0] if len(values) == 1 else values or None


def _minimises(position: int) -> bool:
    """By the settings of Optuna, Nevergrad and Ax, which all minimise unless told otherwise."""
    sweeper = HydraConfig.get().sweeper
    direction = OmegaConf.select(sweeper, "direction")
    if OmegaConf.is_list(direction):
        direction = direction[min(position, len(direction) - 1)]
    return (
        getattr(direction, "name", direction) == "minimize"
        or OmegaConf.select(sweeper, "optim.maximize") is False
        or OmegaConf.select(sweeper, "ax_config.experiment.minimize") is True
    )
