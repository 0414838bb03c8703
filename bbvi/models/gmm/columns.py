"""From a table to a mixture's batches: which columns, in what units, and the prior's scale in them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bbvi.conjugate.features import ROUNDOFF
from bbvi.data.preprocessor import Preprocessor
from bbvi.data.table import Table
from bbvi.errors import InputError
from bbvi.models import numeric_columns
from bbvi.models.arguments import check_memory
from bbvi.models.gmm import gaps
from bbvi.models.gmm.density import MixtureDensity
from bbvi.models.gmm.scales import FLAT_VARIANCE, Neighbours, steps_and_fences

FARTHEST = 1e60  # sds; a farther value's square would leak into other clusters through `FEWEST_BITS`
COARSE = 0.3  # sds; a step from which rounding is worth a note
MOST_ROUNDOFF = 0.01  # that far values may add to a tied covariance, as a share of the prior's
MOST_NAMED = 6
UNADJUSTED: dict[str, Any] = {
    "count": None,
    "noise": None,
    "stretch": None,
    "fence": None,
    "places": {},
    "remarks": [],
}


class MixtureColumns(MixtureDensity, Preprocessor):
    """A row's ``x`` is (cells − centre) / scale @ stretch."""

    def learn(self, table: Table) -> dict[str, Any]:
        learned = numeric_columns.survey(table, self.arguments["columns"], self.extras)
        sample = numeric_columns.spaced_rows(self._select(table, learned["columns"]))
        x = numeric_columns.matrix(sample, self.extras)
        if self.likelihood:  # it sees the data's own units
            own = {name: torch.tensor(sample.columns[name], dtype=x.dtype) for name in self.extras}
            units = {"centre": torch.zeros_like(x[0]), "scale": torch.ones_like(x[0]), "log_jacobian": 0.0}
            return learned | units | {"calibration": self.likelihood.calibrate(x, own)}
        if self.oblique:
            check_memory(
                self.size * x.shape[1] ** 2, "use covariance=diagonal, or fewer columns or components"
            )
        steps, fence = steps_and_fences(x)
        steps = steps.where(fence[0].isfinite(), learned["range"].diff(dim=0)[0])  # constant in the sample
        spreads = learned["scale"]
        learned |= _without_far_values(x, fence, learned)
        learned["remarks"] += _on_rounding(steps, learned)
        scale = self._common(learned["scale"])
        prior = self._prior((x - learned["centre"]) / scale, steps / scale)
        if self.arguments["covariance"] == "tied" and "fence" in learned:
            prior |= self._tied_prior(table, spreads, prior, learned)
        volume = 0.0 if prior["stretch"] is None else float(prior["stretch"].logdet())
        return learned | prior | {"scale": scale, "log_jacobian": volume - float(scale.log().sum())}

    def adopt(self, learned: dict[str, Any]) -> None:
        super().adopt(UNADJUSTED | learned)
        if self.likelihood:
            self.likelihood.adopt(learned["calibration"])

    def adopt_format_1(self, table: Table) -> None:
        """Its prior's variances came from the gaps between each column's quantiles."""
        if self.likelihood:
            return
        survey, given = (
            numeric_columns.survey(table, self.learned["columns"]),
            self.arguments["prior_variance"],
        )
        scale, x = self._common(survey["scale"]), numeric_columns.matrix(numeric_columns.spaced_rows(table))
        widths = (
            (x / scale)
            .quantile(torch.linspace(0, 1, min(len(x), 25)).to(x), 0, interpolation="nearest")
            .diff(dim=0)
        )
        typical = widths.masked_fill(widths == 0, torch.nan).nanmedian(0).values.nan_to_num(1.0)
        variances = torch.full_like(scale, given) if given else (2 * typical**2).clamp(1e-9, 0.02)
        units = {"centre": survey["centre"], "scale": scale, "log_jacobian": -float(scale.log().sum())}
        self.adopt(self.learned | UNADJUSTED | units | {"variances": variances})

    def select(self, table: Table, *, training: bool) -> Table:
        table = self._select(table, self.learned["columns"])
        if self.likelihood:
            self.components().check(map(self.encode, table.chunks()), self.learned["columns"])
        notes = (*table.notes, *numeric_columns.notes(self.learned), *self.learned["remarks"])
        return replace(table, notes=notes) if training else table

    def usable(self, table: Table) -> np.ndarray:
        return numeric_columns.complete(table)

    def encode(self, table: Table) -> dict[str, Any]:
        learned = self.learned
        x = gaps.moved(numeric_columns.matrix(table, self.extras), learned["places"])
        x.sub_(learned["centre"]).div_(learned["scale"])
        x = x if learned["stretch"] is None else x @ learned["stretch"]
        return {name: torch.tensor(table.columns[name]).to(x) for name in self.extras} | {"x": x}

    def _select(self, table: Table, columns: list[str]) -> Table:
        return numeric_columns.numeric(table, [*columns, *self.extras])

    def _common(self, scale: Tensor) -> Tensor:
        """Spherical clusters are round in the data's units, so their columns share a scale."""
        spherical = self.arguments["covariance"] == "spherical"
        return scale.square().mean().sqrt().repeat(len(scale)) if spherical else scale

    def _prior(self, x: Tensor, steps: Tensor) -> dict[str, Any]:
        """From standardised rows: a cluster's variances, its mean's prior count, and the cells' noise."""
        neighbours, totals = Neighbours.of(x, self.oblique), torch.ones_like(steps)
        variances, noise = neighbours.column_variances(steps.square() / 12)
        stretch = neighbours.stretch(variances, noise) if self.oblique else None
        if stretch is not None:
            noise = stretch.T * (noise + FLAT_VARIANCE * variances) @ stretch
            totals = totals.maximum((x @ stretch).square().quantile(0.75, 0))
        elif self.oblique:
            noise = noise.diag()
        if given := self.arguments["prior_variance"]:
            variances = torch.full_like(variances, given)
        count = float((variances / totals).min()) / 2
        return {
            "variances": variances,
            "count": count,
            "noise": noise if noise.any() else None,
            "stretch": stretch,
        }

    def _tied_prior(
        self, table: Table, spreads: Tensor, prior: dict[str, Any], learned: dict[str, Any]
    ) -> dict[str, Any]:
        """Far values come closer if their roundoff would show in the one covariance."""
        scale, fence, places = learned["scale"], learned["fence"], {}
        if _tied_count(spreads / scale, prior) < ROUNDOFF / MOST_ROUNDOFF:
            chunks = map(numeric_columns.matrix, self._select(table, learned["columns"]).chunks())
            for j, cells in enumerate(gaps.far_cells(chunks, fence)):
                if len(cells):
                    places[j] = gaps.closer(cells, fence[:, j])
                    offsets = gaps.moved(cells[:, None], {0: places[j]}) - learned["centre"][j]
                    spreads[j] = scale[j].hypot(offsets.norm() / len(table) ** 0.5)
        if (count := _tied_count(spreads / scale, prior)) < ROUNDOFF:
            raise InputError(f"covariance=tied cannot resolve these rows; use full. {learned['remarks'][0]}")
        return {"count": min(prior["count"], count), "places": places}


def _without_far_values(x: Tensor, fence: Tensor, learned: dict[str, Any]) -> dict[str, Any]:
    """The centre and scale of the values inside the fence: a sentinel's would squash all other rows."""
    ends = learned["range"]
    if not (far := (ends[0] < fence[0]) | (ends[1] > fence[1])).any():
        return {"remarks": []}
    inside = x.where((fence[0] <= x) & (x <= fence[1]), torch.nan)
    centre = inside.nanmean(0).where(far, learned["centre"])
    scale = (inside - centre).square().nanmean(0).sqrt().where(far, learned["scale"])
    distances, sides = ((ends - centre).abs() / scale).max(0)
    named = [f"{learned['columns'][j]} ({float(ends[sides[j], j]):g})" for j in range(len(far)) if far[j]]
    advice = "If they stand for missing values, leave their cells empty or name them in data.missing."
    if distances.max() > FARTHEST:
        raise InputError(f"Some values lie too far from the rest to compute with: {_listed(named)}. {advice}")
    remark = f"Some values lie far from the rest, and may take up a cluster: {_listed(named)}. {advice}"
    return {"centre": centre, "scale": scale, "fence": fence, "remarks": [remark]}


def _tied_count(spreads: Tensor, prior: dict[str, Any]) -> float:
    """A count that keeps far means out of the one covariance, to which each adds count × its square."""
    squares = spreads.square() if prior["stretch"] is None else spreads.square() @ prior["stretch"].square()
    return float((prior["variances"] / squares).min()) / 2


def _on_rounding(steps: Tensor, learned: dict[str, Any]) -> list[str]:
    columns = zip(learned["columns"], steps.tolist(), learned["scale"].tolist(), strict=True)
    named = [f"{name} ({step:.4g})" for name, step, scale in columns if step > COARSE * scale]
    return [f"Read as rounded, with these steps: {_listed(named)}."] if named else []


def _listed(names: list[str]) -> str:
    return ", ".join(names if len(names) <= MOST_NAMED else [*names[:MOST_NAMED], "..."])
