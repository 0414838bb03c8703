"""Any likelihood as a mixture's component, with the columns independent inside each."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Normal

from bbvi.conjugate.kmeans import partitions
from bbvi.core.latent import Latent, Values
from bbvi.data.dataset import Batch
from bbvi.errors import InputError
from bbvi.likelihoods import Likelihood
from bbvi.likelihoods.adapters import Typical
from bbvi.likelihoods.support import impossible

LOCATION_SD = 2.5  # of the prior, in the likelihood's units about the whole data's predictor
STARTS = 3


class LikelihoodComponents:
    def __init__(self, likelihood: Likelihood, components: int, columns: int) -> None:
        self.likelihood, self.shape = likelihood, (components, columns)

    def __call__(self, latent: Latent, batch: Batch) -> Cells:
        classes = self.likelihood.classes
        free = (*self.shape, classes - 1) if classes else self.shape
        predictor = self._predictor(latent("locations", Normal(torch.zeros(free), LOCATION_SD)))
        return Cells(self.likelihood(latent, predictor, batch, self.shape))

    def starts(self, data: Batch, random: torch.Generator) -> Iterator[tuple[Tensor, Values]]:
        """Each k-means partition's sizes, and the values that fit each of its parts."""
        x = data["x"]
        points = x.clamp(*x.quantile(x.new_tensor([0.02, 0.98]), dim=0))  # k-means would chase outliers
        points = points.sqrt() if self.likelihood.link in ("log", "log_scale") else points
        points = points / points.std(0).clamp(min=1e-300)
        if self.likelihood.classes:
            points = torch.nn.functional.one_hot(x.long()).flatten(1).to(x)
        for _, labels in zip(range(STARTS), partitions(points, self.shape[0], random), strict=False):
            parts = [self._fitted(data, (member > 0) | (member.sum() < 2)) for member in labels]
            yield labels.sum(1), {name: torch.stack([p[name] for p in parts]).to(x) for name in parts[0]}

    def check(self, chunks: Iterable[Values], columns: list[str]) -> None:
        """Refuse the first cell that the likelihood rules out."""
        start = 0
        for chunk in chunks:
            outside, support = impossible(self.likelihood.typical(chunk["x"], chunk), chunk["x"])
            if outside.any():
                row, column = outside.nonzero()[0].tolist()
                raise InputError(
                    f"Column {columns[column]!r} has {float(chunk['x'][row, column]):g} in row "
                    f"{start + row + 1}, but the likelihood {self.likelihood.name} needs {support}."
                )
            start += len(outside)

    def report(self, draws: Values, centre: Tensor, in_data_units: Callable[[Tensor], Tensor]) -> Values:
        own = {name: value for name, value in draws.items() if name not in ("weights", "sticks", "cluster")}
        return own | {"locations": self._predictor(draws["locations"])}

    def dims(self, cells: list[str]) -> dict[str, list[str]]:
        declared, own = Typical(), dict.fromkeys(self.likelihood.columns, torch.ones(1))
        self(declared, Batch(own, {}, slice(0, 1)))
        dims = {name: cells for name, value in declared.values.items() if value.shape == self.shape}
        return dims | {"locations": [*cells, "class"]} if self.likelihood.classes else dims

    def _predictor(self, locations: Tensor) -> Tensor:
        if self.likelihood.classes:
            return torch.nn.functional.pad(locations, (1, 0))
        return self.likelihood.start.to(locations) + self.likelihood.unit.to(locations) * locations

    def _fitted(self, data: Batch, members: Tensor) -> Values:
        whole, y = self.likelihood, data["x"][members].cpu()
        if whole.classes:
            logs = (torch.nn.functional.one_hot(y.long(), whole.classes).sum(0) + 0.5).log()
            return {"locations": logs[:, 1:] - logs[:, :1]}
        own = {name: data[name][members].cpu() for name in whole.columns}
        with torch.device("cpu"):
            part, declared = copy.deepcopy(whole).cpu(), Typical(rows=len(y))
            part.adopt(part.calibrate(y, own))
            part(declared, part.start.expand_as(y), own, y.shape[1:])
        return declared.values | {"locations": (part.start - whole.start.cpu()) / whole.unit.cpu()}


class Cells:
    """A likelihood's distribution over (components, columns), or over (rows, components, columns)."""

    def __init__(self, cells: Distribution) -> None:
        self.cells = cells

    def table(self, x: Tensor, log_weights: Tensor) -> Tensor:
        x = x.T.contiguous().T  # arithmetic is vectorised along the axis that is contiguous
        return log_weights[:, None] + self.cells.log_prob(x[:, None]).permute(1, 2, 0).sum(1)

    def expand(self, batch_shape: Any) -> Distribution:
        return self.cells.expand(torch.Size((*batch_shape, self.cells.batch_shape[-1])))
